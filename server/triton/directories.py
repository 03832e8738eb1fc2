"""The two private directories of a Triton process.

Triton starts its workers with an unquoted shell command, their Python supports only ASCII paths,
and a Unix socket path is limited to 107 bytes. TMPDIR may violate all three constraints, so Triton
uses only paths under a small directory in /dev/shm, which holds its socket and symlinks.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from meanflow_serve.server.triton.cleanup import (
    create_private_directory,
    reserve_private_directories,
)
from meanflow_serve.system.host import SHARED_MEMORY_DIRECTORY
from meanflow_serve.system.temp_paths import create_symlink

SOCKET_PORT = 1  # Triton appends a port to every address, including a Unix socket path


@dataclass(frozen=True)
class TritonDirectories:
    link_directory: Path  # in /dev/shm; holds the socket and symlinks
    storage_directory: Path  # in TMPDIR; holds the staged models and backends

    @property
    def storage_link(self) -> Path:
        """The shell-safe symlink to `storage_directory`."""
        return self.link_directory / "files"

    @property
    def socket_path(self) -> Path:
        return self.link_directory / f"triton:{SOCKET_PORT}"

    @property
    def socket_address(self) -> str:
        """The socket as a gRPC target."""
        return f"unix:{self.socket_path}"

    @property
    def failed_updates_directory(self) -> Path:
        """Holds an empty marker file, named after the model, for each update that failed."""
        return self.link_directory / "failed"

    def create(self) -> None:
        """Creates the directories, or restores them after a temporary file cleaner has run."""
        create_private_directory(self.link_directory)
        create_private_directory(self.storage_directory)
        create_symlink(self.storage_link, self.storage_directory)


@contextmanager
def create_triton_directories() -> Iterator[TritonDirectories]:
    with reserve_private_directories(SHARED_MEMORY_DIRECTORY, Path(tempfile.gettempdir())) as paths:
        directories = TritonDirectories(*paths)
        directories.create()
        yield directories
