"""The smoke check: validates a model's seeded samples through Triton before it is published."""

import math
import time
import zipfile

import numpy as np

from meanflow_serve.clients.connection import Connection
from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.protocol.fidelity import compute_min_psnr, iter_validation_batches
from meanflow_serve.repository import SEEDED_SAMPLES_FILE
from meanflow_serve.server.triton.placement import Placement
from meanflow_serve.server.triton.staging import StagedModel

MAX_EXTRA_SAMPLE_SECONDS = 0.5  # after this time, no batch size is repeated for more samples
REEXPORT_HINT = "Export the model again on this host, or revert with `meanflow rollback`."


class EngineRejectedError(MeanFlowError):
    """An engine failed to load in Triton or failed validation. Another engine may still work."""

    def __init__(self, placement: Placement, message: str) -> None:
        super().__init__(message)
        self.placement = placement


async def run_smoke_check(connection: Connection, staged: StagedModel) -> float:
    """Runs seeded samples at every compiled batch size, and checks their PSNR.

    Returns the throughput of all the model's engine instances, in images per second. Raises
    EngineRejectedError if a request fails or an image is below `manifest.min_psnr`.
    """
    model, info = staged.private_copy, staged.info
    manifest, images_per_second = model.manifest, 0.0
    try:
        with np.load(model.engine_directory / SEEDED_SAMPLES_FILE) as samples:
            class_id, seed, reference = samples["class_id"], samples["seed"], samples["image"]
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise MeanFlowError(
            f"Cannot read the validation samples of {info.name}: {summarize_error(error)}\n"
            f"{REEXPORT_HINT}"
        ) from error

    # One image passes through every layer, so further samples add little to a full parity check.
    time_limit = MAX_EXTRA_SAMPLE_SECONDS if manifest.psnr_lower_bound is not None else math.inf
    deadline = time.perf_counter() + time_limit
    for rows in iter_validation_batches(len(seed), manifest.batch_sizes, info.max_batch):
        for _ in range(info.engine_count):  # Triton schedules idle instances round-robin
            start_time = time.perf_counter()
            try:
                result = await connection.generate(
                    model.ensemble_directory.name, class_id[rows], seed[rows]
                )
            except MeanFlowError as error:
                raise EngineRejectedError(
                    staged.placement,
                    f"{info.name} fails inference on its validation samples: "
                    f"{summarize_error(error)}\n{REEXPORT_HINT}",
                ) from error
            images_per_second = max(
                images_per_second, len(rows) / (time.perf_counter() - start_time)
            )
            if (psnr := compute_min_psnr(result.images, reference[rows])) < manifest.min_psnr:
                raise EngineRejectedError(
                    staged.placement,
                    f"{info.name} fails the smoke check at batch size {len(rows)}: the PSNR "
                    f"against float32 is {psnr:.1f} dB, and the minimum is "
                    f"{manifest.min_psnr:g}.\n{REEXPORT_HINT}",
                )
        if len(rows) == 1 and time.perf_counter() > deadline:  # 1 is the last batch size
            break
    return images_per_second * info.engine_count
