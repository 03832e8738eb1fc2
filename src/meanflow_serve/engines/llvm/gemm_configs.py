"""Each layer's kernel configurations, their estimated costs, and the file that stores them.

A layer's cost is estimated from the throughput of its number format on the instruction set. A
timing would make the selection, and so the images, depend on the host's other load.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from meanflow_serve.engines import LAYER_CONFIGS_FILE, winograd
from meanflow_serve.engines.llvm.cpu_target import CpuTarget, get_cpu_target
from meanflow_serve.engines.llvm.formats import FORMATS
from meanflow_serve.engines.llvm.launch import round_up
from meanflow_serve.engines.llvm.microkernel import MICROKERNEL_ROWS
from meanflow_serve.engines.llvm.tiling import GemmConfig, GemmShape, GemmTiling

# Costs are in units of one float32 vector FMA. They were fitted to timed layers.
INPUT_TRANSFORM_COSTS = {1: 16, 2: 26, 4: 36}  # per vector, by the format's values per word
OUTPUT_TRANSFORM_COST = 5  # per vector of accumulators
ACTIVATION_TRAFFIC_COST = 18  # per vector that is loaded or stored
WEIGHT_TRAFFIC_COST = 1.1  # per word loaded from memory, which overlaps with the GEMM
# By vector lanes, and then by values per word. A multiply-add takes two instructions in int16 and
# three in int8. The AVX2 values are measured; the others follow from AVX-512's two vector ports.
SPEEDUPS_WITHOUT_VNNI = {8: {1: 1, 2: 2 ** (2 / 3), 4: 2}, 16: {1: 1, 2: 1, 4: 2 ** (1 / 3)}}


def _list_tilings(shape: GemmShape, format: str) -> list[GemmTiling]:
    """Lists a layer's tilings in `format`, the most accurate first."""
    tile_sizes = winograd.INTERPOLATION_POINTS if shape.is_3x3 else [1]
    return [GemmTiling(shape, GemmConfig(format, size), get_cpu_target()) for size in tile_sizes]


def list_int8_tilings(shape: GemmShape) -> list[GemmTiling]:
    """Lists the int8 tilings, without the largest tile, which amplifies rounding error too much."""
    return _list_tilings(shape, "int8" if get_cpu_target().has_vnni else "int7")[:2]


def select_fastest_tiling(shape: GemmShape, format: str) -> GemmTiling:
    return min(_list_tilings(shape, format), key=estimate_cost)


def estimate_cost(tiling: GemmTiling) -> float:
    """Estimates a layer's time, in units of one float32 vector FMA."""
    shape, target, values_per_word = tiling.shape, tiling.target, tiling.format.values_per_word
    weight_count = shape.input_channels * tiling.padded_channels
    rows = round_up(tiling.tile_count, MICROKERNEL_ROWS)
    gemm_cost = rows * weight_count / target.lanes / _get_speedup(tiling.config.format, target)
    weight_cost = WEIGHT_TRAFFIC_COST * weight_count / values_per_word
    row_cost = (
        INPUT_TRANSFORM_COSTS[values_per_word] * shape.input_channels
        + OUTPUT_TRANSFORM_COST * tiling.padded_channels
    )
    values_per_pixel = shape.input_channels / (4 if shape.upsamples else 1) + shape.output_channels
    activation_cost = ACTIVATION_TRAFFIC_COST * (shape.height * shape.width * values_per_pixel)
    overhead = (tiling.point_count * rows * row_cost + activation_cost) / target.lanes
    return tiling.point_count * math.hypot(gemm_cost, weight_cost) + overhead


def _get_speedup(format: str, target: CpuTarget) -> float:
    """Returns the microkernel's throughput in `format`, relative to float32's."""
    if target.has_vnni:  # one instruction per multiply-add, as in float32
        return FORMATS[format].values_per_word
    return SPEEDUPS_WITHOUT_VNNI[target.lanes][FORMATS[format].values_per_word]


def write_gemm_configs(directory: Path, configs: Mapping[str, GemmConfig]) -> None:
    """Stores the configurations that override the engine's default, keyed by weight name."""
    stored = {name: asdict(config) for name, config in configs.items()}
    (directory / LAYER_CONFIGS_FILE).write_text(json.dumps(stored, indent=1))


def read_gemm_configs(directory: Path) -> dict[str, GemmConfig]:
    """Returns the stored overrides that this CPU can run. Without VNNI, int8 would saturate."""
    path = directory / LAYER_CONFIGS_FILE
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        name: GemmConfig(**fields)
        for name, fields in stored.items()
        if fields["format"] != "int8" or get_cpu_target().has_vnni
    }
