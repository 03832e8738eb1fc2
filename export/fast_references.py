"""Runs the validation samples' most expensive passes on the llvm engine instead of in PyTorch.

Each engine is used only if compiling it pays off, and only after it has matched PyTorch.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.export import ExportedProgram

from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.errors import describe_root_cause
from meanflow_serve.export.rewrites.layers import replace_layers
from meanflow_serve.model.fx_graph import prepare_program
from meanflow_serve.model.generator import Generator, make_zero_inputs, use_ieee_float32
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system import host
from meanflow_serve.system.devices import get_cpu_precisions

log = logging.getLogger(__name__)

# The work per thread from which an engine saves more time than it takes to compile. The network's
# threshold is lower, since an llvm export reuses its kernels. FLOPs decide instead of a timing, so
# that one host always gets the same samples.
MIN_IMAGE_FLOPS, MIN_NETWORK_FLOPS = 2.5e12, 1e12
# The float32 engine must match PyTorch at MIN_REFERENCE_PSNR, and this far above --min-psnr.
MIN_REFERENCE_PSNR, MIN_REFERENCE_MARGIN_DECIBELS = 70.0, 20.0
NETWORK_PROBE_COUNT = 3
MAX_NETWORK_ERROR = 0.01  # relative to the norm of the network's output

# Maps noise [N,C,H,W] and class IDs [N] to pixels [N,H,W,C].
ImageFunction = Callable[[NDArray[np.float32], NDArray[np.int64]], NDArray[np.uint8]]


@dataclass(frozen=True)
class ApproximateNetwork:
    """The network in int16. It only selects inputs, and computes no reference."""

    sample: Callable[[Tensor, Tensor], Tensor]  # as `Generator.sample`
    error: float  # the largest measured L2 distance from an output in float32


class _NetworkOnly(nn.Module):
    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = replace_layers(generator, {})
        self.generator.decoder = None

    def forward(self, noise: Tensor, class_id: Tensor) -> tuple[Tensor]:
        return (self.generator.render_images(noise, class_id[:, 0]),)


def is_engine_faster(total_flops: float, min_flops_per_thread: float) -> bool:
    is_supported = "int16" in get_cpu_precisions()
    return is_supported and total_flops >= min_flops_per_thread * torch.get_num_threads()


def _compile_rows(trace: Callable[[], ExportedProgram], precision: str) -> Callable[..., Tensor]:
    """Returns a function from noise and class IDs [N] to the first output of the program."""
    from meanflow_serve.engines.llvm import compile_program

    run_program = compile_program(prepare_program(trace()), precision, {}).create_function()

    @use_ieee_float32()
    def run_rows(noise: Any, class_id: Any) -> Tensor:
        rows = zip(torch.as_tensor(noise), torch.as_tensor(class_id), strict=True)
        return torch.cat([run_program(z[None], index.view(1, 1))[0] for z, index in rows])

    return run_rows


def release_engine_memory() -> None:
    """Returns the memory of discarded engines to the OS, before the export builds its own."""
    from meanflow_serve.engines.llvm import memory

    memory.release_pool()
    host.release_freed_memory()


def _log_failure(error: Exception) -> None:
    raise_if_programming_error(error)
    log.info("Using PyTorch for the reference images: %s", describe_root_cause(error))


def compile_approximate_network(
    generator: Generator, folded_generator: Generator
) -> ApproximateNetwork | None:
    """Returns None if the engine cannot run the network, or if int16 is too imprecise for it."""
    noise = make_noise(range(NETWORK_PROBE_COUNT), generator.noise_shape)
    class_id = torch.linspace(0, generator.num_classes - 1, len(noise)).long()
    example_inputs = make_zero_inputs(1, generator.noise_shape, "cpu")
    try:
        trace = partial(torch.export.export, _NetworkOnly(folded_generator), example_inputs)
        sample = _compile_rows(trace, "int16")
        actual = sample(noise, class_id).flatten(1)
    except Exception as error:  # PyTorch and LLVM have no common exception class
        _log_failure(error)
        return None
    expected = generator.sample(noise, class_id).flatten(1)
    errors = (actual - expected).norm(dim=1)
    is_precise = (errors <= MAX_NETWORK_ERROR * expected.norm(dim=1)).all()
    return ApproximateNetwork(sample, float(errors.max())) if is_precise else None


def compile_reference_engine(
    trace: Callable[[], ExportedProgram],
    min_psnr: float,
    noise: NDArray[np.float32],
    class_id: NDArray[np.int64],
    expected_images: NDArray[np.uint8],
) -> ImageFunction | None:
    """Returns the float32 engine if it matches `expected_images`, which PyTorch generated."""
    try:
        run_rows = _compile_rows(trace, "fp32")
        psnr = compute_min_psnr(run_rows(noise, class_id).numpy(), expected_images)
    except Exception as error:  # PyTorch and LLVM have no common exception class
        _log_failure(error)
        return None
    if psnr < max(MIN_REFERENCE_PSNR, min_psnr + MIN_REFERENCE_MARGIN_DECIBELS):
        log.info("Using PyTorch for the reference images: the engine matches it at %.1f dB.", psnr)
        return None
    log.info("The float32 engine matches PyTorch at %.1f dB, and generates the rest.", psnr)
    return lambda noise, class_id: run_rows(noise, class_id).numpy()
