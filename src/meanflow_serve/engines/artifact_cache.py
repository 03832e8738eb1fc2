"""An on-disk cache of what engines compile, shared by an export's builds and by later starts.

A file's name hashes all of its inputs, and a second file holds a checksum of that name and the
content. A missing, corrupt or misnamed file is built again. An unwritable cache only costs time.
"""

import hashlib
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeVar

import torch

from meanflow_serve.model import fx_graph
from meanflow_serve.system import cache_entries
from meanflow_serve.system.files import get_cache_root, hash_file

log = logging.getLogger(__name__)

T = TypeVar("T")


@cache
def hash_compiler() -> str:
    """Hashes the engines' source and PyTorch's version, so that no artifact is stale."""
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(fx_graph.__file__)]
    return _hash_key((list(map(hash_file, paths)), torch.__version__))


def _hash_key(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


@dataclass(frozen=True)
class CachedArtifact:
    """One cached file. The reprs of `entry_key` and `key` must determine its content."""

    description: str  # what `meanflow cache` displays for the entry
    entry_key: object  # artifacts with the same value are one cache entry, and evicted together
    key: object = None

    @property
    def path(self) -> Path:
        entry_name = _hash_key((hash_compiler(), self.entry_key))[:16]
        name = _hash_key((hash_compiler(), self.entry_key, self.key))
        return get_cache_root() / "kernels" / entry_name / name

    def _compute_checksum(self, content_path: Path) -> bytes:
        return f"{self.path.name} {hash_file(content_path)}".encode()

    def load(self, read: Callable[[Path], T]) -> T | None:
        """Returns `read(path)`, or None if the file is missing or corrupt."""
        path = self.path
        with suppress(OSError), cache_entries.lock_entry(path):
            if path.with_suffix(".checksum").read_bytes() == self._compute_checksum(path):
                return read(path)
        return None

    def store(self, write: Callable[[BinaryIO], object]) -> None:
        """Replaces the file atomically. It needs no fsync, since a torn file fails its checksum."""
        path = self.path
        temp_path = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        try:
            with cache_entries.create_entry(path.parent, self.description):
                with temp_path.open("wb") as file:
                    write(file)
                path.with_suffix(".checksum").write_bytes(self._compute_checksum(temp_path))
                temp_path.replace(path)
        except (OSError, RuntimeError) as error:  # torch.save raises the latter for a full disk
            log.debug("Not caching %s: %s", self.description, error)
        finally:
            with suppress(OSError):
                temp_path.unlink()
