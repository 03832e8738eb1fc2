"""Feature means and covariances, their file format, and the Fréchet distance."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from meanflow_serve.data.arrays import StoredArray
from meanflow_serve.data.image_io import SIZE_LIMIT_MESSAGE, exceeds_size_limit
from meanflow_serve.errors import MeanFlowError, check_format_version, summarize_error
from meanflow_serve.system.files import atomic_write

STATISTICS_FORMAT_VERSION = 1
RECORD_KEY = "meanflow_record"
# ADM and JiT use the first pair of array names. MeanFlow, iMF and pMF use the second.
STATISTICS_KEY_PAIRS = (("mu", "sigma"), ("ref_mu", "ref_sigma"))
MAX_FEATURE_DIMENSION = 4096  # the cost of the distance is cubic in the dimension
MAX_RECORD_BYTES = 2**22
INVALID_STATISTICS_MESSAGE = "mu and sigma in {} are not a mean and a covariance."

PositiveInt = Annotated[int, Field(ge=1)]


class _StatisticsRecord(BaseModel, strict=True):
    """Validates the fields of a stored record that the metrics depend on."""

    extractor: str | None = None
    count: int = 0
    size: tuple[PositiveInt, PositiveInt] = (1, 1)
    model: dict[str, Any] = {}


@dataclass(frozen=True)
class FeatureStatistics:
    """The mean `mu` [D] and covariance `sigma` [D,D] of an image set's features."""

    mu: NDArray[np.float64]
    sigma: NDArray[np.float64]
    # Metadata, where known: the extractor, the image count and size, and the sample run.
    record: dict[str, Any] = field(default_factory=dict)
    # Inputs of the secondary metrics, which `save` omits: the features [N,D], and the weights that
    # map Inception features to logits.
    features: NDArray[np.float32] | None = None
    classifier: NDArray[np.float32] | None = None

    @classmethod
    def from_batches(cls, batches: Iterable[NDArray[Any]], **record: Any) -> "FeatureStatistics":
        """Computes the statistics of feature batches [N,D] in a single pass."""
        count = 0
        for batch in batches:
            x = batch.astype(np.float64)
            if not count:
                center = x.mean(axis=0)  # shifting by this avoids catastrophic cancellation
                sums, gram_matrix = np.zeros_like(center), np.zeros((len(center),) * 2)
            x -= center
            count += len(x)
            sums += x.sum(axis=0)
            gram_matrix += x.T @ x
        sigma = (gram_matrix - np.outer(sums, sums) / count) / (count - 1)
        return cls(center + sums / count, sigma, record | {"count": count})

    @classmethod
    def from_npz(cls, arrays: Mapping[str, StoredArray], path: Path) -> "FeatureStatistics | None":
        """Reads statistics from the arrays of an npz file. Returns None if it has none."""
        keys = next((pair for pair in STATISTICS_KEY_PAIRS if arrays.keys() >= set(pair)), None)
        if keys is None:
            return None
        mu, sigma = (arrays[key] for key in keys)
        _check_shapes_and_dtypes(mu, sigma, path)  # before allocating memory for them
        record = _read_record(arrays[RECORD_KEY]) if RECORD_KEY in arrays else {"keys": list(keys)}
        return cls.from_arrays(mu.read_all(), sigma.read_all(), record, path)

    @classmethod
    def from_arrays(
        cls, mu: NDArray[Any], sigma: NDArray[Any], record: dict[str, Any], path: Path
    ) -> "FeatureStatistics":
        _check_shapes_and_dtypes(mu, sigma, path)
        mu, sigma = mu.astype(np.float64).reshape(-1), sigma.astype(np.float64)
        if not np.isfinite(mu.sum() + sigma.sum()):
            raise MeanFlowError(INVALID_STATISTICS_MESSAGE.format(path))
        return cls(mu, sigma, record)

    def save(self, path: Path) -> None:
        record: dict[str, Any] = {
            RECORD_KEY: json.dumps(self.record | {"format_version": STATISTICS_FORMAT_VERSION})
        }
        with atomic_write(path) as file:
            np.savez(file, mu=self.mu, sigma=self.sigma, **record)


def _check_shapes_and_dtypes(
    mu: StoredArray | NDArray[Any], sigma: StoredArray | NDArray[Any], path: Path
) -> None:
    if (dimension := math.prod(mu.shape)) > MAX_FEATURE_DIMENSION:
        raise MeanFlowError(
            f"{path} has {dimension} features, over the limit of {MAX_FEATURE_DIMENSION}. "
            "Use statistics of pooled features."
        )
    is_numeric = mu.dtype.kind in "iuf" and sigma.dtype.kind in "iuf"
    if not (dimension and is_numeric and sigma.shape == (dimension, dimension)):
        raise MeanFlowError(INVALID_STATISTICS_MESSAGE.format(path))


def _read_record(array: StoredArray) -> dict[str, Any]:
    try:
        if math.prod(array.shape) * array.dtype.itemsize > MAX_RECORD_BYTES:
            raise ValueError(f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
        record = dict(json.loads(text := str(array.read_all())))
        version = record.pop("format_version", None)
        check_format_version(array.path, "statistics", version, STATISTICS_FORMAT_VERSION)
        if exceeds_size_limit(*_StatisticsRecord.model_validate_json(text).size):
            raise ValueError(f"invalid image size: {SIZE_LIMIT_MESSAGE}")
    except (ValueError, TypeError, RecursionError) as error:
        raise MeanFlowError(
            f"The record in {array.path} is corrupt: {summarize_error(error, 3):.200}. "
            "Save the statistics again."
        ) from error
    return record


def _factor_covariance(sigma: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns F such that F F^T = `sigma`, with negative eigenvalues clipped to 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(sigma)
    return eigenvectors * np.sqrt(eigenvalues.clip(min=0))


def compute_frechet_distance(a: FeatureStatistics, b: FeatureStatistics) -> float:
    """Returns |mu_a - mu_b|^2 + tr A + tr B - 2 tr (A B)^1/2, for covariances A and B."""
    # tr (A B)^1/2 is the sum of the singular values of A^1/2 B^1/2, which are always real.
    factor_product = _factor_covariance(a.sigma).T @ _factor_covariance(b.sigma)
    sqrt_trace = np.linalg.svd(factor_product, compute_uv=False).sum()
    distance = np.square(a.mu - b.mu).sum() + a.sigma.trace() + b.sigma.trace() - 2 * sqrt_trace
    return max(0.0, float(distance))
