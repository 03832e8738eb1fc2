"""The ncnn baseline, for convolutional models: the VAE decoder, or a whole U-Net."""

import subprocess
import tempfile
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import ncnn
import numpy as np
import pnnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from meanflow_serve.model.generator import Generator, to_pixels
from meanflow_serve.protocol.spec import Rounding
from meanflow_serve.system.devices import has_bfloat16
from support.artifact_cache import compute_cache_key, get_or_create_artifact
from support.autotune import Stage, StageConfigs

# ncnn selects each convolution's algorithm from a table that was tuned on other CPUs. Autotuning
# therefore also forces a single algorithm for all layers, by disabling the others.
WINOGRAD_OPTIONS = {
    f"F({tile_size},3)": f"use_winograd{tile_size}3_convolution" for tile_size in (2, 4, 6)
}
CONVOLUTION_ALGORITHMS = {
    "": {},
    **{
        f" {name}": {option: option == enabled_option for option in WINOGRAD_OPTIONS.values()}
        for name, enabled_option in WINOGRAD_OPTIONS.items()
    },
    " direct": {"use_winograd_convolution": False},
}


class UnconditionalStep(nn.Module):
    """One sampling step of an unconditional network, with precomputed conditioning."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.network, self.noise_scale = generator.network, generator.spec.noise_scale
        self.register_buffer("condition", generator.compute_conditioning(0, 1, torch.tensor([0])))

    def forward(self, noise: Tensor) -> Tensor:
        z = noise * self.noise_scale
        return z - self.network.velocity(z, torch.ones(1), self.condition)


def get_configs(generator: Generator, float32_only: bool) -> StageConfigs:
    """Returns the ncnn configurations of the decoder, or of the generator if it has no decoder."""
    module = generator.decoder or UnconditionalStep(generator)
    directory = get_converted_model(module, (1, *generator.noise_shape))
    rounding = generator.spec.rounding
    name = "ncnn decoder" if generator.decoder else "ncnn"
    configs = {}
    for storage in ["float32"] if float32_only else ["float32", "bfloat16 storage"]:
        uses_bfloat16, algorithms = storage != "float32", list(CONVOLUTION_ALGORITHMS)
        if generator.decoder:
            # Timing every algorithm on the decoder's large feature maps is slow. ncnn defaults to
            # F(4,3) there, and direct convolution is competitive only with bfloat16 instructions.
            algorithms = ["", " F(6,3)", *[" direct"] * (uses_bfloat16 and has_bfloat16("cpu"))]
        for algorithm in algorithms:
            options = {"use_bf16_storage": uses_bfloat16, **CONVOLUTION_ALGORITHMS[algorithm]}
            configs[f"{name} {storage}{algorithm}"] = partial(
                _load_stage, directory, options, rounding
            )
    return configs


def get_converted_model(module: nn.Module, shape: tuple[int, ...]) -> Path:
    """Returns the cache directory of `module` converted to ncnn for the input `shape`."""
    key = compute_cache_key(module, shape, version("pnnx"))
    return get_or_create_artifact(f"ncnn-{key}", partial(_convert_model, module, shape))


def _convert_model(module: nn.Module, shape: tuple[int, ...], directory: Path) -> None:
    directory.mkdir()
    with tempfile.TemporaryDirectory() as build_directory, warnings.catch_warnings(action="ignore"):
        # pnnx does not support `mT`, so trace the equivalent transpose.
        with patch.object(Tensor, "mT", property(lambda x: x.transpose(-2, -1))):
            traced = torch.jit.trace(module, torch.zeros(shape), check_trace=False)
        traced.save(Path(build_directory, "model.pt"))
        arguments = [f"inputshape={list(shape)}".replace(" ", ""), "fp16=0"]
        arguments += [
            f"ncnnparam={directory / 'model.param'}",
            f"ncnnbin={directory / 'model.bin'}",
        ]
        command = [pnnx.EXEC_PATH, "model.pt", *arguments]
        subprocess.run(command, cwd=build_directory, check=True, capture_output=True)
    _add_shape_hints(directory, shape)


def _add_shape_hints(directory: Path, shape: tuple[int, ...]) -> None:
    """Annotates each convolution in model.param with its output shape, as `ncnnoptimize` does.

    Without shape hints, ncnn does not tune the Winograd tile size per layer and never uses F(6,3).
    """
    net, param_path = _load_net(directory, {}), directory / "model.param"
    lines = param_path.read_text().splitlines()
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(np.zeros(shape[1:], np.float32)).clone())
        for i, line in enumerate(lines):
            if line.startswith("Convolution "):
                _, output = extractor.extract(line.split()[5])  # the name of the output blob
                lines[i] += f" -23330=4,3,{output.w},{output.h},{output.c}"
    param_path.write_text("\n".join(lines) + "\n")


def _load_net(directory: Path, options: dict[str, bool]) -> ncnn.Net:
    net = ncnn.Net()
    # Disable ncnn's default fp16 weight storage, which is invalid for a float32 baseline.
    for option, value in {"use_fp16_storage": False, "use_fp16_packed": False, **options}.items():
        setattr(net.opt, option, value)
    if net.load_param(str(directory / "model.param")) or net.load_model(
        str(directory / "model.bin")
    ):
        raise RuntimeError(f"ncnn failed to load {directory}.")
    return net


def _load_stage(directory: Path, options: dict[str, bool], rounding: Rounding) -> Stage:
    net = _load_net(directory, options)

    def run_sample(x: NDArray[np.float32]) -> NDArray[np.float32]:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x).clone())  # a copy, as ncnn may work in place
            error_code, result = extractor.extract("out0")
            if error_code:
                raise RuntimeError(f"ncnn failed to run {directory}.")
            return np.array(result)

    def run_batch(batch: NDArray[np.float32], _: object) -> list[NDArray[np.uint8]]:
        images = np.stack([run_sample(x) for x in np.ascontiguousarray(batch)])
        return [to_pixels(torch.from_numpy(images), rounding).numpy()]

    return run_batch
