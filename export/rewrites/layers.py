"""Helpers that find, hook and replace a generator's layers."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from meanflow_serve.model.generator import Generator


def find_layers(generator: Generator, *layer_types: type[nn.Module]) -> dict[str, Any]:
    return {
        name: layer for name, layer in generator.named_modules() if isinstance(layer, layer_types)
    }


def has_3x3_convolution(generator: Generator) -> bool:
    return any(layer.kernel_size == (3, 3) for layer in find_layers(generator, nn.Conv2d).values())


def replace_layers(generator: Generator, layers: Mapping[str, nn.Module]) -> Generator:
    """Returns a copy with the named layers replaced. It shares all other weights."""
    shared = {id(tensor): tensor for tensor in chain(generator.parameters(), generator.buffers())}
    result = copy.deepcopy(generator, shared)
    for name, layer in layers.items():
        result.set_submodule(name, layer)
    return result.eval().requires_grad_(False)


def convert_tensors(generator: Generator, convert: Callable[[Tensor], Tensor]) -> Generator:
    """Returns a copy with `convert` applied to each tensor. `Module.to` would work in place."""
    tensors: dict[int, Tensor] = {id(buffer): convert(buffer) for buffer in generator.buffers()}
    for parameter in generator.parameters():
        tensors[id(parameter)] = nn.Parameter(convert(parameter.detach()), requires_grad=False)
    return copy.deepcopy(generator, tensors).eval()


def copy_to_cpu(generator: Generator) -> Generator:
    return generator if generator.device.type == "cpu" else convert_tensors(generator, Tensor.cpu)


@contextmanager
def register_forward_hooks(
    layers: Mapping[str, nn.Module], hook: Callable[[str, Any, tuple[Tensor, ...], Tensor], None]
) -> Iterator[None]:
    """Calls `hook(name, layer, inputs, output)` after each layer's forward, within the block."""
    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield
