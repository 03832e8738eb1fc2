"""Every model keeps the fingerprint that it had in release 0.2.0 (commit 3a0033e).

A sample run resumes only with the fingerprint that it started with. The hash covers the names and
order of a generator's tensors, and the names of `Spec`, `Guidance` and their fields. If a test
here fails after a rename, keep the old name in the hash. Never change the pinned value.

Latent models are pinned in test_released_serving.py, because diffusers takes seconds to import.
"""

import pytest

import meanflow_serve
from deterministic_checkpoints import compute_fp32_fingerprint, write_family_checkpoint
from released_files import CURRENT_FINGERPRINT, FILES_0_2, PREVIOUS_FINGERPRINT


def test_checkpoint_fingerprints_match_stored_exports():
    assert compute_fp32_fingerprint(meanflow_serve.load(FILES_0_2 / "run")) == CURRENT_FINGERPRINT
    assert (
        compute_fp32_fingerprint(meanflow_serve.load(FILES_0_2 / "run", weights="raw"), "onnx")
        == PREVIOUS_FINGERPRINT
    )


def test_demo_fingerprint_is_unchanged():
    assert compute_fp32_fingerprint(meanflow_serve.load()) == "92d3fb27a49008e6"


@pytest.mark.parametrize(
    ("family", "weights", "overrides", "pinned"),
    [
        ("pMF", None, {"noise_scale": 1.0}, "56f8654bb1a27ef0"),
        (
            "pMF",
            None,
            {"guidance": 3.0, "guidance_interval": (0.25, 0.5), "steps": 2, "noise_scale": 1.5},
            "eca4e190d33d9aa7",
        ),
        ("CIFAR-10", "net_ema1", {}, "ccb0ecbf515f18b0"),
    ],
    ids=["pMF", "pMF with overrides", "CIFAR-10"],
)
def test_pixel_family_fingerprint_is_unchanged(tmp_path, family, weights, overrides, pinned):
    generator = meanflow_serve.load(write_family_checkpoint(family, tmp_path, weights), **overrides)
    assert compute_fp32_fingerprint(generator) == pinned
