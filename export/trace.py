"""Traces a generator to an ONNX graph or a torch.export program.

Tracing always runs on the CPU. On a GPU, PyTorch selects operators that ONNX lacks, such as a fused
RMSNorm, and a saved program would hard-code the device.
"""

import logging
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from meanflow_serve.export.rewrites.layers import convert_tensors, copy_to_cpu
from meanflow_serve.model.generator import Generator, make_zero_inputs
from meanflow_serve.protocol.tensors import ENGINE_INPUTS, ENGINE_OUTPUTS

ONNX_LOG = logging.getLogger("torch.onnx")
OPSET = 20  # the first opset with a Gelu operator
DYNAMIC_BATCH_SHAPES = ({0: torch.export.Dim.DYNAMIC},) * 2


def _create_example_inputs(generator: Generator, batch_size: int = 2) -> tuple[Tensor, ...]:
    """Returns inputs for tracing. With `batch_size` 1, the tracer specializes the batch axis."""
    return make_zero_inputs(batch_size, generator.noise_shape, str(generator.device))


def write_program(generator: Generator, path: Path, batched: bool = True) -> None:
    torch.export.save(trace_program(generator, batched), path)


def trace_program(generator: Generator, batched: bool = True) -> torch.export.ExportedProgram:
    """Traces with a dynamic batch size if `batched`, and for batch size 1 otherwise."""
    # A saved program mishandles channels-last weights.
    generator = convert_tensors(copy_to_cpu(generator), Tensor.contiguous)
    batch_size, shapes = (2, DYNAMIC_BATCH_SHAPES) if batched else (1, None)
    program = torch.export.export(
        generator, _create_example_inputs(generator, batch_size), dynamic_shapes=shapes
    )
    for node in list(program.graph.nodes):
        node.meta.pop("stack_trace", None)  # contains paths of the exporting host
        if node.target is torch.ops.aten._assert_tensor_metadata.default:  # asserts the CPU device
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def write_onnx_graph(generator: Generator, path: Path) -> None:
    """Writes the ONNX graph. The weights always go in an external file, which may exceed 2 GB."""
    trace_onnx_graph(generator).save(path, external_data=True)


def trace_onnx_graph(generator: Generator) -> torch.onnx.ONNXProgram:
    generator = copy_to_cpu(generator)
    # The exporter warns about its own internals, such as torchvision being absent.
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(ONNX_LOG.setLevel, ONNX_LOG.level)
        ONNX_LOG.setLevel(logging.ERROR)
        program = torch.onnx.export(
            generator,
            _create_example_inputs(generator),
            input_names=ENGINE_INPUTS,
            output_names=ENGINE_OUTPUTS,
            dynamic_shapes=DYNAMIC_BATCH_SHAPES,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():  # the metadata has paths of the exporting host
        node.metadata_props.clear()
    return program
