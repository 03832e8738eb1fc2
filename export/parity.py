"""The parity check: compares each image of an engine with that of the float32 generator."""

import math
import statistics
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.engines import Engine
from meanflow_serve.errors import MeanFlowError, ParityError, summarize_error
from meanflow_serve.protocol.fidelity import (
    compute_rms_errors,
    iter_validation_batches,
    rms_error_to_psnr,
)

# The FLOPs for all seeded samples. A small model gets more, since its error varies the most.
SAMPLE_FLOPS_BUDGET = 2e12
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 8, 1024
MAX_SAMPLE_VALUES = 2**25  # the pixel values of all seeded samples, which an export stores
LOAD_CHECK_SAMPLE_COUNT = 16  # the seeded samples that are checked at every model load
MIN_ERROR_MARGIN = 10 ** (1.5 / 20)  # unseen seeds are assumed to be at least 1.5 dB worse
STANDARD_DEVIATION_COUNT = 6
# The factor by which an unseen seed may amplify rounding error more than the high-sensitivity
# inputs do. `benchmarks/rare_seeds.py` measures the required value.
SENSITIVITY_MARGIN = 8
# A high-sensitivity input gives a blend of two images, which can be outside the int8 calibration
# range. Its total error is therefore scaled by its relative sensitivity, up to this limit.
BLEND_MARGIN = 2.5
# The factor by which an unseen class's error may exceed the largest error of the class samples.
CLASS_MARGIN = 10 ** (3 / 20)
SENSITIVE_INPUTS_PREFIX = "turns"  # the stored npz key prefix of HighSensitivityInputs


class NonFiniteOutputError(ParityError):
    """An engine produced NaN or infinity for a validation sample."""


def space_evenly(count: int, stop: int) -> list[int]:
    """Returns `count` evenly spaced integers from 0 to `stop` - 1."""
    return [round(i * (stop - 1) / (count - 1)) for i in range(count)]


@dataclass(frozen=True)
class ParityResult:
    min_psnr: float  # over all validation samples, in dB
    psnr_lower_bound: float  # the estimated minimum over all seeds, in dB

    def __str__(self) -> str:
        return (
            f"the minimum PSNR against float32 is {self.min_psnr:.1f} dB, "
            f"and the lower bound for other seeds is {self.psnr_lower_bound:.1f}"
        )


def _estimate_max_error(errors: list[float]) -> float:
    """Estimates the maximum RMS error over all seeds from the seeded samples' `errors`."""
    max_error, median = max(errors), statistics.median(errors)
    tail_estimate = max_error + 2 * (max_error - median)
    gaussian_estimate = statistics.fmean(errors) + STANDARD_DEVIATION_COUNT * statistics.stdev(
        errors
    )
    return max(MIN_ERROR_MARGIN * max_error, tail_estimate, gaussian_estimate)


@dataclass(frozen=True)
class HighSensitivityInputs:
    """Unseeded noise at which the network's output changes rapidly from one image to another.

    The field names are keys in the stored validation samples.
    """

    class_id: NDArray[np.int64]
    noise: NDArray[np.float32]
    image: NDArray[np.uint8]
    direction: NDArray[np.float32]  # unit vectors along which the images change, [N, H * W * C]
    sharpness: NDArray[np.float32]  # relative sensitivity: local slope over mean slope, [N]

    def compute_directional_error(self, index: int, pixels: NDArray[np.uint8]) -> float:
        """Returns the component of the RMS error of `pixels` along `direction[index]`.

        Rounding in the network moves the image along that direction, and other errors barely do.
        This component can therefore take a margin that, on the total, would reject good engines.
        """
        error = (pixels.astype(np.float32) - self.image[index]).ravel()
        return abs(float((error * self.direction[index]).sum())) / math.sqrt(error.size)

    def estimate_max_error(self, index: int, pixels: NDArray[np.uint8]) -> float:
        """Estimates the maximum RMS error of any sensitive input from the engine's `pixels`."""
        margin = min(BLEND_MARGIN, max(MIN_ERROR_MARGIN, self.sharpness[index]))
        total_error = compute_rms_errors(pixels[None], self.image[[index]])[0]
        return math.hypot(
            margin * total_error, SENSITIVITY_MARGIN * self.compute_directional_error(index, pixels)
        )


@dataclass(frozen=True)
class ClassSamples:
    """Seeded inputs from the classes that are predicted to have the largest errors."""

    class_id: NDArray[np.int64]
    noise: NDArray[np.float32]
    image: NDArray[np.uint8]


@dataclass(frozen=True)
class ValidationSamples:
    """Seeded inputs with their float32 images, plus inputs selected for large errors.

    `class_id` and `seed` are [N], `noise` is [N,C,H,W], and `image` is [N,H,W,C].
    """

    class_id: NDArray[np.int64]
    seed: NDArray[np.int64]
    noise: NDArray[np.float32]
    image: NDArray[np.uint8]
    sensitive_inputs: HighSensitivityInputs
    class_samples: ClassSamples | None
    load_check_count: int = LOAD_CHECK_SAMPLE_COUNT  # the most that the smoke check may use

    def get_calibration_inputs(self, min_count: int = 0) -> tuple[list[int], list[int]]:
        """Returns class IDs and seeds for fp16 or int8 calibration, disjoint from `self.seed`."""
        count = max(min_count, min(64, len(self.seed) // 2))
        first_seed = int(self.seed.min()) - count
        return space_evenly(count, int(self.class_id.max()) + 1), list(
            range(first_seed, first_seed + count)
        )

    def evaluate_parity(
        self, engine: Engine, batch_sizes: Collection[int], max_batch: int, repeat_count: int = 1
    ) -> ParityResult:
        """Runs every sample through `engine`, with at least one batch of each of `batch_sizes`.

        Each batch runs `repeat_count` times.
        """

        def run_batches(
            batch_sizes: Collection[int],
            *groups: ValidationSamples | HighSensitivityInputs | ClassSamples,
        ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.uint8], NDArray[np.float64]]]:
            """Yields each batch's indices into the concatenated `groups`, pixels and errors."""
            noise, class_id, image = (
                np.concatenate([getattr(group, name) for group in groups])
                for name in ("noise", "class_id", "image")
            )
            for rows in iter_validation_batches(len(noise), batch_sizes, max_batch):
                for _ in range(repeat_count):
                    pixels, finite = engine(noise[rows], class_id[rows, None])
                    if not finite.all():
                        raise NonFiniteOutputError(
                            "the engine produced NaN or infinity, unlike the float32 reference."
                        )
                    yield rows, pixels, compute_rms_errors(pixels, image[rows])

        sensitive_inputs, seeded_count = self.sensitive_inputs, len(self.seed)
        seeded_errors: list[float] = []
        max_error, error_bound = 0.0, 0.0
        for rows, pixels, errors in run_batches(batch_sizes, self, sensitive_inputs):
            max_error, is_sensitive = max(max_error, errors.max()), rows >= seeded_count
            seeded_errors.extend(errors[~is_sensitive])
            for index, output in zip(
                rows[is_sensitive] - seeded_count, pixels[is_sensitive], strict=True
            ):
                error_bound = max(error_bound, sensitive_inputs.estimate_max_error(index, output))
        if self.class_samples:
            for _, _, errors in run_batches((), self.class_samples):
                max_error = max(max_error, errors.max())
                error_bound = max(error_bound, CLASS_MARGIN * errors.max())
        return ParityResult(
            rms_error_to_psnr(max_error),
            rms_error_to_psnr(max(error_bound, _estimate_max_error(seeded_errors))),
        )

    def save_load_check_samples(self, path: Path) -> None:
        """Saves a subset of the seeded samples, which the server checks at every model load."""
        rows = space_evenly(min(self.load_check_count, len(self.seed)), len(self.seed))
        np.savez(path, class_id=self.class_id[rows], seed=self.seed[rows], image=self.image[rows])

    def save(self, path: Path) -> None:
        """Saves all samples, for the full parity check on a different host type."""
        arrays: dict[str, Any] = {"class_id": self.class_id, "seed": self.seed, "image": self.image}
        arrays["load_check_count"] = self.load_check_count
        for prefix, group in (
            (SENSITIVE_INPUTS_PREFIX, self.sensitive_inputs),
            ("class_samples", self.class_samples),
        ):
            arrays |= {f"{prefix}.{name}": x for name, x in vars(group).items()} if group else {}
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path, noise_shape: tuple[int, int, int]) -> "ValidationSamples":
        from meanflow_serve.model.noise import make_noise

        def read_group(group_type: Any, prefix: str) -> Any:
            return group_type(*(arrays[f"{prefix}.{field.name}"] for field in fields(group_type)))

        try:
            with np.load(path) as arrays:
                seed = arrays["seed"]
                sensitive_inputs = read_group(HighSensitivityInputs, SENSITIVE_INPUTS_PREFIX)
                has_class_samples = "class_samples.image" in arrays
                class_samples = (
                    read_group(ClassSamples, "class_samples") if has_class_samples else None
                )
                noise = make_noise(seed.tolist(), noise_shape).numpy()
                return cls(
                    arrays["class_id"],
                    seed,
                    noise,
                    arrays["image"],
                    sensitive_inputs,
                    class_samples,
                    int(arrays.get("load_check_count", LOAD_CHECK_SAMPLE_COUNT)),
                )
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise MeanFlowError(f"cannot read {path.name}: {summarize_error(error)}") from error
