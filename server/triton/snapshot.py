"""Restores staged files that a temporary file cleaner has deleted while the server runs."""

import io
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from meanflow_serve.system.files import atomic_write

MAX_IN_MEMORY_BYTES = 2**20


class DirectorySnapshot:
    """A backup of directory contents. Large files are kept open, so it uses no extra disk space.

    The user's repository is not a valid backup, since it may since have changed or been deleted.
    """

    def __init__(self, directories: Iterable[Path]) -> None:
        paths = [path for directory in directories for path in (directory, *directory.rglob("*"))]
        self._directories = sorted(filter(Path.is_dir, paths))
        self._files = {path: _open_backup(path) for path in paths if path.is_file()}

    def is_intact(self) -> bool:
        return all(map(Path.exists, (*self._directories, *self._files)))

    def restore(self) -> None:
        for directory in self._directories:
            directory.mkdir(parents=True, exist_ok=True)
        for path, backup in self._files.items():
            if not path.exists():
                backup.seek(0)
                with atomic_write(path) as file:
                    shutil.copyfileobj(backup, file)
                backup.close()
                self._files[path] = _open_backup(path)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def _open_backup(path: Path) -> BinaryIO:
    is_small = path.stat().st_size <= MAX_IN_MEMORY_BYTES
    return io.BytesIO(path.read_bytes()) if is_small else path.open("rb")
