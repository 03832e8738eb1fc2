"""iMF weights in a diffusers pipeline directory, from Bili-Sakura/iMF-diffusers."""

from meanflow_serve.checkpoints.families import fd_loss, imf
from meanflow_serve.checkpoints.families.family import Family, WeightSet
from meanflow_serve.model.networks.token_dit import TokenDiT
from meanflow_serve.protocol.spec import Spec


def build(weights: WeightSet, steps: int) -> tuple[TokenDiT, Spec]:
    # Its conversion script keeps iMF's layer names, while its model class uses FD-Loss's.
    layer_rules = {} if "h_embedder.mlp.0._flax_linear.weight" in weights else fd_loss.KEY_RULES
    return imf.build(weights.with_key_rules({r"^net\.": ""} | layer_rules), steps)


FAMILY = Family("iMF for diffusers", ("omega_tokens",), build, ema_names=imf.FAMILY.ema_names)
