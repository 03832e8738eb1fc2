"""Decoupled MeanFlow, from kyungmnlee/dmf. The first `split` blocks take t, and the rest r."""

from functools import partial

from meanflow_serve.checkpoints.families import sit
from meanflow_serve.checkpoints.families.family import (
    Family,
    WeightSet,
    add_uniform_schedule_assumption,
    create_spec,
)
from meanflow_serve.checkpoints.hub import DMF_SPLIT
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.dit import DiT
from meanflow_serve.model.networks.dit_variants import DecoupledDiT
from meanflow_serve.protocol.spec import Latents, Spec

KEY_RULES = {r"_norm\.weight": "_norm.scale"}  # SiT key -> checkpoint key
LATENTS = Latents(sit.LATENTS.vae)
PUBLISHED_DEPTH = 28
LOG_VARIANCE_KEY = "logvar_linear.weight"  # only flow map training adds this layer


def build(weights: WeightSet, steps: int) -> tuple[DiT, Spec]:
    weights, depth = weights.with_key_rules(KEY_RULES), weights.count_blocks("blocks.")
    # A plain flow model's settings may also contain dmf_depth, as an unused default.
    has_dmf_loss = str(vars(weights.args).get("loss_type", "dmf")).startswith("dmf")
    configured_split = weights.get_positive_int_setting(["--split", *["dmf_depth"] * has_dmf_loss])
    # The authors recommend two thirds of the blocks.
    split = configured_split or (DMF_SPLIT if depth == PUBLISHED_DEPTH else round(2 * depth / 3))
    factory = partial(DecoupledDiT, split=split, qk_norm="blocks.0.attn.q_norm.weight" in weights)
    network, assumed = sit.load_dit(weights, create_network=factory)
    if split > depth:
        raise MeanFlowError(f"its {depth} blocks cannot be split after {split}. See --split.")
    if not configured_split:
        if not (
            has_dmf_loss
            and LOG_VARIANCE_KEY in weights
            and weights.get_shape(LOG_VARIANCE_KEY, 2) == (1, 256)
        ):
            raise MeanFlowError(
                "a multi-step flow model has the same tensors, and cannot sample in one step.\n"
                f"If it is Decoupled MeanFlow, pass --split (usually {split} at this depth)."
            )
        assumed["split"] = f"its first {split} blocks are conditioned on t; override with --split"
    if network.shape[1] > 32:
        add_uniform_schedule_assumption(assumed, steps)
    assumed["vae"] = f"its VAE is {LATENTS.vae}"
    description = f"DMF-{network.architecture} split at {split}"
    return network, create_spec(network, description, None, LATENTS, "down", assumed)


FAMILY = Family(
    "Decoupled MeanFlow",
    ("t_embedder.mlp.0.weight",),
    build,
    ema_names=("ema", "unnamed"),
    options=("split",),
)
