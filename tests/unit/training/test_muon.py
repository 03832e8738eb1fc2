"""Muon, and dtype selection that avoids emulated bfloat16 matmuls."""

import pytest
import torch

from helpers import PIXEL_MODEL_CONFIG
from meanflow_serve.training.config import TrainingConfig
from meanflow_serve.training.distributed import DistributedContext
from meanflow_serve.training.muon import Muon
from meanflow_serve.training.trainer import Trainer
from training_runs import MatmulDtypeRecorder, run_training

BFLOAT16, FLOAT32 = {torch.bfloat16}, {torch.float32}


def run_optimizer_steps(make_optimizer):
    """Returns a tall, a wide and a square matrix after three steps, and the optimizer state."""
    torch.manual_seed(0)
    matrices = [torch.zeros(shape, requires_grad=True) for shape in ((48, 16), (16, 48), (16, 16))]
    optimizer = make_optimizer(matrices)
    for _ in range(3):
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        optimizer.step()
    return torch.cat([matrix.detach().flatten() for matrix in matrices]), optimizer.state_dict()


@pytest.mark.parametrize(("use_bfloat16", "tolerance"), [(True, 0), (False, 0.05)])
def test_muon_updates_and_state_match_pytorch(use_bfloat16, tolerance):
    actual, state = run_optimizer_steps(lambda matrices: Muon(matrices, use_bfloat16))
    expected, expected_state = run_optimizer_steps(
        lambda matrices: torch.optim.Muon(matrices, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    )
    assert (actual - expected).norm() <= tolerance * expected.norm()
    assert state["param_groups"] == expected_state["param_groups"]
    torch.testing.assert_close(state["state"], expected_state["state"], rtol=0, atol=0)


@pytest.mark.parametrize("latent", [False, True])
def test_run_uses_only_float32_without_bfloat16_support(
    dataset_directory, tmp_path, small_vae, monkeypatch, latent
):
    monkeypatch.setattr("meanflow_serve.training.trainer.has_bfloat16", lambda device: False)
    with MatmulDtypeRecorder() as recorder:
        run_training(
            dataset_directory,
            tmp_path / "run",
            steps=1,
            **{"vae": str(small_vae), "size": 8} if latent else {},
        )
    assert recorder.dtypes == FLOAT32


@pytest.mark.parametrize(
    ("precision", "local_support", "remote_support", "expected"),
    [
        ("auto", True, True, BFLOAT16),
        ("auto", True, False, FLOAT32),
        ("fp32", True, True, FLOAT32),
        ("bf16", False, True, FLOAT32),
    ],
)
def test_muon_uses_bfloat16_only_if_every_rank_supports_it(
    monkeypatch, precision, local_support, remote_support, expected
):
    monkeypatch.setattr(
        "meanflow_serve.training.trainer.has_bfloat16", lambda device: local_support
    )
    monkeypatch.setattr(
        DistributedContext, "all_reduce_any", lambda self, flag: flag or not remote_support
    )
    trainer = Trainer(
        PIXEL_MODEL_CONFIG, TrainingConfig(precision=precision), DistributedContext("cpu")
    )
    trainer.synchronize_ranks()
    for weight in trainer.parameters:
        weight.grad = torch.ones_like(weight)
    with MatmulDtypeRecorder() as recorder:
        trainer.optimizers[1].step()
    assert recorder.dtypes == expected
