"""Lists cached exports, plans and compiled code, and evicts those that no process is using.

A process that uses an entry holds a shared flock on its directory. The kernel releases the lock
when the process exits or is killed, so a lock is never stale.
"""

import logging
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system.files import CACHE_SOURCE_FILE, get_cache_root

log = logging.getLogger(__name__)

LIMIT_VARIABLE, DEFAULT_LIMIT_GIGABYTES = "MEANFLOW_CACHE_GB", 20
# Only matching directories are entries, since the cache root may also contain unrelated files.
ENTRY_PATH_PATTERN = re.compile(r"exports/[0-9a-f]{16}/[0-9a-f]{16}|(plans|kernels)/[0-9a-f]{16}")

T = TypeVar("T")
_retained_locks: ContextVar[list[int] | None] = ContextVar("retained_locks", default=None)


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    size_bytes: int
    last_used_time: float  # Unix time
    source: str

    @classmethod
    def from_path(cls, path: Path) -> "CacheEntry":
        source = "not recorded"
        with suppress(OSError):
            source = (path / CACHE_SOURCE_FILE).read_text("utf-8", "replace")
        return cls(path, get_directory_size(path), path.stat().st_mtime, source)

    def remove(self) -> bool:
        """Removes the entry unless it is in use. Returns whether it was removed."""
        with _lock_directory(self.path, exclusive=True) as is_locked:
            if is_locked:
                shutil.rmtree(self.path)
                with suppress(OSError):  # removes the model's directory if it is now empty
                    self.path.parent.rmdir()
            return is_locked

    @property
    def is_in_use(self) -> bool:
        with _lock_directory(self.path, exclusive=True) as is_locked:
            return not is_locked


def get_directory_size(directory: Path) -> int:
    """Returns the size of the files under `directory` in bytes, tolerating concurrent removal."""
    total_bytes = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                total_bytes += Path(parent, name).lstat().st_size
    return total_bytes


def list_entries() -> list[CacheEntry]:
    """Returns the entries, least recently used first."""
    root, entries = get_cache_root(), []
    for path in (*root.glob("exports/*/*"), *root.glob("*/" + "?" * 16)):
        if (
            ENTRY_PATH_PATTERN.fullmatch(path.relative_to(root).as_posix())
            and not path.is_symlink()
        ):
            with suppress(FileNotFoundError):  # another process may be removing it
                entries.append(CacheEntry.from_path(path))
    return sorted(entries, key=lambda entry: entry.last_used_time)


@contextmanager
def _lock_directory(directory: Path, exclusive: bool) -> Iterator[bool]:
    """Yields whether `directory` exists and was locked. Only a shared lock blocks."""
    import fcntl  # imported lazily: a standalone gateway imports this module, also on Windows

    descriptor, is_locked = None, False
    try:
        with suppress(BlockingIOError, FileNotFoundError):
            descriptor = os.open(directory, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            is_locked = os.path.samestat(os.fstat(descriptor), directory.stat())
            if is_locked and not exclusive:
                _retain_lock(descriptor)
        yield is_locked
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _retain_lock(descriptor: int) -> None:
    """Keeps one descriptor per entry, since a socket message carries at most 253."""
    retained = _retained_locks.get()
    if retained is not None and not any(os.path.sameopenfile(descriptor, x) for x in retained):
        retained.append(os.dup(descriptor))


@contextmanager
def retain_locks() -> Iterator[list[int]]:
    """Keeps each entry that the block uses locked until the block ends. Yields the descriptors."""
    descriptors: list[int] = []
    token = _retained_locks.set(descriptors)
    try:
        yield descriptors
    finally:
        _retained_locks.reset(token)
        for descriptor in descriptors:
            os.close(descriptor)


def call_and_send_locks(function: Callable[[], T], socket_descriptor: int) -> T:
    """Calls `function` in a child process, and sends the locks that it acquired to the parent.

    An unreceived descriptor keeps its lock, so the parent only has to keep its socket open.
    """
    with socket.socket(fileno=socket_descriptor) as channel, retain_locks() as descriptors:
        result = function()
        socket.send_fds(channel, [b"locks"], descriptors)
    return result


@contextmanager
def lock_entry(path: Path) -> Iterator[None]:
    """Protects the entry containing `path` from eviction. A no-op outside the cache."""
    root = get_cache_root()
    match = path.is_relative_to(root) and ENTRY_PATH_PATTERN.match(
        path.relative_to(root).as_posix()
    )
    if not match:
        yield
        return
    with _lock_directory(directory := root / match[0], exclusive=False):
        try:
            yield
        finally:
            with suppress(OSError):
                os.utime(directory)


@contextmanager
def create_entry(directory: Path, source: str) -> Iterator[None]:
    """Creates an entry and locks it during the block, then evicts entries over the size limit."""
    limit_bytes = get_limit_bytes()
    while True:
        with suppress(FileNotFoundError):  # its parent may be removed concurrently
            directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(directory, exclusive=False) as is_locked:
            if not is_locked:
                continue
            with suppress(OSError):  # a full disk is reported by the caller's own writes
                (directory / CACHE_SOURCE_FILE).write_text(source, "utf-8", "backslashreplace")
            yield
            with suppress(OSError):
                os.utime(directory)
            return _evict_entries(limit_bytes)


def get_limit_bytes() -> float:
    value = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GIGABYTES
    with suppress(ValueError):
        if (gigabytes := float(value)) >= 0:
            return gigabytes * 1e9
    raise MeanFlowError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {value!r}.")


def _evict_entries(limit_bytes: float) -> None:
    entries = list_entries()
    total_bytes = sum(entry.size_bytes for entry in entries)
    for entry in entries:
        with suppress(OSError):  # such as an entry that belongs to another user
            if total_bytes > limit_bytes and entry.remove():
                log.info("Evicted %s: the cache exceeds its size limit.", entry.source)
                total_bytes -= entry.size_bytes
