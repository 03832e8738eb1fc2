"""Small files that declare huge sizes are rejected, under memory and CPU time limits."""

import subprocess
import sys
import zipfile

import pytest
import torch

from small_sit import make_sit_weights

SCRIPT = """
import resource, sys, psutil, meanflow_serve, meanflow_serve.checkpoints.loading
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
seconds = int(sum(psutil.Process().cpu_times()[:2])) + 30
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for path in sys.argv[1:]:
    try:
        meanflow_serve.load(path)
    except meanflow_serve.MeanFlowError as error:
        print(error)
"""


def make_broadcast(*shape):
    """Returns a tensor of `shape` whose storage has one element."""
    return torch.zeros(1).expand(shape)


def make_nested_list(depth, fan_out):
    node = []
    for _ in range(depth):
        node = [node] * fan_out
    return node


@pytest.mark.slow
def test_limit_errors_name_the_limit_and_the_file(tmp_path, pixel_checkpoint):
    def make_native(**sizes):
        content = torch.load(pixel_checkpoint)
        content["card"]["architecture"] |= sizes
        return content

    sit, embedding_key = make_sit_weights(), "y_embedder.embedding_table.weight"
    wide_tensors = {
        "x_embedder.proj.weight": make_broadcast(8192, 4, 2, 2),
        "blocks.99.x": torch.ones(1),
    }
    contents = [
        ("elements in one tensor", sit | {embedding_key: make_broadcast(10**10, 64)}),
        (
            "elements in one tensor",
            sit | {"blocks.0.attn.qkv.weight": make_broadcast(10**6, 10**6)},
        ),
        ("classes", sit | {embedding_key: make_broadcast(10**7, 64)}),
        ("patches per image", sit | {"pos_embed": make_broadcast(1, 10**6, 64)}),
        ("parameters", sit | wide_tensors),
        ("blocks", make_native(depth=10**9)),
        ("pixels per side", make_native(side=10**6)),
        ("embedding dimensions", make_native(width=10**9)),
        ("entries", {"ema": sit, "log": make_nested_list(30, 10)}),
        ("levels of nesting", {"ema": sit, "log": make_nested_list(150, 1)}),
    ]
    expected = {}
    for i, (limit, content) in enumerate(contents):
        torch.save(content, tmp_path / f"{i}.pt")
        expected[tmp_path / f"{i}.pt"] = f"{limit}, and the limit is"
    for name, member in (("run.zip", "run/checkpoint"), ("zip.pt", "zip/data.pkl")):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(member, bytes(2**26 + 1))
        expected[tmp_path / name] = "the limit is 100 times its size"

    command = [sys.executable, "-c", SCRIPT, *expected]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    for line, (path, limit) in zip(result.stdout.splitlines(), expected.items(), strict=True):
        assert line.startswith(f"{path} is too large") and limit in line
