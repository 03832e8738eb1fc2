"""Reads feature statistics from a pickle file without executing code from it."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.checkpoints.pickles import ObjectStub, RestrictedUnpickler, UnsafeCallError
from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.evaluation.frechet import (
    MAX_FEATURE_DIMENSION,
    STATISTICS_KEY_PAIRS,
    FeatureStatistics,
)

MAX_PICKLE_BYTES = 4 * 8 * MAX_FEATURE_DIMENSION**2  # the covariances of four extractors


class _ArrayStub(ObjectStub):
    """Captures a pickled NumPy array's constructor arguments and state for `_rebuild_array`."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self["state"] = state


class _ArrayUnpickler(RestrictedUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array = module.startswith("numpy") and name in ("_reconstruct", "_frombuffer")
        return _ArrayStub if is_array else super().find_class(module, name)


def read_pickled_statistics(path: Path, extractor: str | None) -> FeatureStatistics:
    """Reads a dict with `mu` and `sigma`, at the top level or under a metric name as in EDM2."""
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise MeanFlowError(
            f"{path} is over the limit of {MAX_PICKLE_BYTES >> 20} MiB for statistics."
        )
    metric = "fd_dinov2" if str(extractor).startswith("dinov2") else "fid"
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file).load()
        content = content.get(metric, content)
        keys = next((pair for pair in STATISTICS_KEY_PAIRS if content.keys() >= set(pair)), None)
        if keys is None:
            raise ValueError(f"it has no mu and sigma, at its top level or under {metric!r}")
        mu, sigma = (_rebuild_array(content[key]) for key in keys)
    except UnsafeCallError as error:
        raise MeanFlowError(f"{path} is unsafe to load: it would call {error}.") from error
    except Exception as error:  # a corrupt pickle can raise any exception
        raise MeanFlowError(
            f"Cannot read statistics from {path}: {summarize_error(error):.200}"
        ) from error
    return FeatureStatistics.from_arrays(mu, sigma, {"keys": list(keys)}, path)


def _rebuild_array(value: Any) -> NDArray[Any]:
    if not isinstance(value, _ArrayStub):
        return np.array(value, np.float64)
    if "state" not in value:  # pickle protocol 5
        data, dtype, shape, order = value.values()
    else:
        *_, shape, dtype, is_fortran, data = value["state"]
        order = "F" if is_fortran else "C"
    byte_order = ">" if ">" in dtype.values() else "<"
    return np.frombuffer(data, f"{byte_order}{dtype[0]}").reshape(shape, order=order)
