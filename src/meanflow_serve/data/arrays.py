"""Reads arrays in IDX and npz files row by row, so memory use is independent of the file size."""

import gzip
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.errors import MeanFlowError, summarize_error

MAX_READ_BYTES = 2**29  # per read: one image, or an entire array such as the labels
MAX_IDX_BYTES = 2**33  # a gzipped IDX file is decompressed once to validate its length
MAX_NPY_HEADER_BYTES = 2**14  # NumPy rejects longer headers too
CORRUPT_FILE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,  # raised for an encrypted zip
    TokenError,
    zlib.error,
    zipfile.BadZipFile,
)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CORRUPT_FILE_ERRORS as error:
        file_format = "uint8 IDX" if "idx" in path.name.lower() else "npz"
        raise MeanFlowError(
            f"{path} is not a valid {file_format} file: {summarize_error(error)}"
        ) from error


@dataclass
class StoredArray:
    """An array on disk. Read rows in ascending order: a backward seek restarts decompression."""

    path: Path
    open_file: Callable[[], IO[bytes]]
    data_offset: int  # byte offset of the first element
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: str = "C"

    @cached_property
    def _file(self) -> IO[bytes]:
        return self.open_file()

    def _read(self, element_offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
        if self.dtype.hasobject:
            raise MeanFlowError(
                f"{self.path} contains Python objects. Save the array as numbers or strings."
            )
        if (byte_count := math.prod(shape) * self.dtype.itemsize) > MAX_READ_BYTES:
            raise MeanFlowError(
                f"{self.path} contains a {self.dtype} array of shape {list(shape)}, which exceeds "
                f"the limit of {MAX_READ_BYTES >> 20} MiB per read. Save a smaller array."
            )
        with _translate_read_errors(self.path):
            self._file.seek(self.data_offset + element_offset * self.dtype.itemsize)
            content = self._file.read(byte_count)
            return np.frombuffer(content, self.dtype).reshape(shape, order=self.order)  # type: ignore[call-overload]

    def read_row(self, index: int) -> NDArray[Any]:
        if self.order != "C":
            raise MeanFlowError(
                f"{self.path} is in Fortran order. Save np.ascontiguousarray(images) instead."
            )
        return self._read(index * math.prod(self.shape[1:]), self.shape[1:])

    def read_all(self) -> NDArray[Any]:
        return self._read(0, self.shape)


def open_idx(path: Path) -> StoredArray:
    """Opens an uncompressed or gzipped IDX file, the format of MNIST and Fashion-MNIST."""
    opener: Any = partial(gzip.open if path.suffix.lower() == ".gz" else open, path, "rb")
    with _translate_read_errors(path), opener() as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise ValueError("wrong magic number")
        shape = tuple(np.frombuffer(file.read(4 * magic[3]), ">u4", count=magic[3]).tolist())
        data_offset, byte_count = file.tell(), math.prod(shape)
        if byte_count > MAX_IDX_BYTES:
            raise MeanFlowError(
                f"{path} declares shape {list(shape)!s:.100}, which exceeds the limit of "
                f"{MAX_IDX_BYTES >> 30} GiB for an IDX file. Save the images as an npz file."
            )
        file.seek(data_offset + byte_count - 1)
        if len(file.read(2)) != 1:
            raise ValueError(f"the file length does not match shape {list(shape)}")
    return StoredArray(path, opener, data_offset, shape, np.dtype(np.uint8))


def open_npz(path: Path) -> dict[str, StoredArray]:
    """Opens the arrays of an npz file, and validates each header against the member's size."""
    with _translate_read_errors(path):
        archive = zipfile.ZipFile(path)
        return {
            member.filename[:-4]: _open_npy(path, archive, member)
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }


def _open_npy(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    # With other compression methods, zipfile may decompress unbounded data for a small read.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("unsupported compression method; use np.savez or np.savez_compressed")
    with archive.open(member) as file:
        header = io.BytesIO(file.read(MAX_NPY_HEADER_BYTES))
    npy = np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
    )
    shape, is_fortran_order, dtype = read_header(header)
    expected_bytes = math.prod(shape) * dtype.itemsize
    actual_bytes = member.file_size - header.tell()
    if min(shape, default=0) < 0 or (expected_bytes > actual_bytes and not dtype.hasobject):
        raise ValueError(
            f"{member.filename} declares shape {list(shape)}, but has {actual_bytes} bytes of data"
        )
    order = "F" if is_fortran_order else "C"
    return StoredArray(path, partial(archive.open, member), header.tell(), shape, dtype, order)
