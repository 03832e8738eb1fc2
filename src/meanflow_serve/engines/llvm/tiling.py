"""How a layer is divided into tiles and GEMMs, and how its weights are packed for the kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from meanflow_serve.engines import winograd
from meanflow_serve.engines.llvm import memory
from meanflow_serve.engines.llvm.cpu_target import CpuTarget
from meanflow_serve.engines.llvm.formats import FORMATS, HEADER_ROWS, NumberFormat
from meanflow_serve.engines.llvm.launch import ceil_div, round_up

CHANNEL_MULTIPLE = 32  # the input channel count must be a multiple of this
MAX_CHUNK_WIDTH = 64


@dataclass(frozen=True)
class GemmShape:
    """A layer's dimensions. A linear layer is a 1x1 convolution over one row of tokens."""

    height: int  # of the output
    width: int
    input_channels: int
    output_channels: int
    is_3x3: bool = False
    upsamples: bool = False  # whether nearest-neighbor 2x upsampling precedes the convolution

    @property
    def flops(self) -> int:
        weight_count = self.input_channels * self.output_channels * (9 if self.is_3x3 else 1)
        return 2 * self.height * self.width * weight_count


@dataclass(frozen=True)
class GemmConfig:
    """A layer's kernel configuration. Exports store these fields by name."""

    format: str  # a key of FORMATS
    tile: int = 1  # the Winograd tile size, or 1 for a layer with no transform


@dataclass(frozen=True)
class GemmTiling:
    shape: GemmShape
    config: GemmConfig
    target: CpuTarget

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.config.format]

    @property
    def transforms(self) -> winograd.WinogradTransforms:
        return winograd.get_transforms(self.config.tile, self.shape.upsamples)

    @property
    def point_count(self) -> int:
        """The number of GEMMs, one per point of the 2D transform. Each has a row per tile."""
        return self.transforms.point_count**2 if self.shape.is_3x3 else 1

    @property
    def tiles_per_row(self) -> int:
        return ceil_div(self.shape.width, self.config.tile)

    @property
    def tile_count(self) -> int:
        return self.tiles_per_row * ceil_div(self.shape.height, self.config.tile)

    @property
    def depth_words(self) -> int:
        """The GEMM's inner dimension K, in 32-bit words."""
        return self.shape.input_channels // self.format.values_per_word

    @property
    def padded_channels(self) -> int:
        return round_up(self.shape.output_channels, memory.CACHE_LINE_WORDS)

    @property
    def chunk_width(self) -> int:
        """The number of output channels that are multiplied before one output transform."""
        return math.gcd(self.padded_channels, MAX_CHUNK_WIDTH)

    @property
    def panel_width(self) -> int:
        """The number of output channels that one microkernel call accumulates in registers."""
        return min(self.chunk_width, self.target.max_panel_width)

    def pack_weights(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the bias, followed by the weights in the order that the kernel reads them."""
        shape, columns = self.shape, self.padded_channels
        padding = columns - shape.output_channels
        panel_shape = HEADER_ROWS + self.depth_words, self.panel_width
        layout = (
            columns // self.chunk_width,
            self.point_count,
            self.chunk_width // self.panel_width,
            *panel_shape,
        )
        packed = torch.from_numpy(memory.allocate_aligned(columns + math.prod(layout)))
        packed[:columns] = 0 if bias is None else F.pad(bias, (0, padding))
        taps = F.pad(weight.reshape(shape.output_channels, -1), (0, 0, 0, padding))
        transform_1d = torch.tensor(self.transforms.weights if shape.is_3x3 else [[1.0]])
        transform = torch.kron(transform_1d, transform_1d).float()
        chunks = packed[columns:].view(torch.int32).view(layout)
        for chunk, chunk_taps in zip(chunks, taps.split(self.chunk_width), strict=True):
            transformed = transform @ chunk_taps.reshape(-1, transform.shape[1]).T
            panels = transformed.view(self.point_count, -1, self.panel_width, shape.input_channels)
            chunk.copy_(self.format.pack_weights(panels).mT)
        return packed
