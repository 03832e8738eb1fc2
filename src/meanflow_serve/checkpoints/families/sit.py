"""The PyTorch SiT port, from zhuyu-cs/MeanFlow, loaded into the native DiT.

noamelata/MeanFlow and EDAPINENUT/ExplicitShortCut (ESC) save the same tensors. Only the training
settings distinguish their checkpoints.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from meanflow_serve.checkpoints.families.family import (
    IMAGENET_CLASS_COUNT,
    Family,
    WeightSet,
    apply_key_rules,
    create_spec,
    read_guidance_settings,
)
from meanflow_serve.checkpoints.limits import check_transformer_limits
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.dit import DIT_SIZES, Architecture, DiT
from meanflow_serve.protocol.spec import SD_VAE, AmbiguousSetting, Latents, Spec

LATENTS = Latents("stabilityai/sd-vae-ft-ema", 0.18125)
HEAD_COUNT_BY_WIDTH = {
    width: head_count for size, (width, _, head_count) in DIT_SIZES.items() if size != "T"
}
PORT_SIZES = ("B", "L", "XL")  # in the port's code, these names fix the number of heads
# Setting names that different trainers use for the head count and the class count.
HEAD_COUNT_SETTINGS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
CLASS_COUNT_SETTINGS = ("num_classes", "n_classes", "class_num")
# ESC's training methods. Only the first two use MeanFlow's sampling step, on the linear path.
ESC_METHODS = ("esc", "meanflow", "scm", "scd", "imm")
# Native key -> checkpoint key.
KEY_RULES = {
    r"^t_embedding": "t_embedder",
    r"^h_embedding": "r_embedder",  # despite its name, it takes t - r
    r"^class_embedding": "y_embedder.embedding_table",
    r"^embed": "x_embedder.proj",
    r"^head": "final_layer.linear",
    r"\.attention": ".attn",
    r"(?<=[0-9])\.mlp\.0": ".mlp.fc1",
    r"(?<=[0-9])\.mlp\.2": ".mlp.fc2",
}
UNUSED_KEY_PATTERN = r"^pos_embed$|^logvar_linear\."  # ESC's logvar_linear only weights its loss
OUTPUT_LAYER_KEYS = ("final_layer.linear.weight", "final_layer.linear.bias")

NetworkFactory = Callable[[Architecture, int], DiT]  # takes the architecture and the class count


def load_dit(
    weights: WeightSet,
    input_size: int | None = None,
    create_network: NetworkFactory = DiT,
    unused_pattern: str = UNUSED_KEY_PATTERN,
) -> tuple[DiT, dict[str, str]]:
    """Builds a network from SiT keys, and returns it with the entries for `Spec.assumed`.

    If `input_size` is None, it is derived from `pos_embed`, which is then loaded too.
    """
    width, channels, patch_size, _ = weights.get_shape("x_embedder.proj.weight", 4)
    embedding_key, depth = "y_embedder.embedding_table.weight", weights.count_blocks("blocks.")
    row_count, _ = weights.get_shape(embedding_key, 2)
    has_positions = not input_size
    input_size = input_size or patch_size * math.isqrt(weights.get_shape("pos_embed", 3)[1])
    check_transformer_limits(width, depth, patch_size, input_size, row_count - 1)
    assumed: dict[str, str] = {}
    head_count = _infer_head_count(weights, width, assumed)
    class_count = _infer_class_count(weights, row_count, assumed)
    if class_count == row_count:
        # The native embedding table ends with a null class row, which only fine-tuning reads.
        embedding = weights[embedding_key]
        weights = weights.with_tensors(
            {embedding_key: torch.cat([embedding, embedding.mean(0, keepdim=True)])}
        )
    if weights.get_shape(OUTPUT_LAYER_KEYS[0], 2)[0] == 2 * channels * patch_size**2:
        output_layer = {
            key: partial(_read_velocity_rows, weights, key, channels) for key in OUTPUT_LAYER_KEYS
        }
        weights = weights.with_tensors(output_layer)

    def map_key(name: str) -> list[str]:
        if name.startswith("modulation"):
            layers = [*(f"blocks.{i}" for i in range(depth)), "final_layer"]
            suffix = name.replace("modulation", "adaLN_modulation.1")
            return [f"{layer}.{suffix}" for layer in layers]
        return [apply_key_rules(name, KEY_RULES)]

    architecture = Architecture(width, depth, head_count, patch_size, channels, input_size)
    with torch.device("meta"):
        network = create_network(architecture, class_count)
    weights.fill(network, map_key, unused_pattern)
    if has_positions:
        if (positions := weights["pos_embed"][0]).shape != network.positions.shape:
            raise MeanFlowError("pos_embed is not a square grid of the network's width.")
        network.register_buffer("positions", positions)  # makes the buffer persistent
    return network, assumed


def _infer_head_count(weights: WeightSet, width: int, assumed: dict[str, str]) -> int:
    """Returns the head count from the settings or the width, since no tensor shape records it."""
    if head_count := weights.get_positive_int_setting(HEAD_COUNT_SETTINGS):
        if width % head_count:
            raise MeanFlowError(
                f"{head_count} heads do not divide its width of {width}. See --heads."
            )
        return head_count
    if not (head_count := HEAD_COUNT_BY_WIDTH.get(width)):
        assumed["heads"] = AmbiguousSetting(f"the head count for width {width}: pass --heads")
        return 1
    size = str(getattr(weights.args, "model", "")).partition("-")[2].partition("/")[0]
    if size not in PORT_SIZES or DIT_SIZES[size][0] != width:
        assumed["heads"] = (
            f"it has {head_count} heads, the default for its width; override with --heads"
        )
    return head_count


def _infer_class_count(weights: WeightSet, row_count: int, assumed: dict[str, str]) -> int:
    """Returns the class count. Training with guidance adds a null class row to the embedding."""
    configured_count = weights.get_positive_int_setting(CLASS_COUNT_SETTINGS)
    for class_count in (configured_count, IMAGENET_CLASS_COUNT):
        if class_count in (row_count, row_count - 1):
            return class_count
    if row_count > 1:
        assumed["classes"] = (
            f"it has {row_count - 1} classes, and its last embedding is the null class"
        )
    return max(1, row_count - 1)


def build(weights: WeightSet, steps: int) -> tuple[DiT, Spec]:
    _check_method(weights)
    network, assumed = load_dit(weights)
    if str(getattr(weights.args, "model", "")).startswith("DiT-"):
        return network, _create_noamelata_spec(network, weights, assumed)
    return network, _create_sit_port_spec(network, weights, assumed)


def _check_method(weights: WeightSet) -> None:
    """Rejects ESC checkpoints whose sampling step differs from MeanFlow's."""
    settings = vars(weights.args)
    method, path_type = settings.get("model_name"), settings.get("path_type", "linear")
    is_esc = method in ESC_METHODS or "tgt_decay" in settings or "logvar_linear.weight" in weights
    if is_esc and (method not in (None, *ESC_METHODS[:2]) or path_type != "linear"):
        raise MeanFlowError(
            f"it was trained as {method or 'esc'} on the {path_type} path, whose sampling step is "
            "unsupported. Only esc and meanflow on the linear path can be sampled."
        )


def _read_velocity_rows(weights: WeightSet, key: str, channels: int) -> Tensor:
    """Returns the velocity rows of an output layer that also predicts a variance.

    The port's --finetune keeps this layer from a SiT flow model. For each pixel it outputs the
    velocity channels, followed by unused variance channels.
    """
    tensor = weights[key]
    if not tensor.ndim or len(tensor) % (2 * channels):
        return tensor  # WeightSet.fill reports the shape mismatch
    return tensor.unflatten(0, (-1, 2, channels))[:, 0].flatten(0, 1)


def _create_sit_port_spec(network: DiT, weights: WeightSet, assumed: dict[str, str]) -> Spec:
    guidance = read_guidance_settings(weights, "cfg_omega", "cfg_kappa", "cfg_min_t", "cfg_max_t")
    assumed["vae"] = f"its VAE is {LATENTS.vae}"
    assumed["latent_scale"] = f"its latent scale is {LATENTS.scale}, as in the SiT port"
    if not (guidance or str(getattr(weights.args, "model", "")).startswith("SiT-")):
        assumed["latent_scale"] = AmbiguousSetting(
            f"which code trained it: pass --latent-scale {LATENTS.scale} for the SiT port or ESC, "
            "or --latent-scale 0.18215 --rounding half_up for noamelata's"
        )
        assumed["rounding"] = "it rounds pixels down, as the SiT port does"
    return create_spec(network, f"SiT-{network.architecture}", guidance, LATENTS, "down", assumed)


def _create_noamelata_spec(network: DiT, weights: WeightSet, assumed: dict[str, str]) -> Spec:
    guidance = read_guidance_settings(weights, "cfg")
    if (vae_variant := getattr(weights.args, "vae", None)) not in ("ema", "mse"):
        vae_variant = "ema"
        assumed["vae"] = AmbiguousSetting(f"its VAE: pass --vae {LATENTS.vae} or {SD_VAE}")
    latents = Latents(f"stabilityai/sd-vae-ft-{vae_variant}", 0.18215)
    return create_spec(
        network, f"DiT-{network.architecture}", guidance, latents, "half_up", assumed
    )


FAMILY = Family("SiT", ("r_embedder.mlp.0.weight", "r_embedder.mlp.2.weight"), build)
