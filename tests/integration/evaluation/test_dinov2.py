import json

import numpy as np
import pytest
from PIL import Image

from helpers import run_meanflow
from meanflow_serve.evaluation.fid import FeatureOptions, compute_metrics, compute_statistics
from support.fashion_mnist import FASHION_MNIST_DIRECTORY, load_split

RNG = np.random.default_rng(0)


def test_dinov2_distance_of_served_samples(demo_server, tmp_path):
    if not FASHION_MNIST_DIRECTORY.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    real_images = load_split(FASHION_MNIST_DIRECTORY, "t10k")[0][:20].numpy()
    (tmp_path / "real").mkdir()
    for i, pixels in enumerate(real_images):
        Image.fromarray(pixels).save(tmp_path / "real" / f"{i}.png")
    run_meanflow(
        "sample",
        "--server",
        demo_server.grpc_address,
        "--count",
        20,
        "--out",
        tmp_path / "demo.npz",
    )
    arguments = ["demo.npz", "real", "--features", "dinov2", "--save", "saved.npz"]
    result = run_meanflow("fid", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    record, distance = map(json.loads, result.stdout.splitlines())
    assert (record["metric"], record["reference"]["count"]) == ("FD-dinov2-small", 20)
    assert record["generated"]["model"]["fingerprint"]
    assert "published FID values" in record["warnings"][0]

    def compute_distance(images):
        np.savez(tmp_path / "images.npz", images)
        paths = [tmp_path / "images.npz", tmp_path / "saved.npz"]
        return compute_metrics(paths, compute_statistics(paths, FeatureOptions()))["value"]

    noise = RNG.integers(256, size=real_images.shape, dtype=np.uint8)
    assert compute_distance(real_images) < 1e-3 and 1 < distance < compute_distance(noise)
