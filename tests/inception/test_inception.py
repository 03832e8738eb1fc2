"""Compares the metrics with torch-fidelity's.

Requires torchvision, so `make test-fid` runs it in a separate environment. The Inception weights
are random, because the real ones are too large to download in a test.
"""

import hashlib

import numpy as np
import pytest
import torch
import torch_fidelity
from PIL import Image
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from meanflow_serve.evaluation import extractors, metrics
from meanflow_serve.evaluation.fid import FeatureOptions, compute_metrics, compute_statistics


def save_random_weights(path, monkeypatch):
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: None)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = FeatureExtractorInceptionV3("random", ["2048"], "none")
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):  # keeps activations from vanishing with depth
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), path)
    monkeypatch.setattr(extractors, "INCEPTION_HASH", hashlib.sha256(path.read_bytes()).hexdigest())


def test_fid_matches_torch_fidelity(tmp_path, monkeypatch):
    save_random_weights(weights := tmp_path / "weights.pth", monkeypatch)
    rng = np.random.default_rng(0)
    image_sets = {
        "a": rng.integers(256, size=(21, 32, 32, 3), dtype=np.uint8),
        "b": rng.integers(200, size=(19, 4, 4, 3), dtype=np.uint8).repeat(12, 1).repeat(12, 2),
    }
    for name, images in image_sets.items():
        (tmp_path / name).mkdir()
        for i, pixels in enumerate(images):
            Image.fromarray(pixels).save(tmp_path / name / f"{i}.png")
    np.savez(tmp_path / "a.npz", image_sets["a"])

    paths = [tmp_path / "a.npz", tmp_path / "b"]
    actual = compute_metrics(
        paths, compute_statistics(paths, FeatureOptions(weights=weights, device="cpu"))
    )
    expected = torch_fidelity.calculate_metrics(
        input1=str(tmp_path / "a"),
        input2=str(tmp_path / "b"),
        fid=True,
        isc=True,
        cuda=False,
        cache=False,
        feature_extractor_weights_path=str(weights),
    )
    assert actual["metric"] == "FID" and actual["value"] > 1
    assert actual["value"] == pytest.approx(expected["frechet_inception_distance"], rel=1e-4)
    assert actual["inception_score"] == pytest.approx(expected["inception_score_mean"], rel=1e-4)
    assert actual["left_blank"] == {"kid": "Requires 1000 images in each set."}


def test_secondary_metrics_match_torch_fidelity(monkeypatch):
    """The generated set has a lower variance, so swapping precision and recall would fail."""
    monkeypatch.setattr(metrics, "MAX_BLOCK_ELEMENTS", 10**5)
    rng = np.random.default_rng(0)
    x = rng.normal(5.1, 0.8, (1103, 16)).astype(np.float32)
    y = rng.normal(5.0, 1.0, (1250, 16)).astype(np.float32)
    classifier = rng.normal(size=(12, 16)).astype(np.float32)
    a, b = torch.tensor(x), torch.tensor(y)

    precision, recall = metrics.compute_precision_and_recall(x, y, "cpu")
    expected = prc_features_to_metric(a, b, verbose=False)
    assert precision > 0.8 > recall > 0.2
    assert (precision, recall) == pytest.approx(
        (expected["precision"], expected["recall"]), abs=1e-3
    )
    expected = kid_features_to_metric(a, b, verbose=False)["kernel_inception_distance_mean"]
    assert metrics.compute_kid(x, y, "cpu") == pytest.approx(expected, rel=1e-2)
    expected = isc_features_to_metric(torch.tensor(x @ classifier.T))["inception_score_mean"]
    assert metrics.compute_inception_score(x, classifier) == pytest.approx(expected, rel=1e-5)
