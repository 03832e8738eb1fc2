"""Locates the Triton installation, and selects the Triton backend for each engine."""

import os
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from meanflow_serve.engines import NATIVE_BACKENDS, Runtime
from meanflow_serve.errors import MeanFlowError

PYTHON_ENGINE_BACKEND = "meanflow_engine"  # runs every engine that has no usable native backend


@dataclass(frozen=True)
class TritonInstallation:
    binary: Path
    is_from_wheel: bool  # True for the nvidia-pytriton wheel, False for a binary on PATH

    @classmethod
    def find(cls) -> "TritonInstallation":
        if binary := shutil.which("tritonserver"):
            return cls(Path(binary).resolve(), is_from_wheel=False)
        spec = find_spec("pytriton")
        if spec is None or spec.origin is None:
            raise MeanFlowError(
                "Triton was not found: there is no tritonserver on PATH, and the nvidia-pytriton "
                "wheel requires Linux with Python 3.11 or 3.12. Use one of those versions, or run "
                "in NVIDIA's tritonserver image under Docker."
            )
        if not np.__version__.startswith("1."):
            raise MeanFlowError(
                f"NVIDIA's Triton wheel silently loses tensors under numpy {np.__version__}. "
                'Run `pip install "numpy<2"`.'
            )
        return cls(
            Path(spec.origin).parent / "tritonserver" / "bin" / "tritonserver", is_from_wheel=True
        )

    @property
    def root(self) -> Path:
        return self.binary.parents[1]

    @property
    def library_directories(self) -> list[Path]:
        """The directories that this Triton needs on LD_LIBRARY_PATH."""
        wheel_libraries = self.root.parents[1] / "nvidia_pytriton.libs"
        return (
            [wheel_libraries, Path(sysconfig.get_config_var("LIBDIR"))]
            if self.is_from_wheel
            else []
        )

    def write_backends(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        # Copied, since Triton rejects a library that is symlinked outside its backend directory.
        shutil.copytree(self.root / "backends" / "python", directory / "python")
        if self.is_from_wheel:
            stubs = self.root / "python_backend_stubs" / sysconfig.get_python_version()
            shutil.copytree(stubs, directory / "python", dirs_exist_ok=True)

        for name in filter(self._has_native_backend, NATIVE_BACKENDS):
            (directory / name).symlink_to(self.root / "backends" / name)
        (directory / PYTHON_ENGINE_BACKEND).mkdir()
        (directory / PYTHON_ENGINE_BACKEND / "model.py").write_text(
            "from meanflow_serve.server.stages.engine import TritonPythonModel\n"
        )

    def _has_native_backend(self, name: str) -> bool:
        return name in NATIVE_BACKENDS and (self.root / "backends" / name).is_dir()

    def select_backend(self, runtime: Runtime) -> str:
        """Returns the name of the Triton backend for an engine built with `runtime`."""
        is_native = self._has_native_backend(runtime.name) and (
            NATIVE_BACKENDS[runtime.name].supports_version(runtime.version)
        )
        return runtime.name if is_native else PYTHON_ENGINE_BACKEND

    def __str__(self) -> str:
        if self.is_from_wheel:
            return f"{self.binary}, from nvidia-pytriton {version('nvidia-pytriton')}"
        triton_version = os.environ.get("TRITON_SERVER_VERSION", "unknown")
        backends = ", ".join(filter(self._has_native_backend, sorted(NATIVE_BACKENDS))) or "none"
        return f"{self.binary}, version {triton_version}, native backends: {backends}"
