from dataclasses import astuple

import pytest
import torch

from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.protocol.spec import Guidance
from meanflow_serve.system.devices import resolve_devices
from tiny_generators import NETWORK_FACTORIES, make_random_generator

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"precision": "fp32", "optimizer": "adam", "objective": "mf"}, 1e-3),
        ({"precision": "bf16", "accumulate": 2}, 5e-2),
        ({"precision": "bf16", "compile": True}, 5e-2),
    ],
    ids=["fp32", "bf16", "compiled"],
)
def test_training_steps_on_a_gpu_match_the_cpu(settings, tolerance):
    for name in ("msgpack", "PIL", "platformdirs", "psutil", "pydantic", "safetensors"):
        pytest.importorskip(name)
    from meanflow_serve.checkpoints.native import ModelConfig
    from meanflow_serve.training.config import TrainingConfig
    from meanflow_serve.training.distributed import DistributedContext
    from meanflow_serve.training.objective import NoiseAndTimesteps
    from meanflow_serve.training.trainer import Trainer

    model_config = ModelConfig(
        Architecture(128, 2, 2, 2, 4, 16), tuple("0123456789"), Guidance(1, 0.5)
    )
    weights = make_random_generator("SiT", NETWORK_FACTORIES["SiT"]).network.state_dict()

    def run_two_steps(device, **overrides):
        training_config = TrainingConfig(batch_size=16, **settings | overrides)
        trainer = Trainer(model_config, training_config, DistributedContext(device), weights)
        rng = torch.Generator()
        x, class_id = torch.randn(16, 4, 16, 16, generator=rng), torch.arange(16) % 10
        reports = [
            trainer.train_step(step, x, class_id, NoiseAndTimesteps.sample_like(x, rng))
            for step in range(2)
        ]
        assert not trainer.ema.head.weight.cpu().equal(weights["head.weight"])
        return [value for report in reports for value in astuple(report)]

    expected = run_two_steps("cpu", precision="fp32", compile=False)
    assert run_two_steps(resolve_devices("cuda").primary_device) == pytest.approx(
        expected, rel=tolerance
    )
