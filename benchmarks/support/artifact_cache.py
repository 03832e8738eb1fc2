"""A disk cache for benchmark artifacts that are slow to build. Delete an entry to rebuild it."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from torch import nn


def get_or_create_artifact(name: str, write: Callable[[Path], object]) -> Path:
    """Returns the path of the cached file or directory `name`. Calls `write(path)` on a miss."""
    # Imported lazily: a minimal GPU host lacks this module's dependencies and caches nothing.
    from meanflow_serve.system.files import atomic_move, ensure_cache_directory

    path = ensure_cache_directory("benchmarks", require_writable=True) / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            write(Path(temporary_directory, name))
            atomic_move(Path(temporary_directory, name), path)
    return path


def compute_cache_key(module: nn.Module, *dependencies: object) -> str:
    """Returns a hash of the module's weights and of `repr(dependencies)`."""
    digest = hashlib.sha256(repr(dependencies).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
