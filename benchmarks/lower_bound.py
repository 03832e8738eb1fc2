"""Checks each export's estimated PSNR lower bound on held-out samples.

    python benchmarks/lower_bound.py [NAME ...]

Exports each model with default options and with `--precision int8`, which spends the margin above
40 dB. Exits with status 1 if a sample is below 40 dB, or more than 1 dB below the lower bound.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import meanflow_serve
from meanflow_serve.engines import EngineSetup, open_engine
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.exporter import build_fastest, get_candidate_groups
from meanflow_serve.export.fingerprint import compute_content_digest
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.validation_run import BuiltEngine
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import DEFAULT_MIN_PSNR, compute_rms_errors, rms_error_to_psnr
from meanflow_serve.system.devices import Devices
from support.artifact_cache import compute_cache_key, get_or_create_artifact
from support.models import CROP_MODELS, HEADLINE_MODEL, TRAINED_UNET, get_model_path
from support.report import describe_host, format_markdown_table

# Sample i uses seed i and class i % num_classes. The counts cover every crop of a photo model.
SAMPLE_COUNTS = {TRAINED_UNET: 5000, HEADLINE_MODEL: 32, **dict.fromkeys(CROP_MODELS, 42)}
TOLERANCE_DECIBELS = 1.0


def get_reference_images(generator: Generator, count: int) -> NDArray[np.uint8]:
    def write_images(path: Path) -> None:
        np.save(path, generator.images(np.arange(count) % generator.num_classes, range(count)))

    return np.load(
        get_or_create_artifact(
            f"references-{compute_cache_key(generator, generator.spec)}-{count}.npy", write_images
        )
    )


def measure_psnrs(
    generator: Generator, built_engine: BuiltEngine, count: int
) -> NDArray[np.float64]:
    candidate, shape = built_engine.candidate, generator.noise_shape
    setup = EngineSetup(candidate.precision, candidate.devices.primary_device, shape, (1,))
    engine = open_engine(candidate.engine, built_engine.directory, setup)
    class_id = np.arange(count)[:, None] % generator.num_classes
    images, _ = engine(make_noise(range(count), shape).numpy(), class_id)
    errors = compute_rms_errors(images, get_reference_images(generator, count))
    return np.array(list(map(rms_error_to_psnr, errors)))


def check_model(name: str) -> list[tuple[list[str], bool]]:
    """Returns a table row per precision, and whether all samples met both PSNR thresholds."""
    generator, count, rows = meanflow_serve.load(get_model_path(name)), SAMPLE_COUNTS[name], []
    with tempfile.TemporaryDirectory() as build_directory:
        builder = EngineBuilder(generator, Path(build_directory), ExportOptions(device="cpu"))
        digest = compute_content_digest(generator)
        for precision in ("auto", "int8"):  # both share the builder's reference images and traces
            builder.options = replace(builder.options, precision=precision)
            groups = get_candidate_groups(generator, digest, builder.options, Devices())
            built_engine, _ = build_fastest(builder, digest, groups)
            psnrs = measure_psnrs(generator, built_engine, count)
            lower_bound = built_engine.parity.psnr_lower_bound
            layer_precisions = str(built_engine.breakdown) or built_engine.precision
            export_label = f"{built_engine.candidate.engine}, {layer_precisions}"
            values = [
                f"{value:.1f}" for value in (built_engine.parity.min_psnr, lower_bound, psnrs.min())
            ]
            passed = psnrs.min() >= max(DEFAULT_MIN_PSNR, lower_bound - TOLERANCE_DECIBELS)
            rows.append(([name, f"{count:,}", precision, export_label, *values], passed))
            print(*rows[-1], file=sys.stderr, flush=True)
    return rows


def main() -> None:
    if unknown_names := set(sys.argv[1:]) - set(SAMPLE_COUNTS):
        sys.exit(f"Unknown model {min(unknown_names)!r}. Choose from: {', '.join(SAMPLE_COUNTS)}.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("meanflow_serve").setLevel(logging.INFO)
    results = [row for name in sys.argv[1:] or SAMPLE_COUNTS for row in check_model(name)]
    header = ["Model", "Samples", "`--precision`", "Export", "Min validation PSNR, dB"]
    header += ["Lower bound, dB", "Min held-out PSNR, dB"]
    print(f"{describe_host()}\n\n{format_markdown_table(header, (row for row, _ in results))}")
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()
