"""SoFlow, from zlab-princeton/SoFlow: SiT with Euler or trigonometric step coefficients."""

from pathlib import Path

import yaml

from meanflow_serve.checkpoints.families import sit
from meanflow_serve.checkpoints.families.family import (
    Family,
    WeightSet,
    add_uniform_schedule_assumption,
    create_spec,
)
from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.model.networks.dit import DiT
from meanflow_serve.model.networks.dit_variants import TrigDiT
from meanflow_serve.protocol.spec import SD_VAE, AmbiguousSetting, Latents, Spec

KEY_RULES = {"^r_embedder": "s_embedder", "^": "network."}  # SiT key -> checkpoint key
UNUSED_KEY_PATTERN = r"^network\.pos_embed$"


def _read_run_coefficients(checkpoint: Path) -> str | None:
    """Returns "euler" or "trig" from the config.yaml next to ckpts/, or None without that file."""
    directory = checkpoint.absolute().parent
    if (
        directory.name != "ckpts"
        or not (config_path := directory.with_name("config.yaml")).is_file()
    ):
        return None
    try:
        coefficient_type = yaml.load(config_path.read_bytes(), yaml.BaseLoader)["coefficient_type"]
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise MeanFlowError(
            f"{config_path} has no coefficient_type: {summarize_error(error)}\nPass --coefficients."
        ) from error
    return "euler" if coefficient_type == "Euler" else "trig"  # same fallback as the authors' code


def build(weights: WeightSet, steps: int) -> tuple[DiT, Spec]:
    override = vars(weights.args).get("--coefficients")
    coefficients = override or _read_run_coefficients(weights.source)
    network_class = TrigDiT if coefficients == "trig" else DiT
    network, assumed = sit.load_dit(
        weights.with_key_rules(KEY_RULES), None, network_class, UNUSED_KEY_PATTERN
    )
    if not coefficients:
        assumed["coefficients"] = AmbiguousSetting(
            "its coefficient_type, which is in the config.yaml next to the run's ckpts directory: "
            "put that file there, or pass --coefficients euler or trig"
        )
    add_uniform_schedule_assumption(assumed, steps)
    assumed["vae"] = f"its VAE is {SD_VAE}"
    suffix = " with trig coefficients" if coefficients == "trig" else ""
    description = f"SoFlow-{network.architecture}{suffix}"
    return network, create_spec(network, description, None, Latents(), "half_up", assumed)


FAMILY = Family(
    "SoFlow", ("network.s_embedder.mlp.0.weight",), build, ("ema_model",), options=("coefficients",)
)
