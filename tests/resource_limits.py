"""Runs subprocesses under rlimits on memory, CPU time and file size."""

import os
import resource
import subprocess
import sys

from support.harness import MEANFLOW_COMMAND


def run_with_limits(command, *, max_memory_bytes=None, max_file_bytes=None, max_cpu_seconds=60):
    """Runs `command` with RLIMIT_DATA, RLIMIT_FSIZE and RLIMIT_CPU. None leaves a limit unset."""

    def set_limits():
        limits = {"DATA": max_memory_bytes, "FSIZE": max_file_bytes, "CPU": max_cpu_seconds}
        for name, value in limits.items():
            if value is not None:
                resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))

    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    argv = list(map(str, command))
    return subprocess.run(
        argv, capture_output=True, text=True, timeout=600, preexec_fn=set_limits, env=environment
    )


def run_meanflow_with_limits(*arguments, **limits):
    return run_with_limits([*MEANFLOW_COMMAND, *arguments], **limits)


def run_python_with_limits(script, *arguments, **limits):
    return run_with_limits([sys.executable, "-c", script, *arguments], **limits)
