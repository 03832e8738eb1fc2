"""Redacts secrets from this process's command line."""

import ctypes
import sys
from pathlib import Path


def redact_option(flag: str) -> None:
    """Overwrites the value of `flag` in /proc/PID/cmdline, which every user can read."""
    if sys.platform != "linux":
        return
    # psutil exposes neither the address nor the raw bytes. The address is field 48 of `stat`
    # (arg_start), and field 3 is the first after the parenthesized process name.
    address = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[48 - 3])
    flag_bytes, previous_argument = flag.encode(), b""
    for argument in Path("/proc/self/cmdline").read_bytes().split(b"\0") if address else ():
        if previous_argument == flag_bytes or argument.startswith(flag_bytes + b"="):
            prefix_length = 0 if previous_argument == flag_bytes else len(flag_bytes) + 1
            ctypes.memset(address + prefix_length, ord("*"), len(argument) - prefix_length)
        address, previous_argument = address + len(argument) + 1, argument
