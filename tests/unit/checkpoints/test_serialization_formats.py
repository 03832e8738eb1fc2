"""Pickled objects, container formats and directory layouts that checkpoints use."""

import collections
import dataclasses
import datetime
import enum
import functools
import json
import os
import pickle
import random
import shutil
import subprocess
import types
import warnings
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import meanflow_serve
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.hub import fetch_checkpoint
from small_sit import add_prefix, assert_matches_reference, make_sit_weights, read_network

EMA, RAW = make_sit_weights(0), make_sit_weights(1)


@dataclasses.dataclass
class Config:
    num_heads: int
    parent: object = None


@dataclasses.dataclass(slots=True)
class SlotConfig:
    num_heads: int


class EasyDict(dict):
    pass


class Stage(enum.Enum):
    TRAIN = "train"


Point = collections.namedtuple("Point", "x y")

DATA_OBJECTS = {
    "scalars": [np.float64(0.5), np.float32(1), np.int64(3), np.bool_(True), np.str_("a")],
    "arrays": [np.arange(6.0).reshape(2, 3), np.array(["a", None]), np.dtype("float16")],
    "random": [np.random.RandomState(0), np.random.default_rng(0), random.Random(0).getstate()],
    "paths": {Path("data"): Path("/data/train")},
    "times": [datetime.datetime(2025, 1, 1, tzinfo=datetime.UTC), datetime.timedelta(1)],
    "containers": [collections.defaultdict(list, a=[1]), collections.deque([1, 2]), Point(1, 2)],
    "builtins": [{1}, frozenset({1}), range(3), slice(1), b"", b"\xff", bytearray(2), 1j, 2**80],
    "torch": [torch.device("cuda:0"), torch.bfloat16, torch.Size([2]), torch.__version__],
    "uncalled": [torch.nn.GELU, torch.nn.functional.silu, functools.partial(max, 1), Stage.TRAIN],
    "tensors": [torch.ones(2).to(torch.float8_e4m3fn), torch.get_rng_state(), torch.ones(0)],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt.pt"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("category", DATA_OBJECTS)
def test_load_accepts_pickled_data_objects(path, category, protocol):
    args = Namespace(out=Path("runs"), other=DATA_OBJECTS[category])
    torch.save({"model": RAW, "ema": EMA, "args": args}, path, pickle_protocol=protocol)
    with warnings.catch_warnings(action="error"):
        assert_matches_reference(read_network(path)[0], EMA)


@pytest.mark.parametrize("protocol", [2, 4])
def test_load_accepts_legacy_format_with_numpy_scalar(path, protocol):
    content = {"ema": EMA, "loss": np.float32(1)}
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    assert_matches_reference(read_network(path)[0], EMA)


def make_cyclic_config():
    config = Config(4)
    config.parent = Config(2, parent=config)
    return config


@pytest.mark.parametrize(
    "settings",
    [
        {"args": Namespace(num_heads=np.int64(4))},
        {"args": {"num_heads": 4}},
        {"args": types.SimpleNamespace(n_heads=4)},
        {"config": EasyDict(model=EasyDict(num_heads=4), vae=EasyDict(num_heads=1))},
        {"config": make_cyclic_config()},
        {"cfg": SlotConfig(4)},
        {"hyper_parameters": {"num_heads": 4}},
        {"num_heads": 4},
    ],
)
def test_settings_are_read_from_any_container(path, settings):
    torch.save({"ema": EMA} | settings, path)
    network, spec = read_network(path)
    assert_matches_reference(network, EMA, heads=4)
    assert "heads" not in spec.assumed


def to_module(state):
    root = torch.nn.Module()
    for key, tensor in state.items():
        *names, parameter_name = key.split(".")
        module = root
        for name in names:
            if not hasattr(module, name):
                module.add_module(name, torch.nn.Module())
            module = getattr(module, name)
        module.register_parameter(parameter_name, torch.nn.Parameter(tensor.clone()))
    return root


def test_load_accepts_pickled_modules_and_parameters(path):
    for ema in (to_module(EMA), dict(to_module(EMA).named_parameters())):
        torch.save({"model": to_module(RAW), "ema": ema}, path, pickle_protocol=4)
        assert_matches_reference(read_network(path)[0], EMA)


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, Path.mkdir])
def test_pickled_function_call_is_rejected_without_executing(path, tmp_path, function, protocol):
    content = {"ema": EMA, "hook": PickledCall(function, tmp_path / "side_effect")}
    torch.save(content, path, pickle_protocol=protocol)
    with pytest.raises(MeanFlowError, match=rf"calls .*{function.__name__}, which could run code"):
        meanflow_serve.load(path)
    assert not (tmp_path / "side_effect").exists()


def test_pickled_class_is_not_instantiated(path, tmp_path):
    call = PickledCall(subprocess.Popen, ["touch", str(tmp_path / "side_effect")])
    torch.save({"ema": EMA, "job": call}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", lambda *_: pytest.fail("Popen was called"))
        assert_matches_reference(read_network(path)[0], EMA)


def test_pickle_cannot_modify_class(path):
    payload = b"\x80\x04ccollections\nOrderedDict\n}X\x01\x00\x00\x00xK\x01sb."
    torch.save({}, path)
    rewrite_zip(path, lambda name, data: payload if name.endswith("data.pkl") else data)
    with pytest.raises(MeanFlowError, match="modifies an object"):
        meanflow_serve.load(path)


def test_load_rejects_torchscript_and_raw_pickles(path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), path)
    with pytest.raises(MeanFlowError, match="is a TorchScript program"):
        meanflow_serve.load(path)
    path.write_bytes(pickle.dumps({"ema": 1}))
    with pytest.raises(MeanFlowError, match="is not a PyTorch"):
        meanflow_serve.load(path)


def rewrite_zip(path, transform=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, transform(name, data))


def test_load_accepts_compressed_and_zipped_files(path, tmp_path):
    torch.save(EMA, path)
    archive_path = shutil.make_archive(tmp_path / "download", "zip", tmp_path, path.name)
    assert_matches_reference(read_network(Path(archive_path))[0], EMA)
    rewrite_zip(path, compression=zipfile.ZIP_DEFLATED)
    assert_matches_reference(read_network(path)[0], EMA)


@pytest.mark.parametrize(
    "wrapper", ["_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "module"]
)
def test_wrapper_names_are_stripped_from_keys(path, wrapper):
    wrapped = {key.replace("blocks.0.", f"blocks.0.{wrapper}."): t for key, t in EMA.items()}
    torch.save({"ema": add_prefix(f"{wrapper}.", wrapped)}, path)
    assert_matches_reference(read_network(path)[0], EMA)


def test_load_rejects_duplicate_tensor_keys(path):
    torch.save(RAW | add_prefix("module.", EMA), path)
    with pytest.raises(MeanFlowError, match="two tensors for"):
        read_network(path)


def write_shards(directory, suffix=".safetensors"):
    directory.mkdir()
    names = [f"model-0000{i}-of-00002{suffix}" for i in (1, 2)]
    weight_map = {key: names[i % 2] for i, key in enumerate(EMA)}
    for name in names:
        save = save_file if suffix == ".safetensors" else torch.save
        save({key: EMA[key] for key in EMA if weight_map[key] == name}, directory / name)
    index = directory / f"model{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index, directory / names[1]


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_sharded_checkpoint_loads_from_directory_index_or_shard(tmp_path, suffix):
    index, shard = write_shards(tmp_path / "model", suffix)
    for source in (index.parent, index, shard):
        assert_matches_reference(read_network(source)[0], EMA)


def test_load_rejects_incomplete_sharded_checkpoint(tmp_path):
    index, shard = write_shards(tmp_path / "model")
    shard.rename(tmp_path / shard.name)
    with pytest.raises(MeanFlowError, match=f"{shard.name}, which is missing"):
        read_network(index)
    with pytest.raises(MeanFlowError, match="is one shard"):
        read_network(tmp_path / shard.name)
    index.write_text(json.dumps({"weight_map": {"pos_embed": f"../{shard.name}"}}))
    with pytest.raises(MeanFlowError, match="must be in the same directory"):
        read_network(index)


def test_load_rejects_directory_with_multiple_checkpoints(tmp_path):
    write_shards(tmp_path / "model")
    write_shards(tmp_path / "model" / "ema")
    with pytest.raises(
        MeanFlowError, match=r"contains 2 checkpoints, such as ema/model.*Specify one"
    ):
        read_network(tmp_path / "model")


def test_fetch_checkpoint_downloads_all_shards(tmp_path, monkeypatch):
    write_shards(tmp_path / "hub")

    def download(repository, file, revision):
        (tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tmp_path / file, tmp_path / "cache" / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    index = fetch_checkpoint("hf://a/b/hub/model.safetensors.index.json")
    assert_matches_reference(read_network(index)[0], EMA)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_error_includes_merge_command(tmp_path, path):
    directory = tmp_path / "step_100"
    dcp.save({"model": RAW, "ema": EMA}, checkpoint_id=directory, no_dist=True)
    for source in (directory, tmp_path, *directory.iterdir()):
        with pytest.raises(MeanFlowError, match=f"Merge it.*\n.*dcp_to_torch '{directory}'"):
            meanflow_serve.load(source)
    dcp_to_torch_save(directory, path)
    assert_matches_reference(read_network(path)[0], EMA)
