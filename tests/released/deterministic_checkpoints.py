"""Checkpoints whose weights are bit-identical on every host, for pinning fingerprints."""

import json
import math
import zlib
from pathlib import Path

import torch

from meanflow_serve.export.fingerprint import compute_content_digest, compute_digest

# Each family has groups of key prefixes, with the shapes of the tensors under each prefix.
LAYOUTS = json.loads((Path(__file__).parent / "layouts.json").read_text())
PERIOD = 251
# Integers divided by a power of two are exact in float32, so every CPU computes the same bits.
PATTERN = (torch.arange(2**21, dtype=torch.int32) % PERIOD - PERIOD // 2) / 1024


def compute_fp32_fingerprint(generator, engine="openvino"):
    """Returns the fingerprint of an fp32 export. The final 0.0 is its int8 fraction."""
    return compute_digest(compute_content_digest(generator), engine, "fp32", 0.0)


def make_deterministic_tensor(name, shape):
    """Returns a view of PATTERN. Shared storage keeps even the U-Net's checkpoint small."""
    start = zlib.crc32(name.encode()) % PERIOD
    return PATTERN[start : start + math.prod(shape)].view(shape)


def write_family_checkpoint(family, directory, weights_key=None):
    """Writes a checkpoint in the family's layout, with its tensors under `weights_key` if set."""
    tensors = {
        prefix + name: make_deterministic_tensor(prefix + name, shape)
        for prefixes, shapes in LAYOUTS[family]
        for prefix in prefixes
        for name, shape in shapes.items()
    }
    torch.save({weights_key: tensors} if weights_key else tensors, directory / "published.pt")
    return directory / "published.pt"
