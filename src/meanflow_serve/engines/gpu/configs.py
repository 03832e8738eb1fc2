"""The kernel configuration of each convolution, and the file in which an export stores them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from meanflow_serve.engines import KERNEL_CONFIGS_FILE

# A kernel's block size: (pixels or tiles, maximum channel count, warp count).
Block = tuple[int, int, int]
# The block sizes to autotune, for the direct method's pixels and for Winograd's tiles.
PIXEL_BLOCKS: tuple[Block, ...] = ((64, 128, 4), (16, 128, 4), (128, 128, 8))
TILE_BLOCKS: tuple[Block, ...] = ((4, 64, 4), (2, 128, 4), (1, 256, 4))


@dataclass(frozen=True)
class ConvolutionShape:
    """Everything that a fused convolution's speed depends on, except the batch size."""

    input_channels: int
    output_channels: int
    height: int  # of the input
    width: int
    upsamples: bool
    has_norm: bool
    addend_size: tuple[int, ...]  # its height and width, or empty if there is no addend
    dtype: torch.dtype  # of the output

    @property
    def key(self) -> str:
        return " ".join(map(str, vars(self).values()))


@dataclass(frozen=True)
class KernelConfig:
    winograd: bool
    input_block: Block  # of the kernel before the GEMM
    output_block: Block  # of the kernel after it

    @property
    def block_options(self) -> tuple[Block, ...]:
        return TILE_BLOCKS if self.winograd else PIXEL_BLOCKS


DIRECT_CONFIG = KernelConfig(False, PIXEL_BLOCKS[0], PIXEL_BLOCKS[0])
WINOGRAD_CONFIG = KernelConfig(True, TILE_BLOCKS[0], TILE_BLOCKS[0])
LayerConfigs = tuple[KernelConfig, KernelConfig]  # for batch size 1, and for larger batches


def write_configs(directory: Path, gpu_name: str, configs: Mapping[str, LayerConfigs]) -> None:
    """Stores the configurations, by `LayerShape.key`, with the GPU model they were timed on."""
    layers = {key: list(map(asdict, pair)) for key, pair in configs.items()}
    (directory / KERNEL_CONFIGS_FILE).write_text(json.dumps({"gpu": gpu_name, "layers": layers}))


def read_configs(directory: Path) -> tuple[str, dict[str, LayerConfigs]]:
    """Returns the GPU name and the configurations that `write_configs` stored."""
    stored = json.loads((directory / KERNEL_CONFIGS_FILE).read_text())
    return stored["gpu"], {
        key: (_parse_config(**single), _parse_config(**batched))
        for key, (single, batched) in stored["layers"].items()
    }


def _parse_config(winograd: bool, **blocks: Any) -> KernelConfig:
    return KernelConfig(winograd, **{name: tuple(block) for name, block in blocks.items()})
