"""With fake CUDA tensors, PyTorch dispatches the operators of a real GPU, and runs none."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export.passes import move_to_device_pass

from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.export import trace
from meanflow_serve.export.rewrites.exact import apply_exact_rewrites
from meanflow_serve.export.rewrites.fp16 import convert_to_fp16
from meanflow_serve.export.rewrites.layers import convert_tensors
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.protocol.spec import Guidance
from meanflow_serve.training.config import TrainingConfig
from meanflow_serve.training.distributed import DistributedContext
from meanflow_serve.training.objective import NoiseAndTimesteps
from meanflow_serve.training.trainer import Trainer
from tiny_generators import NETWORK_FACTORIES, make_tiny_generator


def make_empty_cuda_like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")


def move_to_gpu(network, device):
    """`Module.to` cannot move fake tensors."""
    for layer in network.modules():
        for name, weight in layer.named_parameters(recurse=False):
            setattr(layer, name, torch.nn.Parameter(make_empty_cuda_like(weight)))
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, make_empty_cuda_like(buffer))


@pytest.fixture(params=NETWORK_FACTORIES)
def fp16_generator(request):
    return convert_to_fp16(apply_exact_rewrites(make_tiny_generator(request.param)), [0], [0])


def test_pytorch_is_cuda_build():
    assert torch.version.cuda


def test_trace_from_gpu_is_device_independent(fp16_generator, monkeypatch):
    # The ONNX optimizer reads the weights' values.
    monkeypatch.setattr(torch.onnx, "export", partial(torch.onnx.export, optimize=False))
    with FakeTensorMode(allow_non_fake_inputs=True):
        generator = convert_tensors(fp16_generator, make_empty_cuda_like)
        onnx, program = trace.trace_onnx_graph(generator), trace.trace_program(generator)
    assert [value.name for value in onnx.model.graph.outputs] == ["pixels", "finite"]
    assert generator.device.type == "cuda"
    assert not [node for node in program.graph.nodes if "device" in node.kwargs]
    assert {tensor.device.type for tensor in program.state_dict.values()} == {"cpu"}


@pytest.mark.parametrize("batch_size", [1, 5])
def test_program_traced_on_cpu_dispatches_on_gpu(fp16_generator, batch_size, tmp_path):
    trace.write_program(fp16_generator, tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    with FakeTensorMode(allow_non_fake_inputs=True):
        module = move_to_device_pass(program, "cuda:0").module(check_guards=False)
        noise = torch.zeros(batch_size, *fp16_generator.noise_shape, device="cuda:0")
        pixels, finite = module(noise, noise.new_zeros((batch_size, 1), dtype=torch.int64))
    assert (pixels.shape, pixels.device.type) == ((batch_size, *fp16_generator.image_shape), "cuda")
    assert (pixels.dtype, finite.dtype) == (torch.uint8, torch.bool)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("objective", ["mf", "imf"])
def test_training_step_dispatches_on_gpu(objective, monkeypatch):
    model_config = ModelConfig(Architecture(128, 2, 2, 2, 4, 16), ("a", "b"), Guidance(1, 0.5))
    training_config = TrainingConfig(
        batch_size=8, precision="bf16", accumulate=1, objective=objective
    )
    x, class_id = torch.zeros(8, 4, 16, 16), torch.zeros(8, dtype=torch.int64)
    noise_and_timesteps = NoiseAndTimesteps.sample_like(x, torch.Generator())
    monkeypatch.setattr("meanflow_serve.training.trainer.has_bfloat16", lambda device: True)
    monkeypatch.setattr(DiT, "to", move_to_gpu)
    with FakeTensorMode(allow_non_fake_inputs=True):
        trainer = Trainer(model_config, training_config, DistributedContext("cuda:0"))
        batch = (
            make_empty_cuda_like(x),
            make_empty_cuda_like(class_id),
            noise_and_timesteps.select_rows(slice(None), trainer.device),
        )
        dtypes = set()
        trainer.network.head.register_forward_hook(lambda *call: dtypes.add(call[-1].dtype))
        with monkeypatch.context() as patch:  # otherwise autocast disables itself
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
            error = trainer._compute_error(*batch)
        # A backward pass needs a real GPU, so the optimizers get placeholder gradients.
        for weight in trainer.parameters:
            weight.grad = torch.empty_like(weight)
        trainer._update_weights(0)
    assert (error.shape, error.dtype, error.device.type) == ((8,), torch.float32, "cuda")
    assert dtypes == {torch.bfloat16} and error.requires_grad
    assert sum(len(optimizer.state) for optimizer in trainer.optimizers) == len(trainer.parameters)
