"""Saves and restores process-global state around a user script.

The script cannot run in a subprocess, because pickling a traced network changes its fingerprint.
"""

import importlib
import logging
import os
import random
import signal
import site
import sys
import sysconfig
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from meanflow_serve.system.signals import get_stop_signals

# Modules in these directories stay loaded: all scripts share them, and some cannot be reimported.
LIBRARY_DIRECTORIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
)


@contextmanager
def isolate_script(path: Path) -> Iterator[None]:
    """Sets sys.path and sys.argv as `python path` would, and restores global state on exit."""
    with ExitStack() as stack:
        stack.enter_context(chdir("."))
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(patch.object(sys, "argv", [str(path)]))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(_isolate_imports(str(path.resolve().parent)))
        root_logger = logging.getLogger()
        stack.callback(logging.disable, root_logger.manager.disable)
        stack.callback(root_logger.setLevel, root_logger.level)
        stack.enter_context(patch.object(root_logger, "handlers", list(root_logger.handlers)))
        _save_numeric_settings(stack)
        if threading.current_thread() is threading.main_thread():
            for signal_number in get_stop_signals():
                if (handler := signal.getsignal(signal_number)) is not None:
                    stack.callback(signal.signal, signal_number, handler)
        yield


@contextmanager
def _isolate_imports(directory: str) -> Iterator[None]:
    """Hides loaded modules that shadow `directory`, and unloads new user modules on exit."""
    importlib.invalidate_caches()
    shadowing_names = {
        name
        for name in list(sys.modules)
        if "." not in name and _is_user_module(name) and PathFinder.find_spec(name, [directory])
    }
    hidden_modules = {
        name: sys.modules.pop(name)
        for name in list(sys.modules)
        if name.partition(".")[0] in shadowing_names
    }
    initial_names = set(sys.modules)
    with patch.object(sys, "path", [directory, *sys.path]):
        try:
            yield
        finally:
            new_names = [name for name in list(sys.modules) if name not in initial_names]
            user_names = {name for name in new_names if "." not in name and _is_user_module(name)}
            for name in new_names:
                if name.partition(".")[0] in user_names:
                    del sys.modules[name]
            sys.modules.update(hidden_modules)
            sys.path_importer_cache.clear()  # relative entries refer to a stale working directory


def _is_user_module(name: str) -> bool:
    """Returns whether a top-level module was loaded from outside the installed packages."""
    attributes = getattr(sys.modules[name], "__dict__", {})
    location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    return (
        isinstance(location, str)
        and name not in ("__main__", "meanflow_serve")
        and not location.startswith(LIBRARY_DIRECTORIES)
    )


def _save_numeric_settings(stack: ExitStack) -> None:
    stack.enter_context(torch.random.fork_rng(devices=[]))
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(_restore_default_device, torch.get_default_device())
    backends: Any = torch.backends
    stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
    for backend in (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):
        stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)


def _restore_default_device(device: torch.device) -> None:
    if torch.get_default_device() != device:  # any explicit default adds overhead to every op
        torch.set_default_device(None if device.type == "cpu" else device)
