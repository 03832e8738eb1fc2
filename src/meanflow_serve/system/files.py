"""Shared file names, the cache directory, atomic writes and directory locks."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from meanflow_serve.errors import MeanFlowError

# Entries of a training run's directory, used by both the checkpoint loader and the dataset reader.
RUN_CHECKPOINT_FILE, RUN_PREVIEWS_DIRECTORY = "ckpt.pt", "previews"
# The dataset reader identifies the other commands' outputs by these names, and skips them.
SWEEP_WORK_DIRECTORY, SWEEP_PLOT_FILE, SWEEP_GRIDS_DIRECTORY = ".sweep", "plot.png", "grids"
SAMPLE_RECORD_FILE, SAMPLE_RECORD_FORMAT = "record.json", "meanflow-serve samples"
CACHE_SOURCE_FILE = "source.txt"  # describes a cache entry for `meanflow cache`
GENERATE_SOFTWARE_TAG = "meanflow generate"


def get_cache_root() -> Path:
    return Path(os.environ.get("MEANFLOW_CACHE") or user_cache_path("meanflow-serve")).absolute()


def ensure_cache_directory(name: str, require_writable: bool = False) -> Path:
    """Returns the cache subdirectory `name`, and creates it if it is missing.

    A non-empty directory may be read-only, unless `require_writable` is set.
    """
    directory = get_cache_root() / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if require_writable or not any(directory.iterdir()):
            tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise MeanFlowError(
            f"Cannot write to the cache directory {directory}: {error.strerror}. "
            "Set MEANFLOW_CACHE to a writable directory."
        ) from error
    return directory


def hash_file(path: Path) -> str:
    """Hashes a file's content with XXH3, which is several times as fast as SHA-256."""
    import xxhash  # imported lazily: the light client does not install it

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def flush_to_disk(path: Path) -> None:
    """Calls fsync on a file, or on every file under a directory."""
    for file_path in filter(Path.is_file, (path, *path.rglob("*"))):
        with file_path.open("r+b") as file:
            os.fsync(file.fileno())


def atomic_move(source: Path, target: Path, durable: bool = True) -> None:
    """Moves a file or directory with one atomic rename, after an fsync if `durable` is set."""
    if durable:
        flush_to_disk(source)
    source.replace(target)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` atomically if the block succeeds."""
    temp_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temp_path.open("wb") as file:
            yield file
        atomic_move(temp_path, path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes | memoryview) -> None:
    """Replaces a file's content atomically."""
    with atomic_write(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def lock_directory(directory: Path, error_message: str) -> Iterator[None]:
    """Locks `directory` for the block. Raises `error_message` if another process holds the lock."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / ".lock", blocking=False))
        except Timeout as error:
            raise MeanFlowError(error_message) from error
        yield
