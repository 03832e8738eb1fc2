import errno
import json
import os
import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import read_files
from meanflow_serve import MeanFlowError
from meanflow_serve.clients import Batch, sampler
from meanflow_serve.clients.sample_files import NpzWriter, PngDirectoryWriter, read_record
from meanflow_serve.clients.sample_plan import SamplePlan
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import decode_image


@pytest.fixture
def run_sampler(generator, model_info):
    """Runs the sampler with a fake client that streams the generator's images in batches of 8."""

    def stream(rows, bulk, fingerprint):
        while chunk := list(islice(rows, 8)):
            class_id, seed = map(list, zip(*chunk, strict=True))
            streamed_seeds.extend(seed)
            yield Batch(generator.images(class_id, seed), class_id, seed, fingerprint)

    def run(output_path, *plan):
        streamed_seeds.clear()
        client = SimpleNamespace(stream=stream)
        return sampler.write_samples(client, model_info, SamplePlan(*plan), output_path)

    streamed_seeds = run.streamed_seeds = []
    return run


def test_directory_output_contains_png_files(run_sampler, generator, tmp_path):
    run_sampler(tmp_path, 20, 100, "mixed", (3, 5))
    *images, record = sorted(tmp_path.iterdir())
    assert (images[1].name, record.name) == ("000001_class5_seed101.png", "record.json")
    pixels = np.stack([decode_image(path.read_bytes()) for path in images])
    assert compute_min_psnr(pixels, generator.images([3, 5] * 10, range(100, 120))) >= 40


@pytest.mark.parametrize("name", ["a.npz", "directory"])
def test_existing_output_is_never_overwritten(run_sampler, tmp_path, name):
    run_sampler(tmp_path / name, 10)
    unrelated_file = tmp_path / "foreign" / "a.npz"
    unrelated_file.parent.mkdir()
    np.savez(unrelated_file, np.zeros(3))
    original_files = read_files(tmp_path)
    run_sampler(tmp_path / name, 10)
    with pytest.raises(MeanFlowError, match="finished run with count 10, not 11"):
        run_sampler(tmp_path / name, 11)
    for output_path in (unrelated_file, unrelated_file.parent):
        with pytest.raises(MeanFlowError, match="is not a sample run"):
            run_sampler(output_path, 10)
    assert read_files(tmp_path) == original_files


@pytest.mark.parametrize("name", ["s.json", "s.npz.json"])
def test_user_json_next_to_output_is_preserved(run_sampler, tmp_path, name):
    (tmp_path / name).write_text('{"notes": "user data"}')
    record = run_sampler(tmp_path / "s.npz", 10)
    assert (tmp_path / name).read_text() == '{"notes": "user data"}'
    assert read_record(tmp_path / "s.npz") == record


def test_sidecar_record_is_replaced_unless_edited(run_sampler, tmp_path):
    output_path, sidecar_path = tmp_path / "s.npz", tmp_path / "s.npz.json"
    run_sampler(output_path, 10)
    output_path.unlink()
    run_sampler(output_path, 11)
    record = json.loads(sidecar_path.read_text())
    assert record["samples"]["count"] == 11
    output_path.unlink()
    sidecar_path.write_text(edited_record := json.dumps(record | {"fid": 3.3}, indent=2))
    run_sampler(output_path, 12)
    assert sidecar_path.read_text() == edited_record


@pytest.mark.parametrize(
    ("name", "work_directory"), [("s.npz", "s.npz.partial"), ("s", "s/.partial")]
)
def test_unrecognized_work_directory_is_preserved(run_sampler, tmp_path, name, work_directory):
    (tmp_path / work_directory).mkdir(parents=True)
    (tmp_path / work_directory / ".notes").write_text("user data")
    with pytest.raises(MeanFlowError, match="is not a sample run's"):
        run_sampler(tmp_path / name, 10)
    assert read_files(tmp_path) == {tmp_path / work_directory / ".notes": b"user data"}


def test_record_created_during_run_is_preserved(run_sampler, tmp_path, monkeypatch):
    monkeypatch.setattr(
        PngDirectoryWriter, "flush", lambda _: (tmp_path / "record.json").write_text("user data")
    )
    with pytest.raises(MeanFlowError, match="was created during the run"):
        run_sampler(tmp_path, 10)
    assert (tmp_path / "record.json").read_text() == "user data"


def test_insufficient_disk_space_and_invalid_suffix_fail_early(run_sampler, tmp_path):
    with pytest.raises(MeanFlowError, match=r"need 3\.\d+TB"):
        run_sampler(tmp_path / "a.npz", 2**32)
    with pytest.raises(MeanFlowError, match=r"must be an \.npz file or a directory"):
        run_sampler(tmp_path / "a.npy", 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("writer_class", "name"), [(NpzWriter, "a.npz"), (PngDirectoryWriter, "directory")]
)
@pytest.mark.parametrize("stage", ["write", "finish", "record", "clean-up"])
def test_run_interrupted_at_any_stage_resumes_to_identical_output(
    run_sampler, tmp_path, monkeypatch, writer_class, name, stage
):
    run_sampler(tmp_path / "complete" / name, 30)
    write = writer_class.write

    def raise_error(*arguments, **options):
        raise OSError("interrupted")

    def write_then_fail(self, row, batch):
        write(self, row, batch)
        return raise_error() if row >= 16 else None

    with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
        match stage:
            case "write":
                patch.setattr(writer_class, "write", write_then_fail)
            case "finish":
                patch.setattr(writer_class, "finish", raise_error)
            case "record":
                patch.setattr("meanflow_serve.clients.sample_files.write_record", raise_error)
            case "clean-up":
                patch.setattr(shutil, "rmtree", raise_error)
        run_sampler(tmp_path / "interrupted" / name, 30)
    with pytest.raises(MeanFlowError, match="first seed 0, not 1"):
        run_sampler(tmp_path / "interrupted" / name, 30, 1)
    run_sampler(tmp_path / "interrupted" / name, 30)
    expected_files, resumed_files = (
        {path.relative_to(directory): content for path, content in read_files(directory).items()}
        for directory in (tmp_path / "complete", tmp_path / "interrupted")
    )
    assert expected_files == resumed_files


@pytest.fixture
def interrupt_run(run_sampler, monkeypatch):
    """Interrupts a run of 30 rows after 16 of them are saved."""

    def run(output_path):
        writer_class = NpzWriter if output_path.suffix else PngDirectoryWriter

        def write(self, row, batch, write=writer_class.write):
            if row == 16:
                raise KeyboardInterrupt
            write(self, row, batch)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(writer_class, "write", write)
            run_sampler(output_path, 30)

    return run


@pytest.mark.parametrize("name", ["a.npz", "directory"])
def test_resume_generates_only_missing_rows_and_requires_same_fingerprint(
    run_sampler, interrupt_run, model_info, tmp_path, name
):
    interrupt_run(tmp_path / name)
    model_info.fingerprint = "4567"
    with pytest.raises(MeanFlowError, match="unfinished run with fingerprint 0123, not 4567"):
        run_sampler(tmp_path / name, 30)
    model_info.fingerprint = "0123"
    run_sampler(tmp_path / name, 30)
    assert run_sampler.streamed_seeds == list(range(16, 30))


def test_resume_regenerates_lost_rows(run_sampler, interrupt_run, generator, tmp_path):
    interrupt_run(tmp_path / "a.npz")
    images = tmp_path / "a.npz.partial" / "images"
    os.truncate(images, images.stat().st_size - 1)
    run_sampler(tmp_path / "a.npz", 30)
    assert run_sampler.streamed_seeds[0] == 15
    expected = generator.images(np.arange(30) % 7, range(30))
    assert compute_min_psnr(np.load(tmp_path / "a.npz")["arr_0"], expected) > 60

    interrupt_run(tmp_path / "directory")
    next((tmp_path / "directory" / ".partial").glob("000009_*")).unlink()
    run_sampler(tmp_path / "directory", 30)
    assert (
        run_sampler.streamed_seeds[0] == 9
        and len(list((tmp_path / "directory").glob("*.png"))) == 30
    )


def test_disk_full_error_names_output_and_run_resumes(run_sampler, tmp_path, monkeypatch):
    def raise_error(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(MeanFlowError, match=r"a\.npz is full"):
        patch.setattr(NpzWriter, "write", raise_error)
        run_sampler(tmp_path / "a.npz", 30)
    run_sampler(tmp_path / "a.npz", 30)
    assert len(np.load(tmp_path / "a.npz")["arr_0"]) == 30
