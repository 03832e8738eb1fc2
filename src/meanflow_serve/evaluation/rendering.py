"""In-process image generation for sweeps, with the eager generator or an exported engine."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.engines import open_engine
from meanflow_serve.errors import NonFiniteImageError
from meanflow_serve.export.cache import get_cached_export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import MAX_PSNR
from meanflow_serve.system import cache_entries

# Estimated export time: that of this many float32 images, plus a fixed overhead. A GPU export has
# the larger overhead, since most of it is compilation on the CPU.
EXPORT_COST_IMAGE_COUNT = 60
CPU_EXPORT_OVERHEAD_SECONDS, GPU_EXPORT_OVERHEAD_SECONDS = 60, 200
TIMING_BATCH_ELEMENTS = 2**16  # approximate pixel values in the batch that times the generator
EAGER_BATCH_ELEMENTS = 2**22  # approximate pixel values per batch of the eager generator


@dataclass(frozen=True)
class Renderer:
    """A function from class IDs and seeds to images, with its batch size and engine metadata."""

    generate_images: Callable[[Sequence[int], Sequence[int]], NDArray[np.uint8]]
    batch_size: int
    metadata: dict[str, Any]  # the engine, precision, psnr and fingerprint, as `/info` names them


def _compute_batch_size(element_count: int, generator: Generator) -> int:
    return max(1, min(256, element_count // int(np.prod(generator.image_shape))))


def is_export_faster(generator: Generator, count: int) -> bool:
    """Estimates whether generating `count` images eagerly would take longer than an export."""
    if count <= EXPORT_COST_IMAGE_COUNT:
        return False
    batch_size = _compute_batch_size(TIMING_BATCH_ELEMENTS, generator)
    is_cpu = generator.device.type == "cpu"
    if not is_cpu:
        generator.images([0] * batch_size, range(batch_size))  # warm-up: loads the CUDA libraries
    start = time.perf_counter()
    generator.images([0] * batch_size, range(batch_size))
    eager_seconds = (time.perf_counter() - start) / batch_size * (count - EXPORT_COST_IMAGE_COUNT)
    return eager_seconds > (CPU_EXPORT_OVERHEAD_SECONDS if is_cpu else GPU_EXPORT_OVERHEAD_SECONDS)


def create_eager_renderer(generator: Generator) -> Renderer:
    metadata = {"engine": "eager", "precision": "fp32", "psnr": MAX_PSNR, "fingerprint": None}
    batch_size = min(_compute_batch_size(EAGER_BATCH_ELEMENTS, generator), 64)
    return Renderer(generator.images, batch_size, metadata)


def create_engine_renderer(
    generator: Generator, options: ExportOptions, source: str | None, stack: ExitStack
) -> Renderer:
    """Loads the export that `meanflow sample` would serve, and locks its cache entry in `stack`."""
    with cache_entries.retain_locks():
        model, devices = get_cached_export(generator, options, source=source)
        stack.enter_context(cache_entries.lock_entry(model.ensemble_directory))
    info = model.manifest.info
    setup = model.manifest.to_engine_setup(devices.primary_device)
    engine = open_engine(info.engine, model.engine_directory / "1", setup)

    def generate_images(class_id: Sequence[int], seed: Sequence[int]) -> NDArray[np.uint8]:
        noise = make_noise(seed, info.noise_shape).numpy()
        pixels, is_finite = engine(noise, np.array(class_id)[:, None])
        if not is_finite.all():
            row = int(is_finite.argmin())
            raise NonFiniteImageError(
                f"{info.engine} {info.precision} produced NaN or infinity for class "
                f"{class_id[row]}, seed {seed[row]}. Try --precision fp32."
            )
        return pixels

    metadata = info.model_dump(include={"engine", "precision", "psnr", "fingerprint"})
    return Renderer(generate_images, info.max_batch, metadata)
