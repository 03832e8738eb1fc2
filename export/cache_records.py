"""The records of a cache entry, from which a later start finds its export without PyTorch.

Each candidate engine has a directory with its timings or its rejection reason. Every start repeats
the selection on those records, so it selects the same engine without building anything. A source
record leads from a checkpoint file's content to its entry, so that the file need not be loaded.
"""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from meanflow_serve.checkpoints.identity import identify_checkpoint, identify_vae
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.engines.timing import EngineTiming
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.export.host_description import describe_host
from meanflow_serve.export.options import Candidate, ExportOptions
from meanflow_serve.export.selection import select_candidate
from meanflow_serve.repository import ExportedModel
from meanflow_serve.system import cache_entries
from meanflow_serve.system.devices import Devices, find_driver, find_gpus, resolve_devices
from meanflow_serve.system.files import get_cache_root, write_file

log = logging.getLogger(__name__)

CANDIDATE_RECORD_FILE = "candidate.json"


class _Record(BaseModel):
    @classmethod
    def read(cls, path: Path) -> Self | None:
        with suppress(FileNotFoundError, ValidationError):
            return cls.model_validate_json(path.read_bytes())
        return None

    def write(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        write_file(path, self.model_dump_json())


class CandidateRecord(_Record):
    """The results of earlier starts for one candidate."""

    timings: tuple[EngineTiming, ...] | None = None  # set if a rebuild cannot improve the result
    rejection: str | None = None  # set if a rebuild would fail too
    failure_count: int = 0


class SourceRecord(_Record):
    """What an earlier start learned by loading a checkpoint."""

    groups: list[list[Candidate]]
    messages: list[str]  # the log lines that describe the checkpoint
    vae_identities: dict[str, str | None]  # by the VAE's hub name or directory


class _BuildNeeded(BaseException):
    """Ends a selection. As an Exception, it would only reject the current candidate."""


def get_directory_name(candidate: Candidate) -> str:
    name = f"{candidate.engine}.{candidate.precision}" + ".custom" * candidate.custom_kernels
    return f"{name}.{'gpu' if candidate.devices.gpus else 'cpu'}"


def read_candidate_record(
    directory: Path, model_name: str, rejected_exports: Mapping[Path, str]
) -> CandidateRecord:
    """Returns the record in a candidate's `directory`. Raises if the candidate was rejected."""
    record = CandidateRecord.read(directory / CANDIDATE_RECORD_FILE) or CandidateRecord()
    if rejection := rejected_exports.get(directory / model_name, record.rejection):
        raise MeanFlowError(rejection)
    return record


def compute_source_record_name(
    source: str | None, options: ExportOptions, overrides: Overrides
) -> str | None:
    """Returns the file name of the source record for a start, or None if it cannot have one."""
    if options.fingerprint or not (identity := identify_checkpoint(source)):
        return None
    # Finding the GPUs imports PyTorch, which a host without a driver need not do.
    gpus = find_driver() and find_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    # A VAE's path may be relative to the working directory.
    key = source, identity, options, overrides, describe_host(Devices()), gpus, Path.cwd()
    return f"source-{hashlib.sha256(repr(key).encode()).hexdigest()}.json"


def find_recorded_export(
    record_name: str, options: ExportOptions
) -> tuple[ExportedModel, Devices] | None:
    """Returns the export that loading the checkpoint would lead to, unless it needs a build."""
    for path in get_cache_root().glob(f"exports/*/*/{record_name}"):
        with cache_entries.lock_entry(path), suppress(_BuildNeeded):
            record = SourceRecord.read(path)
            if record and all(
                identity and identify_vae(vae) == identity
                for vae, identity in record.vae_identities.items()
            ):
                return _select_recorded_export(path.parent, record, options)
    return None


def _select_recorded_export(
    entry_directory: Path, record: SourceRecord, options: ExportOptions
) -> tuple[ExportedModel, Devices]:
    def get_timings(candidate: Candidate) -> Sequence[EngineTiming]:
        directory = entry_directory / get_directory_name(candidate)
        if (timings := read_candidate_record(directory, options.name, {}).timings) is None:
            candidate.get_runtime()  # a runtime that is still not installed needs no build
            raise _BuildNeeded
        return timings

    selected, _ = select_candidate(record.groups, get_timings)
    directory = entry_directory / get_directory_name(selected)
    if not (model := ExportedModel.from_directory_if_intact(directory / options.name)):
        raise _BuildNeeded
    # This also warns about each GPU that cannot be used.
    if (selected.devices.gpus or find_driver()) and selected.devices not in (
        resolve_devices(options.device),
        Devices(),
    ):
        raise _BuildNeeded
    for message in record.messages:
        log.info("%s", message)
    log.info("Using the cached export in %s.", directory)
    return model, selected.devices
