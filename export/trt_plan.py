"""Builds a TensorRT plan from the ONNX graph, at export time or to serve on another GPU."""

import logging
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from meanflow_serve.engines import (
    ONNX_FILE,
    PLAN_FILE,
    EngineSetup,
    Runtime,
    get_profile_batch_sizes,
    tensor_rt,
)
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.export.fingerprint import compute_digest
from meanflow_serve.system import cache_entries
from meanflow_serve.system.files import ensure_cache_directory, write_file

log = logging.getLogger(__name__)


def build_plan(graph_directory: Path, output_directory: Path, setup: EngineSetup) -> None:
    """Builds a plan from the ONNX graph, for batch sizes up to `max(setup.batch_sizes)`.

    The network is strongly typed, so the graph sets each layer's precision.
    """
    device, max_batch = setup.device, max(setup.batch_sizes)
    trt, runtime = tensor_rt.import_library(device), tensor_rt.get_runtime(device)
    if device != "cpu":
        torch.cuda.set_device(device)
    logger = tensor_rt.get_logger(trt)
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # the bindings raise this if TensorRT returns a null builder
        raise MeanFlowError(f"{runtime} cannot start: {logger.last_error or error}") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph_directory / ONNX_FILE)):
        reason = parser.get_error(0).desc() if parser.num_errors else "missing or corrupt file"
        raise MeanFlowError(f"{runtime} cannot read {graph_directory / ONNX_FILE}: {reason}")

    config = _create_builder_config(trt, builder, setup)
    # Each profile accepts every batch size, since Triton captures each CUDA graph in all profiles.
    for tuned_size in get_profile_batch_sizes(max_batch):
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            row_shape = tuple(tensor.shape)[1:]
            profile.set_shape(
                tensor.name, *((size, *row_shape) for size in (1, tuned_size, max_batch))
            )
        config.add_optimization_profile(profile)

    # Kernel timings are valid for one TensorRT version on one GPU model.
    timing_cache_path = ensure_cache_directory("timings") / f"{compute_digest(runtime)}.cache"
    timing_cache = config.create_timing_cache(
        timing_cache_path.read_bytes() if timing_cache_path.exists() else b""
    )
    config.set_timing_cache(timing_cache, ignore_mismatch=False)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise MeanFlowError(
            f"{runtime} could not build a plan: {logger.last_error}\n"
            "Try a smaller --max-batch, or --engine onnx."
        )
    write_file(output_directory / PLAN_FILE, memoryview(plan))
    write_file(timing_cache_path, memoryview(timing_cache.serialize()))


def _create_builder_config(trt: Any, builder: Any, setup: EngineSetup) -> Any:
    config = builder.create_builder_config()
    if setup.precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)
    if trt.__name__ == tensor_rt.RTX:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # needed to capture a CUDA graph
        if setup.device != "cpu":  # the default targets Ampere and later, which omits Turing
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    return config


def get_or_build_plan(
    directory: Path, plan_runtime: Runtime, setup: EngineSetup
) -> tuple[Path, Runtime]:
    """Returns a plan that runs on `setup.device`, and the runtime that built it.

    The export's plan in `directory` is used if it is compatible. Otherwise a new plan is built in
    the cache, since the repository may be read-only, or shared by hosts with different GPUs.
    """
    if tensor_rt.is_plan_compatible(directory / PLAN_FILE, plan_runtime, setup.device):
        return directory / PLAN_FILE, plan_runtime
    runtime = tensor_rt.get_runtime(setup.device)
    # The engine stage's name identifies the export, even if the repository is moved.
    batch_sizes = setup.batch_sizes, get_profile_batch_sizes(max(setup.batch_sizes))
    cache_directory = ensure_cache_directory("plans") / compute_digest(
        directory.parent.name, runtime, *batch_sizes
    )
    description = f"A TensorRT plan for {directory.parent}"
    with (
        cache_entries.create_entry(cache_directory, description),
        FileLock(cache_directory.with_suffix(".lock")),
    ):
        if not (cache_directory / PLAN_FILE).exists():
            log.info(
                "Building a plan in %s: the export's plan is for %s, and this host has %s.",
                *(cache_directory, plan_runtime, runtime),
            )
            build_plan(directory, cache_directory, setup)
    return cache_directory / PLAN_FILE, runtime
