"""Short hashes that identify a model, for fingerprints and cache keys."""

import hashlib
from dataclasses import replace

import torch

from meanflow_serve.model.generator import Generator


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def compute_content_digest(generator: Generator) -> str:
    """Hashes the spec, any traced graph, and all network and decoder weights, but no file path."""
    hasher = hashlib.sha256(generator.network.structure.encode())
    for name, tensor in generator.state_dict().items():
        hasher.update(name.encode())
        hasher.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    # `latents` is omitted, since the decoder's tensors include its scaling.
    return compute_digest(hasher.hexdigest(), replace(generator.spec, latents=None, assumed={}))
