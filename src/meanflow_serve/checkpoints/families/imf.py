"""Improved MeanFlow, from Lyy-iiis/imeanflow. pMF shares its layout."""

import re

import torch

from meanflow_serve.checkpoints.families.family import (
    Family,
    WeightSet,
    apply_key_rules,
    create_spec,
)
from meanflow_serve.checkpoints.limits import check_transformer_limits
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.layers import SelfAttention
from meanflow_serve.model.networks.token_dit import TokenDiT, TokenDiTArchitecture
from meanflow_serve.protocol.spec import SD_VAE, Guidance, Latents, Spec

# (width, depth) -> (size name, omega, t_min, t_max), with the authors' guidance settings.
SIZES = {
    (768, 12): ("B", 8.0, 0.4, 0.65),
    (768, 24): ("M", 10.5, 0.4, 0.6),
    (1024, 32): ("L", 10.5, 0.4, 0.6),
    (1024, 48): ("XL", 8.0, 0.42, 0.62),
}
XL_TWO_STEP_GUIDANCE = (4.0, 0.36, 0.64)
FALLBACK_GUIDANCE_ASSUMPTION = "the guidance settings of {} apply to this unpublished model size"
LATENTS = Latents(
    SD_VAE,
    scale=1.0,
    mean=(0.86488, -0.27787343, 0.21616915, 0.3738409),
    std=(4.85503674, 5.31922414, 3.93725398, 3.9870003),
)
# Native key -> checkpoint key.
KEY_RULES = {
    r"^tokens\.label": "class_tokens",
    r"^tokens\.(\w+)": r"\1_tokens",
    r"^embeddings\.label": "y_embedder.embedding_table._flax_embedding",
    r"^embeddings\.omega": "omega_embedder",
    r"^embeddings\.t_min": "cfg_t_start_embedder",
    r"^embeddings\.t_max": "cfg_t_end_embedder",
    r"^embeddings\.time": "h_embedder",
    r"^embed\.0": "x_embedder.proj1",
    r"^embed\.1": "x_embedder.proj2",
    r"^embed\.": "x_embedder.proj.",
    r"^positions": "pos_embed",
    r"^norm": "u_final_layer.norm",
    r"^head": "u_final_layer.linear",
    r"attention\.proj": "attention.out_proj",
    r"attention": "attn",
    r"\.(w[123])\.": r".mlp.\1.",
    r"(mlp\.w?[0-9]|qkv|out_proj|\.linear)\.": r"\1._flax_linear.",
}
# The v-prediction heads are only used in training, and the rotary table is recomputed.
UNUSED_KEY_PATTERN = r"^(net\.)?(v_heads\.|v_final_layer\.|rope_freqs$)"


def load_network(weights: WeightSet, **patch_options: int) -> tuple[TokenDiT, TokenDiTArchitecture]:
    """Builds an iMF or pMF network. `patch_options` are the other TokenDiTArchitecture fields."""
    shared_block_count = weights.count_blocks("net.shared_blocks.")
    row_count, width = weights.get_shape("net.y_embedder.embedding_table._flax_embedding.weight", 2)
    (head_size,) = weights.get_shape("net.u_heads.0.attn.q_norm.weight", 1)
    mlp_width, _ = weights.get_shape("net.u_heads.0.mlp.w1._flax_linear.weight", 2)
    if width % head_size or head_size % 4:
        raise MeanFlowError(
            f"its head size ({head_size}) must be a multiple of 4 that divides its width ({width})."
        )
    depth = shared_block_count + weights.count_blocks("net.u_heads.")
    architecture = TokenDiTArchitecture(width, depth, head_size, mlp_width, **patch_options)
    check_transformer_limits(
        width, architecture.depth, architecture.patch, architecture.image_size, row_count - 1
    )

    def map_block_prefix(match: re.Match[str]) -> str:
        i = int(match[1])
        return (
            f"shared_blocks.{i}" if i < shared_block_count else f"u_heads.{i - shared_block_count}"
        )

    def map_key(name: str) -> list[str]:
        key = "net." + re.sub(
            r"^blocks\.([0-9]+)", map_block_prefix, apply_key_rules(name, KEY_RULES)
        )
        return [key.replace("qkv", f"{part}_proj") for part in "qkv"] if "qkv" in key else [key]

    with torch.device("meta"):
        network = TokenDiT(architecture, row_count - 1)
    weights.fill(network, map_key, UNUSED_KEY_PATTERN)
    for module in network.modules():
        if isinstance(module, SelfAttention):
            module.deinterleave_rotary_pairs()
    return network, architecture


def build(weights: WeightSet, steps: int) -> tuple[TokenDiT, Spec]:
    _, channels, patch_size, _ = weights.get_shape("net.x_embedder.proj.weight", 4)
    network, architecture = load_network(
        weights, patch=patch_size, channels=channels, image_size=32
    )
    size = architecture.width, architecture.depth
    is_published = size in SIZES and patch_size == 2
    size_name, *recommended = SIZES[size if is_published else (768, 12)]
    omega, t_min, t_max = XL_TWO_STEP_GUIDANCE if (size_name, steps) == ("XL", 2) else recommended
    assumed = {"vae": f"its VAE is {SD_VAE}, at 256x256, with the authors' latent statistics"}
    if not is_published:
        size_name = f"{architecture.width}x{architecture.depth}"
        assumed["guidance"] = FALLBACK_GUIDANCE_ASSUMPTION.format("iMF-B/2")
    description, guidance = f"iMF-{size_name}/{patch_size}", Guidance(omega, 0.0, t_min, t_max)
    return network, create_spec(network, description, guidance, LATENTS, "half_even", assumed)


FAMILY = Family(
    "iMF", ("net.omega_tokens", "net.class_tokens"), build, ema_names=("ema", "unnamed")
)
