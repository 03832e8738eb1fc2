"""Opens a checkpoint in any supported format without executing code from it."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file

from meanflow_serve.checkpoints import shards
from meanflow_serve.checkpoints.limits import CheckpointTooLargeError, check_limit
from meanflow_serve.checkpoints.orbax import find_latest_orbax, read_orbax
from meanflow_serve.checkpoints.pickles import UnsafeCallError, load_pytorch
from meanflow_serve.errors import MeanFlowError, summarize_error

ZIP_MAGIC = b"PK\x03\x04"  # PyTorch files are zip archives since version 1.6
LEGACY_PYTORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")  # in the header of older files
# Zip bomb protection: weights barely compress, so the uncompressed size is limited to
# max(MAX_COMPRESSION_RATIO * file size, MIN_EXTRACTION_LIMIT_BYTES).
MAX_COMPRESSION_RATIO, MIN_EXTRACTION_LIMIT_BYTES = 100, 2**26


@contextmanager
def open_checkpoint(path: Path) -> Iterator[object]:
    """Yields the deserialized checkpoint. Orbax tensors are callables, valid inside the block."""
    if path.is_dir():
        yield _read_directory(path, path)
    elif (members := _list_zip_members(path)) and not any(map(_is_pytorch_pickle, members)):
        with tempfile.TemporaryDirectory(prefix="meanflow-") as directory:
            _extract_zip(path, directory)
            yield _read_directory(Path(directory), path)
    else:
        yield _read_file_or_shards(path)


def _list_zip_members(path: Path) -> list[zipfile.ZipInfo]:
    """Returns the members of a zip file after checking its size limits, or [] for other files."""
    with path.open("rb") as file:
        if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            return []
        try:
            members = zipfile.ZipFile(file).infolist()
        except zipfile.BadZipFile as error:
            raise _create_corrupt_file_error(path, error) from error
    check_limit("entries", len(members))
    pickle_bytes = sum(member.file_size for member in members if _is_pytorch_pickle(member))
    check_limit("bytes of metadata", pickle_bytes)
    total_bytes = sum(member.file_size for member in members)
    if total_bytes > max(MIN_EXTRACTION_LIMIT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise CheckpointTooLargeError(
            f"it decompresses to {total_bytes:,} bytes, "
            f"and the limit is {MAX_COMPRESSION_RATIO} times its size."
        )
    return members


def _is_pytorch_pickle(member: zipfile.ZipInfo) -> bool:
    """Returns whether `member` is the pickle that identifies a zip as a PyTorch file."""
    return member.filename.endswith("/data.pkl")


def _extract_zip(path: Path, directory: str) -> None:
    with zipfile.ZipFile(path) as archive:
        total_bytes = sum(member.file_size for member in archive.infolist())
        if total_bytes > shutil.disk_usage(directory).free:
            raise MeanFlowError(
                f"Not enough disk space in {Path(directory).parent} to extract {path}. "
                "Set TMPDIR to a larger disk, or extract the archive manually."
            )
        try:
            archive.extractall(directory)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise _create_corrupt_file_error(path, error) from error


def _read_directory(directory: Path, source: Path) -> object:
    """Reads the single checkpoint in `directory`. `source` is the path shown in errors."""
    if distcp := next(
        (p for depth in ("", "*/") for p in directory.glob(f"{depth}*.distcp")), None
    ):
        raise _create_distributed_error(source / distcp.parent.relative_to(directory))
    if orbax_directory := find_latest_orbax(directory, source):
        return read_orbax(orbax_directory, source)
    paths = shards.find_checkpoints(directory)
    # Ignore the vae/ subdirectory of a diffusers pipeline.
    paths = [path for path in paths if path.parent != directory / "vae"] or paths
    if len(paths) == 1:
        return _read_file_or_shards(paths[0])
    if not paths:
        raise MeanFlowError(
            f"{source} contains no exported model, training run or checkpoint. "
            "Pass the path of the checkpoint file."
        )
    names = ", ".join(str(path.relative_to(directory)) for path in paths[:5])
    raise MeanFlowError(
        f"{source} contains {len(paths)} checkpoints, such as {names}. Specify one."
    )


def _read_file_or_shards(path: Path) -> object:
    """Reads a single file, or every shard if `path` is a shard or a shard index."""
    if path.suffix == ".distcp" or path.name == ".metadata":
        raise _create_distributed_error(path.parent)
    index = shards.resolve_shard_index(path)
    if not index.name.endswith(shards.INDEX_SUFFIX):
        if shards.SHARD_PATTERN.fullmatch(path.name) and not path.stem.endswith("01-of-00001"):
            raise MeanFlowError(
                f"{path} is one shard of a checkpoint. "
                f"Put the other shards and the {shards.INDEX_SUFFIX} file in the same directory."
            )
        return read_checkpoint_file(path)
    tensors: dict[str, object] = {}
    for name in shards.read_shard_names(index):
        if not index.with_name(name).is_file():
            raise MeanFlowError(f"{index} lists the shard {name}, which is missing.")
        shard = read_checkpoint_file(index.with_name(name))
        if not isinstance(shard, Mapping) or tensors.keys() & shard.keys():
            raise MeanFlowError(
                f"The shard {name} of {index} is not a state dict, or repeats another shard's keys."
            )
        tensors.update(shard)
    return tensors


def read_checkpoint_file(path: Path) -> object:
    """Memory-maps a PyTorch or safetensors file, so that unused tensors are never read."""
    with path.open("rb") as file:
        header = file.read(64)
    members = _list_zip_members(path)
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise MeanFlowError(f"{path} is a TorchScript program. Save the model's state dict.")
    # With mmap=True, torch.load would interpret a compressed member's bytes as tensor data.
    can_mmap = {member.compress_type for member in members} == {zipfile.ZIP_STORED}
    try:
        if members or LEGACY_PYTORCH_MAGIC in header:
            return load_pytorch(path, can_mmap)
        if header[8:9] == b"{":  # safetensors has a JSON header after an 8-byte length
            return load_file(path)
    except UnsafeCallError as error:
        raise MeanFlowError(
            f"{path} is not a weights-only checkpoint: it calls {error}, which could run "
            "code. Save only its state dict."
        ) from error
    except Exception as error:  # a corrupt pickle can raise any exception type
        raise _create_corrupt_file_error(path, error) from error

    if header.startswith(b"version https://git-lfs"):
        reason = "it is a Git LFS pointer. Run `git lfs pull`, or download the file itself"
    elif header.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        reason = "it is an HTML page. Download the file that the page links to"
    else:
        reason = (
            "it is not a PyTorch, safetensors or zipped Orbax file" if header else "it is empty"
        )
    raise MeanFlowError(f"{path} is not a checkpoint: {reason}.")


def _create_distributed_error(directory: Path) -> MeanFlowError:
    return MeanFlowError(
        f"{directory} is a distributed checkpoint. Merge it into one file, and pass that file:\n"
        f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch '{directory}' merged.pt"
    )


def _create_corrupt_file_error(path: Path, error: Exception) -> MeanFlowError:
    return MeanFlowError(
        f"{path} is truncated or corrupt. Copy or download it again.\n"
        f"Cause: {summarize_error(error):.200}"
    )
