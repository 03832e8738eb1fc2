"""A latent DiT with analytically constructed weights, whose outputs decode to photographs.

Random weights produce noise-like latents, on which a low-precision decoder has a much smaller error
than on real latents. This network produces real latents at the compute cost of a trained network of
the same size. Its transformer blocks are random and contribute little to the output, so it does not
represent a trained network's sensitivity to quantization.
"""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from meanflow_serve.checkpoints.families.family import IMAGENET_CLASS_COUNT
from meanflow_serve.checkpoints.native import Checkpoint, ModelConfig
from meanflow_serve.model.decoder import load_vae
from meanflow_serve.model.networks.dit import Architecture
from meanflow_serve.model.networks.layers import patchify
from meanflow_serve.protocol.spec import Latents
from support.harness import make_random_checkpoint

# Sample images from scikit-image. Tune on "tuning", and report results on "held-out".
PHOTO_SETS = {
    "held-out": "chelsea.png motorcycle_left.png rocket.jpg camera.png gravel.png retina.jpg",
    "tuning": "astronaut.png coffee.png ihc.png coins.png grass.png hubble_deep_field.jpg",
    # These sets validate the parity check's PSNR lower bound. They are disjoint from "tuning".
    "textures": "brick.png gravel.png moon.png cell.png rocket.jpg",
    "objects": "motorcycle_right.png chelsea.png camera.png clock_motion.png",
    "graphics": "page.png text.png color.png logo.png horse.png phantom.png",
    "mixed": "retina.jpg motorcycle_left.png brick.png rocket.jpg text.png chelsea.png camera.png",
}
LATENTS = Latents()
BLOCK_GAIN = 0.01  # scales each block's contribution to the residual stream
CLASS_SIGNAL = 16.0  # the one-hot class embedding's value; large enough that SiLU(x) ≈ x


def make_crops(photo_set: str, image_size: int, count: int) -> Tensor:
    """Returns [count, 3, image_size, image_size] crops in [-1, 1], cycling through `photo_set`."""
    # Sets that share a photograph must not share crops of it.
    seed = max(0, list(PHOTO_SETS).index(photo_set) - 1)
    file_names, rng, crops = PHOTO_SETS[photo_set].split(), np.random.default_rng(seed), []
    for i in range(count):
        with Image.open(
            str(files("skimage") / "data" / file_names[i % len(file_names)])
        ) as photograph:
            # Crop at least `image_size` pixels where possible, because upsampling blurs.
            shorter_edge = min(photograph.size)
            crop_size = rng.integers(
                min(shorter_edge, max(image_size, shorter_edge // 2)), shorter_edge + 1
            )
            left, top = rng.integers(np.array(photograph.size) - crop_size + 1)
            box = (left, top, left + crop_size, top + crop_size)
            crops.append(photograph.convert("RGB").resize((image_size, image_size), box=box))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1


def encode_latents(images: Tensor) -> Tensor:
    """Returns the scaled VAE latents of `images`, which are a latent model's training targets."""
    vae = load_vae(LATENTS.vae)
    return torch.cat([vae.encode(x).latent_dist.mean for x in images.split(1)]) * LATENTS.scale


def make_photo_checkpoint(model_size: str, latents: Tensor, depth: int | None = None) -> Checkpoint:
    """Returns a DiT, such as "B/2", for which class c generates `latents[c % len(latents)]`.

    Each token's residual stream is divided into slots of one patch each. Slot 0 holds the noise z,
    and the position embedding writes that token's patch of latent i into slot i + 1. The final
    modulation zeroes all latent slots except that of the class. The head then outputs
    u = z - latent, so z - u is the latent. `depth` overrides the block count of `model_size`.
    """
    latent_count, channels, latent_size, _ = latents.shape
    architecture = Architecture.from_name(model_size, channels, latent_size)
    architecture = replace(architecture, depth=depth or architecture.depth)
    model_config = ModelConfig(
        architecture, tuple(map(str, range(IMAGENET_CLASS_COUNT))), latents=LATENTS
    )
    weights = make_random_checkpoint(model_config).ema
    slot_width = channels * architecture.patch**2
    used_width = slot_width * (1 + latent_count)
    for name, weight in weights.items():
        if not name.startswith(("blocks.", "modulation.")):
            weight.zero_()

    weights["embed.weight"][:slot_width] = torch.eye(slot_width)
    patches = patchify(latents, architecture.patch).transpose(0, 1).flatten(1)
    position_embedding = _pad_to_equal_norm(
        torch.nn.functional.pad(patches, (slot_width, 0)), architecture.width
    )
    weights["positions"] = position_embedding

    class_ids = torch.arange(IMAGENET_CLASS_COUNT + 1)
    weights["class_embedding.weight"][class_ids, class_ids % latent_count] = CLASS_SIGNAL
    # adaLN layout: (shift, scale, gate) for each branch, followed by the head's (shift, scale).
    modulation_weight = weights["modulation.weight"].unflatten(0, (-1, architecture.width))
    modulation_bias = weights["modulation.bias"].view(-1, architecture.width)
    modulation_weight[2::3], modulation_bias[2::3] = 0, BLOCK_GAIN
    modulation_weight[-2:], modulation_bias[-2:] = 0, 0
    modulation_bias[-1, slot_width:] = -1  # the network adds 1 to each scale
    modulation_weight[-1, slot_width:used_width, :latent_count] = (
        torch.eye(latent_count).repeat_interleave(slot_width, 0) / CLASS_SIGNAL
    )

    # The head undoes the final LayerNorm's division by the residual stream's standard deviation.
    residual_std = (position_embedding[0].square().mean() + slot_width / architecture.width).sqrt()
    signs = torch.tensor([[1.0] + [-1.0] * latent_count])
    weights["head.weight"][:, :used_width] = residual_std * torch.kron(signs, torch.eye(slot_width))
    return Checkpoint(model_config, weights)


def _pad_to_equal_norm(rows: Tensor, width: int) -> Tensor:
    """Pads `rows` to `width` with zero mean and equal L2 norm, so LayerNorm scales all equally."""
    padding_width = width - rows.shape[1]
    rows = torch.cat(
        [rows, (-rows.sum(1, keepdim=True) / padding_width).expand(-1, padding_width)], dim=1
    )
    squared_norms = rows.square().sum(1, keepdim=True)
    amplitude = ((squared_norms.max() - squared_norms) / padding_width).sqrt()
    rows[:, -padding_width::2] += amplitude
    rows[:, 1 - padding_width :: 2] -= amplitude
    return rows
