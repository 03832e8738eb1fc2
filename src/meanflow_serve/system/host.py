"""This process's resource limits (memory, CPUs, open files), and glibc allocator settings."""

import ctypes
import gc
import math
import os
import platform
import shutil
import sys
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt parameters, from malloc.h
CGROUP_ROOT, PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


def get_memory_limit() -> int:
    """Returns the host's memory in bytes, or the cgroup's memory limit if that is lower."""
    import psutil  # imported lazily: the light client does not install psutil

    limits = _read_cgroup_limits({"": "memory.max", "memory": "memory.limit_in_bytes"})
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))])


def _read_cgroup_limits(file_names: dict[str, str]) -> list[str]:
    """Returns a limit of this process's cgroup and of its ancestors, which psutil does not expose.

    `file_names` maps a controller to its limit file. The controller of cgroup v2 is "".
    """
    paths = []
    for line in (
        PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else ()
    ):
        _, controller, name = line.split(":", 2)
        if controller in file_names:
            root, group = CGROUP_ROOT / controller, Path(name.lstrip("/"))
            paths += [
                root / ancestor / file_names[controller] for ancestor in (group, *group.parents)
            ]
    return [path.read_text().strip() for path in paths if path.is_file()]


def get_cpu_count() -> int:
    """Returns the number of CPUs in the affinity mask, capped by the cgroup's CPU quota."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu_limits = [
        math.ceil(int(quota) / int(period))
        for quota, period in map(str.split, _read_cgroup_limits({"": "cpu.max"}))
        if quota.isdecimal()
    ]
    return min([cpu_count or 1, *cpu_limits])


def raise_open_file_limit(requested_limit: int) -> int:
    """Increases RLIMIT_NOFILE to `requested_limit`, capped by the hard limit, and returns that."""
    if sys.platform == "win32":
        return requested_limit
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = requested_limit if hard == resource.RLIM_INFINITY else min(requested_limit, hard)
    if soft != resource.RLIM_INFINITY and soft < new_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard))
    return new_limit


def get_free_shared_memory() -> int | None:
    """Returns the free bytes in /dev/shm, which Triton uses to pass tensors between stages."""
    return (
        shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free
        if SHARED_MEMORY_DIRECTORY.is_dir()
        else None
    )


def retain_freed_memory() -> None:
    """Stops glibc from returning freed memory to the OS, to avoid page faults in each batch."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the largest value that glibc accepts


def release_freed_memory() -> None:
    """Collects garbage, and makes glibc return freed memory to the OS."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
