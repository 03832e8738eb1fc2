from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import meanflow_serve
from meanflow_serve.errors import InvalidInput, MeanFlowError, NonFiniteImageError
from meanflow_serve.model.decoder import load_vae
from meanflow_serve.model.generator import to_pixels
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.model.noise import make_noise
from meanflow_serve.model.synthetic import make_random_imf_b2
from meanflow_serve.protocol.fidelity import compute_min_psnr


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=3), st.integers(1, 9))
def test_make_noise_matches_seeded_torch_randn(seeds, image_size):
    for row, seed in zip(make_noise(seeds, (3, image_size, image_size)), seeds, strict=True):
        assert row.equal(
            torch.randn(3, image_size, image_size, generator=torch.Generator().manual_seed(seed))
        )


@pytest.mark.parametrize(
    ("name", "millions"), [("B/4", 131), ("M/2", 308), ("L/2", 459), ("XL/2", 676)]
)
def test_named_sizes_match_paper_parameter_counts(name, millions):
    with torch.device("meta"):
        network = DiT(Architecture.from_name(name, 4, 32), 1000)
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(millions, abs=1)


def test_sample_integrates_average_velocity(generator):
    z, y, ones = make_noise([1, 2], generator.noise_shape), torch.tensor([0, 6]), torch.ones(2)
    u = generator.network
    torch.testing.assert_close(generator.sample(z, y), z - u(z, 0 * ones, ones, y))
    midpoint = z - u(z, ones / 2, ones, y) / 2
    torch.testing.assert_close(
        generator.sample(z, y, 2), midpoint - u(midpoint, 0 * ones, ones / 2, y) / 2
    )


def test_to_pixels_rounds_and_clamps():
    x = torch.tensor([-3, -1, -0.995, 0.002, 0.995, 1, 3]).view(1, 1, 1, -1)
    assert to_pixels(x).flatten().tolist() == [0, 0, 1, 128, 254, 255, 255]


def test_images_are_independent_of_chunking(generator):
    images = generator.images(np.arange(300) % 7, torch.arange(300))
    assert images.shape == (300, 16, 16, 3) and images.dtype == np.uint8
    assert compute_min_psnr(images[299:], generator.images([299 % 7], [299])) > 60
    assert compute_min_psnr(images[:1], generator.images([1], [0])) < 35
    assert generator.images([], []).shape == (0, 16, 16, 3)


@pytest.mark.slow
def test_decoder_uses_checkpoint_latent_scale(latent_checkpoint, small_vae):
    generator = meanflow_serve.load(latent_checkpoint)
    latent = generator.sample(make_noise([5], (4, 8, 8)), torch.tensor([2]))
    expected = to_pixels(load_vae(str(small_vae)).decode(latent / 0.3).sample).numpy()
    assert compute_min_psnr(generator.images([2], [5]), expected) > 60


@pytest.mark.parametrize(
    ("class_id", "seed", "message"),
    [
        ([7], [0], "0 to 6"),
        ([-1], [0], "0 to 6"),
        ([1.5], [0], "0 to 6"),
        ([True], [0], "0 to 6"),
        ([0], [2**32], "0 to 4294967295"),
        ([0], [-1], "0 to 4294967295"),
        ([0, 1], [0], "as many seeds"),
        (3, 42, "sequences"),
        (np.array(3), [42], "sequences"),
        ("cat", [1, 2, 3], "sequences"),
        (["dog"], [0], "is unknown"),
        (["crane"], [0], "is ambiguous"),
    ],
)
def test_images_rejects_invalid_classes_and_seeds(generator, class_id, seed, message):
    with pytest.raises(InvalidInput, match=message):
        generator.images(class_id, seed)


def test_images_accepts_class_names(demo_generator):
    class_id = [name.lower() for name in demo_generator.class_names].index("dress")
    expected = demo_generator.images([class_id, 0], [1, 2])
    assert (demo_generator.images(["dress", 0], [1, 2]) == expected).all()
    assert (
        demo_generator.images(np.array(["Dress"]), np.array([1]))
        == demo_generator.images([class_id], [1])
    ).all()


def test_sample_accepts_lists_arrays_and_class_names(generator):
    z = make_noise([1, 2], generator.noise_shape)
    expected = generator.sample(z, torch.tensor([1, 0]))
    negative_strides = z.flip(0).numpy()[::-1]
    for noise in (z, z.numpy(), z.double().numpy(), negative_strides, z.tolist()):
        for class_ids in ([1, 0], (1, 0), np.array([1, 0], np.uint8), ["sea lion", "cat"]):
            assert generator.sample(noise, class_ids).equal(expected)
    with pytest.raises(InvalidInput, match="array of numbers"):
        generator.sample("noise", [1])


def test_sample_rejects_null_class_and_wrong_shapes(generator):
    with pytest.raises(InvalidInput, match="0 to 6"):
        generator.sample(torch.zeros(1, 3, 16, 16), torch.tensor([7]))
    with pytest.raises(InvalidInput, match=r"\[N, 3, 16, 16\]"):
        generator.sample(torch.zeros(1, 3, 8, 8), torch.tensor([0]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_images_raises_on_non_finite_output(generator, value):
    generator.network.head.bias[0] = value
    with pytest.raises(NonFiniteImageError, match="class 3, seed 9"):
        generator.images([3], [9])


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:"])
def test_load_rejects_invalid_device(pixel_checkpoint, device):
    with pytest.raises(MeanFlowError, match="auto"):
        meanflow_serve.load(pixel_checkpoint, device=device)


@pytest.mark.slow
def test_random_imf_b2_has_published_shapes_and_nonzero_weights():
    generator = make_random_imf_b2()
    assert (generator.noise_shape, generator.image_shape) == ((4, 32, 32), (256, 256, 3))
    assert (
        sum(map(np.prod, (p.shape for p in generator.decoder.decoder.parameters()))) == 49_490_179
    )
    assert all(weight.any() for weight in generator.network.parameters())


def test_images_ignores_and_restores_lowered_matmul_precision(demo_generator):
    expected = demo_generator.images([3] * 8, range(8))
    matmul_settings = torch.backends.mkldnn.matmul
    original_precision, matmul_settings.fp32_precision = matmul_settings.fp32_precision, "bf16"
    try:
        assert (demo_generator.images([3] * 8, range(8)) == expected).all()
        assert matmul_settings.fp32_precision == "bf16"
    finally:
        matmul_settings.fp32_precision = original_precision


def test_parallel_noise_matches_serial_noise():
    with ThreadPoolExecutor(3) as executor:
        noise = make_noise(range(9), (3, 64, 64), executor.map)
    assert noise.equal(make_noise(range(9), (3, 64, 64)))
