"""Finds the source line in the user's code that caused an error or produced a traced node."""

import inspect
import linecache
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.fx import Node

from meanflow_serve.errors import MeanFlowError, summarize_error

SourceLocation = tuple[str, int]  # file path and line number

INTERNAL_PATH_PREFIXES = (str(Path(__file__).parents[2]), str(Path(torch.__file__).parent), "<")
STDLIB_PATH, SITE_PACKAGES_PATH = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")


def _format_user_location(locations: Iterable[SourceLocation]) -> str:
    """Formats the innermost location in the user's files, or else in a third-party package."""
    candidates = [
        location for location in locations if not location[0].startswith(INTERNAL_PATH_PREFIXES)
    ]
    user_locations = [
        location
        for location in candidates
        if not location[0].startswith((STDLIB_PATH, SITE_PACKAGES_PATH))
    ]
    candidates = user_locations or [
        location for location in candidates if location[0].startswith(SITE_PACKAGES_PATH)
    ]
    if not candidates:
        return ""
    file, line_number = candidates[-1]
    return f"\n{file}, line {line_number}: {linecache.getline(file, line_number).strip()}".rstrip(
        ": "
    )


def format_function_location(function: Callable[..., object]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _format_user_location([(code.co_filename, code.co_firstlineno)] if code else [])


def format_node_location(node: Node) -> str:
    locations = re.findall(r'File "(.*)", line ([0-9]+)', node.meta.get("stack_trace") or "")
    return _format_user_location((file, int(line_number)) for file, line_number in locations)


@contextmanager
def translate_user_errors(
    problem: str, hint: str = "", default_location: str = ""
) -> Iterator[None]:
    """Re-raises a failure in user code as a MeanFlowError that ends with its source location."""
    try:
        yield
    except MeanFlowError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        location = _format_user_location(
            (frame.f_code.co_filename, line_number) for frame, line_number in frames
        )
        cause = f"{type(error).__name__}: {summarize_error(error):.300}".rstrip(".")
        raise MeanFlowError(
            f"{problem}. {cause}. {hint}".strip() + (location or default_location)
        ) from error
