"""The quantized versions of each layer that an engine can run, with their expected savings."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from meanflow_serve.engines import ONNX_FILE, PROGRAM_FILE
from meanflow_serve.export.builder import EngineBuilder
from meanflow_serve.export.quantization.int8 import Int8Layer, calibrate_int8_layers
from meanflow_serve.export.rewrites.layers import find_layers, replace_layers
from meanflow_serve.export.trace import write_onnx_graph
from meanflow_serve.export.validation_run import BuiltEngine
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.dit import DiT
from meanflow_serve.model.wrapping.network import TracedNetwork

# With adaLN, each class scales every channel differently, so a DiT needs more calibration samples.
# A user-defined network may also be a DiT.
MIN_ADALN_CALIBRATION_COUNT = 48


@dataclass(frozen=True, eq=False)
class LayerQuantizationOption:
    layer_name: str
    run: Callable[[Tensor], Tensor]  # computes the layer's output as the engine would
    flop_fraction: float  # the layer's fraction of the FLOPs per image
    saving: float  # the expected saving, as a fraction of the time per image
    artifact: Any  # the Int8Layer or kernel configuration that is written to the engine's files
    precision: str = "int8"
    number_format: str = "int8"  # distinguishes one layer's options in the fingerprint


@dataclass(frozen=True)
class QuantizationSearchSpace:
    generator: Generator  # the module that `layer_name` is relative to
    options: list[LayerQuantizationOption]
    # Writes the engine's files for the selected options into a directory.
    write_files: Callable[[Collection[LayerQuantizationOption], Path], None]


def create_search_space(
    builder: EngineBuilder, base: BuiltEngine, integer_precisions: Collection[str]
) -> QuantizationSearchSpace:
    if base.candidate.descriptor.generates_cpu_kernels:
        return _create_kernel_search_space(builder, base, integer_precisions)
    return _create_onnx_search_space(builder)


def create_int8_options(
    layers: dict[str, Int8Layer], flops: float
) -> list[LayerQuantizationOption]:
    """Returns an option per layer, assuming int8 halves its time. `flops` is per forward pass."""
    fractions = {name: layer.flops / flops for name, layer in layers.items()}
    return [
        LayerQuantizationOption(name, layer, fractions[name], fractions[name] / 2, layer)
        for name, layer in layers.items()
    ]


def _create_onnx_search_space(builder: EngineBuilder) -> QuantizationSearchSpace:
    generator, samples = builder.rewritten_generator, builder.validation_samples
    class_id, seed = samples.get_calibration_inputs()
    may_use_adaln = isinstance(generator.network, DiT | TracedNetwork)
    network_inputs = (
        samples.get_calibration_inputs(MIN_ADALN_CALIBRATION_COUNT)
        if may_use_adaln and len(seed) < MIN_ADALN_CALIBRATION_COUNT
        else ([], [])
    )
    layers = calibrate_int8_layers(generator, class_id, seed, network_inputs)

    def write_files(selected: Collection[LayerQuantizationOption], directory: Path) -> None:
        replacements = {option.layer_name: option.artifact for option in selected}
        write_onnx_graph(replace_layers(generator, replacements), directory / ONNX_FILE)

    flops = builder.workload.flops / generator.spec.steps
    return QuantizationSearchSpace(generator, create_int8_options(layers, flops), write_files)


def _create_kernel_search_space(
    builder: EngineBuilder, base: BuiltEngine, integer_precisions: Collection[str]
) -> QuantizationSearchSpace:
    from meanflow_serve.engines.llvm.gemm import run_single_layer
    from meanflow_serve.engines.llvm.gemm_configs import (
        estimate_cost,
        list_int8_tilings,
        select_fastest_tiling,
        write_gemm_configs,
    )
    from meanflow_serve.engines.llvm.gemm_layers import find_gemm_layers
    from meanflow_serve.model.fx_graph import prepare_program

    # One entry per call, so a layer that runs in several steps appears several times.
    calls = [
        (gemm.weight_name, gemm.shape)
        for gemm in find_gemm_layers(prepare_program(builder.unbatched_program))
    ]
    base_costs = {
        shape: estimate_cost(select_fastest_tiling(shape, base.candidate.precision))
        for _, shape in calls
    }
    total_cost = sum(base_costs[shape] for _, shape in calls)
    total_flops = sum(shape.flops for _, shape in calls)
    options = []
    for name, layer in find_layers(builder.folded_generator, nn.Linear, nn.Conv2d).items():
        shapes = [shape for weight_name, shape in calls if weight_name == f"{name}.weight"]
        if len(set(shapes)) != 1:
            continue
        shape, min_cost, call_count = shapes[0], base_costs[shapes[0]], len(shapes)
        tilings = {
            "int16": [select_fastest_tiling(shape, "int16")],
            "int8": list_int8_tilings(shape),
        }
        for precision, tiling in ((p, tiling) for p in integer_precisions for tiling in tilings[p]):
            # An option is useful only if it is faster than every more accurate one.
            if (cost := estimate_cost(tiling)) < min_cost:
                min_cost = cost
                option = LayerQuantizationOption(
                    layer_name=name,
                    run=partial(run_single_layer, layer, tiling),
                    flop_fraction=call_count * shape.flops / total_flops,
                    saving=call_count * (base_costs[shape] - cost) / total_cost,
                    artifact=tiling.config,
                    precision=precision,
                    number_format=f"{tiling.config.format} tile {tiling.config.tile}",
                )
                options.append(option)

    def write_files(selected: Collection[LayerQuantizationOption], directory: Path) -> None:
        os.link(base.directory / PROGRAM_FILE, directory / PROGRAM_FILE)
        configs = {f"{option.layer_name}.weight": option.artifact for option in selected}
        write_gemm_configs(directory, configs)

    return QuantizationSearchSpace(builder.folded_generator, options, write_files)
