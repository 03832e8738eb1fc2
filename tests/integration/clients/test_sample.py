import json
import shutil
import subprocess
import zipfile
from contextlib import contextmanager

import numpy as np
import psutil

from helpers import get_error_message, run_meanflow, wait_until
from meanflow_serve.clients.sample_files import read_record
from meanflow_serve.export.publish import roll_back_export
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support.harness import MEANFLOW_COMMAND, find_free_ports, run_server

LONG_RUN_ROW_COUNT = 30_000  # takes a few seconds, which leaves time to interrupt the run


def check_samples(path, generator, count):
    rows = np.arange(count)
    assert zipfile.ZipFile(path).testzip() is None
    with np.load(path) as arrays:
        assert arrays.files == ["arr_0", "arr_1"] and arrays["arr_0"].dtype == np.uint8
        assert arrays["arr_1"].tolist() == (rows % 7).tolist()
        assert compute_min_psnr(arrays["arr_0"], generator.images(rows % 7, rows)) >= 40
    assert not path.with_name(f"{path.name}.partial").exists()


def read_saved_row_count(output_path):
    path = output_path.with_name(f"{output_path.name}.partial") / "done"
    return int(path.read_text()) if path.exists() else 0


@contextmanager
def start_sampler(output_path, *arguments):
    command = map(str, [*MEANFLOW_COMMAND, "sample", "--out", output_path, *arguments])
    with subprocess.Popen(list(command), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_output_has_adm_format_and_record(pixel_server, generator, tmp_path):
    output_path = tmp_path / "new directory" / "Samples.NPZ"
    result = run_meanflow(
        "sample", "--server", pixel_server.grpc_address, "--count", 101, "--out", output_path
    )
    assert result.returncode == 0 and "101/101" in result.stderr
    check_samples(output_path, generator, 101)
    record = json.loads(result.stdout)
    assert record == json.loads(output_path.with_name("Samples.NPZ.json").read_text())
    assert record == read_record(output_path).model_dump(mode="json")
    assert {"fingerprint", "engine", "precision", "guidance", "steps"} <= set(record["model"])
    assert record["samples"] == {"count": 101, "first_seed": 0, "order": "mixed", "classes": None}


def test_run_resumes_after_client_and_server_kills(repository, generator, tmp_path):
    output_path, ports = tmp_path / "a.npz", find_free_ports(2)
    arguments = ["--server", f"127.0.0.1:{ports[1]}", "--count", LONG_RUN_ROW_COUNT]
    with run_server(repository, "--no-gateway", ports=ports) as server:
        with start_sampler(output_path, *arguments):
            wait_until(lambda: read_saved_row_count(output_path))
            assert "Another run" in get_error_message(
                run_meanflow("sample", "--out", output_path, *arguments)
            )
        saved_row_count = read_saved_row_count(output_path)
        assert 0 < saved_row_count < LONG_RUN_ROW_COUNT and not output_path.exists()
        with start_sampler(output_path, *arguments, "--patience", 0.5) as sampler:
            wait_until(lambda: read_saved_row_count(output_path) > saved_row_count)
            for process in server.get_process_tree():
                process.kill()
            assert sampler.wait(30) == 1 and "same command to resume" in sampler.stderr.read()

    saved_row_count = read_saved_row_count(output_path)
    with (
        start_sampler(output_path, *arguments) as sampler,
        run_server(repository, "--no-gateway", ports=ports) as server,
    ):
        wait_until(lambda: read_saved_row_count(output_path) > saved_row_count)
        server.find_triton_process("tritonserver").kill()
        saved_row_count = read_saved_row_count(output_path)
        assert sampler.wait(120) == 0, sampler.stderr.read()
        # The restarted engine also ran the load-time parity check, of fewer than 64 images.
        assert 0 < server.get_engine_counts()[0] < LONG_RUN_ROW_COUNT - saved_row_count + 64
    check_samples(output_path, generator, LONG_RUN_ROW_COUNT)


def test_run_spans_replicas_and_survives_replica_failure(
    repository, pixel_server, generator, tmp_path
):
    output_path = tmp_path / "a.npz"
    with run_server(repository, "--no-gateway") as second_server:
        server_arguments = [
            "--server",
            second_server.grpc_address,
            "--server",
            pixel_server.grpc_address,
        ]
        with start_sampler(
            output_path, *server_arguments, "--count", LONG_RUN_ROW_COUNT
        ) as sampler:
            wait_until(lambda: second_server.get_engine_counts()[0] > 500)
            for process in second_server.get_process_tree():
                process.kill()
            assert sampler.wait(120) == 0
    check_samples(output_path, generator, LONG_RUN_ROW_COUNT)


def test_output_never_mixes_two_models(
    two_export_repository, pixel_server, other_generator, tmp_path
):
    output_path = tmp_path / "a.npz"
    repository = shutil.copytree(two_export_repository, tmp_path / "repository")
    with run_server(repository, "--no-gateway") as server:
        arguments = ["--server", server.grpc_address, "--count", 10**6]
        result = run_meanflow(
            "sample", "--out", output_path, *arguments, "--server", pixel_server.grpc_address
        )
        assert "never mixed" in get_error_message(result)
        with start_sampler(output_path, *arguments) as sampler:
            wait_until(lambda: read_saved_row_count(output_path))
            roll_back_export(repository, "meanflow")
            assert sampler.wait(120) == 1 and "never mixed" in sampler.stderr.read()
        assert "unfinished run with fingerprint" in get_error_message(
            run_meanflow("sample", "--out", output_path, *arguments)
        )
    last_image = np.fromfile(tmp_path / "a.npz.partial" / "images", np.uint8)[-768:].reshape(
        1, 16, 16, 3
    )
    last_row = read_saved_row_count(output_path) - 1
    assert compute_min_psnr(last_image, other_generator.images([last_row % 7], [last_row])) >= 40


def test_sample_starts_and_stops_temporary_server(repository, generator, tmp_path):
    output_path = tmp_path / "a.npz"
    result = run_meanflow(
        "sample", "--device", "cpu", repository, "--count", 20, "--out", output_path
    )
    assert result.returncode == 0, result.stderr
    check_samples(output_path, generator, 20)
    commands = (" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if f"--device cpu {repository}" in command]
    assert "--cuont" in get_error_message(
        run_meanflow("sample", "--cuont", 20, "--out", output_path)
    )
