"""Options and markers. `pytest -m gpu` must start with only PyTorch, NumPy and pytest."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

TESTS_DIRECTORY = Path(__file__).parent

if find_spec("meanflow_serve") is None:  # nothing is installed, so run from the checkout
    sys.path.append(source := str(TESTS_DIRECTORY.parent / "src"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), source]))

# Divide the cores among the xdist workers. Oversubscribed OpenMP threads busy-wait.
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(thread_count := max(1, os.cpu_count() // int(worker_count)))
    os.environ["OMP_NUM_THREADS"] = str(thread_count)


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="Use published models at full size.")
    parser.addoption(
        "--no-skips", action="store_true", help="Fail skipped tests, unless hardware is missing."
    )


def pytest_configure(config):
    if config.getoption("markexpr") != "gpu":
        config.pluginmanager.import_plugin("shared_fixtures")


def pytest_ignore_collect(collection_path, config):
    """Collects only gpu/ under `-m gpu`. Other tests import libraries that a GPU host may lack."""
    if config.getoption("markexpr") == "gpu" and collection_path.parent == TESTS_DIRECTORY:
        return collection_path.name != "gpu"


def can_trap_cpuid():
    from support import isa_limits

    isa_limit = isa_limits.ISA_LIMITS["avx2"]
    return isa_limits.is_supported(isa_limit) and isa_limits.build_cpuid_mask_library(isa_limit)


def has_avx512():
    status_path = Path("/proc/self/arch_status")  # reports when the process last used AVX-512
    has_vnni = torch.cpu._is_vnni_supported()
    return has_vnni and torch.backends.cpu.get_cpu_capability() == "AVX512" and status_path.exists()


def get_missing_hardware(item):
    """Returns the test's hardware markers that this host does not satisfy."""
    from meanflow_serve.system.devices import get_cpu_precisions

    detectors = {
        "gpu": lambda: torch.cuda.is_available() or "fake_gpu" in sys.modules,
        "avx2": lambda: "int16" in get_cpu_precisions(),
        "vnni": lambda: "int8" in get_cpu_precisions(),
        "avx512": has_avx512,
        "cpuid_trap": can_trap_cpuid,
    }
    return [
        name
        for name, is_present in detectors.items()
        if item.get_closest_marker(name) and not is_present()
    ]


def pytest_runtest_setup(item):
    if get_missing_hardware(item):
        pytest.skip(f"needs {get_missing_hardware(item)[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips") and not get_missing_hardware(item):
        report.outcome, report.longrepr = "failed", f"May not be skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """MEANFLOW_CACHE, shared by all xdist workers so that each export is built once."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if worker_count else base) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEANFLOW_CACHE", str(directory))
        yield directory


@pytest.fixture
def http_client(server):
    """An HTTP client for the test module's `server` fixture."""
    import httpx  # the GPU tests run without it

    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client
