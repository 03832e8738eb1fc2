"""Helpers for Triton's Python backend API: stage parameters, requests and responses."""

import json
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import triton_python_backend_utils as triton
from numpy.typing import NDArray

from meanflow_serve.protocol.info import INFO_PARAMETER, ModelInfo


def read_model_info(args: dict[str, str]) -> ModelInfo:
    parameters = json.loads(args["model_config"])["parameters"]
    return ModelInfo.model_validate_json(parameters[INFO_PARAMETER]["string_value"])


def split_rows(row_counts: Iterable[int]) -> list[slice]:
    """Returns each request's rows in the concatenated batch."""
    return [slice(*bounds) for bounds in pairwise(accumulate(row_counts, initial=0))]


def get_input_array(request: Any, name: str) -> NDArray[Any]:
    return triton.get_input_tensor_by_name(request, name).as_numpy()


def build_response(outputs: dict[str, NDArray[Any]]) -> Any:
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])


def build_error_response(message: str, code: str) -> Any:
    error = triton.TritonError(message, getattr(triton.TritonError, code))
    return triton.InferenceResponse(error=error)
