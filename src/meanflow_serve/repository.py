"""The model repository format, which `export` writes and `server` reads.

A model is a Triton ensemble of three stages, each in a separate directory. Only the ensemble's
config references the stages, so replacing that file switches the model to another export.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from pydantic import BaseModel
from tritonclient.grpc.model_config_pb2 import ModelConfig

from meanflow_serve.engines import ENGINES, EngineSetup, Runtime
from meanflow_serve.engines.timing import EngineTiming
from meanflow_serve.errors import MeanFlowError, check_format_version, summarize_error
from meanflow_serve.protocol.info import INFO_PARAMETER, ModelInfo, is_public_model
from meanflow_serve.protocol.tensors import TRITON_TYPES, get_row_shape
from meanflow_serve.system.devices import Devices
from meanflow_serve.system.files import atomic_move, write_file

FORMAT_VERSION = 1
CONFIG_FILE = "config.pbtxt"
MANIFEST_FILE = "manifest.json"
PREVIOUS_CONFIG_FILE = "previous.pbtxt"  # the ensemble's config before the last export
SEEDED_SAMPLES_FILE = "probes.npz"  # class IDs, seeds and reference images for the smoke check
VALIDATION_SAMPLES_FILE = "validation.npz"  # inputs and reference images for the full parity check
STAGE_NAMES = ("noise", "engine", "check")
INCOMPLETE_FILE_MESSAGE = "the file is incomplete"
MAX_UNPADDED_GRAPH_BATCH = 32  # each batch size up to this has a separate CUDA graph


class Manifest(BaseModel):
    """An export's metadata, stored in the engine stage's directory."""

    format_version: int = FORMAT_VERSION
    info: ModelInfo
    runtime: Runtime
    min_psnr: float  # the parity threshold, in dB
    batch_sizes: tuple[int, ...]  # the batch sizes that the engine is compiled for
    int8_share: float  # the fraction of FLOPs that run in int8
    float_precision: str  # the precision of the layers that are not individually quantized
    profile_count: int = 1  # the number of optimization profiles in a TensorRT plan
    psnr_lower_bound: float | None = None  # None if the export has no VALIDATION_SAMPLES_FILE
    validation_host: str | None = None  # describes the host on which the parity check passed
    timings: tuple[EngineTiming, ...] = ()  # the selected engine first, then the other candidates

    def to_engine_setup(self, device: str) -> EngineSetup:
        return EngineSetup(
            self.float_precision, device, self.info.noise_shape, self.batch_sizes, self.runtime.name
        )

    def write(self, directory: Path) -> None:
        write_file(directory / MANIFEST_FILE, self.model_dump_json(indent=2))

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        path = directory / MANIFEST_FILE
        try:
            content = json.loads(path.read_bytes())
            check_format_version(path, "repository", content["format_version"], FORMAT_VERSION)
            return cls.model_validate(content)
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise _build_read_error(path, error) from error


@dataclass(frozen=True)
class ExportedModel:
    """The directories of one export: its ensemble, and its stages in STAGE_NAMES order.

    A server's private copy may have only the engine stage.
    """

    ensemble_directory: Path
    stage_directories: tuple[Path, ...]

    @property
    def engine_directory(self) -> Path:
        """The engine stage's directory, which also holds the manifest and validation samples."""
        return self.stage_directories[len(self.stage_directories) // 2]

    @property
    def manifest(self) -> Manifest:
        return Manifest.read(self.engine_directory)

    @classmethod
    def from_directory(
        cls, directory: Path, file_name: str = CONFIG_FILE
    ) -> "ExportedModel | None":
        """Returns the export whose ensemble is in `directory`, or None if it is not an export.

        Raises MeanFlowError if the ensemble's config is corrupt.
        """
        if not (directory / file_name).is_file():
            return None
        config = read_config(directory, file_name)
        steps = config.ensemble_scheduling.step
        if steps and INFO_PARAMETER in config.parameters:
            return cls(directory, tuple(directory.parent / step.model_name for step in steps))
        # A config truncated between two fields still parses, but lacks the last field, `step`.
        if (
            config.platform in ("", "ensemble")
            and not (steps or config.backend)
            and find_stage_directories(directory)
        ):
            raise _build_read_error(directory / file_name, ValueError(INCOMPLETE_FILE_MESSAGE))
        return None

    @classmethod
    def from_directory_if_intact(
        cls, directory: Path, file_name: str = CONFIG_FILE
    ) -> "ExportedModel | None":
        """Returns the same as `from_directory`, but None if the config is corrupt."""
        try:
            return cls.from_directory(directory, file_name)
        except MeanFlowError:
            return None


def find_stage_directories(ensemble_directory: Path) -> list[Path]:
    """Returns the stage directories of every export made under this ensemble's name."""
    pattern = re.compile(
        rf"{re.escape(ensemble_directory.name)}\.[0-9a-f]+-[0-9a-f]+\.({'|'.join(STAGE_NAMES)})"
    )
    return [
        directory
        for directory in ensemble_directory.parent.iterdir()
        if pattern.fullmatch(directory.name)
    ]


def find_models(repository: Path) -> list[ExportedModel]:
    return [
        model
        for directory in sorted(repository.iterdir())
        if is_public_model(directory.name) and (model := ExportedModel.from_directory(directory))
    ]


def read_stage_config(directory: Path) -> Any:
    """Reads a stage's config. Raises if `input`, `output` or `backend` is missing."""
    config = read_config(directory)
    if not (config.input and config.output and config.backend):
        raise _build_read_error(directory / CONFIG_FILE, ValueError(INCOMPLETE_FILE_MESSAGE))
    return config


def read_config(directory: Path, file_name: str = CONFIG_FILE) -> Any:
    path = directory / file_name
    try:
        return text_format.Parse(path.read_bytes(), ModelConfig(), allow_unknown_field=True)
    except (OSError, ValueError, text_format.ParseError) as error:
        raise _build_read_error(path, error) from error


def write_config(directory: Path, config: Any, file_name: str = CONFIG_FILE) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    write_file(
        directory / file_name,
        text_format.MessageToString(config, use_short_repeated_primitives=True),
    )


def write_ensemble(directory: Path, config: Any, work_directory: Path) -> None:
    """Creates an ensemble, or replaces its config, with one atomic rename.

    It is written in `work_directory` first, since Triton reloads at any change in `directory`.
    """
    temp_directory, config.name = work_directory / "ensemble", directory.name
    write_config(temp_directory, config)
    (temp_directory / "1").mkdir(exist_ok=True)
    if directory.exists():
        atomic_move(temp_directory / CONFIG_FILE, directory / CONFIG_FILE)
    else:
        atomic_move(temp_directory, directory)


def set_model_info(config: Any, info: ModelInfo) -> None:
    config.parameters[INFO_PARAMETER].string_value = info.model_dump_json()


def add_tensor(tensors: Any, name: str, info: ModelInfo) -> None:
    """Appends the tensor `name` to `tensors`, which is a config's `input` or `output`."""
    tensors.add(
        name=name,
        data_type=f"TYPE_{TRITON_TYPES[name]}",
        dims=get_row_shape(name, info.noise_shape, info.image_shape),
    )


def set_instance_group(config: Any, devices: Devices, count: int = 1) -> None:
    """Configures `count` instances of a stage on each GPU in `devices`, or on the CPU."""
    del config.instance_group[:]
    kind = "KIND_GPU" if devices.gpus else "KIND_CPU"
    config.instance_group.add(count=count, kind=kind, gpus=devices.gpus)


def configure_native_backend(config: Any, manifest: Manifest) -> None:
    """Sets the engine stage's options that only Triton's native backends read."""
    engine = ENGINES[manifest.info.engine]
    if engine.native_backend and (parameters := engine.native_backend.cuda_parameters):
        accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
        del accelerators[:]
        accelerators.add(name="cuda", parameters=parameters)
    # Triton rejects `profile` for any backend but TensorRT's.
    if engine.builds_plan and config.backend == engine.backend:
        config.instance_group[0].profile[:] = map(str, range(manifest.profile_count))
        _set_cuda_graphs(config)


def _set_cuda_graphs(config: Any) -> None:
    """Covers every batch size with a CUDA graph. Large sizes share one, padded by at most 1/8."""
    cuda = config.optimization.cuda
    cuda.graphs, min_size = True, 1
    del cuda.graph_spec[:]
    while min_size <= config.max_batch_size:
        padding = min_size // 8 if min_size > MAX_UNPADDED_GRAPH_BATCH else 0
        graph = cuda.graph_spec.add(batch_size=min(min_size + padding, config.max_batch_size))
        graph.graph_lower_bound.batch_size = min_size
        for tensor in config.input:
            graph.input[tensor.name].dim.extend(tensor.dims)
            graph.graph_lower_bound.input[tensor.name].dim.extend(tensor.dims)
        min_size = graph.batch_size + 1


def _build_read_error(path: Path, error: Exception) -> MeanFlowError:
    return MeanFlowError(f"Cannot read {path}: {summarize_error(error)}\nExport the model again.")
