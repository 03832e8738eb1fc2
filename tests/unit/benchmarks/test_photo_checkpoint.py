import pytest
import torch

from meanflow_serve.model.generator import Generator
from support import photo_checkpoint


@pytest.mark.parametrize("name", sorted(photo_checkpoint.PHOTO_SETS.keys() - {"tuning"}))
def test_photo_sets_are_disjoint_from_tuning_set(name):
    held_out, tuning = (set(photo_checkpoint.PHOTO_SETS[key].split()) for key in (name, "tuning"))
    assert held_out and tuning and not held_out & tuning


@pytest.mark.parametrize("name", photo_checkpoint.PHOTO_SETS)
def test_crops_are_distinct_and_deterministic(name):
    crops = photo_checkpoint.make_crops(name, 64, 12)
    assert crops.shape == (12, 3, 64, 64)
    assert -1 <= crops.min() < -0.5 and 0.5 < crops.max() <= 1
    assert len(crops.flatten(1).unique(dim=0)) == 12
    assert crops.equal(photo_checkpoint.make_crops(name, 64, 12))


def test_photo_checkpoint_generates_class_latent_for_any_noise():
    rng = torch.Generator().manual_seed(0)
    # Patch norms vary widely, as in the latents of a photograph.
    latents = torch.randn(4, 4, 8, 8, generator=rng) * torch.linspace(0.2, 2, 8)
    checkpoint = photo_checkpoint.make_photo_checkpoint("T/2", latents)
    class_ids = torch.tensor([0, 1, 2, 3, 998])
    noise = torch.randn(5, 4, 8, 8, generator=rng)
    generated_latents = Generator(checkpoint.model_config.spec, checkpoint.build_network()).sample(
        noise, class_ids
    )
    errors = (generated_latents - latents[class_ids % 4]).square().mean((1, 2, 3)).sqrt()
    assert errors.max() < 0.1
    assert errors.min() > 1e-3  # the blocks affect the output, so no engine can prune them
