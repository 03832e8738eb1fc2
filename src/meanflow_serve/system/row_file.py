"""Files of fixed-size rows, and progress files from which an interrupted job resumes."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from meanflow_serve.system.files import flush_to_disk, write_file


class RowFile:
    """A file of fixed-size rows after a header. The rows may be written in any order."""

    def __init__(self, path: Path, row_bytes: int, header_bytes: int = 0) -> None:
        self.path, self.row_bytes, self.header_bytes = path, row_bytes, header_bytes

    def get_row_offset(self, row_index: int) -> int:
        return self.header_bytes + row_index * self.row_bytes

    def create_and_count_rows(self) -> int:
        """Creates the file if it is missing, and returns its number of complete rows."""
        self.path.touch()
        return max(0, (self.path.stat().st_size - self.header_bytes) // self.row_bytes)

    def write_rows(self, chunks: Iterable[tuple[int, NDArray[Any]]]) -> None:
        """Writes each (first row index, values of one or more consecutive rows) in `chunks`."""
        with self.path.open("r+b") as file:
            for row_index, values in chunks:
                file.seek(self.get_row_offset(row_index))
                file.write(values.tobytes())

    def flush(self) -> None:
        flush_to_disk(self.path)


@contextmanager
def save_progress_periodically(
    path: Path,
    serialize_progress: Callable[[], str | bytes],
    flush: Callable[[], None],
    interval_seconds: float,
) -> Iterator[Callable[[], None]]:
    """Writes `serialize_progress()` to `path` on entry, on exit, and every `interval_seconds`.

    Yields a function to call after each write, which saves if the interval has elapsed. `flush`
    runs before each save, so the saved progress never includes a row that is not on disk.
    """
    last_save_time = 0.0

    def save() -> None:
        nonlocal last_save_time
        flush()
        write_file(path, serialize_progress())
        last_save_time = time.monotonic()

    def save_if_due() -> None:
        if time.monotonic() > last_save_time + interval_seconds:
            save()

    save()
    try:
        yield save_if_due
    finally:
        save()
