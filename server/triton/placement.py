"""Resolves the MODEL argument to exports, and selects the devices for each.

PyTorch is imported lazily, so that a start that builds nothing does not wait for it.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.engines import ENGINES, Runtime
from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.errors import MeanFlowError, describe_root_cause
from meanflow_serve.export.cache_records import compute_source_record_name, find_recorded_export
from meanflow_serve.export.host_description import describe_host
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.repository import ExportedModel, find_models
from meanflow_serve.system.devices import Devices, get_cpu_precisions, resolve_devices

log = logging.getLogger(__name__)

# Maps an export's ensemble directory to the reason why Triton could not serve it.
RejectionReasons = Mapping[Path, str]


@dataclass(frozen=True)
class Placement:
    """An export and the devices that run it."""

    model: ExportedModel
    devices: Devices
    # For TensorRT: the plan file, which may have been rebuilt on this host, and its runtime.
    plan: tuple[Path, Runtime] | None = None
    host_kind: str = ""  # identifies the host type, to decide whether a parity result applies
    # The effective (precision, fingerprint), if this CPU lacks the export's precision.
    precision_fallback: tuple[str, str] | None = None

    @property
    def rebuilt_plan(self) -> Path | None:
        """The TensorRT plan file, if it was rebuilt outside the export's directory."""
        if self.plan and not self.plan[0].is_relative_to(self.model.engine_directory):
            return self.plan[0]
        return None


def find_repository(source: str | None) -> Path | None:
    """Returns the repository that `source` names, or None if it names a checkpoint."""
    is_repository = source and Path(source).is_dir() and find_models(Path(source))
    # Symlinks are not resolved, since one may be retargeted while the server runs.
    return Path(str(source)).absolute() if is_repository else None


def place_checkpoint(
    source: str | None,
    options: ExportOptions,
    overrides: Overrides,
    rejection_reasons: RejectionReasons,
) -> list[Placement]:
    """Exports a checkpoint, or finds its export in the cache."""
    record_name = compute_source_record_name(source, options, overrides)
    recorded = record_name and not rejection_reasons and find_recorded_export(record_name, options)
    if recorded:
        model, devices = recorded
    else:
        from meanflow_serve.checkpoints.loading import load_generator
        from meanflow_serve.export.cache import get_cached_export

        generator = load_generator(source, overrides)
        # A substituted tiny VAE also depends on the original one, which a record does not cover.
        is_substituted = overrides.vae and generator.decoder and generator.decoder.is_tiny
        # The checkpoint may have been replaced while it was loading, as during training.
        if is_substituted or record_name != compute_source_record_name(source, options, overrides):
            record_name = None
        model, devices = get_cached_export(
            generator, options, rejection_reasons, source, record_name
        )
    _check_device_support(model, devices)
    # The cache holds only plans built for this host, so none needs a rebuild.
    return [Placement(model, devices, host_kind=describe_host(devices))]


def place_repository(
    repository: Path, device: str, rejection_reasons: RejectionReasons
) -> list[Placement]:
    return [place_model(model, device, rejection_reasons) for model in find_models(repository)]


def place_model(
    model: ExportedModel, device: str, rejection_reasons: RejectionReasons
) -> Placement:
    """Selects an export's devices. With `auto`, one rejected on a GPU falls back to the CPU."""
    manifest = model.manifest
    engine, precision = ENGINES[manifest.info.engine], manifest.float_precision
    is_auto = device == "auto"
    devices = resolve_devices(
        "cpu" if is_auto and precision not in engine.gpu_precisions else device
    )
    if (
        is_auto
        and devices.gpus
        and precision in engine.cpu_precisions
        and (cause := rejection_reasons.get(model.ensemble_directory))
    ):
        log.warning("Using the CPU instead of %s: %s", devices, cause)
        devices = Devices()
    return _build_placement(model, devices)


def _check_device_support(model: ExportedModel, devices: Devices) -> None:
    manifest = model.manifest
    info, precision = manifest.info, manifest.float_precision
    engine = ENGINES[info.engine]
    if precision not in (engine.gpu_precisions if devices.gpus else engine.cpu_precisions):
        raise MeanFlowError(
            f"{model.ensemble_directory} is a {info.engine} {info.precision} export, which needs "
            f"{'the CPU' if devices.gpus else 'an NVIDIA GPU'} and cannot run on {devices}. "
            "Serve the checkpoint instead, or export it on this host with --engine auto."
        )


def _build_placement(model: ExportedModel, devices: Devices) -> Placement:
    _check_device_support(model, devices)
    manifest = model.manifest
    info, placement = manifest.info, Placement(model, devices, host_kind=describe_host(devices))
    if not ENGINES[info.engine].builds_plan:
        return replace(placement, precision_fallback=_find_precision_fallback(model))

    from meanflow_serve.export.trt_plan import get_or_build_plan

    setup = manifest.to_engine_setup(devices.primary_device)
    # A manifest of format 1 may omit max_batch from batch_sizes.
    setup = replace(setup, batch_sizes=(*setup.batch_sizes, info.max_batch))
    try:
        # Raises if TensorRT is unavailable, or if `devices` mixes GPU models.
        Candidate(info.engine, info.precision, devices).get_runtime()
        return replace(
            placement, plan=get_or_build_plan(model.engine_directory / "1", manifest.runtime, setup)
        )
    except Exception as error:  # TensorRT's bindings have no common exception class
        raise_if_programming_error(error)
        raise MeanFlowError(
            f"Cannot run {model.ensemble_directory} on {devices}: {describe_root_cause(error)}"
        ) from error


def _find_precision_fallback(model: ExportedModel) -> tuple[str, str] | None:
    """Returns the effective (precision, fingerprint) of a bf16 or int8 export on this CPU.

    Returns None if the export runs unchanged.
    """
    manifest = model.manifest
    info = manifest.info
    optional_precisions = {info.precision, manifest.float_precision} & {"bf16", "int8"}
    # get_cpu_precisions imports PyTorch, so it is called only if the export needs it.
    if not optional_precisions or not (
        missing_precisions := optional_precisions - get_cpu_precisions()
    ):
        return None
    from meanflow_serve.export.fingerprint import compute_digest

    precision = ENGINES[info.engine].get_fallback_precision(
        model.engine_directory / "1", info.precision, manifest.float_precision, missing_precisions
    )
    if precision is None:
        return None
    # An export from an earlier release keeps its fingerprint, so that its sample runs can resume.
    if manifest.psnr_lower_bound is None:
        return precision, info.fingerprint
    return precision, compute_digest(info.fingerprint, "without", sorted(missing_precisions))
