"""Writes a standalone ONNX file, which runs without Triton or this package."""

import json
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from meanflow_serve.engines import ONNX_FILE, PORTABLE_ENGINE
from meanflow_serve.errors import MeanFlowError, translate_disk_full_errors
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.exporter import create_model_info, get_candidate_groups
from meanflow_serve.export.fingerprint import compute_content_digest
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.generator import Generator
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.system.devices import Devices
from meanflow_serve.system.files import atomic_move

NOISE_EXPRESSION = "torch.randn({}, {}, {}, generator=torch.Generator().manual_seed(seed))"
MAX_SINGLE_FILE_BYTES = 2**31 - 2**26  # protobuf limits a message to 2 GiB
VALIDATION_BATCH_SIZE = 3


def export_onnx(generator: Generator, path: Path, options: ExportOptions) -> ModelInfo:
    """Writes the float32 graph to `path`, after a parity check in ONNX Runtime on the CPU."""
    is_fp32 = options.precision in ("auto", "no-int8", "fp32")
    if options.engine not in ("auto", PORTABLE_ENGINE) or not is_fp32 or options.max_batch:
        raise MeanFlowError(
            "--onnx writes an fp32 graph for any runtime and batch size. "
            "Omit --engine, --precision and --max-batch."
        )
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise MeanFlowError(f"--onnx must be a file name that ends in .onnx, not {path}.")
    options = replace(
        options, engine=PORTABLE_ENGINE, precision="fp32", max_batch=VALIDATION_BATCH_SIZE
    )
    content_digest = compute_content_digest(generator)
    [[candidate]] = get_candidate_groups(generator, content_digest, options, Devices())
    _check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        translate_disk_full_errors(path.parent, "Free some space, and export again."),
        tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as work_directory,
    ):
        builder = EngineBuilder(generator, Path(work_directory), options)
        built = builder.require_parity(builder.build(candidate))
        info = create_model_info(builder, built, content_digest)
        # The weight file's name includes the fingerprint, so no graph loads another's weights.
        size_bytes = sum(file.stat().st_size for file in built.directory.iterdir())
        weights_file = (
            f"{path.name}.{info.fingerprint}.data" if size_bytes > MAX_SINGLE_FILE_BYTES else None
        )
        model = onnx.load(built.directory / ONNX_FILE)
        onnx.helper.set_model_props(model, _create_metadata(info))
        onnx.save(
            model,
            Path(work_directory, ONNX_FILE),
            save_as_external_data=bool(weights_file),
            location=weights_file,
        )
        _check_replaceable(path)  # another process may have created it during the export
        if weights_file:
            atomic_move(Path(work_directory, weights_file), path.with_name(weights_file))
        atomic_move(Path(work_directory, ONNX_FILE), path)
    return info


def _check_replaceable(path: Path) -> None:
    with suppress(OSError, DecodeError):
        properties = onnx.load(path, load_external_data=False).metadata_props
        if {entry.key for entry in properties} >= {"fingerprint", "noise", "class_names"}:
            return
    if path.exists() or path.is_symlink():
        raise MeanFlowError(f"{path} was not written by `meanflow export`. Choose another --onnx.")


def _create_metadata(info: ModelInfo) -> dict[str, str]:
    return {
        "description": info.description,
        "fingerprint": info.fingerprint,
        "class_names": json.dumps(info.class_names),
        "noise_shape": json.dumps(info.noise_shape),
        "noise": NOISE_EXPRESSION.format(*info.noise_shape),
        "psnr": str(info.psnr),
    }
