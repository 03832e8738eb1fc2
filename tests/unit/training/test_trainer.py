from types import SimpleNamespace

import pytest
import torch

from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.system import host
from meanflow_serve.training import presets
from meanflow_serve.training.config import TrainingConfig
from meanflow_serve.training.distributed import DistributedContext
from meanflow_serve.training.trainer import Trainer, estimate_accumulation_steps

XL2_MODEL_CONFIG = ModelConfig(Architecture.from_name("XL/2", 4, 32), tuple(map(str, range(1000))))


@pytest.mark.parametrize(("gigabytes", "expected_size"), [(16, 1), (24, 4), (80, 32)])
def test_micro_batch_size_accounts_for_weights_and_optimizer_state(
    gigabytes, expected_size, monkeypatch
):
    properties = SimpleNamespace(total_memory=gigabytes * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert (
        256 // estimate_accumulation_steps(XL2_MODEL_CONFIG, 256, DistributedContext("cuda:0"))
        == expected_size
    )


def test_model_exceeding_memory_limit_is_rejected_before_allocation(monkeypatch):
    monkeypatch.setattr(host, "get_memory_limit", lambda: 8 * 10**9)
    with pytest.raises(
        MeanFlowError, match=r"XL/2 requires about 15\.\d GB, but each process has 8\.0"
    ):
        Trainer(XL2_MODEL_CONFIG, TrainingConfig(), DistributedContext("cpu"))


def test_imagenet_presets_use_paper_initialization():
    settings = presets.resolve_settings({"preset": "imagenet-b2"}, None)
    model_config = ModelConfig(Architecture(256, 1, 4, 2, 4, 8), tuple(map(str, range(100))))
    weights = Trainer(
        model_config, TrainingConfig(**settings), DistributedContext("cpu")
    ).network.state_dict()
    for name, weight in weights.items():
        if name.endswith("bias") or name.startswith(("head", "modulation")):
            expected = 0
        else:
            expected = 0.02 if "embedding" in name else (2 / sum(weight.shape)) ** 0.5
        assert float(weight.square().mean().sqrt()) == pytest.approx(expected, rel=0.05), name
    # Checkpoints of release 0.2.0 have no `weight_init`, and must resume with the same preset.
    saved_fields = {name: value for name, value in settings.items() if name != "weight_init"}
    assert TrainingConfig.from_saved(saved_fields, settings).model == "B/2"
