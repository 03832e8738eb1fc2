"""A small checkpoint in the SiT port's layout, and a reference forward pass for it."""

import torch
from torch.nn import functional as F

from meanflow_serve.checkpoints.families import load_published_network
from meanflow_serve.checkpoints.files import open_checkpoint
from meanflow_serve.checkpoints.overrides import Overrides

PATCH_SIZE, CHANNEL_COUNT, LATENT_SIZE = 2, 4, 4


def make_sit_weights(seed=0, width=64, class_row_count=11, out_channels=CHANNEL_COUNT):
    weight_shapes = {
        "x_embedder.proj": (width, CHANNEL_COUNT, PATCH_SIZE, PATCH_SIZE),
        "t_embedder.mlp.0": (width, 256),
        "t_embedder.mlp.2": (width, width),
        "r_embedder.mlp.0": (width, 256),
        "r_embedder.mlp.2": (width, width),
        "blocks.0.attn.qkv": (3 * width, width),
        "blocks.0.attn.proj": (width, width),
        "blocks.0.mlp.fc1": (4 * width, width),
        "blocks.0.mlp.fc2": (width, 4 * width),
        "blocks.0.adaLN_modulation.1": (6 * width, width),
        "final_layer.linear": (PATCH_SIZE**2 * out_channels, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
    }
    shapes = {
        "pos_embed": (1, (LATENT_SIZE // PATCH_SIZE) ** 2, width),
        "y_embedder.embedding_table.weight": (class_row_count, width),
    }
    for name, shape in weight_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = torch.Generator().manual_seed(seed)
    return {key: torch.randn(shape, generator=rng) / 10 for key, shape in shapes.items()}


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def read_network(path, **overrides):
    """Returns a file's network and spec without a VAE, since diffusers takes seconds to import."""
    with open_checkpoint(path) as content:
        return load_published_network(content, path, Overrides(**overrides))


def assert_matches_reference(network, state, heads=1, class_id=3):
    """Compares `network` with a reference forward pass over the state dict `state`."""
    rng = torch.Generator().manual_seed(1)
    z = torch.randn(1, CHANNEL_COUNT, LATENT_SIZE, LATENT_SIZE, generator=rng)
    r, t, label = torch.tensor([0.25]), torch.tensor([0.75]), torch.tensor([class_id])

    def linear(name, x):
        return F.linear(x, state[f"{name}.weight"], state[f"{name}.bias"])

    def embed_time(name, time):
        angles = time[:, None] * 10000 ** (-torch.arange(128) / 128)
        sinusoids = torch.cat([angles.cos(), angles.sin()], 1)
        return linear(f"{name}.mlp.2", F.silu(linear(f"{name}.mlp.0", sinusoids)))

    def modulate(x, shift, scale):
        return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift

    x = F.conv2d(z, state["x_embedder.proj.weight"], state["x_embedder.proj.bias"], PATCH_SIZE)
    x = x.flatten(2).mT + state["pos_embed"]
    c = embed_time("t_embedder", t) + embed_time("r_embedder", t - r)
    c = F.silu(c + state["y_embedder.embedding_table.weight"][label])
    modulation = linear("blocks.0.adaLN_modulation.1", c).chunk(6, 1)
    qkv = linear("blocks.0.attn.qkv", modulate(x, *modulation[:2])).unflatten(2, (3, heads, -1))
    attention = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
    x = x + modulation[2] * linear("blocks.0.attn.proj", attention.transpose(1, 2).flatten(2))
    hidden = F.gelu(linear("blocks.0.mlp.fc1", modulate(x, *modulation[3:5])), approximate="tanh")
    x = x + modulation[5] * linear("blocks.0.mlp.fc2", hidden)
    final_modulation = linear("final_layer.adaLN_modulation.1", c).chunk(2, 1)
    x = linear("final_layer.linear", modulate(x, *final_modulation))
    grid_size = LATENT_SIZE // PATCH_SIZE
    grid = x.reshape(1, grid_size, grid_size, PATCH_SIZE, PATCH_SIZE, -1)
    output = torch.einsum("nhwpqc->nchpwq", grid).reshape(1, -1, LATENT_SIZE, LATENT_SIZE)
    u = output[:, :CHANNEL_COUNT]
    torch.testing.assert_close(network(z, r, t, label), u, rtol=0, atol=1e-4)
