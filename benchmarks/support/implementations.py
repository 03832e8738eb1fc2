"""The implementations that run a model without a server: baselines and standalone engines.

Requires only PyTorch, diffusers and the runtime of each selected implementation.
"""

import ctypes
import gc
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import meanflow_serve
from meanflow_serve.engines import ONNX_FILE, EngineSetup, open_engine
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.export.rewrites.layers import has_3x3_convolution
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.noise import make_noise
from meanflow_serve.model.synthetic import make_random_imf_b2
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system.devices import has_bfloat16, resolve_devices
from support.artifact_cache import compute_cache_key, get_or_create_artifact
from support.autotune import Stage, StageConfigs, select_fastest_config
from support.report import PROJECT_LABEL

EAGER, ENGINE = "eager", "engine"
BASELINES = (EAGER, "published", "compile", "tuned", "onnx", "openvino", "ncnn")
CPU_BASELINES = (EAGER, "compile", "onnx", "openvino", "ncnn")
GPU_BASELINES = (EAGER, "published", "compile", "tuned")
# This project's engines, run without the server: (engine name, whether it uses custom kernels).
STANDALONE_ENGINES = {
    ENGINE: ("torch", False),
    "engine-custom": ("torch", True),
    "engine-tensorrt": ("tensorrt", False),
    "engine-onnx": ("onnx", False),
}
PROFILED_KERNEL_COUNT = 15
FIRST_SEED = 1000  # disjoint from the largest seeds, on which an export calibrates and validates
PRECISION_LABELS = {"fp32": "float32", "bf16": "bfloat16"}


class NotApplicableError(Exception):
    """An implementation does not support the workload or the host, and is skipped."""


@dataclass(frozen=True)
class BenchmarkWorkload:
    """The model and run settings shared by all implementations in a comparison."""

    model: str | None  # None selects iMF-B/2 with random weights
    device: str
    batch_size: int
    round_count: int
    float32_only: bool  # whether all arithmetic must be in float32
    is_isa_limited: bool = False  # every ISA limit excludes the bfloat16 instructions

    @property
    def allows_bfloat16(self) -> bool:
        """Whether baselines may use bfloat16. False on hardware that would emulate it."""
        return has_bfloat16(self.device) and not (self.float32_only or self.is_isa_limited)

    def load_generator(self) -> Generator:
        torch.set_grad_enabled(False)
        return (meanflow_serve.load(self.model) if self.model else make_random_imf_b2()).to(
            self.device
        )

    def make_engine_setup(self, generator: Generator, precision: str) -> EngineSetup:
        batch_sizes = tuple(sorted({1, self.batch_size}))
        return EngineSetup(precision, self.device, generator.noise_shape, batch_sizes)


@dataclass(frozen=True)
class ReferenceImages:
    """The class ID, the seed and the float32 reference image of each round."""

    description: str
    num_classes: int
    class_seed_pairs: list[tuple[int, int]]
    images: NDArray[np.uint8]

    @classmethod
    def from_workload(cls, workload: BenchmarkWorkload) -> "ReferenceImages":
        generator = workload.load_generator()
        seeds = range(FIRST_SEED, FIRST_SEED + workload.round_count)
        class_ids = [seed * 37 % generator.num_classes for seed in seeds]
        class_seed_pairs = list(zip(class_ids, seeds, strict=True))
        if workload.model and workload.device == "cpu":  # slow on a CPU, so cache the images
            key = compute_cache_key(generator, generator.spec)

            def get_cached_image(class_id: int, seed: int) -> NDArray[np.uint8]:
                def write_image(path: Path) -> None:
                    np.save(path, generator.images([class_id], [seed]))

                return np.load(
                    get_or_create_artifact(f"reference-{key}-{class_id}-{seed}.npy", write_image)
                )

            images = np.concatenate([get_cached_image(*pair) for pair in class_seed_pairs])
        else:
            images = generator.images(class_ids, seeds)
        return cls(generator.spec.description, generator.num_classes, class_seed_pairs, images)


class LatentGenerator(Generator):
    """A generator that returns latents instead of pixels, for use with a separate decoder."""

    def forward(self, noise: Tensor, class_id: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.render_images(noise, class_id[:, 0])
        return latents, latents.flatten(1).sum(dim=1, keepdim=True).isfinite()


def _wrap_torch_forward(forward: Callable[..., Any], device: str) -> Stage:
    return lambda *arrays: [
        x.cpu().numpy() for x in forward(*(torch.tensor(a).to(device) for a in arrays))
    ]


def _get_onnx_graph_configs(
    engine: str,
    title: str,
    precisions: list[str],
    generator: Generator,
    workload: BenchmarkWorkload,
) -> StageConfigs:
    """Returns one configuration per precision, which runs the ONNX graph without rewrites."""
    from meanflow_serve.export.trace import write_onnx_graph

    def write_graph(directory: Path) -> None:
        directory.mkdir()
        write_onnx_graph(generator, directory / ONNX_FILE)

    directory = get_or_create_artifact(
        f"onnx-{compute_cache_key(generator, generator.spec, torch.__version__)}", write_graph
    )
    return {
        f"{title} {PRECISION_LABELS[name]}": partial(
            open_engine,
            engine,
            directory,
            replace(workload.make_engine_setup(generator, name), float32_residuals=False),
        )
        for name in precisions
    }


def _get_openvino_configs(
    title: str, generator: Generator, workload: BenchmarkWorkload
) -> StageConfigs:
    return _get_onnx_graph_configs(
        "openvino", title, ["fp32", *["bf16"] * workload.allows_bfloat16], generator, workload
    )


def _get_ncnn_stages(generator: Generator, workload: BenchmarkWorkload) -> list[StageConfigs]:
    if not (generator.decoder or (generator.num_classes == 1 and has_3x3_convolution(generator))):
        raise NotApplicableError("it is benchmarked only on convolutional models")
    try:
        from support import ncnn_baseline
    except ModuleNotFoundError as error:
        raise MeanFlowError(
            f"{error.name} is not installed. Run: pip install -e '.[dev]'"
        ) from error

    # PyTorch only converts the output to uint8, and its spin-waiting threads would slow ncnn.
    torch.set_num_threads(1)
    ncnn_configs = ncnn_baseline.get_configs(generator, workload.float32_only)
    if not generator.decoder:
        return [ncnn_configs]
    network = LatentGenerator(generator.spec, generator.network).eval()
    return [_get_openvino_configs("OpenVINO network", network, workload), ncnn_configs]


def _get_standalone_engine_configs(
    name: str, generator: Generator, workload: BenchmarkWorkload
) -> StageConfigs:
    from meanflow_serve.export.builder import EngineBuilder
    from meanflow_serve.export.options import Candidate, ExportOptions
    from meanflow_serve.export.validation_run import tune_engine

    (engine, uses_custom_kernels), on_cpu = STANDALONE_ENGINES[name], workload.device == "cpu"
    precision = "fp32" if on_cpu or workload.float32_only else "fp16"
    if name != ENGINE and on_cpu:
        raise NotApplicableError("it requires a GPU")
    if uses_custom_kernels and not (precision == "fp16" and has_3x3_convolution(generator)):
        raise NotApplicableError("it requires fp16 and a model with 3x3 convolutions")
    candidate = Candidate(engine, precision, resolve_devices(workload.device), uses_custom_kernels)
    try:
        candidate.get_runtime()
    except MeanFlowError as error:
        raise NotApplicableError(str(error).rstrip(".")) from error

    def load_engine() -> Stage:
        setup = workload.make_engine_setup(generator, precision)
        samples = ([0] * 4, range(10**6, 10**6 + 4))
        with tempfile.TemporaryDirectory() as build_directory:
            builder = EngineBuilder(generator, Path(build_directory), ExportOptions())
            builder.write_trace(candidate, Path(build_directory), samples)
            tune_engine(candidate, Path(build_directory), setup)
            return open_engine(engine, Path(build_directory), setup)

    suffix = ", with custom kernels" if uses_custom_kernels else ""
    return {f"{PROJECT_LABEL}: standalone {engine} engine{suffix}": load_engine}


def _make_compiled_loader(
    generator: Generator,
    workload: BenchmarkWorkload,
    autocast_dtype: torch.dtype | None,
    **options: bool,
) -> Callable[[], Stage]:
    device_type = generator.device.type
    torch.backends.cudnn.benchmark = True
    options |= {"freezing": True, "triton.cudagraphs": device_type == "cuda"}
    forward = torch.compile(generator, dynamic=False, options=options)
    if autocast_dtype:
        forward = torch.autocast(device_type, autocast_dtype)(forward)
    return partial(_wrap_torch_forward, forward, workload.device)


def _get_stages(name: str, generator: Generator, workload: BenchmarkWorkload) -> list[StageConfigs]:
    """Returns the stages of implementation `name`. Labels name the effective precision."""
    torch.backends.cudnn.allow_tf32 = name != EAGER and not workload.float32_only
    match name:
        case "eager":
            load = partial(_wrap_torch_forward, generator, workload.device)
            return [{"PyTorch eager float32": load}]
        case "published":  # TF32, unfused attention, and only the decoder compiled
            if workload.float32_only:
                raise NotApplicableError("it uses TF32 matmuls")
            torch.set_float32_matmul_precision("high")
            if generator.decoder:
                generator.decoder.compile()
            forward = sdpa_kernel(SDPBackend.MATH)(generator)
            load = partial(_wrap_torch_forward, forward, workload.device)
            return [{"Published sampler's settings": load}]
        case "compile":
            autocast_dtype = torch.bfloat16 if workload.allows_bfloat16 else None
            label = f"torch.compile {PRECISION_LABELS['bf16' if autocast_dtype else 'fp32']}"
            return [{label: _make_compiled_loader(generator, workload, autocast_dtype)}]
        case "tuned":  # autotunes each generated kernel, which takes minutes
            if workload.float32_only or generator.device.type != "cuda":
                raise NotApplicableError("it requires fp16 on a GPU")
            load = _make_compiled_loader(
                generator, workload, torch.float16, coordinate_descent_tuning=True
            )
            return [{"torch.compile fp16, tuned": load}]
        case "onnx":
            return [_get_onnx_graph_configs("onnx", "ONNX Runtime", ["fp32"], generator, workload)]
        case "openvino":
            return [_get_openvino_configs("OpenVINO", generator, workload)]
        case "ncnn":
            return _get_ncnn_stages(generator, workload)
    return [_get_standalone_engine_configs(name, generator, workload)]


class InferenceWorker:
    """The state of one worker process, stored on the class so that it persists between tasks.

    Each implementation runs in a separate process, to isolate its threads and memory.
    """

    noise_shape: tuple[int, int, int]
    num_classes: int
    run: Stage

    @classmethod
    def start(
        cls, name: str, workload: BenchmarkWorkload, reference: ReferenceImages
    ) -> tuple[str, list[str]]:
        """Loads and warms up the fastest configuration. Returns its label and autotuning notes."""
        generator = workload.load_generator()
        cls.noise_shape, cls.num_classes = generator.noise_shape, generator.num_classes

        def measure_psnr(pipeline: Stage) -> float:
            """Returns the minimum PSNR on the same inputs that the comparison checks later."""
            images = [
                pipeline(*cls._make_inputs([c], [seed]))[0]
                for c, seed in reference.class_seed_pairs
            ]
            return compute_min_psnr(np.concatenate(images), reference.images)

        tuned = select_fastest_config(
            _get_stages(name, generator, workload), cls._make_inputs([0], [0]), measure_psnr
        )
        cls.run = tuned.run
        # A CUDA graph is captured on the second run of each batch size.
        for batch_size in sorted({1, workload.batch_size}) * (1 if workload.device == "cpu" else 2):
            cls.generate_timed([0] * batch_size, range(batch_size))
        return tuned.label, tuned.notes

    @staticmethod
    def release_memory() -> None:
        """Returns memory freed after autotuning to the OS, so that it does not inflate peak RSS."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    @classmethod
    def _make_inputs(
        cls, class_ids: Sequence[int], seeds: Sequence[int]
    ) -> tuple[NDArray[Any], ...]:
        return make_noise(seeds, cls.noise_shape).numpy(), np.array(class_ids)[:, None]

    @classmethod
    def generate_timed(
        cls, class_ids: Sequence[int], seeds: Sequence[int]
    ) -> tuple[NDArray[np.uint8], float]:
        start = time.perf_counter()
        images = cls.run(*cls._make_inputs(class_ids, seeds))[0]
        return images, time.perf_counter() - start

    @classmethod
    def profile_kernels(cls, batch_size: int) -> str:
        """Returns the GPU kernels with the highest total time in one batch, one per line."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            cls.generate_timed([0] * batch_size, range(batch_size))
        kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
        return "\n".join(
            f"{kernel.device_time_total / batch_size:9.1f} {kernel.count:4d} x {kernel.key:.100}"
            for kernel in kernels[:PROFILED_KERNEL_COUNT]
        )

    @classmethod
    def generate_batches(cls, seeds: NDArray[np.int64]) -> None:
        """Generates one batch per row of `seeds`.

        Discards the images, because sending them to the parent takes longer than GPU inference.
        """
        for batch_seeds in seeds:
            cls.generate_timed(batch_seeds % cls.num_classes, batch_seeds)
