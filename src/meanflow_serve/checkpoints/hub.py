"""Resolves a local path, a short name or an hf:// URL to a checkpoint on disk."""

import re
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path, PurePosixPath

from meanflow_serve.checkpoints import shards
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.system.hub_timeouts import cap_hub_timeouts
from meanflow_serve.system.read_only import HUB_CACHE_HINT, is_unwritable_path_error

DEMO_CHECKPOINT = Path(__file__).parents[1] / "demo" / "fashion-mnist.pt"
FD_LOSS_URL_TEMPLATE = "hf://jjiaweiyang/FD-Loss/checkpoints/post-trained/{}_FD-SIM.pth"
ALPHAFLOW_URL_TEMPLATE = "hf://snap-research/alphaflow/alphaflow-{}-cfg.pt"
SHORT_NAMES = {
    **{
        f"imf-{size.lower()}2": f"hf://Lyy0725/iMF/iMF-{size}-2.pth"
        for size in ("B", "M", "L", "XL")
    },
    **{
        f"pmf-{size.lower()}{patch}": f"hf://Lyy0725/pMF/pMF-{size}-{patch}.pt"
        for patch in (16, 32)
        for size in "BLH"
    },
    "fd-imf-b2": FD_LOSS_URL_TEMPLATE.format("iMF-B"),
    "fd-imf-xl2": FD_LOSS_URL_TEMPLATE.format("iMF-XL"),
    "fd-pmf-b16": FD_LOSS_URL_TEMPLATE.format("pMF-B"),
    "fd-pmf-h16": FD_LOSS_URL_TEMPLATE.format("pMF-H"),
    "alphaflow-b2": ALPHAFLOW_URL_TEMPLATE.format("B-2"),
    "alphaflow-xl2": ALPHAFLOW_URL_TEMPLATE.format("XL-2"),
    "alphaflow-xl2-plus": ALPHAFLOW_URL_TEMPLATE.format("XL-2-plus"),
    "dmf-xl2-256": "hf://kyungmnlee/DMF/dmf_xl_2_256.pt",
    "dmf-xl2-512": "hf://kyungmnlee/DMF/dmf_xl_2_512.pt",
    "soflow-xl2": "hf://zlab-princeton/SoFlow/XL-2-cond/ckpts/1200000.pt",
}
DMF_SPLIT = 20  # the --split of both published DMF models, whose files may not record it


def _expand_short_name(source: str | PathLike[str]) -> str:
    """Returns the URL for a short name, and any other `source` unchanged.

    Case and separators are ignored, so the papers' spelling (iMF-B/2) also matches.
    """
    urls = {re.sub("[-_/]", "", short): url for short, url in SHORT_NAMES.items()}
    return urls.get(re.sub("[-_/]", "", fspath(source).lower()), fspath(source))


def add_known_overrides(source: str | PathLike[str], overrides: Overrides) -> Overrides:
    """Returns `overrides` plus the known settings that a published file does not record."""
    is_dmf = _expand_short_name(source).startswith("hf://kyungmnlee/DMF/dmf_xl_")
    if is_dmf and not Path(source).exists():
        return replace(overrides, split=overrides.split or DMF_SPLIT)
    return overrides


def fetch_checkpoint(source: str | PathLike[str]) -> Path:
    """Returns the checkpoint's local path, downloading it from the Hugging Face Hub if needed."""
    name, path = _expand_short_name(source), Path(source).expanduser()
    if path.exists():
        return path
    if not name.startswith("hf:"):
        hint = "" if path.suffix else f" The short names are {', '.join(SHORT_NAMES)}."
        raise MeanFlowError(f"{name} does not exist.{hint}")
    match = re.fullmatch(r"hf://?([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", name)
    if match is None:
        raise MeanFlowError(f"Invalid URL {name}. Expected hf://OWNER/REPOSITORY[@REVISION]/FILE.")
    repository, revision, file = match.groups()

    from huggingface_hub import errors, hf_hub_download

    cap_hub_timeouts()
    try:
        path = Path(hf_hub_download(repository, file, revision=revision))
        hub_path = PurePosixPath(file)
        for shard in shards.read_shard_names(path) if file.endswith(shards.INDEX_SUFFIX) else ():
            hf_hub_download(repository, str(hub_path.with_name(shard)), revision=revision)
        if hub_path.parent.name == "ckpts":  # SoFlow stores config.yaml next to ckpts/
            config_file = str(hub_path.parent.with_name("config.yaml"))
            with suppress(errors.EntryNotFoundError):  # the loader then requires --coefficients
                hf_hub_download(repository, config_file, revision=revision)
        return path
    except errors.LocalEntryNotFoundError as error:
        raise MeanFlowError(
            f"Cannot download {name}: Hugging Face is unreachable, and the file is not cached.\n"
            "Check the connection and HF_HUB_OFFLINE, or pass the path of a local copy."
        ) from error
    except Exception as error:  # huggingface_hub and its HTTP client share no base exception
        hint = f"\n{HUB_CACHE_HINT}" if is_unwritable_path_error(error) else ""
        raise MeanFlowError(
            f"Cannot download {name}: {summarize_error(error, 3):.300}{hint}"
        ) from error
