"""Hashes the files that a generator is loaded from, without loading them or importing PyTorch."""

from pathlib import Path

from meanflow_serve.checkpoints import shards
from meanflow_serve.checkpoints.hub import DEMO_CHECKPOINT, fetch_checkpoint
from meanflow_serve.system.files import RUN_CHECKPOINT_FILE, hash_file
from meanflow_serve.system.hub_timeouts import cap_hub_timeouts


def identify_checkpoint(source: str | None) -> object:
    """Returns a value that changes with a checkpoint file and its settings file.

    Returns None for a script, shards or a directory of weights, whose files only loading finds.
    """
    if source and ".py:" in f"{source}:":
        return None
    path = DEMO_CHECKPOINT if source is None else fetch_checkpoint(source).absolute()
    path = path / RUN_CHECKPOINT_FILE if path.is_dir() else path
    is_sharded = shards.SHARD_PATTERN.fullmatch(path.name) or path.match(f"*{shards.INDEX_SUFFIX}")
    if is_sharded or not path.is_file():
        return None
    files = path, path.parent.parent / "config.yaml"  # SoFlow's settings
    return [(str(file), hash_file(file)) for file in files if file.is_file()]


def identify_vae(source: str) -> str | None:
    """Returns the hashes of a VAE directory or the hub's current revision, or None on failure."""
    if (directory := Path(source)).is_dir():
        files = sorted(filter(Path.is_file, directory.iterdir()))
        return repr([(file.name, hash_file(file)) for file in files])
    from huggingface_hub import hf_hub_download

    cap_hub_timeouts()
    try:
        return Path(hf_hub_download(source, "config.json")).parent.name
    except Exception:  # huggingface_hub has no common exception class; loading reports the cause
        return None
