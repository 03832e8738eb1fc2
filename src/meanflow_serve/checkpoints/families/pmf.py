"""Pixel MeanFlow, from Lyy-iiis/pMF: iMF's network on RGB pixels."""

from meanflow_serve.checkpoints.families import imf
from meanflow_serve.checkpoints.families.family import Family, WeightSet, get_default_class_names
from meanflow_serve.model.networks.token_dit import TokenDiT
from meanflow_serve.protocol.spec import AmbiguousSetting, Guidance, Spec

# (width, depth, patch size) -> (size name, noise scale, omega, t_min, t_max), as the authors use.
SizeTable = dict[tuple[int, int, int], tuple[str, float, float, float, float]]
SIZES: SizeTable = {
    (768, 16, 16): ("B", 1.0, 7.5, 0.1, 0.8),
    (1024, 32, 16): ("L", 1.0, 7.0, 0.2, 0.7),
    (1280, 48, 16): ("H", 2.0, 7.0, 0.2, 0.6),
    (768, 16, 32): ("B", 2.0, 6.5, 0.1, 0.7),
    (1024, 32, 32): ("L", 4.0, 7.5, 0.2, 0.6),
    (1280, 48, 32): ("H", 4.0, 5.5, 0.1, 0.6),
}
PATCHES_PER_SIDE = 16
MARKERS = ("net.x_embedder.proj1.weight", "net.x_embedder.proj2.weight")


def build(weights: WeightSet, steps: int, sizes: SizeTable = SIZES) -> tuple[TokenDiT, Spec]:
    bottleneck, channels, patch_size, _ = weights.get_shape("net.x_embedder.proj1.weight", 4)
    network, architecture = imf.load_network(
        weights,
        patch=patch_size,
        channels=channels,
        image_size=PATCHES_PER_SIDE * patch_size,
        bottleneck=bottleneck,
    )
    nearest = min(
        sizes, key=lambda key: (abs(key[0] - architecture.width), abs(key[2] - patch_size))
    )
    size_name, noise_scale, omega, t_min, t_max = sizes[nearest]
    nearest_name = f"pMF-{size_name}/{nearest[2]}"
    assumed = {"noise_scale": f"its noise scale is {noise_scale:g}, as for {nearest_name}"}
    if (nearest[0], nearest[2]) != (architecture.width, patch_size):
        assumed["noise_scale"] = AmbiguousSetting(
            f"its noise scale, which is {noise_scale:g} for {nearest_name}: pass --noise-scale"
        )
    if nearest != (architecture.width, architecture.depth, patch_size):
        assumed["guidance"] = imf.FALLBACK_GUIDANCE_ASSUMPTION.format(nearest_name)
        size_name = f"{architecture.width}x{architecture.depth}"
    class_names = get_default_class_names(network.num_classes)
    guidance = Guidance(omega, 0.0, t_min, t_max)
    description = f"pMF-{size_name}/{patch_size}"
    return network, Spec(description, class_names, guidance, None, noise_scale, assumed=assumed)


FAMILY = Family("pMF", MARKERS, build, ema_names=imf.FAMILY.ema_names)
