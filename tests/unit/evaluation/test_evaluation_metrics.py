import numpy as np
import pytest

from meanflow_serve.evaluation import fid, metrics
from meanflow_serve.evaluation.fid import FeatureOptions, compute_metrics, compute_statistics

RNG = np.random.default_rng(0)


def test_inception_score_is_independent_of_sample_order():
    sorted_features = 20 * np.eye(10, dtype=np.float32).repeat(200, axis=0)
    classifier = np.eye(10, dtype=np.float32)
    scores = [
        metrics.compute_inception_score(x, classifier)
        for x in (sorted_features, RNG.permutation(sorted_features))
    ]
    assert scores == pytest.approx([10, 10], abs=0.4)


def test_mode_dropping_lowers_recall_but_not_precision():
    generated, same_mode, dropped_mode = (
        RNG.normal(mean, size=(300, 2)).astype(np.float32) for mean in (0, 0, 50)
    )
    reference = np.concatenate([same_mode, dropped_mode])
    precision, recall = metrics.compute_precision_and_recall(generated, reference, "cpu")
    assert precision > 0.9 and 0.45 < recall <= 0.5


def compare_random_images(tmp_path, count, **reference):
    np.savez(tmp_path / "a.npz", RNG.integers(256, size=(count, 4, 4, 3), dtype=np.uint8))
    np.savez(tmp_path / "b.npz", **reference)
    paths = [tmp_path / "a.npz", tmp_path / "b.npz"]
    set_statistics = compute_statistics(paths, FeatureOptions(device="cpu"))
    return compute_metrics(paths, set_statistics), set_statistics


def test_metric_with_missing_inputs_is_skipped_with_reason(tmp_path, small_extractor):
    statistics = {"mu": np.zeros(small_extractor), "sigma": np.eye(small_extractor)}
    result, _ = compare_random_images(tmp_path, 30, **statistics)
    assert result["precision"] is None
    assert "only their statistics" in result["left_blank"]["precision"]
    images = RNG.integers(256, size=(30, 4, 4, 3), dtype=np.uint8)
    # As in ADM's files.
    result, set_statistics = compare_random_images(tmp_path, 30, arr_0=images, **statistics)
    assert result["precision"] > 0.5 and not set_statistics[1].mu.any()
    assert result["kid"] is None and "1000 images" in result["left_blank"]["kid"]


def test_retained_features_are_capped(tmp_path, small_extractor, monkeypatch):
    monkeypatch.setattr(fid, "STANDARD_SAMPLE_COUNT", 20)
    images = np.arange(100, dtype=np.uint8).repeat(48).reshape(100, 4, 4, 3)
    _, (_, reference) = compare_random_images(tmp_path, 5, arr_0=images)
    features = reference.features[:, 0]
    assert len(set(features)) == 20 and features.max() > 80
    assert reference.mu[0] == pytest.approx(49.5)
