"""Symlinks to temporary directories, for compilers that fail on spaces or non-ASCII paths."""

import getpass
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meanflow_serve.system.host import SHARED_MEMORY_DIRECTORY

INDUCTOR_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def is_shell_safe(path: Path) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9_./-]+", str(path)))


def create_symlink(path: Path, target: str | Path) -> Path:
    """Creates or replaces the symlink `path`, with its parent directories, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.abspath(target))  # noqa: PTH100 (must not resolve symlinks)
    return path


def build_temp_variables(temp_directory: Path, link_directory: Path) -> dict[str, str]:
    """Returns the TMPDIR and TorchInductor cache variables for a child process.

    A path that is not shell-safe is replaced by a symlink in `link_directory`. The TorchInductor
    cache defaults to TMPDIR and must outlive the child, so it stays at the parent's location.
    """
    directories = {"TMPDIR": temp_directory}
    with suppress(KeyError, OSError):  # getuser fails for a UID without a passwd entry
        default_cache = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        cache = Path(os.environ.get(INDUCTOR_CACHE_VARIABLE) or default_cache).absolute()
        cache.mkdir(parents=True, exist_ok=True)
        directories[INDUCTOR_CACHE_VARIABLE] = cache
    return {
        name: str(path if is_shell_safe(path) else create_symlink(link_directory / name, path))
        for name, path in directories.items()
    }


@contextmanager
def link_temp_directories() -> Iterator[dict[str, str]]:
    """Yields the variables that give a child a shell-safe TMPDIR, or {} if it already has one."""
    temp_directory = Path(tempfile.gettempdir())
    if is_shell_safe(temp_directory) or not SHARED_MEMORY_DIRECTORY.is_dir():
        yield {}
        return
    with tempfile.TemporaryDirectory(
        prefix="meanflow-", dir=SHARED_MEMORY_DIRECTORY
    ) as link_directory:
        yield build_temp_variables(temp_directory, Path(link_directory))
