"""The private model repository that Triton polls. Every change to it is one atomic rename.

It holds copies, so changes to the user's repository cannot affect a running model.
"""

import json
import math
import shutil
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meanflow_serve import repository
from meanflow_serve.engines import PLAN_FILE, get_profile_batch_sizes
from meanflow_serve.errors import InsufficientSpaceError
from meanflow_serve.protocol.info import MODEL_NAMES_PARAMETER, ModelInfo
from meanflow_serve.protocol.tensors import NOISE, PUBLIC_INPUTS, PUBLIC_OUTPUTS, SEED
from meanflow_serve.server import limits
from meanflow_serve.server.triton.installation import PYTHON_ENGINE_BACKEND, TritonInstallation
from meanflow_serve.server.triton.placement import Placement
from meanflow_serve.server.triton.snapshot import DirectorySnapshot
from meanflow_serve.system.devices import Devices
from meanflow_serve.system.files import atomic_move, get_cache_root

CONFIG_RESERVE_BYTES = 2**20  # disk space reserved for a model's generated configs
# From this noise size per image, a GPU engine is faster with a separate noise stage, which samples
# the next batch while the GPU runs.
MIN_SEPARATE_NOISE_ELEMENTS = 2**16
DISK_FULL_HINT = "Free some space, or set TMPDIR to another disk."


@dataclass(frozen=True)
class StagedModel:
    """A copy of an export in the private repository, under names that clients do not use."""

    placement: Placement
    private_copy: repository.ExportedModel
    info: ModelInfo  # the supervisor sets images_per_second and max_queue
    file_bytes: int  # the total size of the stage files
    uses_native_backend: bool

    @property
    def stage_names(self) -> list[str]:
        return [directory.name for directory in self.private_copy.stage_directories]

    @property
    def directories(self) -> tuple[Path, ...]:
        return (*self.private_copy.stage_directories, self.private_copy.ensemble_directory)


class StagingRepository:
    """Adds models to the private repository, publishes them, and removes them."""

    def __init__(self, directory: Path, installation: TritonInstallation) -> None:
        self.installation = installation
        self.models_directory, self._work_directory = directory / "models", directory / "work"
        self.models_directory.mkdir(exist_ok=True)
        self._build_counts: Counter[str] = Counter()
        self._snapshots: dict[Path, DirectorySnapshot] = {}  # keyed by ensemble directory

    def _reset_work_directory(self) -> Path:
        """Returns an empty directory outside the repository, in which changes are prepared."""
        shutil.rmtree(self._work_directory, ignore_errors=True)
        self._work_directory.mkdir()
        return self._work_directory

    def add_model(self, placement: Placement) -> StagedModel:
        """Copies an export into the repository, configured for this host. Triton then loads it."""
        model, manifest = placement.model, placement.model.manifest
        # The name comes from the directory, so a copied model never serves the original's requests.
        overrides = {"name": model.ensemble_directory.name, "device": str(placement.devices)}
        if placement.precision_fallback:
            overrides["precision"], overrides["fingerprint"] = placement.precision_fallback
        info = manifest.info.model_copy(update=overrides)
        limits.check_shared_memory(info)
        file_bytes = sum(
            path.stat().st_size
            for stage in model.stage_directories
            for path in _list_stage_files(stage)
        )
        self._check_free_space(info.name, file_bytes + CONFIG_RESERVE_BYTES)
        # Triton keeps state by model name, so an export that is staged again gets a numeric suffix.
        build_name = model.engine_directory.stem
        self._build_counts[build_name] += 1
        build_name += (
            f"-{self._build_counts[build_name]}" if self._build_counts[build_name] > 1 else ""
        )
        manifest.runtime = placement.plan[1] if placement.plan else manifest.runtime
        if placement.rebuilt_plan:
            manifest.profile_count = len(get_profile_batch_sizes(info.max_batch))
        uses_native_backend = (
            self.installation.select_backend(manifest.runtime) != PYTHON_ENGINE_BACKEND
        )
        needs_all_stages = uses_native_backend or is_noise_stage_faster(info)
        stage_names = repository.STAGE_NAMES if needs_all_stages else ["engine"]
        private_copy = repository.ExportedModel(
            self.models_directory / f"{build_name}.ensemble",
            tuple(self.models_directory / f"{build_name}.{stage}" for stage in stage_names),
        )
        staged = StagedModel(placement, private_copy, info, file_bytes, uses_native_backend)
        try:
            self._write_model(staged, manifest)
        except BaseException:
            self.remove_model(staged)
            raise
        return staged

    def _check_free_space(self, name: str, required_bytes: int) -> None:
        if (free_bytes := shutil.disk_usage(self.models_directory).free) < required_bytes:
            raise InsufficientSpaceError(
                f"The disk that holds {self.models_directory.resolve().parents[1]} has "
                f"{free_bytes / 2**20:.0f} MiB free, and {name} needs "
                f"{required_bytes / 2**20:.0f} MiB. "
                f"{DISK_FULL_HINT}"
            )

    def _write_model(self, staged: StagedModel, manifest: repository.Manifest) -> None:
        placement, private_copy, info = staged.placement, staged.private_copy, staged.info
        model, work_directory = placement.model, self._reset_work_directory()
        configs = noise, engine, check = [
            repository.read_stage_config(source) for source in model.stage_directories
        ]
        ensemble = repository.read_config(model.ensemble_directory)
        repository.set_instance_group(engine, placement.devices)
        engine.backend = self.installation.select_backend(manifest.runtime)
        repository.configure_native_backend(engine, manifest)
        for config in (noise, check):  # a single instance would bottleneck multiple GPUs
            repository.set_instance_group(config, Devices(), count=info.engine_count)
        for config in (*configs, ensemble):
            repository.set_model_info(config, info)
        sources = model.stage_directories
        if len(private_copy.stage_directories) == 1:
            _merge_stages(engine, ensemble, info)
            sources, configs = (model.engine_directory,), [engine]

        steps = ensemble.ensemble_scheduling.step
        for source, target, config, step in zip(
            sources, private_copy.stage_directories, configs, steps, strict=True
        ):
            config.name = step.model_name = target.name
            _copy_stage(source, work_directory / target.name)
            repository.write_config(work_directory / target.name, config)
        manifest.write(work_directory / private_copy.engine_directory.name)
        if placement.rebuilt_plan:
            plan_path = work_directory / private_copy.engine_directory.name / "1" / PLAN_FILE
            plan_path.unlink(missing_ok=True)  # it may be a hard link
            shutil.copyfile(placement.rebuilt_plan, plan_path)
        for stage in private_copy.stage_directories:
            atomic_move(work_directory / stage.name, stage, durable=False)
        repository.write_ensemble(private_copy.ensemble_directory, ensemble, work_directory)
        self._snapshots[private_copy.ensemble_directory] = DirectorySnapshot(staged.directories)

    def is_intact(self, staged: StagedModel) -> bool:
        """Returns whether all the files of `staged` still exist."""
        return self._snapshots[staged.private_copy.ensemble_directory].is_intact()

    def publish_model(self, staged: StagedModel, model_names: Collection[str]) -> None:
        """Creates or replaces the public ensemble.

        `model_names` lists all of this server's models, since they are published one at a time.
        """
        info = staged.info
        ensemble = repository.read_config(staged.private_copy.ensemble_directory)
        repository.set_model_info(ensemble, info)
        ensemble.parameters[MODEL_NAMES_PARAMETER].string_value = json.dumps(sorted(model_names))
        repository.write_ensemble(
            self.models_directory / info.name, ensemble, self._reset_work_directory()
        )

    def reset_to_models(self, models: Collection[StagedModel]) -> None:
        """Restores `models` and removes everything else, before a new Triton process starts."""
        self.models_directory.mkdir(exist_ok=True)
        directories = {directory for staged in models for directory in staged.directories}
        for ensemble in self._snapshots.keys() - directories:
            self._snapshots.pop(ensemble).close()
        self._remove_directories(*(set(self.models_directory.iterdir()) - directories))
        for staged in models:
            self._snapshots[staged.private_copy.ensemble_directory].restore()

    def remove_model(self, staged: StagedModel) -> None:
        if snapshot := self._snapshots.pop(staged.private_copy.ensemble_directory, None):
            snapshot.close()
        self._remove_directories(*reversed(staged.directories))

    def _remove_directories(self, *directories: Path) -> None:
        """Removes each directory atomically, by renaming it first. This needs no free space."""
        shutil.rmtree(self._work_directory, ignore_errors=True)
        for directory in filter(Path.exists, directories):
            shutil.rmtree(directory.rename(self._work_directory))


def is_noise_stage_faster(info: ModelInfo) -> bool:
    return info.device != "cpu" and math.prod(info.noise_shape) >= MIN_SEPARATE_NOISE_ELEMENTS


def _merge_stages(engine: Any, ensemble: Any, info: ModelInfo) -> None:
    """Gives the `engine` stage config the public tensors, and makes it the ensemble's only step.

    It keeps its own tensors, for warmup and for the full parity check.
    """
    repository.add_tensor(engine.input, SEED, info)
    for tensor in engine.input:
        tensor.optional = tensor.name in (SEED, NOISE)
    for name in PUBLIC_OUTPUTS:
        repository.add_tensor(engine.output, name, info)
    del ensemble.ensemble_scheduling.step[:]
    ensemble.ensemble_scheduling.step.add(
        model_version=-1,
        input_map={name: name for name in PUBLIC_INPUTS},
        output_map={name: name for name in PUBLIC_OUTPUTS},
    )


def _list_stage_files(stage: Path) -> list[Path]:
    return list(filter(Path.is_file, (*stage.glob("*"), *stage.glob("1/*"))))


def _copy_stage(source: Path, target: Path) -> None:
    (target / "1").mkdir(parents=True)
    for path in _list_stage_files(source):
        copy_path = target / path.relative_to(source)
        # Nothing modifies a file of the cache, so a hard link is as good as a copy, and faster.
        if path.is_relative_to(get_cache_root() / "exports"):
            with suppress(OSError):  # such as a link to another file system
                copy_path.hardlink_to(path)
        if not copy_path.exists():
            shutil.copyfile(path, copy_path)
    # A file with this name stops Python from creating the directory, which would trigger a reload.
    (target / "1" / "__pycache__").touch()
