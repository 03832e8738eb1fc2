"""A fused program as Python source, kernels and tensors, which loads without tracing or packing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from operator import attrgetter, getitem
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.serialization import config as serialization_config


def _to_channels_last(x: Tensor) -> Tensor:
    """Makes the remaining convolutions return channels-last tensors, which the kernels read."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


@dataclass(frozen=True)
class FusedProgram:
    source: str  # defines forward(constants, *inputs)
    constants: list[Tensor]
    # The source's global variables. Modules cannot be pickled, so they are stored by name.
    module_names: dict[str, str]
    objects: dict[str, Any]

    @classmethod
    def from_module(cls, module: GraphModule) -> "FusedProgram":
        """Converts a module whose nodes call only functions, and whose attributes are tensors."""
        graph, node_map = Graph(), dict[Node, Node]()
        constant_list, constants = graph.placeholder("constants"), list[Tensor]()
        for node in module.graph.nodes:
            if node.op == "get_attr":
                index = len(constants)
                constants.append(_to_channels_last(attrgetter(node.target)(module).detach()))
                node_map[node] = graph.call_function(getitem, (constant_list, index))
            else:
                node_map[node] = graph.node_copy(node, node_map.__getitem__)
        code = graph.python_code("_")
        module_names = {
            name: value.__name__
            for name, value in code.globals.items()
            if isinstance(value, ModuleType)
        }
        objects = {name: x for name, x in code.globals.items() if name not in module_names}
        return cls(code.src, constants, module_names, objects)

    def create_function(self) -> Callable[..., Any]:
        """Returns a function from the program's inputs to its outputs."""
        namespace = dict(self.objects)
        namespace.update({name: import_module(x) for name, x in self.module_names.items()})
        exec(compile(self.source, "<fused program>", "exec"), namespace)
        return partial(namespace["forward"], None, self.constants)

    def save(self, file: BinaryIO) -> None:
        # The cache has a checksum of its own, and PyTorch's would take longer than the write.
        with serialization_config.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
            torch.save(self, file)

    @staticmethod
    def load(path: Path) -> "FusedProgram":
        """Memory-maps a file of the cache. Like a cached kernel, it is executable code."""
        return torch.load(path, mmap=True, weights_only=False)
