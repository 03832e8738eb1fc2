"""AlphaFlow, from snap-research/alphaflow: SiT on latents with per-element normalization."""

from meanflow_serve.checkpoints.families import sit
from meanflow_serve.checkpoints.families.family import (
    Family,
    WeightSet,
    add_uniform_schedule_assumption,
    create_spec,
    read_guidance_settings,
)
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.dit import DiT
from meanflow_serve.protocol.spec import Latents, Spec

# SiT key -> checkpoint key. Despite its name, the "next" embedder takes t - r.
KEY_RULES = {
    "^t_embedder": "noise_labels_embedder",
    "^r_embedder": "noise_labels_next_embedder",
    "^": "model.",
}
UNUSED_KEY_PATTERN = r"^model\.pos_embed$|^autoencoder|^are_ldm_stats_inited$"
GUIDANCE_SETTINGS = [f"cfg.loss.cfg_params.{name}" for name in ("omega", "kappa", "t_min", "t_max")]


def build(weights: WeightSet, steps: int) -> tuple[DiT, Spec]:
    if (precond := vars(weights.args).get("cfg.model.precond", "alphaflow")) != "alphaflow":
        raise MeanFlowError(f"its precond is {precond!s:.60}, whose sampling step is unsupported.")
    network, assumed = sit.load_dit(
        weights.with_key_rules(KEY_RULES), unused_pattern=UNUSED_KEY_PATTERN
    )
    mean, variance = weights["autoencoder_mean"], weights["autoencoder_var"]
    valid_shapes = (1, *network.shape), (1, network.shape[0], 1, 1)
    if mean.shape not in valid_shapes or variance.shape not in valid_shapes:
        raise MeanFlowError("autoencoder_mean or autoencoder_var does not match the latent shape.")
    statistics = (tuple(x.flatten().tolist()) for x in (mean, variance.sqrt()))
    latents = Latents(sit.LATENTS.vae, 1.0, *statistics)
    add_uniform_schedule_assumption(assumed, steps)
    assumed["vae"] = f"its VAE is {latents.vae}"
    guidance = read_guidance_settings(weights, *GUIDANCE_SETTINGS)
    description = f"AlphaFlow-{network.architecture}"
    return network, create_spec(network, description, guidance, latents, "down", assumed)


FAMILY = Family(
    "AlphaFlow", ("model.noise_labels_next_embedder.mlp.0.weight",), build, raw_name="net"
)
