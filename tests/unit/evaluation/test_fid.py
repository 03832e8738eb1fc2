import json
import os
import pickle

import numpy as np
import pytest
import torch
import typer
from PIL import Image

from helpers import get_error_message, run_meanflow
from meanflow_serve import MeanFlowError
from meanflow_serve.cli import app
from meanflow_serve.clients.sample_plan import SamplePlan, SampleRecord
from meanflow_serve.evaluation import extractors
from meanflow_serve.evaluation.fid import (
    INCEPTION,
    FeatureOptions,
    compute_metrics,
    compute_statistics,
    open_source,
)
from meanflow_serve.evaluation.frechet import FeatureStatistics, compute_frechet_distance
from resource_limits import run_meanflow_with_limits

RNG = np.random.default_rng(0)


def test_frechet_distance_matches_closed_forms():
    rotation = np.linalg.qr(RNG.normal(size=(50, 50)))[0]
    a, b, shift = RNG.uniform(0, 3, (3, 50))
    first = FeatureStatistics(np.zeros(50), rotation * a @ rotation.T)
    second = FeatureStatistics(shift, rotation * b @ rotation.T)
    expected = shift @ shift + np.square(np.sqrt(a) - np.sqrt(b)).sum()
    assert compute_frechet_distance(first, second) == pytest.approx(expected, rel=1e-12)

    # Covariances that do not commute: in two dimensions, tr M^1/2 = (tr M + 2 det M^1/2)^1/2.
    p, q = np.array([[2.0, 1], [1, 3]]), np.array([[5.0, -2], [-2, 1]])
    sqrt_trace = np.sqrt(np.trace(p @ q) + 2 * np.sqrt(np.linalg.det(p @ q)))
    distance = compute_frechet_distance(
        FeatureStatistics(np.zeros(2), p), FeatureStatistics(np.zeros(2), q)
    )
    assert distance == pytest.approx(11 - 2 * sqrt_trace, rel=1e-12)


def test_frechet_distance_handles_singular_covariance():
    x, y = RNG.normal(size=(2, 10, 200))
    a, b = FeatureStatistics.from_batches([x]), FeatureStatistics.from_batches([y])
    assert 0 <= compute_frechet_distance(a, a) < 1e-9
    sqrt_trace = np.linalg.norm((x - a.mu) @ (y - b.mu).T, "nuc") / 9
    expected = np.square(a.mu - b.mu).sum() + a.sigma.trace() + b.sigma.trace() - 2 * sqrt_trace
    assert compute_frechet_distance(a, b) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("batch_count", [1, 7, 100])
def test_streaming_statistics_match_full_batch(batch_count):
    x = 1e7 + RNG.normal(size=(100, 5))
    statistics = FeatureStatistics.from_batches(np.array_split(x, batch_count))
    np.testing.assert_allclose(statistics.mu, x.mean(0), rtol=1e-14)
    np.testing.assert_allclose(statistics.sigma, np.cov(x.T), atol=1e-8)


@pytest.mark.slow
def test_statistics_files_need_no_extractor(tmp_path):
    np.savez(tmp_path / "a.npz", mu=np.zeros(4), sigma=np.eye(4))
    np.savez_compressed(tmp_path / "b.npz", ref_mu=np.ones(4, "f"), ref_sigma=4 * np.eye(4).T)
    result = run_meanflow("fid", "a.npz", "b.npz", "--record", "r.json", cwd=tmp_path)
    record, distance = result.stdout.splitlines()
    assert float(distance) == 8
    assert json.loads(record) == json.loads((tmp_path / "r.json").read_text())
    assert json.loads(record)["metric"] != "FID" and "JAX port" in result.stderr
    assert "a.npz exists" in get_error_message(
        run_meanflow("fid", "b.npz", "--save", "a.npz", cwd=tmp_path)
    )


def test_incompatible_inputs_are_rejected(tmp_path):
    for name, dimension in (("dinov2-small", 384), ("other", 384), (None, 5)):
        record = {"extractor": name} if name else {}
        FeatureStatistics(np.zeros(dimension), np.eye(dimension), record).save(
            tmp_path / f"{name}.npz"
        )
    np.savez(tmp_path / "images.npz", np.zeros((2, 4, 4, 3), np.uint8))
    np.savez(tmp_path / "nan.npz", mu=[np.nan], sigma=[[1]])
    (tmp_path / "text.npz").write_text("text")
    for a, b, features, message in [
        ("dinov2-small", "other", None, "is from dinov2-small, and .* is from other"),
        ("images", "dinov2-small", "inception", "--features is inception"),
        ("images", "None", None, "has 5, and inception-2015-12-05 has 2048"),
        ("images", "other", None, "unsupported extractor other"),
        ("nan", "None", None, "not a mean and a covariance"),
        ("text", "None", None, "not a valid npz"),
        ("missing", "None", None, "does not exist"),
    ]:
        with pytest.raises(MeanFlowError, match=message):
            compute_statistics(
                [tmp_path / f"{a}.npz", tmp_path / f"{b}.npz"], FeatureOptions(features)
            )


def test_inception_weights_with_wrong_hash_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", np.zeros((2, 4, 4, 3), np.uint8))
    torch.save({}, tmp_path / extractors.INCEPTION_FILE)
    with pytest.raises(MeanFlowError, match="not the 2015 Inception"):
        compute_statistics(
            [tmp_path / "a.npz"] * 2, FeatureOptions(weights=tmp_path / extractors.INCEPTION_FILE)
        )


@pytest.fixture
def mean_color_extractor(monkeypatch):
    """Uses each image's mean color as its features, so that no network is loaded."""
    extractor = extractors.FeatureExtractor(
        lambda x: torch.tensor(x.mean(axis=(2, 3), dtype=np.float32))
    )
    monkeypatch.setattr(extractors, "load_extractor", lambda *_: extractor)


def save_gray_images(directory, levels):
    directory.mkdir(parents=True)
    for level in levels:
        Image.new("L", (4, 4), level).save(directory / f"{level}.png")
    return directory


def test_dataset_layout_matches_trainer(tmp_path, mean_color_extractor):
    for name, levels in {"train/a": [10], "train/b": [30], "val/a": [200]}.items():
        save_gray_images(tmp_path / "pets" / name, levels)
    (statistics,) = compute_statistics([tmp_path], FeatureOptions(device="cpu"))
    assert statistics.mu.tolist() == [20] * 3 and statistics.record["count"] == 2


@pytest.mark.parametrize(
    ("precision", "psnr", "expected_text"),
    [
        ("int8", 55.0, "onnx int8, at 55.0 dB"),
        ("bf16", 43.6, "onnx bf16, at 43.6 dB"),
        ("fp16", None, "onnx fp16, whose error was not measured"),
        ("bf16", 52.0, None),
        ("fp32", None, None),
    ],
)
def test_reduced_precision_samples_produce_warning(
    tmp_path, mean_color_extractor, model_info, precision, psnr, expected_text
):
    samples = save_gray_images(tmp_path / "samples", [1, 2])
    model_info = model_info.model_copy(update={"precision": precision, "psnr": psnr})
    (samples / "record.json").write_text(
        SampleRecord.from_plan(SamplePlan(2), model_info).model_dump_json()
    )
    (computed_statistics,) = compute_statistics([samples], FeatureOptions(device="cpu"))
    FeatureStatistics(np.zeros(2048), np.eye(2048), computed_statistics.record).save(
        tmp_path / "saved.npz"
    )
    (saved_statistics,) = compute_statistics([tmp_path / "saved.npz"], FeatureOptions())
    statistics = [
        computed_statistics,
        FeatureStatistics(
            computed_statistics.mu, computed_statistics.sigma, saved_statistics.record
        ),
    ]
    warnings = compute_metrics([samples] * 2, statistics)["warnings"]
    matches = [
        expected_text in warning for warning in warnings if "reduced-precision engine" in warning
    ]
    assert matches == ([True, True] if expected_text else [])


@pytest.mark.parametrize("text", ["{", "[1]", '{"format_version": 1, "count": "many"}'])
def test_corrupt_record_error_names_file(tmp_path, text):
    np.savez(tmp_path / "a.npz", mu=np.zeros(2), sigma=np.eye(2), meanflow_record=text)
    with pytest.raises(MeanFlowError, match=r"The record in .*a\.npz is corrupt"):
        compute_statistics([tmp_path / "a.npz"], FeatureOptions())


@pytest.mark.slow
def test_conflicting_outputs_are_rejected_and_result_survives_full_disk(tmp_path):
    np.savez(a := tmp_path / "a.npz", mu=np.zeros(4), sigma=np.eye(4))
    output_path = tmp_path / "résultat 1.npz"
    assert "must be different files" in get_error_message(
        run_meanflow("fid", a, a, "--save", output_path, "--record", output_path)
    )
    result = run_meanflow_with_limits("fid", a, a, "--record", output_path, max_file_bytes=10)
    assert f"The disk that holds {output_path} is full" in get_error_message(result)
    assert result.stdout.endswith("\n0.000000\n") and list(tmp_path.iterdir()) == [a]


@pytest.mark.parametrize(
    ("command", "option", "value"),
    [("fid", "weights", "ema"), ("train", "steps", "2"), ("train", "precision", "fp32")],
)
def test_option_shared_with_export_has_separate_variable(monkeypatch, command, option, value):
    def parse_options():
        arguments = ["a"] if command == "fid" else ["--data=a", "--out=b"]
        return typer.main.get_command(app).commands[command].make_context(command, arguments).params

    monkeypatch.setenv(f"MEANFLOW_{option.upper()}", value)
    assert parse_options()[option] is None
    monkeypatch.setenv(f"MEANFLOW_{command}_{option}".upper(), value)
    assert str(parse_options()[option]) == value


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("metric", [None, "fid"])
def test_statistics_load_from_pickle(tmp_path, protocol, metric):
    arrays = {"mu": RNG.normal(size=3).astype(">f4"), "sigma": RNG.normal(size=(3, 3)).T}
    content = {"num_images": 50_000, metric: arrays} if metric else arrays
    (path := tmp_path / "reference.pkl").write_bytes(pickle.dumps(content, protocol))
    [statistics] = compute_statistics([path], FeatureOptions())
    np.testing.assert_equal([statistics.mu, statistics.sigma], list(arrays.values()))


def test_statistics_pickle_cannot_execute_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (path := tmp_path / "reference.pkl").write_bytes(pickle.dumps({"mu": MkdirOnUnpickle()}))
    with pytest.raises(MeanFlowError, match=r"would call \w+\.mkdir"):
        compute_statistics([path], FeatureOptions())
    assert not (tmp_path / "ran").exists()


def test_adm_statistics_are_recognized_as_inception(tmp_path):
    arrays = {"mu": np.zeros(2048), "sigma": np.eye(2048, dtype=np.uint8)}
    np.savez(path := tmp_path / "adm.npz", **arrays, mu_s=np.zeros(2), sigma_s=np.eye(2))
    assert open_source(path, None).record == {"extractor": INCEPTION}
