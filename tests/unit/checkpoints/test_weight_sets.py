"""EMA weights are detected in each known layout, and ambiguous layouts are rejected."""

import pytest
import torch

from meanflow_serve import MeanFlowError
from small_sit import add_prefix, assert_matches_reference, make_sit_weights, read_network

EMA, RAW = make_sit_weights(0), make_sit_weights(1)
# The layout of torch.optim.swa_utils.AveragedModel.
AVERAGED_MODEL = {"n_averaged": torch.tensor(5)} | add_prefix("module.", EMA)
EMA_TENSORS = list(EMA.values())


@pytest.fixture
def load_network(tmp_path):
    def save_and_read(content, weights=None):
        torch.save(content, tmp_path / "ckpt.pt")
        return read_network(tmp_path / "ckpt.pt", weights=weights)[0]

    return save_and_read


@pytest.mark.parametrize(
    "content",
    [
        {"model": RAW, "ema": AVERAGED_MODEL},
        {"model": RAW, "second": AVERAGED_MODEL},
        {"model": RAW, "model_ema": EMA},
        {"ema": {"model": RAW, "shadow": EMA}},
        {"state_dict": RAW, "state_dict_ema": add_prefix("module.", EMA)},
        {"state_dict": RAW, "ema": {"model": EMA, "decay": 0.999}},
        {"model": RAW, "ema": {"model": EMA}},
        {"model": RAW, "ema": {"shadow": EMA, "backup": {}}},
        {"state_dict": add_prefix("net.", RAW) | add_prefix("net_ema.", EMA)},
        {"state_dict": RAW, "callbacks": {"EMACallback": {"state_dict": EMA}}},
        {"ema": add_prefix("online_model.", RAW) | add_prefix("ema_model.", EMA)},
        RAW | {"ema": EMA | {"ema_step": torch.tensor(3)}},
    ],
)
def test_ema_and_raw_weights_are_distinguished(load_network, content):
    for requested, expected in ((None, EMA), ("ema", EMA), ("raw", RAW)):
        assert_matches_reference(load_network(content, requested), expected)


def test_averaged_model_loads_without_raw_weights(load_network):
    assert_matches_reference(load_network(AVERAGED_MODEL, "ema"), EMA)


@pytest.mark.parametrize("requested", [None, "ema"])
@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": RAW, "ema": {"shadow_params": EMA_TENSORS}},
        {"ema": {"model": RAW, "shadow_params": EMA_TENSORS}},
        {"ema": {"module": RAW, "shadow_params": EMA_TENSORS}},
        {"model": RAW, "ema_params": EMA_TENSORS},
        {"model": RAW, "avg_params": EMA_TENSORS},
        {"state_dict": RAW, "optimizer_states": [{"ema": tuple(EMA_TENSORS)}]},
        {"model": RAW, "ema": {key: tensor.numpy() for key, tensor in EMA.items()}},
        {"model": RAW, "model_ema": {key.replace(".", ""): t for key, t in EMA.items()}},
        RAW | add_prefix("ema_", EMA),
    ],
)
def test_unloadable_ema_raises_instead_of_using_raw_weights(load_network, content, requested):
    with pytest.raises(MeanFlowError, match=r"(?s)has EMA weights.*--weights"):
        load_network(content, requested)
    assert_matches_reference(load_network(content, "raw"), RAW)


@pytest.mark.parametrize(
    ("content", "requested", "message"),
    [
        ({"model": RAW, "ema_0.999": EMA, "ema_0.9999": EMA}, None, "several sets of EMA weights"),
        ({"model": RAW, "teacher": EMA}, None, "Cannot determine which"),
        ({"state_dict": RAW}, "ema", "no 'ema' weights"),
        ({"ema": {"model": EMA}}, "raw", "no 'raw' weights"),
    ],
)
def test_ambiguous_or_missing_weight_set_is_rejected(load_network, content, requested, message):
    with pytest.raises(MeanFlowError, match=message):
        load_network(content, requested)


def test_optimizer_moments_and_ema_loss_are_not_ema_weights(load_network):
    moments = {i: {"exp_avg": t, "exp_avg_sq": t} for i, t in enumerate(EMA_TENSORS)}
    content = {"model": RAW, "opt": {"state": moments}, "ema_loss": torch.ones(1), "ema": None}
    assert_matches_reference(load_network(content), RAW)
