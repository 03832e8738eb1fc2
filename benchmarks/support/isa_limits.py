"""Limits the baselines and the server to an older x86 instruction set (ISA).

PyTorch, oneDNN and MKL each read an environment variable for this. ncnn and ONNX Runtime do not, so
`cpuid_mask.c` also masks the CPUID feature bits for the whole process. The libraries then select
the same code paths as on an older CPU. Cache sizes and clock speed are not emulated.
"""

import hashlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.artifact_cache import get_or_create_artifact

CPUID_MASK_SOURCE = Path(__file__).with_name("cpuid_mask.c")


def _make_bitmask(*bit_indices: int) -> int:
    return sum(1 << index for index in bit_indices)


@dataclass(frozen=True)
class IsaLimit:
    title: str
    required_flag: str  # the /proc/cpuinfo flag of the target ISA
    masked_flags: set[str]  # the /proc/cpuinfo flags of the newer extensions that are masked
    environment: dict[str, str]
    cpuid_masks: tuple[int, int, int, int, int]  # bits to clear, in the order of cpuid_mask.c


AMX_AND_FP16_BITS = _make_bitmask(22, 23, 24, 25)
ALL_BITS = 2**32 - 1  # Subleaf 1 lists only later additions, such as bfloat16 and AVX-VNNI.
ISA_LIMITS = {
    "avx2": IsaLimit(
        "AVX2",
        "avx2",
        {"avx512f", "avx_vnni"},
        {
            "ATEN_CPU_CAPABILITY": "avx2",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
            # glibc detects CPU features before it loads LD_PRELOAD libraries.
            "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD",
        },
        # The feature bits of all AVX-512 extensions.
        (
            _make_bitmask(16, 17, 21, 26, 27, 28, 30, 31),
            _make_bitmask(1, 6, 11, 12, 14),
            _make_bitmask(2, 3, 8) | AMX_AND_FP16_BITS,
            ALL_BITS,
            ALL_BITS,
        ),
    ),
    "vnni": IsaLimit(
        "AVX-512 with VNNI and no bfloat16",
        "avx512_vnni",
        {"avx512_bf16"},
        {
            "ATEN_CPU_CAPABILITY": "avx512",
            "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI",
            "MKL_ENABLE_INSTRUCTIONS": "AVX512_E1",
        },
        (0, 0, AMX_AND_FP16_BITS, ALL_BITS, ALL_BITS),
    ),
}


def _read_cpu_flags() -> list[str]:
    return Path("/proc/cpuinfo").read_text().split()


def is_supported(isa_limit: IsaLimit) -> bool:
    """Returns whether this CPU supports the target ISA of `isa_limit`."""
    return isa_limit.required_flag in _read_cpu_flags()


def masks_any_feature(isa_limit: IsaLimit) -> bool:
    """Returns whether this CPU has any extension that `isa_limit` masks."""
    return not isa_limit.masked_flags.isdisjoint(_read_cpu_flags())


def build_cpuid_mask_library(isa_limit: IsaLimit) -> Path | None:
    """Builds `cpuid_mask.c`. Returns None if a C compiler or CPUID faulting is unavailable."""
    mask_definition = f"-DCPUID_MASKS={','.join(map(hex, isa_limit.cpuid_masks))}"

    def compile_library(path: Path) -> None:
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", mask_definition, CPUID_MASK_SOURCE, "-o", path],
            check=True,
        )

    key = hashlib.sha256(CPUID_MASK_SOURCE.read_bytes() + mask_definition.encode()).hexdigest()[:16]
    try:
        library = get_or_create_artifact(f"hold-{key}.so", compile_library)
        # A failed preload is only a warning in ld.so, so check that the library is mapped.
        check_command = ["grep", "-qF", library.name, "/proc/self/maps"]
        subprocess.run(check_command, env={"LD_PRELOAD": str(library)}, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    return library


def make_environment(isa_limit: IsaLimit) -> dict[str, str]:
    """Returns environment variables that apply `isa_limit`, with LD_PRELOAD where it works."""
    library = build_cpuid_mask_library(isa_limit)
    # A separate cache prevents reuse of kernels that torch.compile built for the full ISA.
    inductor_cache = get_or_create_artifact(f"inductor-{isa_limit.required_flag}", Path.mkdir)
    preload = {"LD_PRELOAD": str(library)} if library else {}
    return isa_limit.environment | {"TORCHINDUCTOR_CACHE_DIR": str(inductor_cache)} | preload
