"""A user script leaks no imports or global state into the process that loads it."""

import logging
import os
import sys
from pathlib import Path

import pytest
import torch

import meanflow_serve

SCRIPT = """
import logging, os, sys, torch, meanflow_serve
sys.path.append(os.path.join(os.path.dirname(__file__), "vendor"))
from my_network import Net

def load():
    generator = meanflow_serve.wrap(Net(), (1, 1, 1))
    os.chdir(os.path.dirname(__file__))
    os.environ["SET_BY_SCRIPT"] = "1"
    logging.basicConfig(level=logging.DEBUG, force=True)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.set_num_threads(3)
    torch.set_float32_matmul_precision("medium")
    assert not os.path.exists("fail")
    return generator
"""
NETWORK = """
import torch
from settings.values import OFFSET

class Net(torch.nn.Module):
    def forward(self, z, r, t, class_id):
        return z - OFFSET
"""


def write_script(directory, offset):
    (directory / "vendor" / "settings").mkdir(parents=True)
    (directory / "vendor" / "settings" / "values.py").write_text(f"OFFSET = {offset}")
    (directory / "my_network.py").write_text(f"{NETWORK}\nOFFSET *= {offset}")
    (directory / "m.py").write_text(SCRIPT)
    return f"{directory / 'm.py'}:load"


def get_output(source):
    return meanflow_serve.load(source).sample(torch.zeros(1, 1, 1, 1), [0]).item()


def get_process_state():
    root = logging.getLogger()
    return [
        *(Path.cwd(), list(sys.path), dict(os.environ), root.level, list(root.handlers)),
        *(torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        *(torch.get_num_threads(), torch.get_rng_state().tolist()),
        torch.backends.mkldnn.matmul.fp32_precision,
    ]


@pytest.mark.slow
def test_script_imports_are_isolated(tmp_path, monkeypatch):
    first, second = write_script(tmp_path / "a", 2), write_script(tmp_path / "b", 3)
    assert [get_output(source) for source in (first, second, first)] == [4, 9, 4]
    # The calling program may have a module of the same name.
    (tmp_path / "my_network.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    import my_network

    assert get_output(second) == 9 and sys.modules.pop("my_network") is my_network


@pytest.mark.parametrize("fails", [False, True])
def test_process_state_is_restored_after_script(tmp_path, fails):
    source, initial_state = write_script(tmp_path, 2), get_process_state()
    if fails:
        (tmp_path / "fail").touch()
        with pytest.raises(meanflow_serve.MeanFlowError, match="AssertionError"):
            get_output(source)
    else:
        assert get_output(source) == 4
    assert get_process_state() == initial_state
