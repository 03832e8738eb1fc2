import shutil
from unittest.mock import Mock

import pytest
import torch

from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.native import Checkpoint
from meanflow_serve.checkpoints.snapshots import SnapshotIndex, list_run_checkpoints
from meanflow_serve.training.snapshots import SnapshotManager, SnapshotMetric
from training_runs import run_training

pytestmark = pytest.mark.slow


def list_snapshot_names(output_directory):
    return sorted(path.stem.lstrip("0") for path in (output_directory / "snapshots").glob("*.pt"))


def test_latest_snapshots_are_retained_and_listed(dataset_directory, tmp_path):
    output_directory = tmp_path / "run"
    step_6_checkpoint = run_training(
        dataset_directory, output_directory, steps=6, snapshot_every=2, snapshots=2
    )
    run_training(dataset_directory, output_directory, steps=9)
    assert list_snapshot_names(output_directory) == ["6", "8"]
    snapshot = Checkpoint.read(output_directory / "snapshots" / "0000006.pt")
    torch.testing.assert_close(snapshot.ema, step_6_checkpoint.ema, rtol=0, atol=0)
    assert snapshot.training is None
    assert [step for _, step, _ in list_run_checkpoints(str(output_directory))] == [6, 8, 9]


def test_snapshot_metric_does_not_affect_training(dataset_directory, tmp_path, small_extractor):
    baseline = run_training(dataset_directory, tmp_path / "baseline", steps=5, snapshots=0)
    output_directory = tmp_path / "measured"
    metric_settings = {"measure": "dinov2", "measure_count": 9}
    run_training(dataset_directory, output_directory, steps=3, snapshot_every=2, **metric_settings)
    torch.testing.assert_close(
        run_training(dataset_directory, output_directory, steps=5).ema, baseline.ema, rtol=0, atol=0
    )
    assert list_snapshot_names(output_directory) == [
        "2",
        "3",
        "4",
        "5",
        "best",
    ] and not list_snapshot_names(tmp_path / "baseline")
    assert SnapshotIndex.read(output_directory).best_distance > 0
    events = b"".join(path.read_bytes() for path in (output_directory / "tensorboard").iterdir())
    assert events.count(b"distance") == 4


def test_best_snapshot_survives_retention_limit_and_resume(
    dataset_directory, tmp_path, small_extractor, monkeypatch
):
    distances = iter([3.0, 1.0, 2.0, 4.0, 1.5])
    monkeypatch.setattr(SnapshotMetric, "__call__", lambda *_: next(distances))
    output_directory = tmp_path / "run"
    run_training(
        dataset_directory,
        output_directory,
        steps=3,
        snapshot_every=1,
        snapshots=1,
        measure="dinov2",
    )
    run_training(dataset_directory, output_directory, steps=5)
    assert list_snapshot_names(output_directory) == ["2", "5", "best"]
    best, step_2_snapshot = (
        Checkpoint.read(output_directory / "snapshots" / f"{n}.pt") for n in ("best", "0000002")
    )
    torch.testing.assert_close(best.ema, step_2_snapshot.ema, rtol=0, atol=0)


def test_missed_snapshot_is_saved_on_resume(dataset_directory, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(SnapshotManager, "save_snapshot", Mock(side_effect=OSError("No space left")))
        run_training(
            dataset_directory, output_directory := tmp_path / "run", steps=2, snapshot_every=2
        )
    assert "Cannot save the snapshot of step 2" in caplog.text
    run_training(dataset_directory, output_directory, steps=3)
    assert list_snapshot_names(output_directory) == ["2"]


def test_user_files_are_not_overwritten_or_deleted(dataset_directory, tmp_path, small_extractor):
    output_directory = tmp_path / "run"
    run_training(dataset_directory, output_directory, steps=1)
    (output_directory / "snapshots").mkdir()
    user_files = [
        output_directory / "snapshots" / name for name in ("0000001.pt", "0000002.pt", "best.pt")
    ]
    for path in user_files:
        path.write_text("user data")
    run_training(
        dataset_directory,
        output_directory,
        steps=4,
        snapshot_every=1,
        snapshots=1,
        measure="dinov2",
        measure_count=4,
    )
    assert {path.read_text() for path in user_files} == {
        "user data"
    } and "4" in list_snapshot_names(output_directory)

    shutil.copytree(output_directory / "snapshots", tmp_path / "new" / "snapshots")
    with pytest.raises(MeanFlowError, match="snapshots, which is not from this run"):
        run_training(dataset_directory, tmp_path / "new", steps=1)


@pytest.mark.parametrize(("reevaluated_distance", "best_step"), [(5.0, 2), (50.0, 4)])
def test_changed_metric_reevaluates_and_retains_the_best_snapshot(
    dataset_directory, tmp_path, small_extractor, monkeypatch, reevaluated_distance, best_step
):
    distances = iter([3.0, 1.0, 2.0, 20.0, reevaluated_distance, 30.0])
    monkeypatch.setattr(SnapshotMetric, "__call__", lambda *_: next(distances))
    output_directory = tmp_path / "run"
    run_training(
        dataset_directory,
        output_directory,
        steps=3,
        snapshot_every=1,
        snapshots=1,
        measure="dinov2",
    )
    run_training(dataset_directory, output_directory, steps=5, measure_count=7)
    assert SnapshotIndex.read(output_directory).best_step == best_step and {
        "2",
        "5",
        "best",
    } <= set(list_snapshot_names(output_directory))


def test_restoring_a_checkpoint_abandons_snapshots_that_are_not_its_ancestors(
    dataset_directory, tmp_path
):
    def get_steps():
        return [step for _, step, _ in list_run_checkpoints(str(output_directory))]

    def restore_checkpoint(backup):
        shutil.copy(tmp_path / backup, output_directory / "ckpt.pt")

    output_directory = tmp_path / "run"
    run_training(dataset_directory, output_directory, steps=2, snapshot_every=1)
    shutil.copy(output_directory / "ckpt.pt", tmp_path / "at-2")
    run_training(dataset_directory, output_directory, steps=5)
    shutil.copy(output_directory / "ckpt.pt", tmp_path / "at-5")
    restore_checkpoint("at-2")
    assert get_steps() == [1, 2]
    step_4_checkpoint = run_training(
        dataset_directory, output_directory, steps=4, learning_rate=0.5
    )
    snapshot = Checkpoint.read(output_directory / "snapshots" / "0000004.pt")
    torch.testing.assert_close(snapshot.ema, step_4_checkpoint.ema, rtol=0, atol=0)
    assert (
        get_steps() == [1, 2, 3, 4]
        and len(list(output_directory.glob("snapshots/abandoned-*/*.pt"))) == 3
    )
    restore_checkpoint("at-5")  # steps 3 and 4 are not ancestors of this checkpoint
    assert get_steps() == [1, 2, 5]
