"""Runs a user script, given as FILE.py:FUNCTION, that returns a Generator.

This is the only code that executes user code by name, and only if the MODEL argument itself names
a local file.
"""

import re
import sys
from contextlib import redirect_stdout
from os import PathLike, fspath
from pathlib import Path
from types import ModuleType

from meanflow_serve.checkpoints.isolation import isolate_script
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.wrapping.source_locations import (
    format_function_location,
    translate_user_errors,
)

SCRIPT_PATTERN = re.compile(r"(?!hf:)(.+\.py)(?::(\w*))?")
SCRIPT_MODULE_NAME = "__model__"  # not "__main__", so the script's main guard stays false


def run_script(source: str | PathLike[str]) -> Generator | None:
    """Returns the generator from FILE.py:FUNCTION, or None if `source` is not a Python file."""
    if not (match := SCRIPT_PATTERN.fullmatch(fspath(source))):
        return None
    path, function_name = Path(match[1]).expanduser().absolute(), match[2]
    if not path.is_file():
        raise MeanFlowError(f"{match[1]} does not exist.")
    if not function_name:
        raise MeanFlowError(
            f"Specify the function that returns the generator: {match[1]}:FUNCTION."
        )
    module = sys.modules[SCRIPT_MODULE_NAME] = ModuleType(SCRIPT_MODULE_NAME)
    module.__file__ = str(path)
    with (
        isolate_script(path),
        redirect_stdout(sys.stderr),
        translate_user_errors(f"{source} failed"),
    ):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        if not callable(function := vars(module).get(function_name)):
            raise MeanFlowError(f"{match[1]} has no function named {function_name}.")
        generator = function()
    if not isinstance(generator, Generator):
        raise MeanFlowError(
            f"{function_name} must return the result of meanflow_serve.wrap or "
            f"meanflow_serve.load, not a {type(generator).__name__}."
            f"{format_function_location(function)}"
        )
    return generator
