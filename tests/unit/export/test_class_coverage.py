import numpy as np
import pytest
import torch
from torch.nn import functional as F

from meanflow_serve.export.class_coverage import POOL_SIZE, select_diverse_classes
from meanflow_serve.export.sample_generation import generate_validation_samples
from meanflow_serve.export.workload import Workload
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.protocol.spec import Spec

IMAGE_COUNT = 40


class ImageTable(Network):
    """Maps class c to image c % IMAGE_COUNT. All images are smooth except one texture."""

    shape, num_classes = (3, 16, 16), 1000

    def __init__(self, texture_index):
        super().__init__()
        low_resolution = make_noise(range(IMAGE_COUNT), (3, 2, 2))
        images = F.interpolate(low_resolution, size=16, mode="bilinear") / 4
        images[texture_index] = make_noise([0], self.shape)[0] / 8
        self.images = torch.nn.Parameter(images, requires_grad=False)

    def condition(self, r, t, class_id):
        return self.images[class_id % IMAGE_COUNT]

    def velocity(self, z, t, conditioning):
        return z - conditioning


def make_generator(texture_index):
    return Generator(Spec("table", tuple(map(str, range(1000)))), ImageTable(texture_index))


def test_diverse_classes_include_every_distinct_class():
    classes = select_diverse_classes(make_generator(0), POOL_SIZE)
    assert set((classes % IMAGE_COUNT).tolist()) == set(range(IMAGE_COUNT))


@pytest.mark.parametrize("texture_index", [1, 13, 37])
def test_lower_bound_covers_single_high_error_class(texture_index):
    generator = make_generator(texture_index)

    def run_engine(noise, class_id):
        pixels, finite = (x.numpy() for x in generator(torch.tensor(noise), torch.tensor(class_id)))
        pixels[class_id[:, 0] % IMAGE_COUNT == texture_index] ^= 3
        return pixels, finite

    samples = generate_validation_samples(generator, Workload(10**12, 1, 1))
    assert texture_index not in samples.class_id % IMAGE_COUNT
    noise, class_id = make_noise([5], generator.noise_shape).numpy(), np.array([[texture_index]])
    actual_psnr = compute_min_psnr(
        run_engine(noise, class_id)[0], generator.images([texture_index], [5])
    )
    assert samples.evaluate_parity(run_engine, (1,), 8).psnr_lower_bound < actual_psnr < 45
