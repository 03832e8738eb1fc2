"""The official CIFAR-10 model, from Gsunshine/py-meanflow."""

import torch

from meanflow_serve.checkpoints.families.family import Family, WeightSet, apply_key_rules
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.unet import UNet, make_resampling_filter
from meanflow_serve.protocol.spec import Guidance, Spec

MARKERS = ("enc.32x32_conv.weight", "map_layer0.weight")
# Native key -> checkpoint key.
KEY_RULES = {
    r"^stem": "enc.32x32_conv",
    r"^norm": "dec.32x32_aux_norm",
    r"^head": "dec.32x32_aux_conv",
    r"\.attention": "",
}
UNUSED_KEY_PATTERN = r"^map_augment\.|\.resample_filter$"


def build(weights: WeightSet, steps: int) -> tuple[UNet, Spec]:
    with torch.device("meta"):
        network = UNet()
    weights.fill(network, lambda name: apply_key_rules(name, KEY_RULES), UNUSED_KEY_PATTERN)
    for key in weights.tensors:
        if key.endswith("resample_filter") and not weights[key].equal(make_resampling_filter()):
            raise MeanFlowError(f"{key} is not the filter [1, 3, 3, 1].")
    return network, Spec("the CIFAR-10 U-Net", ("any",), Guidance(), rounding="down")


# The published FID is that of net_ema1, though the authors' sampler defaults to net_ema.
FAMILY = Family(
    "the CIFAR-10 U-Net", MARKERS, build, ema_names=("net_ema1", "net_ema"), raw_name="net"
)
