"""Rejects non-finite images and adds the fingerprint, in the engine stage or as a stage of its own.

The pixels pass through that stage because Triton skips a stage that no requested output needs.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.tensors import ENGINE_OUTPUTS, FINGERPRINT, IMAGE
from meanflow_serve.server.stages.backend import (
    build_error_response,
    build_response,
    get_input_array,
    read_model_info,
)


def build_image_response(
    info: ModelInfo, pixels: NDArray[np.uint8], finite: NDArray[np.bool_]
) -> Any:
    if not finite.all():
        return build_error_response(
            f"The model produced a non-finite result (NaN or infinity) in "
            f"{info.precision} for row {finite.argmin()} of the request.",
            "INTERNAL",
        )
    fingerprint = np.full(finite.shape, info.fingerprint.encode(), object)
    return build_response({IMAGE: pixels, FINGERPRINT: fingerprint})


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.info = read_model_info(args)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            build_image_response(
                self.info, *(get_input_array(request, name) for name in ENGINE_OUTPUTS)
            )
            for request in requests
        ]
