"""Searches for the per-layer quantization that saves the most time and passes the parity check."""

import logging
import math
import shutil
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from tqdm import tqdm

from meanflow_serve.errors import ParityError
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.parity import BLEND_MARGIN, SENSITIVITY_MARGIN, ValidationSamples
from meanflow_serve.export.quantization.layer_options import (
    LayerQuantizationOption,
    QuantizationSearchSpace,
    create_search_space,
)
from meanflow_serve.export.rewrites.layers import register_forward_hooks
from meanflow_serve.export.validation_run import BuiltEngine, PrecisionBreakdown
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.noise import make_noise

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
# The parity check bounds the maximum error, and `estimate_added_errors` predicts the mean. Their
# ratio starts at the check's margin for a trained network, and each attempt measures it again.
INITIAL_ERROR_RATIO = BLEND_MARGIN**2
TARGET_MARGIN_DECIBELS = 0.6  # added to --min-psnr, since the prediction is approximate
MIN_SAVING_INCREASE = 0.04  # the extra fraction of time that justifies an attempt after a pass


def _psnr_to_mse(psnr: float) -> float:
    return 10 ** (-psnr / 10)


def quantize_engine(
    builder: EngineBuilder,
    base: BuiltEngine,
    integer_precisions: Sequence[str],
    required_precision: str,
    min_saving: float = 0.0,
) -> BuiltEngine:
    """Rebuilds `base` with as many layers in `integer_precisions` as the parity check allows.

    The result has at least one layer in `required_precision`, and is expected to save more than
    `min_saving` of the time. If no attempt passes, the last one is returned.
    """
    log.info("Trying per-layer quantization to %s.", " and ".join(integer_precisions))
    search_space = create_search_space(builder, base, integer_precisions)

    def is_useful(breakdown: PrecisionBreakdown) -> bool:
        return breakdown.saving > min_saving and required_precision in breakdown.fractions

    fastest_options = select_within_budget(math.inf, dict.fromkeys(search_space.options, 0.0))
    if not is_useful(fastest := _compute_breakdown(fastest_options)):
        raise ParityError(f"on this CPU it can save at most {fastest.saving:.0%} of the time.")
    errors = _estimate_parity_errors(search_space, builder.validation_samples)
    min_psnr = builder.options.min_psnr
    base_error = _psnr_to_mse(base.parity.psnr_lower_bound)
    budget = max(0.0, _psnr_to_mse(min_psnr + TARGET_MARGIN_DECIBELS) - base_error)

    error_ratio = INITIAL_ERROR_RATIO
    result: BuiltEngine | None = None
    for _ in range(MAX_ATTEMPTS):
        selected = select_within_budget(budget / error_ratio, errors)
        breakdown = _compute_breakdown(selected)
        best = result if result and builder.passes_parity(result) else None
        if not is_useful(breakdown):
            break
        if best and breakdown.saving < best.breakdown.saving + MIN_SAVING_INCREASE:
            break
        write_files = partial(search_space.write_files, selected)
        built = builder.build_quantized(base.candidate, write_files, breakdown)
        result, discarded = (
            (best, built) if best and not builder.passes_parity(built) else (built, result)
        )
        if discarded:  # each ONNX graph is as large as the model
            shutil.rmtree(discarded.directory)
        measured_error = _psnr_to_mse(built.parity.psnr_lower_bound) - base_error
        if not (predicted_error := sum(map(errors.__getitem__, selected))):  # untrained network
            break
        error_ratio = max(measured_error / predicted_error, error_ratio / 4)
    if result is None:
        raise ParityError(
            f"too few layers can be quantized within --min-psnr {min_psnr:g}. "
            f"They would save {breakdown.saving:.0%} of the time."
        )
    return result


def _compute_breakdown(options: Collection[LayerQuantizationOption]) -> PrecisionBreakdown:
    int8, int16 = (
        sum((option.flop_fraction for option in options if option.precision == precision), 0.0)
        for precision in ("int8", "int16")
    )
    layers = tuple(sorted(f"{option.layer_name} {option.number_format}" for option in options))
    return PrecisionBreakdown(int8, int16, sum(option.saving for option in options), layers)


def _estimate_parity_errors(
    search_space: QuantizationSearchSpace, samples: ValidationSamples
) -> dict[LayerQuantizationOption, float]:
    """Returns each option's error on seeded inputs plus its directional error on sensitive ones."""
    generator, options = search_space.generator, search_space.options
    (class_id, seed), sensitive = samples.get_calibration_inputs(), samples.sensitive_inputs
    rows = slice(max(1, len(seed) // 8))
    noise = make_noise(seed[rows], generator.noise_shape)
    errors = estimate_added_errors(generator, options, noise, torch.tensor(class_id[rows]))
    # A high-sensitivity input amplifies the network's rounding error, but not the decoder's.
    network_options = [option for option in options if option.layer_name.startswith("network.")]
    if network_options and len(sensitive.noise):
        arrays = sensitive.noise, sensitive.class_id, sensitive.direction
        inputs = (torch.tensor(x[rows]) for x in arrays)
        for option, error in estimate_added_errors(generator, network_options, *inputs).items():
            errors[option] += SENSITIVITY_MARGIN**2 * error
    return errors


def estimate_added_errors(
    generator: Generator,
    options: Collection[LayerQuantizationOption],
    noise: Tensor,
    class_id: Tensor,
    direction: Tensor | None = None,
) -> dict[LayerQuantizationOption, float]:
    """Estimates the mean squared error that each option adds to an image scaled to [0, 1].

    One backward pass from a random image direction gives the first-order effect of every
    activation on the image, so no layer needs a separate forward pass. With a unit `direction`
    of shape [N, H * W * C], only the error along that direction is estimated.
    """
    totals = dict.fromkeys(options, 0.0)

    def save_activations(
        name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
    ) -> None:
        saved = [inputs[0].detach(), output.detach()]

        def accumulate_errors(gradient: Tensor) -> None:
            x, expected = saved
            saved.clear()
            for option in (option for option in options if option.layer_name == name):
                totals[option] += float((option.run(x) - expected).mul_(gradient).square_().sum())
                progress.update()

        output.register_hook(accumulate_errors)

    layers = {option.layer_name: generator.get_submodule(option.layer_name) for option in options}
    run_count = len(options) * generator.spec.steps
    progress = tqdm(desc="Estimating layer errors", total=run_count, leave=False, disable=None)
    with progress, register_forward_hooks(layers, save_activations), torch.enable_grad():
        noise = noise.clone().requires_grad_()
        x = generator.render_images(noise, class_id).permute(0, 2, 3, 1)
        direction = make_noise(range(len(x)), x.shape[1:]) if direction is None else direction
        x.clamp(-1, 1).backward(direction.view(x.shape), inputs=[noise])
    return {option: total / (4 * x.numel()) for option, total in totals.items()}


def select_within_budget(
    budget: float, errors: Mapping[LayerQuantizationOption, float]
) -> list[LayerQuantizationOption]:
    """Selects at most one option per layer, maximizing the saving for a total error of `budget`.

    The selection is greedy: each iteration applies the change with the lowest error per saving.
    """
    selected: dict[str, LayerQuantizationOption] = {}
    while True:
        changes = []
        for option, error in errors.items():
            saving = option.saving
            if current := selected.get(option.layer_name):
                error, saving = error - errors[current], saving - current.saving
            if saving > 0 and error <= budget:
                changes.append((error / saving, error, option))
        if not changes:
            return list(selected.values())
        _, error, option = min(changes, key=lambda change: change[0])
        selected[option.layer_name], budget = option, budget - error
