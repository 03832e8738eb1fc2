"""Content-addressed shard files that store the rows of the image cache.

A row's key is the hash of its source pixels. A shard is named by the hash of its keys and is
immutable, so concurrent runs can safely memory-map it. New rows are written to a new shard.
"""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.system.files import atomic_move, write_file
from meanflow_serve.system.row_file import RowFile, save_progress_periodically

SAVE_INTERVAL_SECONDS = 2
KEY_BYTES = 8
MAX_SHARDS = 100  # a run keeps one file descriptor open per shard

RowKeys = NDArray[np.uint64]
AppendRows = Callable[[Sequence[int], NDArray[Any]], None]  # (keys, one row per key)


def hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class ShardStore:
    """The shards in a directory. Each is a `NAME.rows` file, with its keys in `NAME.keys`.

    `writer_id` names the files of uncommitted rows. Hold its lock while writing or committing.
    """

    def __init__(self, directory: Path, row_bytes: int, writer_id: str) -> None:
        self.directory, self.row_bytes = directory, row_bytes
        self._pending_rows = RowFile(directory / f"{writer_id}.partial", row_bytes)
        self._pending_keys_path = directory / f"{writer_id}.progress"

    def _read_complete_shards(self) -> dict[str, RowKeys]:
        """Returns the keys of each shard by name, skipping truncated or partly deleted shards."""
        shards = {}
        for path in sorted(self.directory.glob("*.keys")):
            with suppress(FileNotFoundError):
                content, file_size = path.read_bytes(), path.with_suffix(".rows").stat().st_size
                row_count = len(content) // KEY_BYTES
                if hash_content(content) == path.stem and file_size == row_count * self.row_bytes:
                    shards[path.stem] = np.frombuffer(content, np.uint64)
        return shards

    def read_stored_keys(self) -> set[int]:
        return {key for keys in self._read_complete_shards().values() for key in keys.tolist()}

    def select_shards(self, keys: RowKeys) -> list[str]:
        """Returns the names of up to MAX_SHARDS shards that contain the most of `keys`."""
        shards = self._read_complete_shards()
        hit_counts = Counter({name: np.isin(shards[name], keys).sum() for name in shards})
        return [name for name, count in hit_counts.most_common(MAX_SHARDS) if count]

    def locate_rows(self, keys: RowKeys, shard_names: Sequence[str]) -> NDArray[np.int64]:
        """Returns [N,2] pairs of (index in `shard_names`, row), with -1 for a missing key."""
        locations = np.full((len(keys), 2), -1)
        for shard_index, name in enumerate(shard_names):
            shard_keys = np.fromfile(self.directory / f"{name}.keys", np.uint64)
            missing, order = np.flatnonzero(locations[:, 0] < 0), shard_keys.argsort()
            rows = order[np.searchsorted(shard_keys, keys[missing], sorter=order) % len(shard_keys)]
            is_hit = shard_keys[rows] == keys[missing]
            locations[missing[is_hit], 0], locations[missing[is_hit], 1] = shard_index, rows[is_hit]
        return locations

    @contextmanager
    def open_writer(self) -> Iterator[AppendRows]:
        """Yields a function that appends rows, and commits them as a shard when the block exits.

        Rows saved by an interrupted writer are committed first, so they are not recomputed.
        """
        self.commit_pending_rows()
        key_buffer = bytearray()

        def append_rows(keys: Sequence[int], values: NDArray[Any]) -> None:
            self._pending_rows.write_rows([(len(key_buffer) // KEY_BYTES, values)])
            key_buffer.extend(np.array(keys, np.uint64).tobytes())
            save_if_due()

        self._pending_rows.create_and_count_rows()
        with save_progress_periodically(
            self._pending_keys_path,
            lambda: bytes(key_buffer),
            self._pending_rows.flush,
            SAVE_INTERVAL_SECONDS,
        ) as save_if_due:
            yield append_rows
        self.commit_pending_rows()

    def commit_pending_rows(self) -> None:
        """Creates a shard from the rows that this writer has saved, if there are any."""
        row_file, progress_path = self._pending_rows, self._pending_keys_path
        if progress_path.exists() and (
            key_bytes := progress_path.read_bytes()[: KEY_BYTES * row_file.create_and_count_rows()]
        ):
            os.truncate(row_file.path, row_file.get_row_offset(len(key_bytes) // KEY_BYTES))
            shard_path = self.directory / hash_content(key_bytes)
            write_file(shard_path.with_suffix(".keys"), key_bytes)
            atomic_move(row_file.path, shard_path.with_suffix(".rows"))
        progress_path.unlink(missing_ok=True)
        row_file.path.unlink(missing_ok=True)


class ShardedRows:
    """A dataset's rows, memory-mapped from shards and indexed as one array [N, views, C, H, W]."""

    def __init__(
        self,
        paths: Sequence[Path],
        locations: NDArray[np.int64],
        row_shape: tuple[int, ...],
        dtype: str,
    ) -> None:
        self.shape, self._locations = (len(locations), *row_shape), locations
        arrays = (np.asarray(np.memmap(path, dtype, "r")) for path in paths)
        self._shards = [
            array.reshape(len(array) // math.prod(row_shape), *row_shape) for array in arrays
        ]

    def __getitem__(self, index: tuple[Sequence[int], Any]) -> NDArray[Any]:
        """Gathers `index` = (row indices, view), where view is a scalar or one index per row."""
        rows, views = np.broadcast_arrays(*index)
        return np.stack(
            [
                self._shards[shard][row, view]
                for (shard, row), view in zip(self._locations[rows], views, strict=True)
            ]
        )
