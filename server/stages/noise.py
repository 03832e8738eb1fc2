"""Validates requests and samples their noise, in the engine stage or as a stage of its own."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from meanflow_serve.errors import InvalidInput
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.inputs import check_class_ids, check_seeds
from meanflow_serve.protocol.tensors import CHECKED_CLASS_ID, CLASS_ID, NOISE, SEED
from meanflow_serve.server.stages.backend import (
    build_error_response,
    build_response,
    get_input_array,
    read_model_info,
    split_rows,
)
from meanflow_serve.system import host

# For smaller noise tensors, dispatching to a thread costs more than sampling.
MIN_THREADED_ELEMENT_COUNT = 2**16


class NoiseSampler:
    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        # There is one sampler per engine, and one core cannot saturate a GPU.
        thread_count = host.get_cpu_count() // info.engine_count
        is_large = math.prod(info.noise_shape) >= MIN_THREADED_ELEMENT_COUNT
        self.executor = ThreadPoolExecutor(thread_count) if is_large and thread_count > 1 else None

    def sample_batch(
        self, requests: list[Any]
    ) -> tuple[list[Any], dict[int, slice], NDArray[np.float32], NDArray[np.int64]]:
        """Samples the noise of the valid requests as one batch.

        Returns each request's error response, or None if it is valid; the valid requests' rows, by
        request index; and the batch's noise and class IDs.
        """
        responses, row_counts, class_ids, seeds = [None] * len(requests), {}, [], []
        for i, request in enumerate(requests):
            request_classes = get_input_array(request, CLASS_ID).ravel().tolist()
            request_seeds = get_input_array(request, SEED).ravel().tolist()
            try:
                check_class_ids(request_classes, self.info.num_classes)
                check_seeds(request_seeds)
            except InvalidInput as error:
                responses[i] = build_error_response(str(error), "INVALID_ARG")
            else:
                row_counts[i] = len(request_seeds)
                class_ids += request_classes
                seeds += request_seeds
        map_function = self.executor.map if self.executor and len(seeds) > 1 else map
        noise = make_noise(seeds, self.info.noise_shape, map_function).numpy()
        rows = dict(zip(row_counts, split_rows(row_counts.values()), strict=True))
        return responses, rows, noise, np.array(class_ids, np.int64).reshape(-1, 1)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        torch.set_num_threads(1)
        self.sampler = NoiseSampler(read_model_info(args))

    def execute(self, requests: list[Any]) -> list[Any]:
        responses, request_rows, noise, class_id = self.sampler.sample_batch(requests)
        for i, rows in request_rows.items():
            responses[i] = build_response({NOISE: noise[rows], CHECKED_CLASS_ID: class_id[rows]})
        return responses
