"""The benchmark models by name. Each is built on first use and cached."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from support.artifact_cache import get_or_create_artifact

PIXELS_PER_PHOTO_SET = 32 * 256**2  # 32 images at 256x256, or 8 at 512x512


@dataclass(frozen=True)
class BenchmarkModel:
    caption: str  # describes the weights in reports
    write: Callable[[Path], None] | None  # None for the trained U-Net, which a script loads


def _write_photo_checkpoint(
    model_size: str,
    image_size: int,
    photo_set: str,
    path: Path,
    crop_count: int = 0,
    depth: int | None = None,
) -> None:
    from support.photo_checkpoint import encode_latents, make_crops, make_photo_checkpoint

    def write_latents(latents_path: Path) -> None:
        torch.save(
            encode_latents(
                make_crops(
                    photo_set, image_size, crop_count or PIXELS_PER_PHOTO_SET // image_size**2
                )
            ),
            latents_path,
        )

    latents = torch.load(
        get_or_create_artifact(f"latents-{photo_set}-{image_size}.pt", write_latents)
    )
    make_photo_checkpoint(model_size, latents, depth).save(path)


def _write_published_checkpoint(case: str, path: Path) -> None:
    """Writes synthetic weights in the published checkpoint layout of conformance test `case`."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    import conformance_cases

    manifest = conformance_cases.read_manifest(case)
    manifest["layout"].pop("optimizer", None)
    conformance_cases.write_checkpoint(manifest, path.parent).rename(path)


PHOTO_MODELS = {"photo-b2": ("B/2", 256), "photo-b2-512": ("B/2", 512), "photo-l2": ("L/2", 256)}
MODELS = {
    name + suffix: BenchmarkModel(
        f"constructed to output the {photo_set} photographs",
        partial(_write_photo_checkpoint, model_size, image_size, photo_set),
    )
    for suffix, photo_set in {"": "held-out", "-tuning": "tuning"}.items()
    for name, (model_size, image_size) in PHOTO_MODELS.items()
} | {
    f"synthetic-{name}": BenchmarkModel(
        "with synthetic weights", partial(_write_published_checkpoint, case)
    )
    for name, case in {"pmf-b16": "pmf-b16", "unet": "cifar-unet"}.items()
}
CROP_MODELS = {
    f"crops-{photo_set}": BenchmarkModel(
        f"constructed to output 42 crops of {photo_set}",
        partial(_write_photo_checkpoint, "B/2", 128, photo_set, crop_count=42, depth=4),
    )
    for photo_set in ("textures", "objects", "graphics", "mixed")
}
HEADLINE_MODEL, TRAINED_UNET = "photo-b2", "trained-unet"
MODELS |= CROP_MODELS | {TRAINED_UNET: BenchmarkModel("with trained weights", None)}


def get_model_path(name: str) -> Path:
    """Returns the MODEL argument for `name`, and builds the checkpoint if it is not cached."""
    if (write := MODELS[name].write) is None:
        return Path(__file__).absolute().with_name("trained_unet.py:load_generator")
    return get_or_create_artifact(f"{name}.pt", write)
