"""Runs `meanflow` with a stub engine, so that a benchmark measures only the serving overhead.

When run as a script, it installs this file as Triton's engine backend. The stub returns a fixed
photograph per class ID. The PSNR comparison of the load-time smoke check is disabled, because
those images are not the model's output. With SECONDS_PER_IMAGE in the environment, the stub sleeps
as a process does that waits for a GPU. SEPARATE_STAGES=1 serves the model in three stages.
"""

import os
import shutil
import time

import numpy as np

IMAGE_SIZE = 256


def load_photographs() -> np.ndarray:
    from PIL import Image, ImageOps
    from skimage import data

    images = (Image.fromarray(load()) for load in (data.astronaut, data.chelsea, data.coffee))
    return np.stack([ImageOps.fit(image, (IMAGE_SIZE, IMAGE_SIZE)) for image in images])


if __name__ == "__main__":
    from meanflow_serve.cli import main
    from meanflow_serve.server.triton import smoke_check, staging
    from meanflow_serve.server.triton.installation import PYTHON_ENGINE_BACKEND, TritonInstallation

    def write_backends(self, directory, write=TritonInstallation.write_backends):
        write(self, directory)
        shutil.copy(__file__, directory / PYTHON_ENGINE_BACKEND / "model.py")

    TritonInstallation.write_backends = write_backends
    smoke_check.compute_min_psnr = lambda images, reference: np.inf
    staging.is_noise_stage_faster = lambda info: "SEPARATE_STAGES" in os.environ
    main()

elif __name__ == "model":  # imported by Triton's Python backend
    from meanflow_serve.server.stages import engine

    class TritonPythonModel(engine.TritonPythonModel):
        def load_engine(self, args):
            images, delay = load_photographs(), float(os.environ.get("SECONDS_PER_IMAGE", 0))

            def run_batch(noise, class_id):
                if delay:
                    time.sleep(delay * len(noise))
                return images[class_id[:, 0]], np.ones(class_id.shape, bool)

            return run_batch
