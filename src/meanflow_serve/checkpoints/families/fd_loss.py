"""Post-trained pMF and iMF, from Jiawei-Yang/FD-Loss and vita-epfl/RDM."""

from dataclasses import replace

from meanflow_serve.checkpoints.families import imf, pmf
from meanflow_serve.checkpoints.families.family import Family, WeightSet
from meanflow_serve.model.networks.token_dit import TokenDiT
from meanflow_serve.protocol.spec import Spec

# iMF or pMF key -> checkpoint key.
KEY_RULES = {"_flax_linear": "linear", "_flax_embedding": "embedding"}
PMF_SIZES = pmf.SIZES | {(768, 16, 16): ("B", 1.0, 8.5, 0.1, 0.7)}


def build(weights: WeightSet, steps: int) -> tuple[TokenDiT, Spec]:
    weights = weights.with_key_rules(KEY_RULES)
    if pmf.MARKERS[0] in weights:
        network, spec = pmf.build(weights, steps, PMF_SIZES)
    else:
        network, spec = imf.build(weights, steps)
    if spec.description == "pMF-H/16":
        spec.assumed["noise_scale"] += "; RDM's evaluation uses --noise-scale 1"
    return network, replace(spec, description=f"FD-Loss {spec.description}")


FAMILY = Family("FD-Loss", ("net.h_embedder.mlp.0.linear.weight",), build, prefers_raw_weights=True)
