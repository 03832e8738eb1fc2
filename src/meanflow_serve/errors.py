"""User-facing errors. The command line prints them without a traceback."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

# NumPy, PyTorch and shutil.copytree report a full disk only in the message, without an errno.
DISK_FULL_PATTERN = (
    "problem writing element|requested and [0-9]+ written|file write failed|No space left"
)


class MeanFlowError(Exception):
    """Base class. The message states the cause and, where there is one, the remedy."""


class InvalidInput(MeanFlowError, ValueError):
    """A class, seed or tensor is not valid for the model."""


class NonFiniteImageError(MeanFlowError):
    """The model produced NaN or infinity, which would be cast to a black image."""


class ParityError(MeanFlowError):
    """An engine's images differ too much from the float32 reference. A retry would also fail."""


class Unavailable(MeanFlowError):
    """Triton is unreachable, or the model is not ready."""


class OverloadedError(Unavailable):
    """The model's queue is full."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unauthorized(MeanFlowError):
    """The API key is missing or wrong."""


class ModelChanged(MeanFlowError):
    """The images of one call or sample run would come from two different models."""


class StallTimeoutError(MeanFlowError):
    """A model load, a validation run or another operation did not finish before its deadline."""


class InsufficientSpaceError(MeanFlowError):
    """A disk or shared memory is full. A later retry may succeed."""


def summarize_error(error: BaseException, max_lines: int = 1) -> str:
    """Joins the first `max_lines` lines of `error` into one, for embedding in another message."""
    first_lines = str(error).strip().splitlines()[:max_lines]
    return " ".join(" ".join(first_lines).split()) or type(error).__name__


def describe_root_cause(error: BaseException) -> str:
    """Returns a one-line description of the innermost `__cause__` of `error`.

    Tracers and compilers wrap the original error in long generic messages, which this omits.
    """
    if isinstance(error, MeanFlowError):
        return " ".join(str(error).split())
    while error.__cause__:
        error = error.__cause__
    type_name, message = type(error).__name__, summarize_error(error, max_lines=4)
    return type_name if message == type_name else f"{type_name}: {message:.400}"


def check_format_version(
    source: object, format_name: str, version: object, supported_version: int
) -> None:
    """Raises MeanFlowError if the stored data at `source` has an unsupported format version."""
    if version != supported_version:
        raise MeanFlowError(
            f"{source} has {format_name} format {version}, "
            f"and this release reads format {supported_version}. Upgrade meanflow-serve."
        )


def iter_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, then its `__cause__` or `__context__`, and so on to the innermost."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_disk_full_error(error: BaseException) -> bool:
    """Returns whether `error`, or an exception chained to it, reports a full disk or quota."""
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or re.search(DISK_FULL_PATTERN, str(cause))
        for cause in iter_exception_chain(error)
    )


@contextmanager
def translate_disk_full_errors(directory: object, hint: str) -> Iterator[None]:
    """Re-raises a disk-full failure as an InsufficientSpaceError that names `directory`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InsufficientSpaceError) or not is_disk_full_error(error):
            raise
        raise InsufficientSpaceError(f"The disk that holds {directory} is full. {hint}") from error


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Re-raises ModuleNotFoundError as a MeanFlowError that says what to install.

    A missing `meanflow_serve` subpackage means that only the light client is installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).startswith("meanflow_serve."):
            raise MeanFlowError(
                "This needs the full install, meanflow-serve, but only the light client is "
                "installed.\n"
                "Run `pip install .` in a checkout of the project, in a new environment."
            ) from error
        raise MeanFlowError(f"This needs the Python package {error.name}. Install it.") from error
