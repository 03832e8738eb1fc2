"""Compiles a kernel for its operands' strides, and launches it on PyTorch's threads."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import llvmlite
import torch
from torch import Tensor

from meanflow_serve.engines.artifact_cache import CachedArtifact
from meanflow_serve.engines.llvm import memory
from meanflow_serve.engines.llvm.cpu_target import CpuTarget
from meanflow_serve.engines.llvm.expressions import KernelOperands, OperandLayout
from meanflow_serve.engines.llvm.jit import WORD_BYTES, KernelBuilder, Pointer, load_kernel
from meanflow_serve.errors import MeanFlowError


class WorkspaceAllocator:
    """A bump allocator that runs while a kernel is emitted, to lay out its workspace."""

    def __init__(self, base: Pointer) -> None:
        self.base, self.word_count = base, 0

    def allocate(self, word_count: int) -> Pointer:
        address = self.base + self.word_count
        self.word_count += round_up(word_count, memory.CACHE_LINE_WORDS)
        return address


@dataclass(frozen=True)
class KernelContext:
    """A kernel's IR builder and arguments, for `KernelSpec.emit`."""

    builder: KernelBuilder
    output: Pointer
    weights: Pointer
    operands: KernelOperands
    shared: WorkspaceAllocator  # the workspace that all threads share
    private: WorkspaceAllocator  # the per-thread workspace


class KernelSpec(Protocol):
    """A hashable description of a kernel. Its repr keys the compiled code."""

    @property
    def lanes(self) -> int | None: ...
    def __hash__(self) -> int: ...
    def emit(self, context: KernelContext) -> None: ...


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


# The stride between the threads' private workspaces. Untouched pages use no physical memory.
PRIVATE_WORKSPACE_WORDS = 2**22
HEADER = struct.Struct("<q")  # the size of a compiled kernel's shared workspace, in words


@cache
def _get_kernel(
    spec: KernelSpec, layouts: tuple[OperandLayout, ...], target: CpuTarget
) -> tuple[Callable[..., None], int]:
    """Returns the kernel's launch function, and the size of its shared workspace in words."""
    artifact = CachedArtifact(
        "CPU kernels of the llvm engine", llvmlite.__version__, (spec, layouts, target)
    )
    if not (payload := artifact.load(Path.read_bytes)):
        payload = _compile_kernel(spec, layouts, target)
        artifact.store(lambda file: file.write(payload))
    (shared_words,) = HEADER.unpack_from(payload)
    return load_kernel(payload[HEADER.size :], target), shared_words


def _compile_kernel(
    spec: KernelSpec, layouts: tuple[OperandLayout, ...], target: CpuTarget
) -> bytes:
    """Returns HEADER followed by the kernel's object code."""
    builder = KernelBuilder(target, spec.lanes)
    output, weights, shared, private, *operands = builder.load_arguments(4 + len(layouts))
    context = KernelContext(
        builder,
        output,
        weights,
        KernelOperands(builder, operands, layouts),
        WorkspaceAllocator(shared),
        WorkspaceAllocator(private + builder.get_thread_index() * PRIVATE_WORKSPACE_WORDS),
    )
    spec.emit(context)
    if (word_count := context.private.word_count) > PRIVATE_WORKSPACE_WORDS:
        raise MeanFlowError(
            f"a layer needs {word_count} words of workspace per thread, and the llvm engine's "
            f"limit is {PRIVATE_WORKSPACE_WORDS}."
        )
    return HEADER.pack(context.shared.word_count) + builder.compile()


class KernelLauncher:
    """Launches a spec's kernel, and compiles it once for each set of operand strides."""

    def __init__(self, spec: KernelSpec, channel_axis: int, target: CpuTarget) -> None:
        self.spec, self.channel_axis, self.target = spec, channel_axis, target
        # By operand strides: the launch function, the shared workspace's size in words, and the
        # indices of the operands that must be copied to a channels-last layout.
        self._compiled: dict[object, tuple[Callable[..., None], int, list[int]]] = {}

    def _needs_copy(self, x: Tensor) -> bool:
        axis = self.channel_axis
        return x.ndim >= -axis and x.stride(axis) != 1 and x.shape[axis] != 1

    def _to_channels_last(self, operands: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
        axis = self.channel_axis
        return [
            x.movedim(axis, -1).contiguous().movedim(-1, axis) if i in indices else x
            for i, x in enumerate(operands)
        ]

    def __call__(self, output: Tensor, weights_address: int, operands: Sequence[Tensor]) -> None:
        if (key := tuple(map(Tensor.stride, operands))) not in self._compiled:
            indices = [i for i, x in enumerate(operands) if self._needs_copy(x)]
            layouts = tuple(
                OperandLayout.from_tensor(x, self.channel_axis)
                for x in self._to_channels_last(operands, indices)
            )
            self._compiled[key] = *_get_kernel(self.spec, layouts, self.target), indices
        launch, shared_words, indices = self._compiled[key]
        if indices:
            operands = self._to_channels_last(operands, indices)
        private_words = torch.get_num_threads() * PRIVATE_WORKSPACE_WORDS
        private = memory.get_workspace_address(private_words + shared_words)
        shared = private + WORD_BYTES * private_words
        launch(output.data_ptr(), weights_address, shared, private, *map(Tensor.data_ptr, operands))
