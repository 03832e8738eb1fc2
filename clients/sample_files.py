"""Writers for the two output formats of a sample run: ADM's npz, and a directory of PNG files.

Each writes rows in order to a work directory, and moves them to the output path when complete.
"""

import io
import json
import logging
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from meanflow_serve.clients.client import Batch
from meanflow_serve.clients.sample_plan import SAMPLE_FORMAT_VERSION, SampleRecord
from meanflow_serve.errors import MeanFlowError, check_format_version
from meanflow_serve.protocol.encoding import encode_image
from meanflow_serve.system.files import (
    SAMPLE_RECORD_FILE,
    SAMPLE_RECORD_FORMAT,
    atomic_move,
    flush_to_disk,
    write_file,
)
from meanflow_serve.system.row_file import RowFile

log = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"
DISK_BLOCK_BYTES = 4096  # the minimum disk usage of a file
MAX_READ_BYTES = 2**22
OUTPUT_CONFLICT_MESSAGE = "{} was created during the run. Move it and rerun the command."
NON_DIRECTORY_SUFFIXES = {".npy", ".png", ".jpg", ".jpeg", ".zip", ".pt", ".tar", ".gz", ".h5"}


def get_work_directory(output_path: Path, is_directory: bool) -> Path:
    """Returns the work directory of an unfinished run.

    An output directory contains its work directory, because it may be a mount point.
    """
    if is_directory:
        return output_path / PARTIAL_SUFFIX
    return output_path.with_name(output_path.name + PARTIAL_SUFFIX)


def read_record(path: Path) -> SampleRecord | None:
    """Returns the record of a finished run or a work directory, or None for any other `path`."""
    content = b""
    if (path / SAMPLE_RECORD_FILE).is_file():
        with (path / SAMPLE_RECORD_FILE).open("rb") as file:
            content = file.read(MAX_READ_BYTES)  # a longer file is not a sample record
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content = archive.comment
    with suppress(KeyError, TypeError, ValueError):
        if (fields := json.loads(content))["format"] == SAMPLE_RECORD_FORMAT:
            check_format_version(path, "sample", fields["format_version"], SAMPLE_FORMAT_VERSION)
            return SampleRecord.model_validate(fields)
    return None


def find_run_record(output_path: Path) -> SampleRecord | None:
    """Returns the record of the finished or unfinished run at `output_path`, if there is one."""
    if record := read_record(output_path):
        return record
    is_directory = select_writer_class(output_path) is PngDirectoryWriter
    return read_record(get_work_directory(output_path, is_directory))


def write_record(path: Path, record: SampleRecord) -> None:
    write_file(path, record.model_dump_json(indent=2))


def _is_unmodified_record(path: Path) -> bool:
    """Returns whether `path` is exactly as `write_record` wrote it, with no edits by the user."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_READ_BYTES:
        return False
    with suppress(ValueError):
        content = path.read_bytes()
        canonical_json = SampleRecord.model_validate_json(content).model_dump_json(indent=2)
        return canonical_json.encode() == content
    return False


def _build_npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


class NpzWriter:
    """Writes an npz file. Images go directly to their final zip offsets, which avoids a copy."""

    def __init__(self, output_path: Path, record: SampleRecord) -> None:
        self.output_path, self.record = output_path, record
        self.work_directory = get_work_directory(output_path, is_directory=False)
        shape = record.model["image_shape"]
        image_bytes = math.prod(shape)
        self.bytes_per_row = image_bytes + 8  # the image and its int64 label
        self._npy_header = _build_npy_header("|u1", (record.samples.count, *shape))
        member = self._zip_member = zipfile.ZipInfo("arr_0.npy")
        member.external_attr, member.CRC = 0o644 << 16, 0
        member.file_size = len(self._npy_header) + record.samples.count * image_bytes
        member.compress_size = member.file_size
        data_offset = len(member.FileHeader(zip64=True)) + len(self._npy_header)
        self._row_file = RowFile(self.work_directory / "images", image_bytes, data_offset)

    def output_exists(self) -> bool:
        return os.path.lexists(self.output_path)

    def resume(self, saved_row_count: int) -> int:
        """Returns how many of the first `saved_row_count` rows are still on disk."""
        return min(saved_row_count, self._row_file.create_and_count_rows())

    def write(self, row: int, batch: Batch) -> None:
        self._row_file.write_rows([(row, batch.images)])

    def flush(self) -> None:
        self._row_file.flush()

    def finish(self) -> None:
        """Writes the zip headers and the labels, and moves the file to `output_path`."""
        plan, member = self.record.samples, self._zip_member
        with self._row_file.path.open("r+b") as file:
            file.truncate(self._row_file.get_row_offset(plan.count))
            file.seek(self._row_file.get_row_offset(0))
            member.CRC, member.header_offset = zlib.crc32(self._npy_header), 0
            while block := file.read(MAX_READ_BYTES):
                member.CRC = zlib.crc32(block, member.CRC)
            file.seek(0)
            file.write(member.FileHeader(zip64=True) + self._npy_header)
            file.seek(0, os.SEEK_END)
            with zipfile.ZipFile(file, "w") as archive:
                archive.filelist.append(member)
                archive.comment = self.record.model_dump_json().encode()
                with archive.open("arr_1.npy", "w", force_zip64=True) as labels:
                    labels.write(_build_npy_header("<i8", (plan.count,)))
                    rows = plan.iterate_rows(self.record.model["num_classes"])
                    while chunk := [class_id for class_id, _ in islice(rows, 2**16)]:
                        labels.write(np.array(chunk, "<i8").tobytes())
        self.flush()
        if self.output_exists():
            raise MeanFlowError(OUTPUT_CONFLICT_MESSAGE.format(self.output_path))
        sidecar_path = self.output_path.with_name(self.output_path.name + ".json")
        if not os.path.lexists(sidecar_path) or _is_unmodified_record(sidecar_path):
            write_record(sidecar_path, self.record)
        else:
            log.info(
                "Not overwriting %s. The run's record is stored inside %s.",
                sidecar_path,
                self.output_path.name,
            )
        atomic_move(self._row_file.path, self.output_path, durable=False)


class PngDirectoryWriter:
    """Writes one PNG file per row to a directory. It has the same interface as NpzWriter."""

    def __init__(self, output_path: Path, record: SampleRecord) -> None:
        self.output_path, self.record = output_path, record
        self.work_directory = get_work_directory(output_path, is_directory=True)
        self.bytes_per_row = math.prod(record.model["image_shape"]) + DISK_BLOCK_BYTES
        self._unflushed_names: list[str] = []

    def output_exists(self) -> bool:
        if (self.output_path / SAMPLE_RECORD_FILE).exists() or self.output_path.is_file():
            return True
        is_in_progress = (self.work_directory / SAMPLE_RECORD_FILE).exists()
        names = (path.name for path in self.output_path.glob("*"))
        return not is_in_progress and any(not name.startswith(".") for name in names)

    def _format_file_name(self, row: int, class_id: int, seed: int) -> str:
        digit_count = max(6, len(str(self.record.samples.count - 1)))
        return f"{row:0{digit_count}d}_class{class_id}_seed{seed}.png"

    def _iterate_file_names(self) -> Iterator[str]:
        rows = self.record.samples.iterate_rows(self.record.model["num_classes"])
        return (self._format_file_name(row, *pair) for row, pair in enumerate(rows))

    def resume(self, saved_row_count: int) -> int:
        for row, name in enumerate(islice(self._iterate_file_names(), saved_row_count)):
            if not ((self.work_directory / name).exists() or (self.output_path / name).exists()):
                return row
        return saved_row_count

    def write(self, row: int, batch: Batch) -> None:
        for i, pixels in enumerate(batch.images):
            name = self._format_file_name(row + i, batch.class_id[i], batch.seed[i])
            (self.work_directory / name).write_bytes(encode_image(pixels, "png"))
            self._unflushed_names.append(name)

    def flush(self) -> None:
        while self._unflushed_names:
            flush_to_disk(self.work_directory / self._unflushed_names.pop())

    def finish(self) -> None:
        if os.path.lexists(record_path := self.output_path / SAMPLE_RECORD_FILE):
            raise MeanFlowError(OUTPUT_CONFLICT_MESSAGE.format(record_path))
        for name in self._iterate_file_names():
            if (path := self.work_directory / name).exists():
                atomic_move(path, self.output_path / name, durable=False)
        write_record(record_path, self.record)


SampleWriter = NpzWriter | PngDirectoryWriter


def select_writer_class(output_path: Path) -> type[SampleWriter]:
    if output_path.is_dir():
        return PngDirectoryWriter
    if output_path.suffix.lower() in NON_DIRECTORY_SUFFIXES:
        raise MeanFlowError(f"--out must be an .npz file or a directory, not {output_path.name}.")
    return NpzWriter if output_path.suffix.lower() == ".npz" else PngDirectoryWriter
