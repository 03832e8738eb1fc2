"""Runs `meanflow` with an engine stage that first executes its export's HOOK_FILE, if it has one.

Tests and benchmarks inject a failure into one export's load with it. These environment variables
change the server: STALL_TIMEOUT and LOAD_TIMEOUT in seconds, and SEPARATE_STAGES=1, which serves a
model in three stages as for a native backend.
"""

import os
import runpy
import shutil
import sys
from pathlib import Path

HOOK_FILE = "hook.py"  # in the engine stage's version directory
LOAD_HOOK_COMMAND = (sys.executable, "-P", __file__)

if __name__ == "__main__":
    from meanflow_serve.cli import main
    from meanflow_serve.server import limits
    from meanflow_serve.server.triton import staging
    from meanflow_serve.server.triton.installation import PYTHON_ENGINE_BACKEND, TritonInstallation
    from meanflow_serve.system import deadlines

    def write_backends(self, directory, write=TritonInstallation.write_backends):
        write(self, directory)
        shutil.copy(__file__, directory / PYTHON_ENGINE_BACKEND / "model.py")

    TritonInstallation.write_backends = write_backends
    staging.is_noise_stage_faster = lambda info: "SEPARATE_STAGES" in os.environ
    if timeout := os.environ.get("STALL_TIMEOUT"):
        deadlines.STALL_TIMEOUT_SECONDS = int(timeout)
    if timeout := os.environ.get("LOAD_TIMEOUT"):
        limits.LOAD_TIMEOUT_SECONDS = int(timeout)
    main()

elif __name__ == "model":  # imported by Triton's Python backend
    import triton_python_backend_utils as triton

    from meanflow_serve.server.stages import engine

    class TritonPythonModel(engine.TritonPythonModel):
        def initialize(self, args):
            if (path := Path(triton.get_model_dir(), HOOK_FILE)).exists():
                runpy.run_path(str(path))
            super().initialize(args)
