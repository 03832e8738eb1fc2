"""The `meanflow` command, with an engine into which tests inject faults.

Run as a script, it installs this file as Triton's engine backend. With ENGINES=N, it runs N engine
instances on the CPU to simulate N GPUs, and with SEPARATE_STAGES=1 a model has three stages. Files
in the ENGINE_CONTROL directory control the engine:

- `classes`: the engine appends the class IDs of each batch.
- `hold`: blocks the engine while it exists.
- `slow`: a delay in seconds per image.
- `corrupt-batch-SIZE-instance-INDEX`: repeats the first image in batches of that size.
- `corrupt.npz`: XORs `mask` into the image whose input is `noise`.
"""

import os
import shutil
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    from meanflow_serve import repository
    from meanflow_serve.cli import main
    from meanflow_serve.protocol.info import ModelInfo
    from meanflow_serve.server.triton import staging
    from meanflow_serve.server.triton.installation import PYTHON_ENGINE_BACKEND, TritonInstallation
    from meanflow_serve.system.devices import Devices

    ENGINE_COUNT = int(os.environ["ENGINES"])

    def write_backends(self, backend_directory, original=TritonInstallation.write_backends):
        original(self, backend_directory)
        shutil.copy(__file__, backend_directory / PYTHON_ENGINE_BACKEND / "model.py")

    def set_instance_group(
        config, devices, count=ENGINE_COUNT, original=repository.set_instance_group
    ):
        original(config, Devices(), count)

    TritonInstallation.write_backends = write_backends
    repository.set_instance_group = set_instance_group
    if "SEPARATE_STAGES" in os.environ:
        staging.is_noise_stage_faster = lambda info: True
    ModelInfo.engine_count = property(lambda self: ENGINE_COUNT)
    main()

from meanflow_serve.server.stages import engine

if directory := os.environ.get("SIMULATED_GPU_PATH"):  # Triton's workers ignore PYTHONPATH
    sys.path.append(directory)
    import_module("fake_gpu")


class TritonPythonModel(engine.TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        self.directory, self.real_engine = Path(os.environ["ENGINE_CONTROL"]), self.engine
        self.instance_index = args["model_instance_name"].rpartition("_")[2]
        self.engine = self.run_with_faults

    def run_with_faults(self, noise, class_id):
        with (self.directory / "classes").open("a") as file:
            print(*class_id.flat, file=file)
        while (self.directory / "hold").exists():
            time.sleep(0.005)
        if (self.directory / "slow").exists():
            time.sleep(len(noise) * float((self.directory / "slow").read_text()))
        pixels, finite = self.real_engine(noise, class_id)
        if (self.directory / f"corrupt-batch-{len(noise)}-instance-{self.instance_index}").exists():
            pixels[1:] = pixels[0]
        if (self.directory / "corrupt.npz").exists():
            with np.load(self.directory / "corrupt.npz") as fault:
                pixels[(noise == fault["noise"]).all((1, 2, 3))] ^= np.uint8(fault["mask"])
        return pixels, finite
