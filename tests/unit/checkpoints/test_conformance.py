"""Compares each network's output with that of its authors' code, on pseudo-random weights.

FULL_DEPTH_CASES have the published width and depth. REDUCED_DEPTH_CASES have the width of size B,
but only two or three blocks.
"""

import numpy as np
import pytest
import torch

from conformance_cases import (
    CONFORMANCE_DIRECTORY,
    FULL_DEPTH_CASES,
    REDUCED_DEPTH_CASES,
    read_manifest,
)
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.spec import Guidance

pytestmark = pytest.mark.slow

DESCRIPTIONS = ["iMF-B/2", "pMF-B/16", "SiT-B/4", "MF-B/4", "the CIFAR-10 U-Net"]
DESCRIPTIONS += ["SiT-768x2x12/2", "DiT-768x2x12/4", "FD-Loss pMF-768x3/16", "FD-Loss iMF-768x3/2"]
DESCRIPTIONS += ["AlphaFlow-768x2x12/2", "DMF-768x3x12/2 split at 2", "DMF-768x2x12/2 split at 1"]
DESCRIPTIONS += ["SoFlow-768x2x12/4", "iMF-768x3/2"]


@pytest.mark.parametrize(
    ("case", "description"),
    [*zip(FULL_DEPTH_CASES + REDUCED_DEPTH_CASES, DESCRIPTIONS, strict=True)],
)
def test_sample_matches_reference_implementation(
    case, description, load_in_memory_checkpoint, small_vae
):
    manifest, expected = read_manifest(case), np.load(CONFORMANCE_DIRECTORY / case / "expected.npz")
    shape, guidance = (manifest["sampling"][name] for name in ("shape", "guidance"))
    overrides = {"coefficients": "euler"} if case == "soflow" else {}  # the case has no config.yaml
    generator = load_in_memory_checkpoint(
        manifest, vae=str(small_vae) if shape[0] == 4 else None, **overrides
    )
    assert generator.spec.description == description
    if guidance:
        assert generator.spec.guidance == Guidance(**guidance)
    noise = make_noise(expected["seed"], shape)
    class_id = torch.tensor(expected.get("class_id", [0, 0]))
    tolerance = {name: manifest["expected"][name] for name in ("atol", "rtol")}
    stride = manifest["expected"].get("stride", 1)
    for steps, name, row in ((1, "sample", [0]), (2, "sample_2", [1])):
        actual = generator.sample(noise[row], class_id[row], steps)[..., ::stride, ::stride]
        np.testing.assert_allclose(actual, expected[name][row].astype(np.float32), **tolerance)
