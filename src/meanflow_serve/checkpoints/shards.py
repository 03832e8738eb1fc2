"""Locates the files of a sharded checkpoint in the Hugging Face layout."""

import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from meanflow_serve.checkpoints.limits import check_limit
from meanflow_serve.errors import MeanFlowError

INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}
SHARD_PATTERN = re.compile(r"(.+)-[0-9]+-of-[0-9]+(\.\w+)")


class ShardIndex(BaseModel):
    weight_map: dict[str, str]  # tensor name -> shard file name


def read_shard_names(index_path: Path) -> list[str]:
    check_limit("bytes of metadata", index_path.stat().st_size)
    try:
        names = set(ShardIndex.model_validate_json(index_path.read_bytes()).weight_map.values())
    except ValidationError as error:
        raise MeanFlowError(f"{index_path} is not a shard index: it has no weight_map.") from error
    if invalid_names := [name for name in names if Path(name).name != name]:
        raise MeanFlowError(
            f"{index_path} lists {invalid_names[0]!r}. Shards must be in the same directory."
        )
    return sorted(names)


def resolve_shard_index(path: Path) -> Path:
    """Returns the index file if `path` is a shard that has one, and otherwise `path`."""
    match = SHARD_PATTERN.fullmatch(path.name)
    index_path = path.with_name(match[1] + match[2] + INDEX_SUFFIX) if match else path
    return index_path if index_path.exists() else path


def find_checkpoints(directory: Path) -> list[Path]:
    """Lists checkpoints in `directory` and its direct subdirectories, one path per shard set."""
    files = (path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in directory.glob(pattern))
    return sorted(
        {
            resolve_shard_index(path)
            for path in files
            if path.is_file()
            and (path.suffix in WEIGHT_SUFFIXES or path.name.endswith(INDEX_SUFFIX))
        }
    )
