"""Distinguishes a bug in this package from a runtime or converter that cannot handle a model.

The exporter falls back to the next candidate when an engine fails. If it did so for a bug, the
only symptom would be a slower export.
"""

import traceback

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system.processes import UnexpectedChildError

PACKAGE_PREFIX = "meanflow_serve."
# RuntimeError, OSError and MemoryError are excluded: native libraries report failures with them,
# and add no Python frame that would identify the source.
PROGRAMMING_ERROR_TYPES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    StopIteration,
    TypeError,
    ValueError,
)
# pybind11 raises TypeError if a constructor returns null, as TensorRT's do when CUDA fails.
NULL_CONSTRUCTOR_MESSAGE = "factory function returned nullptr"


def raise_if_programming_error(error: Exception) -> None:
    """Re-raises `error` if it, or an exception that it wraps, indicates a bug in this package.

    Call this first in a handler that falls back to another engine or precision. An exception is
    attributed to its innermost Python frame, so an invalid argument that a library rejects in its
    own Python code counts as that library's failure.
    """
    cause: BaseException | None = error
    # Tracers wrap the exceptions of traced code. A MeanFlowError is always raised deliberately.
    while cause and not isinstance(cause, MeanFlowError):
        if _is_programming_error(cause):
            raise error
        cause = cause.__cause__


def _is_programming_error(error: BaseException) -> bool:
    if isinstance(error, UnexpectedChildError):
        return True
    if isinstance(error, ImportError):
        return str(error.name).startswith(PACKAGE_PREFIX)
    if not isinstance(error, PROGRAMMING_ERROR_TYPES) or NULL_CONSTRUCTOR_MESSAGE in str(error):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_globals.get("__name__", "").startswith(PACKAGE_PREFIX)
