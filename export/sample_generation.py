"""Selects the inputs of the parity check, and generates their float32 reference images."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch.export import ExportedProgram
from tqdm import tqdm

from meanflow_serve.export import class_coverage, fast_references, parity, sensitivity_search
from meanflow_serve.export.parity import ClassSamples, ValidationSamples, space_evenly
from meanflow_serve.export.workload import Workload
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.inputs import MAX_SEED

log = logging.getLogger(__name__)

# The seeded samples for the smoke check, if the float32 engine generates the others.
MIN_LOAD_CHECK_SAMPLE_COUNT = 3
NETWORK_PASS_COUNT = sensitivity_search.FORWARD_PASS_COUNT + class_coverage.POOL_SIZE


@dataclass(frozen=True)
class EngineInputs:
    """What the llvm engine needs to take over passes from PyTorch."""

    folded_generator: Generator
    trace: Callable[[], ExportedProgram]  # returns the folded generator's trace at batch size 1
    min_psnr: float


def generate_validation_samples(
    generator: Generator, workload: Workload, engine_inputs: EngineInputs | None = None
) -> ValidationSamples:
    """Generates as many samples as SAMPLE_FLOPS_BUDGET allows.

    PyTorch generates the smoke check's samples and the high-sensitivity inputs' images, and without
    `engine_inputs` all the others too.
    """
    budget_count = min(
        parity.SAMPLE_FLOPS_BUDGET / workload.flops,
        parity.MAX_SAMPLE_VALUES / math.prod(generator.image_shape),
    )
    count = min(parity.MAX_SAMPLE_COUNT, max(parity.MIN_SAMPLE_COUNT, int(budget_count)))
    sensitive, pool_classes, pool_seeds = _search_inputs(generator, workload, engine_inputs)
    class_id = np.array([*space_evenly(count, generator.num_classes), *pool_classes], np.int64)
    seed = np.array([*range(MAX_SEED, MAX_SEED - count, -1), *pool_seeds], np.int64)
    noise = make_noise(seed.tolist(), generator.noise_shape).numpy()
    images = np.empty((len(seed), *generator.image_shape), np.uint8)

    log.info("Generating float32 reference images.")
    # PyTorch's images come first, since the engine must match them.
    load_check_count, eager_rows, engine = parity.LOAD_CHECK_SAMPLE_COUNT, [], None
    engine_flops = (len(seed) - MIN_LOAD_CHECK_SAMPLE_COUNT) * workload.flops
    if engine_inputs and fast_references.is_engine_faster(
        engine_flops, fast_references.MIN_IMAGE_FLOPS
    ):
        eager_rows = space_evenly(MIN_LOAD_CHECK_SAMPLE_COUNT, count)
        images[eager_rows] = generator.images(class_id[eager_rows], seed[eager_rows])
        engine = fast_references.compile_reference_engine(
            engine_inputs.trace,
            engine_inputs.min_psnr,
            np.concatenate([noise[eager_rows], sensitive.noise]),
            np.concatenate([class_id[eager_rows], sensitive.class_id]),
            np.concatenate([images[eager_rows], sensitive.image]),
        )
        load_check_count = len(eager_rows) if engine else load_check_count

    seeded_chunks = np.array_split(np.setdiff1d(range(count), eager_rows), parity.MIN_SAMPLE_COUNT)
    chunks = [rows for rows in (*seeded_chunks, np.arange(count, len(seed))) if len(rows)]
    for rows in tqdm(chunks, "Generating reference images", leave=False, disable=None):
        images[rows] = (
            engine(noise[rows], class_id[rows])
            if engine
            else generator.images(class_id[rows], seed[rows])
        )
    del engine
    fast_references.release_engine_memory()
    return ValidationSamples(
        class_id[:count],
        seed[:count],
        noise[:count],
        images[:count],
        sensitive,
        ClassSamples(class_id[count:], noise[count:], images[count:]),
        load_check_count,
    )


def _search_inputs(
    generator: Generator, workload: Workload, engine_inputs: EngineInputs | None
) -> tuple[parity.HighSensitivityInputs, NDArray[np.int64], NDArray[np.int64]]:
    """Returns the high-sensitivity inputs, and the class samples' class IDs and seeds."""
    log.info("Searching for the inputs with the largest errors.")
    network = None
    if engine_inputs and fast_references.is_engine_faster(
        NETWORK_PASS_COUNT * workload.network_flops, fast_references.MIN_NETWORK_FLOPS
    ):
        network = fast_references.compile_approximate_network(
            generator, engine_inputs.folded_generator
        )
    classes = space_evenly(sensitivity_search.INTERVAL_COUNT, generator.num_classes)
    sensitive = sensitivity_search.find_sensitive_inputs(generator, classes, network)
    return sensitive, *class_coverage.select_class_inputs(generator, network)
