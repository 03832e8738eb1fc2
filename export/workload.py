"""Measures the cost of generating one image, and derives batch sizes from it."""

import math
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from meanflow_serve.export.options import Candidate
from meanflow_serve.model.generator import Generator
from meanflow_serve.protocol.tensors import round_down_batch_size
from meanflow_serve.system import host
from meanflow_serve.system.devices import find_gpus

MAX_DEFAULT_BATCH = 256
DEFAULT_GPU_MEMORY_BYTES = 8 * 2**30  # assumed for a plan built without a GPU
LIVE_ACTIVATION_COUNT = 4  # the assumed peak memory, in multiples of the largest activation
# Limits on a compiled CPU program. Larger batches are no faster, and each program copies the
# weights. The element counts refer to the largest activation.
MAX_CPU_PROGRAM_FLOPS, MAX_CPU_PROGRAM_BATCH, MAX_CPU_PROGRAM_ELEMENTS = 25e9, 32, 2**23
# CPU throughput stops improving once a batch's largest activation has this many elements.
MAX_CPU_BATCH_ELEMENTS = 2**26
# 32 images of a B/2 latent model. This saturates a large GPU, and takes a second on a small one.
MAX_GPU_BATCH_FLOPS = 25e12
# A batch's noise is copied through shared memory and pinned memory, which are both limited.
MAX_GPU_BATCH_NOISE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Workload:
    flops: int
    max_activation_elements: int
    noise_bytes: int
    network_flops: int = 0  # the part of `flops` before any decoder

    @classmethod
    def from_generator(cls, generator: Generator) -> "Workload":
        activation_sizes = []

        def record_size(layer: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor):
                activation_sizes.append(output.numel())

        with (
            nn.modules.module.register_module_forward_hook(record_size),
            FlopCounterMode(display=False) as counter,
        ):
            generator.images([0], [0])
        decoder_counts = counter.get_flop_counts().get(f"{type(generator).__name__}.decoder", {})
        noise_elements = math.prod(generator.noise_shape)
        # The counter covers only GEMMs and convolutions, and a user-defined network may have none.
        return cls(
            max(noise_elements, counter.get_total_flops()),
            max([noise_elements, *activation_sizes]),
            4 * noise_elements,
            counter.get_total_flops() - sum(decoder_counts.values()),
        )

    def get_compiled_batch_sizes(self, candidate: Candidate, max_batch: int) -> tuple[int, ...]:
        """Returns the batch sizes to compile for: powers of two up to a limit, and the limit."""
        if not candidate.descriptor.supports_batching:
            max_size = 1
        elif candidate.runs_on_cpu:
            activation_bound = MAX_CPU_PROGRAM_ELEMENTS / self.max_activation_elements
            useful_size = min(
                MAX_CPU_PROGRAM_BATCH, MAX_CPU_PROGRAM_FLOPS / self.flops, activation_bound
            )
            max_size = round_down_batch_size(min(max_batch, useful_size))
        elif candidate.descriptor.builds_plan:
            max_size = max_batch  # Triton's backend cannot split a batch across calls
        else:
            max_size = min(max_batch, self.get_default_max_batch(candidate))
        return tuple(sorted({max_size, *(1 << i for i in range(max_size.bit_length()))}))

    def get_default_max_batch(self, candidate: Candidate) -> int:
        """Returns the largest useful power of two whose activations fit in half the memory."""
        if candidate.runs_on_cpu:
            memory_bytes = host.get_memory_limit()
            useful_size = MAX_CPU_BATCH_ELEMENTS / self.max_activation_elements
        else:
            gpu_memory_bytes = [find_gpus()[index].memory or 0 for index in candidate.devices.gpus]
            memory_bytes = min(gpu_memory_bytes, default=DEFAULT_GPU_MEMORY_BYTES)
            useful_size = min(
                MAX_GPU_BATCH_FLOPS / self.flops, MAX_GPU_BATCH_NOISE_BYTES / self.noise_bytes
            )
        # GPU kernels use 32-bit tensor indices.
        max_elements = min(memory_bytes // 2 // (4 * LIVE_ACTIVATION_COUNT), 2**31 - 1)
        return round_down_batch_size(
            min(MAX_DEFAULT_BATCH, useful_size, max_elements // self.max_activation_elements)
        )
