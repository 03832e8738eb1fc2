import re
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from helpers import load_exported_engine
from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.export import exporter
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.model.decoder import VaeDecoder, load_vae
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.protocol.spec import SD_VAE, Latents, Spec
from support.harness import decode_image, run_server


@pytest.fixture(scope="module")
def int8_export(tmp_path_factory, demo_generator):
    options = ExportOptions(
        engine="openvino", precision="int8", device="cpu", max_batch=8, min_psnr=30
    )
    return export(demo_generator, tmp_path_factory.mktemp("int8"), options)


@pytest.mark.vnni
def test_int8_export_meets_min_psnr_on_unseen_seeds(int8_export, demo_generator):
    assert int8_export.manifest.int8_share > 0
    run_engine, seeds = load_exported_engine(int8_export), np.arange(3000)
    images = run_engine(seeds % 10, seeds)[0]
    assert 30 <= compute_min_psnr(images, demo_generator.images(seeds % 10, seeds)) < 60
    assert compute_min_psnr(run_engine([7], [7])[0], images[7:8]) > 45


@pytest.mark.vnni
def test_int8_export_without_vnni_is_accurate_or_rejected(int8_export, demo_generator, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    try:
        with run_server(int8_export.ensemble_directory.parent) as server:
            responses = server.post_concurrently(
                [{"class_id": 3, "seed": seed} for seed in range(50)], 4
            )
    except RuntimeError as error:
        assert re.search(
            "fails the smoke check|fails the parity check|openvino cannot load", str(error)
        )
    else:
        images = np.stack([decode_image(content) for _, content, _ in responses])
        assert compute_min_psnr(images, demo_generator.images([3] * 50, range(50))) >= 30


@pytest.mark.vnni
def test_untrained_network_exports_in_int8(tmp_path):
    model_config = ModelConfig(Architecture(64, 1, 2, patch=4, channels=1, side=8), ("a",))
    generator = (
        Generator(model_config.spec, DiT(model_config.architecture, 1)).eval().requires_grad_(False)
    )
    assert (
        export(
            generator, tmp_path, ExportOptions(precision="int8", max_batch=1)
        ).manifest.int8_share
        > 0
    )


class PhotographNetwork(Network):
    """Returns the latent of photograph `class_id`, independent of the noise."""

    def __init__(self, latents):
        super().__init__()
        self.latents, self.shape = nn.Parameter(latents, False), tuple(latents.shape[1:])
        self.num_classes = len(latents)

    def condition(self, r, t, class_id):
        return self.latents[class_id]

    def velocity(self, z, t, conditioning):
        return z - conditioning


@pytest.mark.vnni
@pytest.mark.parametrize("engine", ["llvm", "openvino"])
def test_auto_precision_meets_min_psnr_on_photograph_latents(
    engine, tmp_path, monkeypatch, few_validation_samples
):
    names = ["astronaut.png", "chelsea.png", "coffee.png", "gravel.png", "motorcycle_left.png"]
    names += ["rocket.jpg", "camera.png", "retina.jpg", "grass.png", "ihc.png", "coins.png"]
    directory = distribution("scikit-image").locate_file("skimage/data")
    photographs = [Image.open(directory / name).convert("RGB") for name in names]
    crops = [
        ImageOps.fit(p, (96, 96), bleed=bleed) for p in photographs for bleed in (0, 0.2, 0.35)
    ]
    vae, pixels = load_vae(SD_VAE), torch.tensor(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1
    network, latents = PhotographNetwork(vae.encode(pixels).latent_dist.mean), Latents(scale=1.0)
    spec = Spec("photographs", tuple(map(str, range(len(crops)))), latents=latents)
    generator = Generator(spec, network, VaeDecoder(vae, latents))

    # With as few validation samples as at 256x256, most photographs are not validated.
    monkeypatch.setattr(exporter, "MIN_PRECISION_SAVING", -1e9)
    model = export(generator, tmp_path, ExportOptions(engine=engine, device="cpu", max_batch=1))
    classes = range(len(crops))
    psnr = compute_min_psnr(
        load_exported_engine(model)(classes, classes)[0], generator.images(classes, classes)
    )
    print(model.manifest.int8_share, model.manifest.info.psnr, psnr)
    assert model.manifest.info.precision == "int8" and psnr >= 40
