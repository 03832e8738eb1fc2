"""`meanflow train` in subprocesses: signals, resource limits, kills and multiple ranks."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

import meanflow_serve
from helpers import CLASS_COLORS, get_error_message, read_files, run_meanflow, wait_until
from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.native import Checkpoint
from meanflow_serve.training.run import train
from resource_limits import run_meanflow_with_limits
from support.harness import MEANFLOW_COMMAND, find_free_ports
from training_runs import FP32_ADAM_SETTINGS, get_first_moments, run_training


def test_short_run_learns_the_dataset(dataset_directory, tmp_path):
    output_directory = tmp_path / "run"
    options = ["--steps", 200, "--batch-size", 16, "--model", "t/4", "--kappa", 0]
    result = run_meanflow("train", "--data", dataset_directory, "--out", output_directory, *options)
    assert result.returncode == 0, result.stderr
    assert "200/200" in result.stderr

    generator = meanflow_serve.load(output_directory / "ckpt.pt")
    assert generator.class_names == ("blue", "red")
    for class_id, color in enumerate(CLASS_COLORS.values()):
        images = generator.images([class_id] * 16, range(16))
        assert np.abs(images - np.array(color)).mean() < 20
    log = [json.loads(line) for line in (output_directory / "log.jsonl").read_text().splitlines()]
    assert log[-1]["step"] == 200 and log[-1]["error"] < log[0]["error"] / 2
    events = b"".join(path.read_bytes() for path in (output_directory / "tensorboard").iterdir())
    for name in ("error_r_equals_t", "error_r_below_t", "gradient_norm", "images_per_second"):
        assert log[-1][name] > 0 and name.encode() in events
    assert Image.open(output_directory / "previews" / "0000200.png").size == (80, 80)

    checkpoint = Checkpoint.read(output_directory / "ckpt.pt")
    ema_weight = generator.network.head.weight
    assert ema_weight.equal(checkpoint.ema["head.weight"])
    assert ema_weight.equal(meanflow_serve.load(output_directory / "ema.pt").network.head.weight)
    raw_weight = meanflow_serve.load(
        output_directory / "ckpt.pt", weights="raw"
    ).network.head.weight
    assert raw_weight.equal(checkpoint.training["weights"]["head.weight"]) and not raw_weight.equal(
        ema_weight
    )


def restore_default_sighup():
    """Resets SIGHUP, which the child would inherit as ignored if pytest runs under `nohup`."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_stop_signal_saves_a_checkpoint(dataset_directory, tmp_path, signal_number):
    output_directory = tmp_path / "run"
    options = [
        "--data",
        dataset_directory,
        "--out",
        output_directory,
        "--batch-size",
        "2",
        "--steps",
        "3000",
    ]
    with subprocess.Popen(
        [*MEANFLOW_COMMAND, "train", *options],
        stderr=subprocess.DEVNULL,
        preexec_fn=restore_default_sighup,
    ) as process:
        while not (output_directory / "log.jsonl").exists() and process.poll() is None:
            time.sleep(0.1)
        with pytest.raises(MeanFlowError, match="Another run"):
            run_training(dataset_directory, output_directory)
        process.send_signal(signal_number)
    assert process.returncode == 130
    assert 50 <= Checkpoint.read(output_directory / "ckpt.pt").training["step"] < 3000


def test_nohup_run_survives_sighup_and_closed_stderr(dataset_directory, tmp_path):
    output_directory = tmp_path / "run"
    options = [
        "--data",
        dataset_directory,
        "--out",
        output_directory,
        "--batch-size",
        "2",
        "--steps",
        "120",
    ]
    command = ["nohup", *MEANFLOW_COMMAND, "train", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        wait_until((output_directory / "log.jsonl").exists, 300)
        process.stderr.close()
        process.send_signal(signal.SIGHUP)
    assert Checkpoint.read(output_directory / "ckpt.pt").training["step"] == 120


def test_full_disk_is_reported_and_last_checkpoint_is_intact(dataset_directory, tmp_path):
    """RLIMIT_FSIZE simulates the full disk. Log writes exceed it too."""
    output_directory = tmp_path / "run"
    run_training(dataset_directory, output_directory, steps=2)
    original_files = {
        path: content
        for path, content in read_files(output_directory).items()
        if path.suffix == ".pt"
    }
    options = ["--data", dataset_directory, "--out", output_directory, "--steps", 51]
    result = run_meanflow_with_limits("train", *options, max_file_bytes=300, max_cpu_seconds=300)
    assert f"The disk that holds {output_directory} is full" in get_error_message(result)
    assert "51/51" in result.stderr
    assert original_files.items() <= read_files(output_directory).items() and not list(
        output_directory.glob(".*.partial")
    )
    resumed = run_training(dataset_directory, output_directory, steps=4)
    uninterrupted = run_training(dataset_directory, tmp_path / "uninterrupted", steps=4)
    torch.testing.assert_close(resumed.ema, uninterrupted.ema, rtol=0, atol=0)


def test_full_cache_disk_is_reported_and_cached_rows_are_reused(tmp_path):
    data_path, cache_directory = tmp_path / "data.npz", tmp_path / "cache"
    np.savez(data_path, np.random.default_rng(0).integers(256, size=(200, 8, 8), dtype=np.uint8))
    options = [
        "--data",
        data_path,
        "--out",
        tmp_path / "run",
        "--cache",
        cache_directory,
        "--steps",
        1,
    ]
    result = run_meanflow_with_limits(
        "train", *options, max_file_bytes=150 * 64, max_cpu_seconds=300
    )
    assert f"The disk that holds {cache_directory} is full" in get_error_message(result)
    train(data_path, tmp_path / "run", {"steps": 1, "batch_size": 2}, "cpu", cache_directory)
    assert sorted(path.stat().st_size // 64 for path in cache_directory.glob("*/*.rows")) == [
        72,
        128,
    ]


def test_run_killed_during_save_resumes_bit_exactly(dataset_directory, tmp_path):
    output_directory = tmp_path / "killed"
    script = (
        "from meanflow_serve.training import run; from meanflow_serve.cli import main\n"
        "run.SAVE_INTERVAL_SECONDS = run.SAVE_INTERVAL_FACTOR = 0; main()"
    )
    arguments = ["train", "--data", dataset_directory, "--out", output_directory]
    arguments += ["--batch-size", 4, "--model", "T/4", "--flip"]
    command = list(map(str, [sys.executable, "-c", script, *arguments, "--steps", 1000]))
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until((output_directory / "ema.pt").exists)
        while not (partial_files := list(output_directory.glob(".ckpt.pt.*"))):
            assert process.poll() is None
        process.kill()
    steps = Checkpoint.read(output_directory / "ckpt.pt").training["step"] + 3
    resumed = run_training(dataset_directory, output_directory, steps=steps)
    uninterrupted = run_training(
        dataset_directory, tmp_path / "uninterrupted", steps=steps, flip=True
    )
    torch.testing.assert_close(resumed.ema, uninterrupted.ema, rtol=0, atol=0)
    torch.testing.assert_close(
        resumed.training["weights"], uninterrupted.training["weights"], rtol=0, atol=0
    )
    assert not partial_files[0].exists()


def train_on_two_ranks(data_path, tmp_path, settings):
    """Returns each rank's weights. Rank 1 cannot load the dataset and has no bfloat16 support."""
    script = tmp_path / "ranks.py"
    script.write_text(
        "import os, torch; from meanflow_serve.training.run import TrainingRun\n"
        "from meanflow_serve.cli import main\n"
        "import meanflow_serve.training.trainer as trainer\n"
        "trainer.has_bfloat16 = lambda device: os.environ['RANK'] == '0'\n"
        "train_to_completion = TrainingRun.train_to_completion\n"
        "if os.environ['RANK'] == '1':\n"
        "    import meanflow_serve.training.run as run; run.load_dataset = None\n"
        "def train_and_save_weights(run):\n"
        "    train_to_completion(run)\n"
        "    path = run.output_directory / os.environ['RANK']\n"
        "    torch.save(run.trainer.get_state()['weights'], path)\n"
        "TrainingRun.train_to_completion = train_and_save_weights; main()\n"
    )
    output_directory = tmp_path / "two"
    options = [f"--{k.replace('_', '-')}={v}" for k, v in settings.items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_ports(1)[0]}", script]
    result = run_meanflow(
        "train",
        "--data",
        data_path,
        "--out",
        output_directory,
        "--device=cpu",
        *options,
        command=torchrun,
    )
    assert result.returncode == 0, result.stderr
    return torch.load(output_directory / "0"), torch.load(output_directory / "1")


def test_muon_keeps_weights_equal_on_ranks_with_mixed_bfloat16_support(dataset_directory, tmp_path):
    settings = FP32_ADAM_SETTINGS | {"optimizer": "muon", "precision": "auto"}
    torch.testing.assert_close(
        *train_on_two_ranks(dataset_directory, tmp_path, settings), rtol=0, atol=0
    )


def test_two_ranks_have_equal_weights_and_match_single_process(dataset_directory, tmp_path):
    rank_0_weights, rank_1_weights = train_on_two_ranks(
        dataset_directory, tmp_path, FP32_ADAM_SETTINGS
    )
    torch.testing.assert_close(rank_0_weights, rank_1_weights, rtol=0, atol=0)
    single_process = run_training(dataset_directory, tmp_path / "one", **FP32_ADAM_SETTINGS)
    torch.testing.assert_close(
        rank_0_weights, single_process.training["weights"], rtol=0, atol=2e-5
    )
    assert rank_0_weights["head.weight"].abs().max() > 1e-3
    torch.testing.assert_close(
        get_first_moments(Checkpoint.read(tmp_path / "two/ckpt.pt")),
        get_first_moments(single_process),
    )
