"""The kernel that reduces a GroupNorm to a per-channel gain and shift.

The next layer's prologue applies them, so the normalized tensor is never written to memory.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from meanflow_serve.engines.llvm.cpu_target import CpuTarget
from meanflow_serve.engines.llvm.expressions import FIRST_OPERAND
from meanflow_serve.engines.llvm.jit import Pointer, Variable
from meanflow_serve.engines.llvm.launch import KernelContext, KernelLauncher

# The rows are reduced in fixed slices, so that the result does not depend on the thread count.
MAX_SLICE_COUNT = 16


@dataclass(frozen=True)
class GroupNormSpec:
    height: int
    width: int
    channels: int
    groups: int
    epsilon: float
    lanes: None = None

    def emit(self, context: KernelContext) -> None:
        builder, lanes, channels = context.builder, context.builder.lanes, self.channels
        slice_count = math.gcd(self.height, MAX_SLICE_COUNT)
        slice_rows, pixels = self.height // slice_count, self.height * self.width
        # Subtracting a pivot pixel avoids catastrophic cancellation when the mean is large.
        pivot = context.operands.get_address(0, self.height // 2, self.width // 2)
        sums = context.shared.allocate(slice_count * 2 * channels)
        unroll_factor = math.gcd(self.width, 4)
        for task in builder.parallel_range(slice_count):
            slice_sums = sums + task * 2 * channels
            for c in builder.range(2 * channels, lanes):
                slice_sums.store(c, builder.make_vector(0.0))
            for y in builder.range((task + 1) * slice_rows, start=task * slice_rows):
                for x in builder.range(self.width, unroll_factor):
                    for c in builder.range(channels, lanes):
                        total, squares = (slice_sums.load(i + c, lanes) for i in (0, channels))
                        for i in range(unroll_factor):
                            (value,) = context.operands.make_loader(y, x + i, c)(0)
                            context.operands.prefetch(FIRST_OPERAND, y, x + i, c)
                            value -= pivot.load(c, lanes)
                            total, squares = total + value, squares + value * value
                        slice_sums.store(c, total)
                        slice_sums.store(channels + c, squares)
        builder.emit_barrier()
        for _ in builder.parallel_range(1):
            for c in builder.range(channels, lanes):
                parts = [sums.load(i * channels + c, lanes) for i in range(2 * slice_count)]
                mean, square = (sum(parts[i::2], builder.make_vector(0.0)) / pixels for i in (0, 1))
                sums.store(c, pivot.load(c, lanes) + mean)
                sums.store(channels + c, (square - mean * mean).maximum(0))
            self._emit_affine(context, sums, sums + channels)

    def _emit_affine(self, context: KernelContext, means: Pointer, variances: Pointer) -> None:
        """Combines the per-channel `means` and `variances` by group, into gains and shifts."""
        builder, group_size = context.builder, self.channels // self.groups
        _, weight, bias = context.operands.pointers
        for first_channel in builder.range(self.channels, group_size):
            mean, variance = (Variable(builder.make_scalar(x)) for x in (0, self.epsilon))
            for c in builder.range(first_channel + group_size, start=first_channel):
                mean.value += means.load(c) * (1 / group_size)
            for c in builder.range(first_channel + group_size, start=first_channel):
                offset = means.load(c) - mean.value
                variance.value += (variances.load(c) + offset * offset) * (1 / group_size)
            scale = 1 / variance.value.call_intrinsic("sqrt")
            for c in builder.range(first_channel + group_size, start=first_channel):
                gain = weight.load(c) * scale
                context.output.store(c, gain)
                context.output.store(self.channels + c, bias.load(c) - gain * mean.value)


class GroupNormKernel:
    def __init__(self, spec: GroupNormSpec, target: CpuTarget) -> None:
        self.channels, self.launch = spec.channels, KernelLauncher(spec, -3, target)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        """Returns the gain and the shift, each as [1, channels, 1, 1]."""
        output = torch.empty(2, 1, self.channels, 1, 1, dtype=torch.float32)
        self.launch(output, 0, (x, weight, bias))
        return output.unbind()
