"""The MeanFlow paper's checkpoints, from Gsunshine/meanflow: SiT with Flax keys and layouts."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from meanflow_serve.checkpoints.families import sit
from meanflow_serve.checkpoints.families.family import Family, WeightSet, create_spec
from meanflow_serve.model.networks.dit import DiT
from meanflow_serve.protocol.spec import Latents, Spec

LATENT_SIZE = 32  # latent height and width, which no tensor shape records
MARKERS = tuple(f"net.t_embedder.mlp.layers_{i}._flax_linear.kernel" for i in (0, 2))
# SiT key -> checkpoint key.
KEY_RULES = {
    r"^r_embedder": "h_embedder",
    r"\.([0-9]+)\.": r".layers_\1.",
    r"embedding_table\.weight": "embedding_table._flax_embedding.embedding",
    r"^(?!x_embedder)(.*)\.(weight|bias)$": r"\1._flax_linear.\2",
    r"weight$": "kernel",
    r"^": "net.",
}


def _read_in_pytorch_layout(weights: WeightSet, key: str) -> Tensor:
    """Reads a tensor, and moves a kernel's last axes, (in, out), to the front as (out, in)."""
    tensor = weights[key]
    if not key.endswith("kernel") or tensor.ndim < 2:
        return tensor
    return tensor.movedim((-1, -2), (0, 1))


def build(weights: WeightSet, steps: int) -> tuple[DiT, Spec]:
    tensors = {key: partial(_read_in_pytorch_layout, weights, key) for key in weights.tensors}
    network, assumed = sit.load_dit(
        replace(weights, tensors=tensors).with_key_rules(KEY_RULES), LATENT_SIZE
    )
    latents = Latents()
    assumed["vae"] = f"its VAE is {latents.vae}, at 256x256"
    assumed["latent_scale"] = f"its latent scale is {latents.scale}"
    return network, create_spec(
        network, f"MF-{network.architecture}", None, latents, "half_up", assumed
    )


FAMILY = Family("MeanFlow in Flax", MARKERS, build, ema_names=("ema_params",), raw_name="params")
