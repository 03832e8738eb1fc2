"""The engine stage: runs a batch of requests on the engine, and splits the outputs.

Requests with noise get the engine's raw outputs, as from a native Triton backend. For requests with
seeds it also does the work of the noise and check stages, which saves two passes through Triton.
"""

import locale
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from meanflow_serve.engines import Engine, limit_openmp_spinning, open_engine
from meanflow_serve.protocol.tensors import ENGINE_INPUTS, FINITE, NOISE, PIXELS
from meanflow_serve.repository import Manifest
from meanflow_serve.server.stages.backend import (
    build_response,
    get_input_array,
    read_model_info,
    split_rows,
)
from meanflow_serve.server.stages.check import build_image_response
from meanflow_serve.system import host


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # Triton's Python ignores the locale, so it would read torch.compile's templates as ASCII.
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        limit_openmp_spinning()
        from meanflow_serve.server.stages.noise import NoiseSampler  # imports PyTorch

        self.info = read_model_info(args)
        self.sampler, self.engine = NoiseSampler(self.info), self.load_engine(args)
        host.retain_freed_memory()

    def load_engine(self, args: dict[str, str]) -> Engine:
        version_directory = Path(triton.get_model_dir())
        manifest = Manifest.read(version_directory.parent)
        is_gpu = args["model_instance_kind"] == "GPU"
        device = f"cuda:{args['model_instance_device_id']}" if is_gpu else "cpu"
        return open_engine(
            manifest.info.engine, version_directory, manifest.to_engine_setup(device)
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        # Triton batches only requests that have the same inputs.
        if triton.get_input_tensor_by_name(requests[0], NOISE) is None:
            return self._execute_seeded(requests)
        noise, class_id = (
            [get_input_array(request, name) for request in requests] for name in ENGINE_INPUTS
        )
        pixels, finite = self.engine(np.concatenate(noise), np.concatenate(class_id))
        return [
            build_response({PIXELS: pixels[rows], FINITE: finite[rows]})
            for rows in split_rows(map(len, noise))
        ]

    def _execute_seeded(self, requests: list[Any]) -> list[Any]:
        responses, request_rows, noise, class_id = self.sampler.sample_batch(requests)
        if request_rows:
            pixels, finite = self.engine(noise, class_id)
            for i, rows in request_rows.items():
                responses[i] = build_image_response(self.info, pixels[rows], finite[rows])
        return responses
