import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.data.dataset import DatasetSummary
from meanflow_serve.training import presets
from meanflow_serve.training.config import TrainingConfig


@pytest.mark.parametrize(
    ("image_size", "size", "model"),
    [(28, 28, "T/4"), (32, 32, "T/4"), (50, 48, "S/4"), (3000, 64, "S/4")],
)
def test_default_size_and_model_follow_the_dataset_image_size(image_size, size, model):
    config = TrainingConfig().fill_defaults(DatasetSummary(("a",), image_size, False), vae=None)
    assert (config.size, config.model) == (size, model)


def test_options_override_config_file_which_overrides_preset(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('\ufeffpreset = "ImageNet-L2"\r\nbatch-size = 8\r\nsteps = 5\nmodel = "b/2"\n')
    settings = presets.resolve_settings({"steps": 7, "kappa": None}, path)
    assert [settings[key] for key in ("steps", "batch_size", "model", "kappa")] == [
        7,
        8,
        "B/2",
        0.92,
    ]
    scales = [
        TrainingConfig(**presets.resolve_settings({"preset": p}, None)).guidance.scale
        for p in presets.PRESETS
    ]
    assert scales[1:] == pytest.approx([3, 2, 2, 2.5, 2.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("leraning_rate = 1", "Did you mean learning_rate"),
        ("[train]\nsteps = 1", "unknown key 'train'"),
        ("steps = 0", "steps = 0: .* 1"),
        ("steps = true", "steps = True"),
        ("kappa = nan", "finite"),
        ('optimizer = "sgd"', "'muon' or 'adam'"),
        ('preset = "huge"', "Unknown preset"),
        ("steps: 1", "not a TOML file"),
    ],
)
def test_invalid_config_file_is_rejected(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(MeanFlowError, match=message):
        presets.resolve_settings({}, tmp_path / "config.toml")
