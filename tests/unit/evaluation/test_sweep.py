import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from helpers import PIXEL_MODEL_CONFIG, ROOT, read_files
from meanflow_serve import MeanFlowError
from meanflow_serve.cli import app
from meanflow_serve.clients.sample_plan import SamplePlan
from meanflow_serve.data.dataset import LOADER_VERSION_2, load_dataset
from meanflow_serve.evaluation.fid import (
    FeatureOptions,
    FeaturePipeline,
    compute_metrics,
    compute_statistics,
)
from meanflow_serve.evaluation.sweep_directory import RULES_MARKER_FILE, SweepDirectory
from support.harness import make_random_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def run_evaluate(tmp_path, small_extractor, monkeypatch, other_generator):
    monkeypatch.chdir(tmp_path)
    np.savez("real.npz", other_generator.images([0] * 40, range(40)))

    def run(*arguments):
        arguments = [
            "evaluate",
            "--reference",
            "real.npz",
            "--out",
            "out",
            "--count",
            100,
            *arguments,
        ]
        app(list(map(str, [*arguments, "--device", "cpu"])), standalone_mode=False)
        return read_table()

    def read_table():
        with (tmp_path / "out" / "results.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    run.read_table = read_table
    return run


@pytest.fixture
def image_counter(monkeypatch):
    """Counts generated images at feature extraction, and interrupts the sweep at "limit"."""
    counts, extract_features = {"images": 0, "limit": None}, FeaturePipeline.extract_features

    def count_and_extract(self, images, size):
        if counts["limit"] is not None and counts["images"] >= counts["limit"]:
            raise KeyboardInterrupt
        counts["images"] += len(images)
        return extract_features(self, images, size)

    monkeypatch.setattr(FeaturePipeline, "extract_features", count_and_extract)
    return counts


def test_sweep_row_matches_fid_of_same_sample_plan(
    run_evaluate, pixel_checkpoint, generator, tmp_path
):
    options = ["--order", "imf", "--first-seed", 7, "--classes", "sea lion,0"]
    first_row, second_row = run_evaluate(pixel_checkpoint, "--steps", "1,2,1", *options)
    class_ids, seeds = zip(*SamplePlan(100, 7, "imf", (1, 0)).iterate_rows(7), strict=True)
    np.savez("generated.npz", generator.images(class_ids, seeds))
    paths = [tmp_path / "generated.npz", tmp_path / "real.npz"]
    expected = compute_metrics(paths, compute_statistics(paths, FeatureOptions(device="cpu")))
    assert float(first_row["distance"]) == pytest.approx(expected["value"], rel=1e-3)
    assert (first_row["steps"], second_row["steps"], first_row["classes"]) == (
        "1",
        "2",
        "Sea Lion; cat",
    )
    assert first_row["distance"] != second_row["distance"] and first_row["precision"] == str(
        expected["precision"]
    )
    assert not first_row["kid"] and "kid: Requires 1000" in first_row["left_blank"]
    for name in ("plot.png", first_row["grid"], second_row["grid"]):
        assert np.std(Image.open(tmp_path / "out" / name)) > 0


def test_interrupted_sweep_resumes_without_recomputation(
    run_evaluate, pixel_checkpoint, image_counter, tmp_path
):
    complete_table = run_evaluate(pixel_checkpoint, "--steps", "1,2")
    shutil.rmtree(tmp_path / "out")
    image_counter.update(images=0, limit=130)
    assert len(run_evaluate(pixel_checkpoint, "--steps", "1,2")) == 1
    image_counter["limit"] = None
    resumed_table = run_evaluate(pixel_checkpoint, "--steps", "1,2")
    assert image_counter["images"] == 200
    distances = [
        [float(row["distance"]) for row in table] for table in (complete_table, resumed_table)
    ]
    assert distances[1] == pytest.approx(distances[0], rel=1e-3)
    assert (
        run_evaluate(pixel_checkpoint, "--steps", "2,3")[0]["distance"]
        == resumed_table[1]["distance"]
    )
    assert image_counter["images"] == 300


def test_changed_model_or_reference_is_reevaluated(run_evaluate, tmp_path, generator):
    distances = set()
    for seed in (0, 1):
        make_random_checkpoint(PIXEL_MODEL_CONFIG, seed).save(tmp_path / "ckpt.pt")
        distances.add(run_evaluate("ckpt.pt")[0]["distance"])
    np.savez("real.npz", generator.images([0] * 40, range(40)))
    assert len(distances | {run_evaluate("ckpt.pt")[0]["distance"]}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--guidance", "1,8"], "cannot be overridden"),
        (["--steps", "1,99"], "--steps must be from 1 to"),
        (["--steps", "1;2"], "list of numbers"),
        (["--classes", "dog"], "unknown"),
        (["--engine", "fast"], "Unknown engine"),
        (["missing.pt"], "missing.pt does not exist"),
    ],
)
def test_invalid_sweep_is_rejected_before_output(
    run_evaluate, pixel_checkpoint, tmp_path, arguments, message
):
    with pytest.raises(MeanFlowError, match=message):
        run_evaluate(pixel_checkpoint, *arguments)
    assert not (tmp_path / "out").exists()


def test_existing_user_table_is_not_overwritten(run_evaluate, pixel_checkpoint, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.csv").write_text("user data")
    original_files = read_files(tmp_path / "out")
    with pytest.raises(MeanFlowError, match="not written by a sweep"):
        run_evaluate(pixel_checkpoint)
    assert read_files(tmp_path / "out") == original_files


def test_formula_names_are_escaped_and_failing_model_is_isolated(run_evaluate, tmp_path):
    model_config = replace(PIXEL_MODEL_CONFIG, class_names=("=1+1", "$x^$"))
    make_random_checkpoint(model_config).save(tmp_path / "@$a^$.pt")
    make_random_checkpoint(model_config, 1).save(tmp_path / "b.pt")
    (nan_checkpoint := make_random_checkpoint(model_config)).ema["head.bias"][0] = np.nan
    nan_checkpoint.save(tmp_path / "broken.pt")
    with pytest.raises(MeanFlowError, match=r"1 of the rows failed.*NaN"):
        run_evaluate("broken.pt", "@$a^$.pt", "b.pt", "--classes", "0")
    row, _ = run_evaluate.read_table()
    assert (row["model"], row["classes"]) == ("'@$a^$.pt", "'=1+1")
    assert (tmp_path / "out" / "plot.png").exists()


def test_small_sweep_does_not_export(run_evaluate, pixel_checkpoint, monkeypatch):
    monkeypatch.setattr("meanflow_serve.evaluation.rendering.get_cached_export", None)
    assert run_evaluate(pixel_checkpoint)[0]["engine"] == "eager fp32"


def test_checkpoint_replaced_during_sweep_is_stored_under_new_key(
    run_evaluate, tmp_path, monkeypatch
):
    def save_checkpoint(seed):
        make_random_checkpoint(PIXEL_MODEL_CONFIG, seed).save(tmp_path / "ckpt.pt")

    expected = []
    for seed in (1, 0):
        save_checkpoint(seed)
        expected.append(run_evaluate("ckpt.pt")[0]["distance"])
        shutil.rmtree(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(SweepDirectory, "read_result", lambda self, key: save_checkpoint(1))
        distances = [run_evaluate("ckpt.pt")[0]["distance"]]
    save_checkpoint(0)
    assert [*distances, run_evaluate("ckpt.pt")[0]["distance"]] == expected


def test_generated_outputs_are_excluded_from_reference(
    run_evaluate, pixel_checkpoint, dataset_directory
):
    root = dataset_directory

    def count_references(output_path):
        arguments = [
            "evaluate",
            pixel_checkpoint,
            "--reference",
            root,
            "--out",
            output_path,
            "--count",
            8,
        ]
        app(list(map(str, [*arguments, "--size", 8, "--device", "cpu"])), standalone_mode=False)
        with (output_path / "results.csv").open(encoding="utf-8-sig") as file:
            return next(csv.DictReader(file))["reference_count"]

    for output_path in (root / "figure.png", root / "red" / "figure.tiff", root / "generated"):
        app(
            ["generate", str(pixel_checkpoint), "--seeds=0", f"--out={output_path}"],
            standalone_mode=False,
        )
    shutil.copytree(ROOT / "tests/released/files/samples/finished", root / "samples")
    assert [count_references(output_path) for output_path in (root / "results", root, root)] == [
        "6"
    ] * 3
    # Generated images are loaded if their directory is the dataset root.
    assert len(load_dataset(root / "generated").labels) == 7
    # The older loader version, which resumed training runs use, includes them.
    assert len(load_dataset(root / "red", LOADER_VERSION_2).labels) == 4


def test_truncated_reference_cache_is_recomputed(run_evaluate, pixel_checkpoint, tmp_path):
    expected = run_evaluate(pixel_checkpoint)[0]["distance"]
    shutil.rmtree(tmp_path / "out" / "rows")
    [cache_path] = (tmp_path / "out" / ".sweep").glob("reference-*.npz")
    cache_path.write_bytes(cache_path.read_bytes()[:300])
    assert run_evaluate(pixel_checkpoint)[0]["distance"] == expected


def test_precision_and_recall_use_standard_reference_count_except_in_legacy_sweep(
    run_evaluate, pixel_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("meanflow_serve.evaluation.sweep.STANDARD_REFERENCE_COUNT", 25)
    assert run_evaluate(pixel_checkpoint)[0]["precision_recall_references"] == "25"
    (tmp_path / "out" / ".sweep" / RULES_MARKER_FILE).unlink()
    assert run_evaluate(pixel_checkpoint, "--steps", 2)[0]["precision_recall_references"] == "40"
