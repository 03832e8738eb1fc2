"""Helpers that run short training runs in the test process."""

from torch.utils._python_dispatch import TorchDispatchMode

from meanflow_serve.checkpoints.native import Checkpoint
from meanflow_serve.training.run import train


def run_training(data_path, output_directory, **settings):
    """Trains a small model on the CPU and returns its checkpoint."""
    train(data_path, output_directory, {"batch_size": 4, "model": "T/4", **settings}, device="cpu")
    return Checkpoint.read(output_directory / "ckpt.pt")


FP32_ADAM_SETTINGS = {
    "steps": 4,
    "batch_size": 7,
    "precision": "fp32",
    "optimizer": "adam",
    "model": "T/4",
    "learning_rate": 0.01,
}


def get_first_moments(checkpoint):
    """Returns Adam's first moments, which reveal the gradient scale that the weights do not."""
    return [state["exp_avg"] for state in checkpoint.training["optimizers"][0]["state"].values()]


class MatmulDtypeRecorder(TorchDispatchMode):
    """Records the input dtypes of matmul, convolution and attention operators."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(word in operator.__name__ for word in ("mm.", "linear", "conv", "attention")):
            self.dtypes.add(args[0].dtype)
        return operator(*args, **kwargs or {})
