"""Tests whether the parity check generalizes to held-out seeds, at a large model's sample count.

Trains a small latent model on four images per class, so that its output changes sharply between
modes. Exports it with the full parity check, and with the seeded validation samples only. Both
exports then run held-out seeds, most sensitive first, so the running minimum converges early.
"""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from PIL import Image
from skimage import data
from torch import Tensor

import meanflow_serve
from meanflow_serve.engines import Engine, EngineSetup, open_engine
from meanflow_serve.export import sensitivity_search
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.exporter import build_fastest
from meanflow_serve.export.options import ExportOptions, group_candidates, list_candidates
from meanflow_serve.export.parity import HighSensitivityInputs, ValidationSamples
from meanflow_serve.export.sample_generation import generate_validation_samples
from meanflow_serve.export.workload import Workload
from meanflow_serve.model.generator import Generator, to_pixels
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import DEFAULT_MIN_PSNR, compute_rms_errors, rms_error_to_psnr
from meanflow_serve.protocol.spec import SD_VAE
from meanflow_serve.system.devices import Devices
from meanflow_serve.system.files import ensure_cache_directory
from meanflow_serve.training.run import train
from meanflow_serve.training.run_directory import EMA_FILE
from support.report import describe_host

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")
IMAGE_SIZE = 64
TRAINING_OPTIONS = {"model": "T/2", "vae": SD_VAE, "size": IMAGE_SIZE, "batch_size": 48}
SCHEDULE = {"steps": 4000, "cooldown": 1000}
B2_FLOPS = 500 * 10**9  # per 256x256 image of a B/2; determines the validation sample count
B2_PARAMETER_COUNT = 180 * 10**6  # including the decoder; determines the candidate engines
B2_MAX_BATCH = 2
SEEDS_PER_REPORT = 100


def train_model(directory: Path) -> Path:
    """Trains on four corner crops per photograph, unless `directory` has the finished run."""
    for name in PHOTOS:
        photo = Image.fromarray(getattr(data, name)())
        (class_directory := directory / "pictures" / name).mkdir(parents=True, exist_ok=True)
        crop_size = min(photo.size) * 2 // 3
        corners = [
            (x, y) for x in (0, photo.width - crop_size) for y in (0, photo.height - crop_size)
        ]
        for i, (x, y) in enumerate(corners):
            photo.resize((IMAGE_SIZE, IMAGE_SIZE), box=(x, y, x + crop_size, y + crop_size)).save(
                class_directory / f"{i}.png"
            )
    train(directory / "pictures", directory / "run", TRAINING_OPTIONS | SCHEDULE)
    return directory / "run" / EMA_FILE


class HeldOutSeeds:
    """Seeds 0 to `count` - 1 with round-robin classes, ranked by the network's bfloat16 error."""

    def __init__(self, generator: Generator, count: int) -> None:
        self.generator = generator
        self.noise = make_noise(range(count), generator.noise_shape)
        self.class_id = torch.arange(count) % generator.num_classes
        self.latents = generator.sample(self.noise, self.class_id)
        self.bfloat16_latents = sample_in_bfloat16(generator, self.noise, self.class_id)
        self.network_errors = (self.bfloat16_latents - self.latents).square().mean((1, 2, 3)).sqrt()
        self.seeds_by_error: list[int] = self.network_errors.argsort(descending=True).tolist()

    def generate_reference(self, seeds: list[int]) -> NDArray[np.uint8]:
        return self.generator.images(self.class_id[seeds], seeds)

    def generate_with_engine(self, seeds: list[int], engine: Engine) -> NDArray[np.uint8]:
        return engine(self.noise[seeds].numpy(), self.class_id[seeds, None].numpy())[0]


def compute_psnrs(images: NDArray[np.uint8], reference: NDArray[np.uint8]) -> list[float]:
    return list(map(rms_error_to_psnr, compute_rms_errors(images, reference)))


@torch.autocast("cpu", torch.bfloat16)
def sample_in_bfloat16(generator: Generator, noise: Tensor, class_id: Tensor) -> Tensor:
    return generator.sample(noise, class_id)


@torch.no_grad()
def compare_network_and_decoder_errors(held_out: HeldOutSeeds, count: int = 20) -> None:
    """Prints the PSNR with only the network or only the decoder in bfloat16, by seed group."""
    generator, middle = held_out.generator, len(held_out.seeds_by_error) // 2
    print("| Seeds | In bfloat16 | Median PSNR, dB | Min PSNR, dB |")
    for label, offset in (("Most sensitive", 0), ("Typical", middle)):
        seeds = held_out.seeds_by_error[offset : offset + count]
        reference = held_out.generate_reference(seeds)
        for component, latents in (
            ("network", held_out.bfloat16_latents),
            ("decoder", held_out.latents),
        ):
            with torch.autocast("cpu", torch.bfloat16, enabled=component == "decoder"):
                images = generator.decoder(latents[seeds]).float()
            psnrs = compute_psnrs(to_pixels(images, generator.spec.rounding).numpy(), reference)
            print(
                f"| {label} | {component} | {np.median(psnrs):.1f} | {min(psnrs):.1f} |", flush=True
            )


def measure_margin(held_out: HeldOutSeeds, search_count: int) -> None:
    """Prints the ratio of the maximum held-out error to the error that a sensitivity search finds.

    Each of the `search_count` searches starts from different seeds.
    """
    generator, required_margins = held_out.generator, []
    search_class_ids = torch.arange(sensitivity_search.INTERVAL_COUNT) % generator.num_classes
    for i in range(search_count):
        with patch.object(
            sensitivity_search,
            "FIRST_SEED",
            sensitivity_search.FIRST_SEED + 2 * sensitivity_search.INTERVAL_COUNT * i,
        ):
            class_id, noise, endpoint_latents, _ = sensitivity_search.find_steepest_intervals(
                generator, search_class_ids
            )
        direction = torch.nn.functional.normalize(
            (endpoint_latents[1] - endpoint_latents[0]).flatten(1)
        )
        errors = (
            torch.stack(
                [
                    sample_in_bfloat16(generator, endpoint_noise, class_id)
                    for endpoint_noise in noise
                ]
            )
            - endpoint_latents
        )
        projected_errors = (errors.flatten(2) * direction).sum(2)
        detected_error = projected_errors.abs().max() / direction.shape[1] ** 0.5
        required_margins.append(float(held_out.network_errors.max() / detected_error))
    median, maximum = np.median(required_margins), max(required_margins)
    print(
        f"Required SENSITIVITY_MARGIN over {search_count} searches: "
        f"median {median:.1f}, maximum {maximum:.1f}."
    )


def build_engine(builder: EngineBuilder, samples: ValidationSamples) -> tuple[str, Engine]:
    """Returns the name and instance of the engine selected by a parity check on `samples`."""
    builder.validation_samples = samples
    all_candidates = list_candidates(builder.options, Devices(), B2_PARAMETER_COUNT)
    built_engine, _ = build_fastest(
        builder, "", group_candidates(all_candidates, builder.options, B2_PARAMETER_COUNT)
    )
    setup = EngineSetup(
        built_engine.candidate.precision, "cpu", builder.generator.noise_shape, (1,)
    )
    name = " with ".join(filter(None, [str(built_engine.candidate), str(built_engine.breakdown)]))
    return name, open_engine(built_engine.candidate.engine, built_engine.directory, setup)


def main(
    checkpoint: Path | None = None,
    count: int = 5000,
    searches: int = 100,
    engine: str = "auto",
    precision: str = "auto",
) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("meanflow_serve").setLevel(logging.INFO)
    generator = meanflow_serve.load(checkpoint or train_model(ensure_cache_directory("rare-seeds")))
    held_out = HeldOutSeeds(generator, count)
    print(describe_host())
    compare_network_and_decoder_errors(held_out)
    measure_margin(held_out, searches)

    samples = generate_validation_samples(generator, Workload(B2_FLOPS, 1, 1))
    no_sensitive_inputs = HighSensitivityInputs(
        *(values[:0] for values in vars(samples.sensitive_inputs).values())
    )
    seeded_only = replace(samples, sensitive_inputs=no_sensitive_inputs, class_samples=None)
    sample_sets = {"Seeded samples only": seeded_only, "Full parity check": samples}
    options = ExportOptions(engine=engine, precision=precision, max_batch=B2_MAX_BATCH)
    with tempfile.TemporaryDirectory() as build_directory:
        builder, engines = EngineBuilder(generator, Path(build_directory), options), {}
        for label, sample_set in sample_sets.items():
            name, engines[label] = build_engine(builder, sample_set)
            parity = samples.evaluate_parity(engines[label], (1,), B2_MAX_BATCH)
            print(f"{label}: {name}. Full parity check: {parity}.", flush=True)
        psnrs: dict[str, list[float]] = {label: [] for label in sample_sets}
        for offset in range(0, count, SEEDS_PER_REPORT):
            seeds = held_out.seeds_by_error[offset : offset + SEEDS_PER_REPORT]
            reference = held_out.generate_reference(seeds)
            for label, values in psnrs.items():
                values += compute_psnrs(
                    held_out.generate_with_engine(seeds, engines[label]), reference
                )
                failure_count = sum(value < DEFAULT_MIN_PSNR for value in values)
                print(
                    f"{label}: {failure_count} of {len(values)} seeds are below "
                    f"{DEFAULT_MIN_PSNR:g} dB. Minimum {min(values):.1f} dB, "
                    f"median {np.median(values):.1f} dB.",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
