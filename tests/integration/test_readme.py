"""The README's examples, run against a live server."""

import base64
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from doc_examples import extract_code_blocks, extract_commands
from helpers import ROOT
from meanflow_serve.model.generator import to_pixels
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import MEANFLOW_COMMAND, decode_image, run_server
from user_networks import make_edge_case_network


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_curl_examples_return_reference_images(demo_server, demo_generator, tmp_path, page):
    for line in extract_commands(ROOT / page, "curl", demo_server):
        subprocess.run(line, shell=True, cwd=tmp_path, check=True)
    images = {path.name: decode_image(path.read_bytes()) for path in tmp_path.iterdir()}
    assert compute_min_psnr(images["dress.png"][None], demo_generator.images([3], [42])) >= 40
    assert {image.shape[:2] for image in images.values()} == {(28, 28)}


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_python_examples_return_reference_images(demo_server, demo_generator, tmp_path, page):
    examples = [
        x for x in extract_code_blocks(ROOT / page, "python", demo_server) if "images = " in x
    ]
    assert examples
    for example in examples:
        script = f"{example}\nimport numpy; numpy.save('images', images)"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        assert (
            compute_min_psnr(
                np.load(tmp_path / "images.npy"), demo_generator.images([3, 9], [42, 7])
            )
            >= 40
        )


def test_wrap_example_serves_reference_images(tmp_path):
    (example,) = (x for x in extract_code_blocks(ROOT / "README.md", "python") if "wrap(" in x)
    (tmp_path / "my_model.py").write_text(example)
    shutil.copy(ROOT / "tests" / "user_networks.py", tmp_path)
    (tmp_path / "my_network.py").write_text("from user_networks import EdgeCaseNetwork as Net")
    torch.save((u := make_edge_case_network().eval()).state_dict(), tmp_path / "ema.pt")
    with run_server(
        "my_model.py:generator", command=["env", "-C", tmp_path, *MEANFLOW_COMMAND]
    ) as server:
        responses = server.post_concurrently(
            [{"class_id": "dog", "seed": seed} for seed in range(5)], 5
        )
    z, ones = make_noise(range(5), (3, 32, 48)), torch.ones(5)
    expected = to_pixels(z - u(z.clone(), 0 * ones, ones, ones.long())).numpy()
    assert (
        compute_min_psnr(np.stack([decode_image(content) for _, content, _ in responses]), expected)
        >= 40
    )


def test_openai_example_matches_generate_route(demo_server):
    (example,) = (
        x for x in extract_code_blocks(ROOT / "README.md", "python", demo_server) if "OpenAI" in x
    )
    exec(example, namespace := {})
    [(_, expected, _)] = demo_server.post_concurrently(
        [{"class_id": 3, "seed": 42}], client_count=1
    )
    assert base64.b64decode(namespace["response"].data[0].b64_json) == expected
