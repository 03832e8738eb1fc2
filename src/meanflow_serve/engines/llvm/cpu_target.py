"""The x86 vector instruction set that kernels are compiled for."""

from dataclasses import dataclass
from functools import cache

import torch
from llvmlite import binding

from meanflow_serve.errors import MeanFlowError


@dataclass(frozen=True)
class CpuTarget:
    name: str  # LLVM's CPU name, which selects its instruction scheduling model
    features: str
    lanes: int  # 32-bit lanes per vector register
    has_vnni: bool  # whether it has VNNI's fused integer dot-product instructions

    @property
    def max_panel_width(self) -> int:
        """The maximum number of GEMM columns whose accumulators, for six rows, fit in registers."""
        return 64 if self.lanes == 16 else 16


@cache
def get_cpu_target(isa_limit: str | None = None) -> CpuTarget:
    """Returns the target for PyTorch's ISA, so that ATEN_CPU_CAPABILITY=avx2 limits both."""
    isa_limit = isa_limit or torch.backends.cpu.get_cpu_capability()
    features = binding.get_host_cpu_features()
    if isa_limit not in ("AVX2", "AVX512"):
        raise MeanFlowError("it requires an x86 CPU with AVX2.")
    if isa_limit == "AVX2" and features["avx512f"]:
        return CpuTarget("x86-64-v3", "", 8, has_vnni=False)
    lanes, vnni = (
        (16, features["avx512vnni"]) if isa_limit == "AVX512" else (8, features["avxvnni"])
    )
    return CpuTarget(binding.get_host_cpu_name(), features.flatten(), lanes, vnni)
