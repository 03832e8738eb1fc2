"""Loads PyTorch files without executing code from them.

`torch.load(weights_only=True)` fails on any unknown object, such as a NumPy scalar or a Path, and
on pickle protocol 4. RestrictedUnpickler handles those files, and never imports a name from the
file: it rebuilds tensors, and replaces every other object with an inert ObjectStub.
"""

import argparse
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import _utils

# Classes and functions that data objects are pickled as calls to. They are stubbed, never called.
DATA_CONSTRUCTOR_PATTERN = re.compile(
    r".*\._*[A-Z]\w*|(numpy|datetime|collections|functools|copy_?reg|re)\..*|torch\.device"
    r"|(builtins|__builtin__)\.(bytearray|bytes|complex|frozenset|getattr|set|slice|x?range)"
)


class UnsafeCallError(pickle.UnpicklingError):
    """The pickle calls a function that is not allowed. The message is the function's name."""


class ObjectStub(dict[Any, Any]):
    """Inert replacement for an unpickled object: a dict of its arguments, attributes and items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: object, **keywords: object) -> "ObjectStub":
        stub = super().__new__(cls)
        stub.update(enumerate(arguments), **keywords)
        return stub

    def __init__(self, *arguments: object) -> None:
        """Rejects unknown callables. Pickle runs this only for a call (REDUCE), not for NEWOBJ."""
        if not DATA_CONSTRUCTOR_PATTERN.fullmatch(type(self).__name__):
            raise UnsafeCallError(type(self).__name__)

    def __call__(self, *arguments: object) -> None:
        # For a stub of getattr(object, name), item 1 is the method name.
        raise UnsafeCallError(f"the method {self.get(1)!s:.60}")

    def __setstate__(self, state: object) -> None:
        # The state is a dict, a pair of dicts for a class with __slots__, or any custom value.
        for part in state if isinstance(state, tuple) else (state,):
            self.update(part if isinstance(part, dict) else {len(self): part})

    def extend(self, items: Iterable[object]) -> None:
        self.update(enumerate(items, len(self)))

    def append(self, item: object) -> None:
        self.extend([item])


def _rebuild_numpy_scalar(dtype: ObjectStub, data: object = None) -> object:
    """Converts a NumPy number or string to a Python scalar, since it may be a training setting."""
    if re.fullmatch("[biufU][0-9]+", dtype[0]) and isinstance(data, bytes) and data:
        return np.frombuffer(data, dtype[0]).item()
    return None


ALLOWED_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # bytes, in protocol 2
    "numpy.core.multiarray.scalar": _rebuild_numpy_scalar,
    "numpy._core.multiarray.scalar": _rebuild_numpy_scalar,
    "torch._utils._rebuild_tensor": _utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": _utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, cls, arguments, _: rebuild(*arguments),
    # Calling this only creates an ObjectStub, so a file cannot allocate a storage.
    "torch.storage.UntypedStorage": type("UntypedStorage", (ObjectStub,), {"dtype": torch.uint8}),
} | {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _restrict_opcode_to_dicts(opcode: bytes, get_target: Callable[[Any], object]) -> dict[int, Any]:
    """Returns a dispatch entry for a mutating `opcode` that rejects targets other than dicts.

    This prevents a file from modifying a tensor or a class.
    """

    def handle_opcode(unpickler: Any) -> None:
        if not isinstance(get_target(unpickler), dict):
            raise pickle.UnpicklingError("the pickle modifies an object that is not a dict")
        pickle._Unpickler.dispatch[opcode[0]](unpickler)

    return {opcode[0]: handle_opcode}


class RestrictedUnpickler(pickle._Unpickler):
    """Subclasses the pure-Python unpickler, since the C one has no replaceable opcode handlers."""

    dispatch: ClassVar[dict[int, Any]] = (
        pickle._Unpickler.dispatch
        | _restrict_opcode_to_dicts(pickle.BUILD, lambda self: self.stack[-2])
        | _restrict_opcode_to_dicts(pickle.SETITEM, lambda self: self.stack[-3])
        | _restrict_opcode_to_dicts(pickle.SETITEMS, lambda self: self.metastack[-1][-1])
    )

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        return ALLOWED_GLOBALS.get(full_name) or type(full_name, (ObjectStub,), {})


def load_pytorch(path: Path, mmap: bool) -> object:
    # Try weights_only=True first: it rejects TorchScript, which weights_only=False would execute.
    with warnings.catch_warnings(), torch.serialization.safe_globals([argparse.Namespace]):
        warnings.simplefilter("ignore")
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError:
            pickle_module = SimpleNamespace(
                __name__=__name__,
                Unpickler=RestrictedUnpickler,
                load=lambda file, **options: RestrictedUnpickler(file, **options).load(),
            )
            return torch.load(path, "cpu", pickle_module, weights_only=False, mmap=mmap)
