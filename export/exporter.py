"""The steps of an export: select a candidate engine, quantize it, and publish it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from meanflow_serve.engines import PLAN_FILE, get_profile_batch_sizes
from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.engines.timing import EngineTiming
from meanflow_serve.errors import MeanFlowError, ParityError, describe_root_cause
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.fingerprint import compute_content_digest, compute_digest
from meanflow_serve.export.host_description import describe_host
from meanflow_serve.export.options import (
    ALLOWED_INTEGER_PRECISIONS,
    Candidate,
    ExportOptions,
    add_custom_kernel_candidates,
    group_candidates,
    list_candidates,
)
from meanflow_serve.export.publish import open_workspace, publish_export
from meanflow_serve.export.quantization.search import quantize_engine
from meanflow_serve.export.rewrites.layers import has_3x3_convolution
from meanflow_serve.export.selection import select_candidate
from meanflow_serve.export.validation_run import BuiltEngine, PrecisionBreakdown
from meanflow_serve.model.generator import Generator
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.repository import (
    SEEDED_SAMPLES_FILE,
    VALIDATION_SAMPLES_FILE,
    ExportedModel,
    Manifest,
)
from meanflow_serve.system.devices import Devices, resolve_devices

log = logging.getLogger(__name__)

# Quantization costs export time and fidelity. Unless requested, it must meet both thresholds.
MIN_QUANTIZATION_FLOPS = 10e9  # per image
MIN_PRECISION_SAVING = 0.15  # the fraction of the measured time that a lower precision must save


def export(generator: Generator, repository: Path, options: ExportOptions) -> ExportedModel:
    """Builds the fastest engine that passes the parity check, and publishes it in `repository`."""
    content_digest = compute_content_digest(generator)
    groups = get_candidate_groups(
        generator, content_digest, options, resolve_devices(options.device)
    )
    with open_workspace(repository, options.name) as work_directory:
        builder = EngineBuilder(generator, work_directory, options)
        built, timings = build_fastest(builder, content_digest, groups)
        return store_export(builder, built, repository, content_digest, timings)


def build_fastest(
    builder: EngineBuilder, content_digest: str, groups: Sequence[Sequence[Candidate]]
) -> tuple[BuiltEngine, list[EngineTiming]]:
    """Returns the selected candidate's engine, and the timings of all that were compared."""
    built: dict[Candidate, BuiltEngine] = {}

    def build_and_time(candidate: Candidate) -> Sequence[EngineTiming]:
        built[candidate], _ = build_best_precision(builder, candidate, content_digest)
        return built[candidate].timings

    selected, timings = select_candidate(groups, build_and_time)
    return built[selected], timings


def compute_fingerprint(
    content_digest: str, candidate: Candidate, breakdown: PrecisionBreakdown
) -> str:
    """Returns the hash that identifies an export's images: its weights, engine and precisions."""
    fractions = (breakdown.int8, breakdown.int16) if breakdown.int16 else (breakdown.int8,)
    return compute_digest(
        content_digest, candidate.engine, candidate.precision, *fractions, *breakdown.layers
    )


def get_candidate_groups(
    generator: Generator, content_digest: str, options: ExportOptions, devices: Devices
) -> list[list[Candidate]]:
    """Returns the candidate groups, without candidates that cannot match `options.fingerprint`."""
    weight_count = sum(map(Tensor.numel, generator.parameters()))
    candidates = [
        candidate
        for candidate in list_candidates(options, devices, weight_count)
        if options.fingerprint
        in (None, compute_fingerprint(content_digest, candidate, PrecisionBreakdown()))
        # With per-layer quantization, the fingerprint is known only after the search.
        or options.precision in candidate.integer_precisions
    ]
    if not candidates:
        raise MeanFlowError(
            "No export of this model, with these options, has the fingerprint "
            f"{options.fingerprint}."
        )
    candidates = (
        add_custom_kernel_candidates(candidates) if has_3x3_convolution(generator) else candidates
    )
    return group_candidates(candidates, options, weight_count)


def build_best_precision(
    builder: EngineBuilder, candidate: Candidate, content_digest: str
) -> tuple[BuiltEngine, bool]:
    """Builds a candidate that passes the parity check, quantized if requested or faster.

    Also returns whether the result is final. That is False if quantization failed for a reason
    that may be transient, such as running out of memory.
    """
    if builder.options.fingerprint:
        return _reproduce_export(builder, candidate, content_digest), True
    built = _build_requested_precision(builder, candidate)
    if (
        builder.options.precision in candidate.integer_precisions
        or builder.workload.flops < MIN_QUANTIZATION_FLOPS
    ):
        return built, True
    return _try_integer_precisions(builder, built)


def _get_integer_precisions(builder: EngineBuilder, candidate: Candidate) -> list[str]:
    allowed = ALLOWED_INTEGER_PRECISIONS.get(builder.options.precision, ())
    return [name for name in candidate.integer_precisions if name in allowed]


def _build_requested_precision(builder: EngineBuilder, candidate: Candidate) -> BuiltEngine:
    base, requested = builder.require_parity(builder.build(candidate)), builder.options.precision
    if requested not in (precisions := _get_integer_precisions(builder, candidate)):
        return base
    quantized = quantize_engine(builder, base, precisions, requested)
    return builder.require_parity(quantized).add_timings(base)


def _try_integer_precisions(builder: EngineBuilder, base: BuiltEngine) -> tuple[BuiltEngine, bool]:
    """Tries each integer precision in order, and keeps it if it saves MIN_PRECISION_SAVING."""
    best, is_final, precisions = base, True, _get_integer_precisions(builder, base.candidate)
    for count, precision in enumerate(precisions, 1):
        # The cost model states every saving relative to `base`.
        min_saving = 1 - (1 - best.breakdown.saving) * (1 - MIN_PRECISION_SAVING)
        try:
            quantized = quantize_engine(builder, base, precisions[:count], precision, min_saving)
            builder.require_parity(quantized)
        except Exception as error:
            raise_if_programming_error(error)
            log.warning("Not using %s: %s", precision, describe_root_cause(error))
            is_final &= isinstance(error, ParityError)
            continue
        if (saving := quantized.timing.compute_saving(best.timing)) >= MIN_PRECISION_SAVING:
            best = quantized.add_timings(best)
        else:
            log.warning(
                "Not using %s: it saves %.0f%% of the measured time; the minimum is %.0f%%.",
                *(precision, 100 * saving, 100 * MIN_PRECISION_SAVING),
            )
            best = best.add_timings(quantized)
    return best, is_final


def _reproduce_export(
    builder: EngineBuilder, candidate: Candidate, content_digest: str
) -> BuiltEngine:
    """Builds the export with the requested fingerprint, so that `meanflow sample` can resume.

    The choice of quantized layers depends on the validation samples and the rewrites, so those of
    earlier releases are tried too. Release 0.6.0 had no class samples, and its fingerprints omit
    the layer names.
    """

    def build_and_compare(builder: EngineBuilder) -> BuiltEngine:
        built = _build_requested_precision(builder, candidate)
        expected = builder.options.fingerprint
        for breakdown in (built.breakdown, replace(built.breakdown, layers=())):
            if compute_fingerprint(content_digest, candidate, breakdown) == expected:
                return replace(built, breakdown=breakdown)
        actual = compute_fingerprint(content_digest, candidate, built.breakdown)
        raise ParityError(f"the export has the fingerprint {actual}, not {expected}.")

    try:
        return build_and_compare(builder)
    except ParityError as error:
        log.warning("Trying the validation samples of earlier releases, since %s", error)
    (work_directory := builder.work_directory / "baseline").mkdir(exist_ok=True)
    baseline = EngineBuilder(builder.generator, work_directory, builder.options, is_baseline=True)
    with suppress(ParityError):
        return build_and_compare(baseline)
    baseline.validation_samples = replace(baseline.validation_samples, class_samples=None)
    return build_and_compare(baseline)


def create_model_info(builder: EngineBuilder, built: BuiltEngine, content_digest: str) -> ModelInfo:
    """Returns the metadata of an engine that passed the parity check."""
    generator, candidate, options = builder.generator, built.candidate, builder.options
    spec = generator.spec
    return ModelInfo(
        name=options.name,
        fingerprint=compute_fingerprint(content_digest, candidate, built.breakdown),
        engine=candidate.engine,
        precision=built.precision,
        device=str(candidate.devices) if candidate.is_runnable else "cuda",
        max_batch=built.max_batch,
        psnr=round(built.parity.min_psnr, 1) if candidate.is_runnable else None,
        images_per_second=round(built.timing.images_per_second, 3) if built.run_seconds else None,
        image_shape=generator.image_shape,
        noise_shape=generator.noise_shape,
        num_classes=generator.num_classes,
        **vars(replace(spec, latents=spec.latents and spec.latents.summary)),
    )


def store_export(
    builder: EngineBuilder,
    built: BuiltEngine,
    repository: Path,
    content_digest: str,
    timings: Sequence[EngineTiming],
) -> ExportedModel:
    """Writes the manifest and validation samples of `built`, and publishes it in `repository`."""
    candidate, stage_directory = built.candidate, builder.work_directory / "engine"
    has_plan = candidate.descriptor.builds_plan
    host = describe_host(Devices(candidate.devices.gpus[:1]))  # validation uses one GPU
    manifest = Manifest(
        info=create_model_info(builder, built, content_digest),
        runtime=candidate.get_runtime(),
        min_psnr=builder.options.min_psnr,
        batch_sizes=builder.workload.get_compiled_batch_sizes(candidate, built.max_batch),
        int8_share=round(built.breakdown.int8, 4),
        float_precision=candidate.precision,
        profile_count=len(get_profile_batch_sizes(built.max_batch)) if has_plan else 1,
        psnr_lower_bound=round(built.parity.psnr_lower_bound, 1),
        validation_host=host if candidate.is_runnable else None,
        timings=tuple(timings),
    )
    if not has_plan:  # an unselected TensorRT candidate may have used the same trace directory
        (built.directory / PLAN_FILE).unlink(missing_ok=True)
    built.directory.rename(stage_directory / "1")
    built.validation_samples.save_load_check_samples(stage_directory / SEEDED_SAMPLES_FILE)
    built.validation_samples.save(stage_directory / VALIDATION_SAMPLES_FILE)
    return publish_export(builder.work_directory, repository, manifest)
