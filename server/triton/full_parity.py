"""Runs an export's full parity check through Triton, on hosts where it has not yet passed."""

import asyncio
import hashlib
import logging
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.clients.connection import Connection
from meanflow_serve.engines import EngineOutputs
from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.export.parity import ParityResult, ValidationSamples
from meanflow_serve.protocol.tensors import CLASS_ID, ENGINE_OUTPUTS, NOISE
from meanflow_serve.repository import VALIDATION_SAMPLES_FILE
from meanflow_serve.server.triton.smoke_check import REEXPORT_HINT, EngineRejectedError
from meanflow_serve.server.triton.staging import StagedModel
from meanflow_serve.system.files import ensure_cache_directory, get_cache_root
from meanflow_serve.system.processes import UnexpectedChildError, run_in_child

log = logging.getLogger(__name__)

CACHE_DIRECTORY = "parity"  # holds an empty marker file per engine and host type that passed


async def require_full_parity(
    connection: Connection, staged: StagedModel, triton_description: str
) -> None:
    """Raises EngineRejectedError unless the engine passes, or has passed on this host type.

    `triton_description` is in the cache key, since a native backend depends on Triton's version.
    """
    manifest, name = staged.private_copy.manifest, staged.info.name
    if manifest.psnr_lower_bound is None:
        log.warning(
            "%s was exported by an earlier release, so it is checked on its seeded samples only. "
            "Export it again for the full parity check.",
            name,
        )
        return
    placement = staged.placement
    is_same_host = manifest.validation_host == placement.host_kind
    if is_same_host and not (staged.uses_native_backend or placement.rebuilt_plan):
        return
    key = _compute_cache_key(staged, triton_description)
    if (get_cache_root() / CACHE_DIRECTORY / key).exists():
        return

    log.info("Running the full parity check, which %s has not passed on this host type.", name)
    # The check needs PyTorch to sample noise, and the gateway process must not import PyTorch.
    evaluate = partial(_evaluate_parity, connection.address, connection.unix_socket, staged)
    try:
        result = await run_in_child(evaluate, "The parity check")
    except (MeanFlowError, UnexpectedChildError) as error:
        raise EngineRejectedError(
            placement,
            f"{name} fails the parity check on this host: {summarize_error(error)}\n"
            f"{REEXPORT_HINT}",
        ) from error
    if result.psnr_lower_bound < manifest.min_psnr:
        raise EngineRejectedError(
            placement,
            f"{name} fails the parity check on this host: {result}, below {manifest.min_psnr:g}.\n"
            f"{REEXPORT_HINT}",
        )
    log.info("%s passes the parity check: %s.", name, result)
    with suppress(MeanFlowError, OSError):  # with a read-only cache, each start runs the check
        (ensure_cache_directory(CACHE_DIRECTORY) / key).touch()


def _compute_cache_key(staged: StagedModel, triton_description: str) -> str:
    placement = staged.placement
    # Two builds of a plan may select different kernels, so a result belongs to one plan file.
    plan_mtime = placement.rebuilt_plan and placement.rebuilt_plan.stat().st_mtime_ns
    export_key = placement.model.engine_directory.name, placement.model.manifest.model_dump_json()
    key = (
        export_key,
        placement.host_kind,
        plan_mtime,
        staged.uses_native_backend and triton_description,
    )
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _evaluate_parity(address: str, unix_socket: str | None, staged: StagedModel) -> ParityResult:
    """Calls the engine stage directly, since some samples are noise tensors that have no seed."""
    info, engine_directory = staged.info, staged.private_copy.engine_directory
    samples = ValidationSamples.load(engine_directory / VALIDATION_SAMPLES_FILE, info.noise_shape)

    async def connect() -> Connection:  # a gRPC channel belongs to the running event loop
        return Connection(address, unix_socket=unix_socket)

    with asyncio.Runner() as runner:
        connection = runner.run(connect())

        def run_engine(noise: NDArray[np.float32], class_id: NDArray[np.int64]) -> EngineOutputs:
            inputs: dict[str, NDArray[Any]] = {NOISE: noise, CLASS_ID: class_id}
            pixels, finite = runner.run(
                connection.infer(engine_directory.name, inputs, ENGINE_OUTPUTS)
            )
            return pixels, finite

        try:
            # Triton schedules idle instances round-robin, so the repeats cover every GPU.
            return samples.evaluate_parity(
                run_engine,
                staged.private_copy.manifest.batch_sizes,
                info.max_batch,
                repeat_count=info.engine_count,
            )
        finally:
            runner.run(connection.aclose())
