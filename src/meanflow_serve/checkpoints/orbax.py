"""Reads Flax and Orbax checkpoint directories without JAX."""

import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
from torch import Tensor

from meanflow_serve.checkpoints.limits import check_limit
from meanflow_serve.errors import MeanFlowError, summarize_error

METADATA_FILE, TREE_FILE = "_METADATA", "checkpoint"
PLACEHOLDER_PREFIX = "PLACEHOLDER://"
NDARRAY_EXTENSION_CODE = 1  # Flax's msgpack extension type for an ndarray


def read_orbax(directory: Path, source: Path) -> dict[str, Any]:
    """Returns the checkpoint's tree, with lazy tensors. `source` is the path shown in errors."""
    try:
        # Older versions store the tree, and sometimes its arrays, as msgpack in TREE_FILE.
        # Newer versions only list the keys in METADATA_FILE.
        if (directory / TREE_FILE).is_file():
            packed = (directory / TREE_FILE).read_bytes()
            tree = msgpack.unpackb(packed, ext_hook=_decode_extension, strict_map_key=False)
            return _replace_placeholders(tree, directory)
        check_limit("bytes of metadata", (directory / METADATA_FILE).stat().st_size)
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
        driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
        leaves = metadata["tree_metadata"].values()
        names = (".".join(str(part["key"]) for part in leaf["key_metadata"]) for leaf in leaves)
        return {name: partial(_read_tensor, directory, name, driver) for name in names}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise MeanFlowError(
            f"{source} is a corrupt Orbax checkpoint: {summarize_error(error)}"
        ) from error


def find_latest_orbax(root: Path, source: Path) -> Path | None:
    """Returns the checkpoint with the highest step, at most two levels below `root`, or None."""
    for depth in ("", "*/", "*/*/"):
        directories = {
            file.parent
            for name in (METADATA_FILE, TREE_FILE)
            for file in root.glob(depth + name)
            # Orbax marks an incomplete save with "-tmp" in its name.
            if file.is_file() and "-tmp" not in str(file.relative_to(root))
        }
        if len({re.sub("[0-9]+$", "", str(directory)) for directory in directories}) > 1:
            raise MeanFlowError(f"{source} contains checkpoints of several runs. Specify one.")
        if directories:
            return max(directories, key=lambda directory: (len(directory.name), directory.name))
    return None


def _decode_extension(code: int, data: bytes) -> object:
    if code != NDARRAY_EXTENSION_CODE:
        return None
    shape, dtype, values = msgpack.unpackb(data)
    return lambda: _to_float_tensor(np.frombuffer(values, dtype).reshape(shape))


def _replace_placeholders(node: Any, directory: Path) -> Any:
    """Replaces each placeholder in a tree with a function that reads its tensor."""
    if isinstance(node, dict):
        return {key: _replace_placeholders(value, directory) for key, value in node.items()}
    if isinstance(node, str) and node.startswith(PLACEHOLDER_PREFIX):
        return partial(_read_tensor, directory, node.removeprefix(PLACEHOLDER_PREFIX), "zarr")
    return node


def _read_tensor(directory: Path, name: str, driver: str) -> Tensor:
    import tensorstore

    store: dict[str, Any] = {"driver": "file", "path": f"{directory.resolve()}/"}
    if (directory / "manifest.ocdbt").exists():
        store = {"driver": "ocdbt", "base": store}
    try:
        array = tensorstore.open({"driver": driver, "kvstore": store, "path": name}).result()
        check_limit("elements in one tensor", math.prod(array.shape))
        return _to_float_tensor(array.read().result())
    except ValueError as error:
        raise MeanFlowError(
            f"Cannot read the tensor {name} in {directory.name}: its data is missing or corrupt."
        ) from error


def _to_float_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))
