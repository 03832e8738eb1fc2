import numpy as np
import torch

import meanflow_serve
from meanflow_serve.export.quantization.int8 import calibrate_int8_layers
from meanflow_serve.export.quantization.layer_options import (
    LayerQuantizationOption,
    create_int8_options,
)
from meanflow_serve.export.quantization.search import estimate_added_errors, select_within_budget
from meanflow_serve.export.rewrites.layers import replace_layers
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_rms_errors

CLASSES, SEEDS = [i % 10 for i in range(40)], range(40)


def compute_mse(model, reference):
    unseen_inputs = CLASSES, range(100, 140)
    return np.square(
        compute_rms_errors(model.images(*unseen_inputs), reference.images(*unseen_inputs)) / 255
    ).mean()


def test_smoothing_limits_error_from_outlier_channels(demo_generator):
    def compute_error(generator):
        int8_layers = calibrate_int8_layers(generator, CLASSES, SEEDS)
        return compute_mse(replace_layers(generator, int8_layers), generator)

    with_outliers = meanflow_serve.load()
    for block in with_outliers.network.blocks:  # scales two v channels by 100, preserving outputs
        block.attention.qkv.weight[256:258] *= 100
        block.attention.qkv.bias[256:258] *= 100
        block.attention.proj.weight[:, :2] /= 100
    assert compute_error(with_outliers) < 2 * compute_error(demo_generator)


def test_more_calibration_classes_reduce_adaln_error(demo_generator):
    def compute_error(*network_inputs):
        return compute_mse(
            replace_layers(
                demo_generator,
                calibrate_int8_layers(demo_generator, [1] * 4, range(4), *network_inputs),
            ),
            demo_generator,
        )

    assert compute_error((CLASSES, SEEDS)) < compute_error() / 2


def test_error_estimate_is_accurate_and_excludes_worst_layer(demo_generator):
    int8_layers = calibrate_int8_layers(demo_generator, CLASSES, SEEDS)
    int8_layers["network.blocks.2.mlp.0"].step *= 8
    int8_layers["network.blocks.2.mlp.0"].weight.bitwise_and_(-16).add_(8)
    samples = make_noise(range(200, 240), demo_generator.noise_shape), torch.tensor(CLASSES)
    errors = estimate_added_errors(demo_generator, create_int8_options(int8_layers, 1e9), *samples)
    assert max(errors, key=errors.get).layer_name == "network.blocks.2.mlp.0"
    selected = select_within_budget(sum(errors.values()) / 2, errors)
    replacements = {option.layer_name: option.artifact for option in selected}
    assert "network.blocks.2.mlp.0" not in replacements and len(replacements) > len(int8_layers) / 2
    predicted_error = sum(errors[option] for option in selected)
    assert (
        0.5
        < compute_mse(replace_layers(demo_generator, replacements), demo_generator)
        / predicted_error
        < 10
    )


def test_select_within_budget_returns_one_option_per_layer():
    table = [("a", 1, 1), ("a", 2, 10), ("b", 1, 2), ("b", 3, 5)]
    errors = {
        LayerQuantizationOption(layer, None, 0, saving, None): error
        for layer, saving, error in table
    }

    def select_savings(budget):
        return {option.layer_name: option.saving for option in select_within_budget(budget, errors)}

    assert select_savings(0.5) == {}
    assert select_savings(3) == {"a": 1, "b": 1}
    assert select_savings(14) == {"a": 1, "b": 3}
    assert select_savings(15) == {"a": 2, "b": 3}
