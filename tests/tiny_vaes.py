"""Narrow, randomly initialized VAEs in TAESD's layout."""

import json

import torch

from meanflow_serve.model.decoder import load_vae


def save_tiny_vae(directory, levels=4, teacher=None, **config):
    from diffusers import AutoencoderTiny

    torch.manual_seed(0)
    widths, blocks = (32 if teacher else 8,) * levels, (1,) * levels
    vae = AutoencoderTiny(
        encoder_block_out_channels=widths,
        decoder_block_out_channels=widths,
        num_encoder_blocks=blocks,
        num_decoder_blocks=blocks,
        **config,
    )
    # PyTorch's default initialization attenuates each layer, so the output would ignore the input.
    for weight in vae.decoder.parameters():
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
    if teacher:
        distill_decoder(vae, teacher)
    vae.save_pretrained(directory)
    return str(directory)


def distill_decoder(tiny_vae, source):
    """Trains the tiny decoder to match the full VAE at `source`, on pipeline-scaled latents."""
    full_vae = load_vae(str(source))
    optimizer = torch.optim.Adam(tiny_vae.decoder.parameters(), 3e-3)
    for _ in range(600):
        z = torch.randn(16, 4, 4, 4)
        expected = full_vae.decode(z / full_vae.config.scaling_factor).sample
        optimizer.zero_grad()
        (tiny_vae.decoder(z) - expected).square().mean().backward()
        optimizer.step()


def edit_vae_config(directory, without=(), **changes):
    config = json.loads((path := directory / "config.json").read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in without}))
