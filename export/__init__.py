"""Exports a generator to a Triton model repository."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meanflow_serve.model.generator import Generator
    from meanflow_serve.protocol.info import ModelInfo


def export(
    generator: Generator,
    repository: str | PathLike[str] = "model_repository",
    *,
    onnx: str | PathLike[str] | None = None,
    **options: Any,
) -> ModelInfo:
    """Exports `generator` as `meanflow export` does, and returns the metadata that `/info` serves.

    `options` are name, engine, precision, device, max_batch, min_psnr and fingerprint. If `onnx` is
    set, a standalone ONNX file is written to that path instead of a repository.
    """
    # Imported here so that the server and the command line start without PyTorch.
    from meanflow_serve.export import exporter
    from meanflow_serve.export.options import ExportOptions

    export_options = ExportOptions(**options)
    if onnx is not None:
        from meanflow_serve.export.portable_onnx import export_onnx

        return export_onnx(generator, Path(onnx).expanduser(), export_options)
    return exporter.export(generator, Path(repository).expanduser(), export_options).manifest.info
