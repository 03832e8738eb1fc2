"""Converts a user-defined module into a Network, by tracing it and validating the trace.

No user code runs afterwards. The reference images, the fingerprint and every engine all derive
from the trace.
"""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.generator import use_ieee_float32
from meanflow_serve.model.wrapping import checks
from meanflow_serve.model.wrapping.network import TracedNetwork
from meanflow_serve.model.wrapping.signature import check_signature
from meanflow_serve.model.wrapping.source_locations import (
    format_function_location,
    translate_user_errors,
)


class _Float32CastMode(TorchFunctionMode):
    """Replaces each cast to float16 or bfloat16 with a cast to float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def promote_dtype(dtype: torch.dtype) -> torch.dtype:
            return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype

        args, kwargs = tree_map_only(torch.dtype, promote_dtype, (args, kwargs or {}))
        is_cast = func in (torch.Tensor.half, torch.Tensor.bfloat16)
        return (torch.Tensor.float if is_cast else func)(*args, **kwargs)


class _TracingAdapter(nn.Module):
    """Fixes the input names, and clones the inputs so that `u` may modify them in place."""

    def __init__(self, u: nn.Module) -> None:
        super().__init__()
        self.u, self.promotes_casts = u, False

    def forward(
        self, z: torch.Tensor, r: torch.Tensor, t: torch.Tensor, class_id: torch.Tensor
    ) -> torch.Tensor:
        # The built-in len must return an int, which would specialize the trace's batch size.
        with (
            patch("builtins.len", _get_symbolic_length)
            if torch.compiler.is_exporting()
            else nullcontext(),
            _Float32CastMode() if self.promotes_casts else nullcontext(),
        ):
            return self.u(z.clone(), r.clone(), t.clone(), class_id.clone())


def _get_symbolic_length(x: Any, builtin_len: Callable[[Any], int] = len) -> int:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else builtin_len(x)


def _copy_as_float32(module: _TracingAdapter) -> _TracingAdapter:
    # `weight_norm` keeps a computed tensor as a plain attribute, which deepcopy rejects.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    tensors = (x for x in attributes if isinstance(x, torch.Tensor) and x.is_floating_point())
    return copy.deepcopy(module, {id(x): x.detach().float() for x in tensors}).float()


def _ignore_autocast() -> AbstractContextManager[object]:
    """Disables `torch.autocast`, since the trace is the float32 reference."""
    return patch.multiple(torch.autocast, __enter__=lambda self: self, __exit__=lambda *_: False)


def _run_with_cast_fallback(
    adapter: _TracingAdapter, inputs: tuple[torch.Tensor, ...]
) -> torch.Tensor:
    """Runs with the network's 16-bit casts, and promotes them to float32 only if that fails."""
    try:
        return adapter(*inputs)
    except RuntimeError:
        adapter.promotes_casts = True
        return adapter(*inputs)


def trace_network(
    u: nn.Module, noise_shape: tuple[int, int, int], num_classes: int
) -> TracedNetwork:
    """Traces `u(z, r, t, class_id)`. Errors quote the source line in the user's code."""
    if not isinstance(u, nn.Module):
        raise MeanFlowError(f"wrap takes an instance of nn.Module, not {u!r:.80}.")
    location = format_function_location(u.forward)
    check_signature(u, location)
    adapter = _TracingAdapter(u.eval())
    if any(x.is_floating_point() and x.dtype != torch.float32 for x in u.parameters()):
        adapter = _copy_as_float32(adapter)
    device = next(iter((*u.parameters(), *u.buffers())), torch.empty(0)).device
    inputs = checks.make_example_inputs(noise_shape, num_classes, device)

    # Random operations are rejected below. Until then, they must not advance the global RNG.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _ignore_autocast():
        with (
            use_ieee_float32(),
            translate_user_errors(f"The network failed on z of {list(inputs[0].shape)}"),
        ):
            expected = checks.validate_output(
                _run_with_cast_fallback(adapter, inputs), inputs[0], location
            )
            second_output = adapter(*inputs)
        with translate_user_errors(
            "The network cannot be traced by torch.export", checks.TRACING_HINT, location
        ):
            dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},) * len(inputs)
            program = torch.export.export(adapter, inputs, dynamic_shapes=dynamic_shapes)
            checks.check_operators(program, location)
            with warnings.catch_warnings(action="ignore"):  # PyTorch-internal warnings
                program = program.run_decompositions({})  # functionalizes in-place operations
        checks.check_determinism(program, expected, second_output, location)
        network = TracedNetwork(program, noise_shape, num_classes)
        with use_ieee_float32():
            checks.check_batch_independence(network.graph, inputs, expected, location)
    return network
