"""The cache of the exports that `meanflow serve` builds from checkpoints.

A candidate whose failure may be transient, such as a busy GPU, is retried at the next start.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from meanflow_serve.checkpoints.identity import identify_vae
from meanflow_serve.checkpoints.loading import describe_checkpoint
from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.engines.timing import EngineTiming
from meanflow_serve.errors import (
    MeanFlowError,
    ParityError,
    describe_root_cause,
    is_disk_full_error,
)
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.cache_records import (
    CANDIDATE_RECORD_FILE,
    CandidateRecord,
    SourceRecord,
    get_directory_name,
    read_candidate_record,
)
from meanflow_serve.export.exporter import build_best_precision, get_candidate_groups, store_export
from meanflow_serve.export.fast_references import MIN_REFERENCE_MARGIN_DECIBELS, MIN_REFERENCE_PSNR
from meanflow_serve.export.fingerprint import compute_content_digest, compute_digest
from meanflow_serve.export.host_description import describe_host
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.export.parity import ValidationSamples
from meanflow_serve.export.publish import open_workspace
from meanflow_serve.export.selection import select_candidate
from meanflow_serve.export.validation_run import BuiltEngine
from meanflow_serve.model.generator import Generator
from meanflow_serve.repository import FORMAT_VERSION, VALIDATION_SAMPLES_FILE, ExportedModel
from meanflow_serve.system import cache_entries
from meanflow_serve.system.devices import Devices, find_gpus, resolve_devices
from meanflow_serve.system.files import ensure_cache_directory

log = logging.getLogger(__name__)

# The attempts for a failing candidate once an earlier one has passed. Unlimited retries would add
# minutes to every start.
MAX_CANDIDATE_ATTEMPTS = 2
# Another export's reference images may be from the float32 engine, which suffices up to this.
MAX_REUSE_PSNR = MIN_REFERENCE_PSNR - MIN_REFERENCE_MARGIN_DECIBELS


def _compute_host_key(devices: Devices) -> tuple[object, ...]:
    """Returns the properties of this host that could change what an export selects or builds."""
    gpus = [find_gpus()[index] for index in devices.gpus]
    return FORMAT_VERSION, describe_host(Devices()), gpus


def _find_matching_export(ensemble_directory: Path, options: ExportOptions) -> ExportedModel | None:
    """Returns the export in a directory if its fingerprint and use of int8 match `options`."""
    if (model := ExportedModel.from_directory_if_intact(ensemble_directory)) is None:
        return None
    info = model.manifest.info
    precision_matches = (info.precision == "int8") == (options.precision == "int8")
    return model if precision_matches and info.fingerprint == options.fingerprint else None


def get_cached_export(
    generator: Generator,
    options: ExportOptions,
    rejected_exports: Mapping[Path, str] = {},
    source: str | None = None,
    record_name: str | None = None,
) -> tuple[ExportedModel, Devices]:
    """Returns the fastest working export and its devices, building it if it is not cached.

    `rejected_exports` maps the ensemble directory of each export that Triton failed to serve to the
    reason. `source` is the MODEL argument, which `meanflow cache` displays. With `record_name`, a
    source record lets later starts skip loading `generator`.
    """
    latents = generator.spec.latents
    vae_identities = {latents.vae: identify_vae(latents.vae)} if latents and record_name else {}
    devices, content_digest = resolve_devices(options.device), compute_content_digest(generator)
    groups = get_candidate_groups(generator, content_digest, options, devices)
    exports_directory = ensure_cache_directory("exports", require_writable=True)
    model_directory = exports_directory / compute_digest(
        content_digest, generator.spec, _compute_host_key(devices)
    )
    entry_directory = model_directory / compute_digest(options)
    # An export with the requested fingerprint is reusable, whatever options built it.
    for candidate in chain(*groups) if options.fingerprint else ():
        for ensemble_directory in sorted(
            model_directory.glob(f"*/{get_directory_name(candidate)}/{options.name}")
        ):
            with cache_entries.lock_entry(ensemble_directory):
                if ensemble_directory not in rejected_exports and (
                    model := _find_matching_export(ensemble_directory, options)
                ):
                    log.info("Using the cached export in %s.", ensemble_directory.parent)
                    return model, candidate.devices

    source_name = Path(source).absolute() if source and Path(source).exists() else source
    description = generator.spec.description + (f" from {source_name}" if source_name else "")
    with (
        cache_entries.create_entry(entry_directory, description),
        open_workspace(entry_directory, options.name) as work_directory,
    ):
        cache = _CandidateCache(
            entry_directory,
            EngineBuilder(generator, work_directory, options),
            content_digest,
            rejected_exports,
        )
        selected, timings = select_candidate(groups, cache.get_timings)
        model = cache.get_export(selected, timings)
        if record_name:
            messages = describe_checkpoint(generator.spec)
            record = SourceRecord(groups=groups, messages=messages, vae_identities=vae_identities)
            record.write(entry_directory / record_name)
        return model, selected.devices


class _CandidateCache:
    """The cached candidates of one model and one set of options, during one start."""

    def __init__(
        self,
        entry_directory: Path,
        builder: EngineBuilder,
        content_digest: str,
        rejected_exports: Mapping[Path, str],
    ) -> None:
        self.entry_directory = entry_directory
        self.builder = builder
        self.content_digest = content_digest
        self.rejected_exports = rejected_exports
        self.built_engines: dict[Candidate, BuiltEngine] = {}
        self.has_passing_candidate = False

    def get_timings(self, candidate: Candidate) -> Sequence[EngineTiming]:
        """Returns the candidate's cached timings, or builds it. Raises if it was rejected."""
        directory = self.entry_directory / get_directory_name(candidate)
        record = read_candidate_record(directory, self.builder.options.name, self.rejected_exports)
        if (timings := record.timings) is None:
            timings = self._build(candidate, record).timings
        self.has_passing_candidate = True
        return timings

    def _build(self, candidate: Candidate, record: CandidateRecord) -> BuiltEngine:
        directory = self.entry_directory / get_directory_name(candidate)
        candidate.get_runtime()  # fails early if the runtime is not installed
        log.info("Exporting to %s. This is done once.", directory)
        self._reuse_validation_samples()
        try:
            built, is_final = build_best_precision(self.builder, candidate, self.content_digest)
        except Exception as error:
            raise_if_programming_error(error)  # a bug must not be cached as a rejection
            if not is_disk_full_error(error):
                record.failure_count += self.has_passing_candidate
                if isinstance(error, ParityError) or record.failure_count >= MAX_CANDIDATE_ATTEMPTS:
                    record.rejection = describe_root_cause(error)
                record.write(directory / CANDIDATE_RECORD_FILE)
            raise
        CandidateRecord(timings=built.timings if is_final else None).write(
            directory / CANDIDATE_RECORD_FILE
        )
        self.built_engines[candidate] = built
        return built

    def _reuse_validation_samples(self) -> None:
        """Takes the samples from this model's export with other options, if there is one."""
        builder = self.builder
        if "validation_samples" in vars(builder) or builder.options.min_psnr > MAX_REUSE_PSNR:
            return
        for directory in sorted(self.entry_directory.parent.glob("*/*/*.engine")):
            with suppress(MeanFlowError):
                builder.validation_samples = ValidationSamples.load(
                    directory / VALIDATION_SAMPLES_FILE, builder.generator.noise_shape
                )
                return log.info("Using the reference images in %s.", directory.parent)

    def get_export(self, candidate: Candidate, timings: Sequence[EngineTiming]) -> ExportedModel:
        """Returns the candidate's export, rebuilding it if an earlier start did not select it."""
        directory = self.entry_directory / get_directory_name(candidate)
        if candidate not in self.built_engines:
            if model := ExportedModel.from_directory_if_intact(
                directory / self.builder.options.name
            ):
                log.info("Using the cached export in %s.", directory)
                return model
            self._build(candidate, read_candidate_record(directory, self.builder.options.name, {}))
        return store_export(
            self.builder, self.built_engines[candidate], directory, self.content_digest, timings
        )
