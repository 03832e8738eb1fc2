"""Autotuning the custom kernels, with simulated timings."""

import pytest
import torch

from meanflow_serve.engines import PROGRAM_FILE, EngineSetup
from meanflow_serve.engines.gpu import tuning
from meanflow_serve.engines.gpu.configs import (
    DIRECT_CONFIG,
    TILE_BLOCKS,
    KernelConfig,
    read_configs,
)
from meanflow_serve.export.rewrites.exact import fold_conditioning
from meanflow_serve.export.rewrites.fp16 import convert_to_fp16
from meanflow_serve.export.trace import write_program
from tiny_generators import make_tiny_generator


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("program")
    write_program(
        convert_to_fp16(fold_conditioning(make_tiny_generator("SiT")), [0], [0]),
        directory / PROGRAM_FILE,
    )
    return directory


@pytest.fixture
def tune(directory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")

    def run_tuning(time_layer):
        monkeypatch.setattr(tuning, "time_layer", time_layer)
        tuning.tune_program(directory, EngineSetup("fp16", "cuda:0", (4, 16, 16), (1, 2, 8)))
        gpu_name, configs = read_configs(directory)
        assert gpu_name == "H100" and len(configs) > 3
        return configs

    return run_tuning


def test_fastest_config_is_selected_per_layer_and_batch_size(tune):
    def time_layer(shape, config, batch_size, device):
        winograd_time = 0.5 if (shape.input_channels, batch_size) == (64, 8) else 2
        block_factor = 0.8 if config.output_block == TILE_BLOCKS[2] else 1
        return winograd_time * block_factor if config.winograd else 1

    winograd = KernelConfig(True, TILE_BLOCKS[0], TILE_BLOCKS[2])
    for key, configs in tune(time_layer).items():
        assert configs == (DIRECT_CONFIG, winograd if key.startswith("64 ") else DIRECT_CONFIG)


def test_timing_noise_changes_no_configuration(tune):
    noise = torch.Generator().manual_seed(0)
    configs = tune(lambda *_: 1 + 0.04 * torch.rand(1, generator=noise).item())
    assert set(configs.values()) == {(DIRECT_CONFIG, DIRECT_CONFIG)}
