"""The on-disk cache of compiled kernels and packed weights."""

import numpy as np
import pytest
import torch

from meanflow_serve.engines import PROGRAM_FILE, EngineSetup, artifact_cache, llvm, open_engine
from meanflow_serve.engines.llvm import launch
from meanflow_serve.engines.llvm.cpu_target import get_cpu_target
from meanflow_serve.engines.llvm.expressions import ACCUMULATOR, FIRST_OPERAND, Expression
from meanflow_serve.engines.llvm.gemm import GemmKernel
from meanflow_serve.engines.llvm.gemm_configs import write_gemm_configs
from meanflow_serve.engines.llvm.tiling import GemmConfig, GemmShape, GemmTiling
from meanflow_serve.export.trace import write_program
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.system import cache_entries

pytestmark = pytest.mark.avx2


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled_specs(monkeypatch):
    specs, compile_kernel = [], launch._compile_kernel

    def record_compilation(spec, *arguments):
        specs.append(spec)
        return compile_kernel(spec, *arguments)

    monkeypatch.setattr(launch, "_compile_kernel", record_compilation)
    return specs


def check_scaled_linear_layer(scale):
    """Runs a layer with no kernel in memory, as a new process would, and checks its output."""
    launch._get_kernel.cache_clear()
    x, weight = torch.randn(1, 5, 32), torch.randn(16, 32)
    tiling = GemmTiling(GemmShape(1, 5, 32, 16), GemmConfig("fp32"), get_cpu_target())
    epilogue = Expression("relu", (Expression("mul", (ACCUMULATOR, scale)),))
    kernel = GemmKernel(tiling, tiling.pack_weights(weight, None), -1, FIRST_OPERAND, epilogue)
    torch.testing.assert_close(kernel(x), (x @ weight.T * scale).relu(), atol=1e-4, rtol=0)


def list_kernel_files(cache_root):
    return sorted(cache_root.glob("kernels/*/" + "?" * 64))


def test_kernel_is_compiled_once_per_expression(compiled_specs):
    for scale in (2.0, 3.0, 2.0, 3.0):
        check_scaled_linear_layer(scale)
    assert len(compiled_specs) == 2


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content, other_content: b"",
        lambda content, other_content: content[:-1],
        lambda content, other_content: content[:200] + bytes(100) + content[300:],
        lambda content, other_content: other_content,
    ],
    ids=["empty", "truncated", "overwritten", "swapped"],
)
def test_corrupt_kernel_is_compiled_again(cache_root, compiled_specs, corrupt):
    check_scaled_linear_layer(2.0)
    [path] = list_kernel_files(cache_root)
    check_scaled_linear_layer(3.0)
    [other_path] = set(list_kernel_files(cache_root)) - {path}
    path.write_bytes(corrupt(path.read_bytes(), other_path.read_bytes()))
    check_scaled_linear_layer(2.0)
    check_scaled_linear_layer(2.0)
    assert len(compiled_specs) == 3


def test_changed_compiler_ignores_cached_kernels(compiled_specs, monkeypatch):
    check_scaled_linear_layer(2.0)
    monkeypatch.setattr(artifact_cache, "hash_compiler", artifact_cache.hash_compiler.__wrapped__)
    for library in (launch.llvmlite, torch):
        monkeypatch.setattr(library, "__version__", "another version")
        check_scaled_linear_layer(2.0)
    assert len(compiled_specs) == 3


def test_unwritable_cache_is_skipped(cache_root, compiled_specs):
    cache_root.write_text("a file in place of the directory")
    check_scaled_linear_layer(2.0)
    assert len(compiled_specs) == 1


def test_kernels_are_a_removable_cache_entry(cache_root):
    check_scaled_linear_layer(2.0)
    [entry] = cache_entries.list_entries()
    assert "CPU kernels" in entry.source and entry.remove()
    assert not list_kernel_files(cache_root)


@pytest.mark.slow
def test_packed_weights_are_reused_only_if_intact_and_current(
    generator, other_generator, tmp_path, cache_root, monkeypatch
):
    loaded_paths, load_program = [], llvm.load_program
    monkeypatch.setattr(
        llvm, "load_program", lambda path: loaded_paths.append(path) or load_program(path)
    )

    def is_rebuilt(generator, precision="int16"):
        """Opens the engine, checks its image, and returns whether it read the program."""
        loaded_paths.clear()
        setup = EngineSetup(precision, "cpu", generator.noise_shape, (1,))
        engine = open_engine("llvm", tmp_path, setup)
        pixels, _ = engine(make_noise([5], generator.noise_shape).numpy(), np.array([[1]]))
        assert compute_min_psnr(pixels, generator.images([1], [5])) > 40
        return bool(loaded_paths)

    write_program(generator, tmp_path / PROGRAM_FILE, batched=False)
    assert is_rebuilt(generator) and not is_rebuilt(generator)
    path = max(list_kernel_files(cache_root), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert is_rebuilt(generator) and not is_rebuilt(generator)
    assert is_rebuilt(generator, "fp32")
    write_gemm_configs(tmp_path, {"network.blocks.0.mlp.0.weight": GemmConfig("fp32")})
    assert is_rebuilt(generator)
    write_program(other_generator, tmp_path / PROGRAM_FILE, batched=False)
    assert is_rebuilt(other_generator)
