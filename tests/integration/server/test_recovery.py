"""Recovery from hung loads, full disks, deleted files, suspend and SIGHUP; non-ASCII paths."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import httpx
import psutil
import pytest

import meanflow_serve
from helpers import (
    check_served_image,
    get_error_message,
    get_running_processes,
    get_serve_error,
    is_server_ready,
    run_meanflow,
    wait_until,
)
from meanflow_serve.export.publish import roll_back_export
from meanflow_serve.repository import (
    CONFIG_FILE,
    PREVIOUS_CONFIG_FILE,
    ExportedModel,
    find_models,
)
from support.harness import MEANFLOW_COMMAND, run_server
from support.load_hook import HOOK_FILE, LOAD_HOOK_COMMAND


@pytest.fixture
def repository_copy(two_export_repository, tmp_path):
    return shutil.copytree(two_export_repository, tmp_path / "repository")


@pytest.fixture
def previous_export(repository_copy):
    return ExportedModel.from_directory(repository_copy / "meanflow", PREVIOUS_CONFIG_FILE)


def wait_until_logged(server, text, occurrence_count=1):
    wait_until(lambda: server.log_path.read_text().count(text) >= occurrence_count, 120)


def wait_until_served(server, model):
    expected = model.manifest.info.fingerprint
    wait_until(lambda: httpx.get(f"{server.url}/info").json().get("fingerprint") == expected, 120)


def inject_load_hang(marker, model, loop_body="time.sleep(0.1)"):
    """Makes `model` hang during loading while the file `marker` exists."""
    with (model.engine_directory / "1" / HOOK_FILE).open("a") as file:
        print(f"import os, time\nwhile os.path.exists({str(marker)!r}): {loop_body}", file=file)


def run_hooked_server(repository, **environment):
    return run_server(repository, command=LOAD_HOOK_COMMAND, environment=environment)


def test_corrupt_config_does_not_block_later_update(repository_copy, previous_export, generator):
    check_stage = previous_export.stage_directories[2]
    valid_config = (check_stage / CONFIG_FILE).read_text()
    with run_hooked_server(repository_copy, SEPARATE_STAGES="1") as server:
        (check_stage / CONFIG_FILE).write_text("")
        roll_back_export(repository_copy, "meanflow")
        wait_until_logged(server, "the file is incomplete")
        # Only Triton detects the next two errors.
        (check_stage / CONFIG_FILE).write_text(
            valid_config.replace("max_batch_size: 8", "max_batch_size: -1")
        )
        wait_until_logged(server, "Triton cannot load")
        (check_stage / CONFIG_FILE).write_text(valid_config.replace('"fingerprint"', '"other"'))
        wait_until_logged(server, "Triton cannot load", 2)
        (check_stage / CONFIG_FILE).write_text(valid_config)
        wait_until_served(server, previous_export)
        check_served_image(server, generator, 1, 1)
        assert "Restarting" not in server.log_path.read_text(), server.log_path.read_text()


def test_rejected_export_is_not_removed_while_loading(repository_copy, previous_export, tmp_path):
    inject_load_hang(hang_marker := tmp_path / "slow", previous_export)
    config = previous_export.stage_directories[2] / CONFIG_FILE
    with run_hooked_server(repository_copy, SEPARATE_STAGES="1") as server:
        hang_marker.touch()
        config.write_text(config.read_text().replace("max_batch_size: 8", "max_batch_size: -1"))
        roll_back_export(repository_copy, "meanflow")
        wait_until_logged(server, "Poll failed")
        time.sleep(4)
        assert "Not switching" not in server.log_path.read_text()
        hang_marker.unlink()
        wait_until_logged(server, "Triton cannot load")
        assert "No such file" not in server.log_path.read_text()


def test_hung_update_or_restart_times_out_and_next_export_loads(
    repository_copy, previous_export, generator, other_generator, tmp_path
):
    inject_load_hang(hang_marker := tmp_path / "new", previous_export)
    with run_hooked_server(repository_copy, STALL_TIMEOUT="6") as server:
        hang_marker.touch()
        roll_back_export(repository_copy, "meanflow")
        wait_until_logged(server, "no CPU activity for 6 s. Restarting")
        wait_until_logged(server, "serving again")
        wait_until(lambda: is_server_ready(server))
        check_served_image(server, other_generator, 1, 1)

        hang_marker.unlink()
        # Modifying the export's files triggers a retry.
        inject_load_hang(tmp_path / "never", previous_export)
        wait_until_served(server, previous_export)
        check_served_image(server, generator, 1, 1)

        hang_marker.touch()
        server.find_triton_process("tritonserver").kill()
        wait_until_logged(server, "no CPU activity for 6 s. Restarting", 2)
        wait_until_served(server, roll_back_export(repository_copy, "meanflow"))
        check_served_image(server, other_generator, 1, 1)


def test_initial_load_in_busy_loop_times_out(repository_copy, tmp_path):
    inject_load_hang(tmp_path, find_models(repository_copy)[0], loop_body="pass")
    message = get_serve_error(
        repository_copy,
        command=LOAD_HOOK_COMMAND,
        env=os.environ | {"STALL_TIMEOUT": "4", "LOAD_TIMEOUT": "8"},
    )
    assert "has hung: timed out after" in message


def test_deleted_temporary_files_are_restored(repository_copy, other_generator, tmp_path):
    """The repository is moved away too, so the files can only come from the server's snapshot."""
    (temp_directory := tmp_path / "tmp").mkdir()
    with run_server(
        repository_copy, "--workers", 2, environment={"TMPDIR": str(temp_directory)}
    ) as server:
        moved_repository = repository_copy.rename(tmp_path / "moved")
        [private_directory] = temp_directory.glob("meanflow-*")
        for occurrence_count, delete_files in enumerate(
            [
                lambda: shutil.rmtree(temp_directory),
                lambda: [path.unlink() for path in private_directory.rglob("*stub")],
                lambda: shutil.rmtree(Path("/dev/shm", private_directory.name)),
            ],
            start=1,
        ):
            delete_files()
            wait_until_logged(server, "serving again", occurrence_count)
            wait_until(lambda: all(is_server_ready(server) for _ in range(8)))
            check_served_image(server, other_generator, 1, 1)
        moved_repository.rename(repository_copy)
        wait_until_served(server, roll_back_export(repository_copy, "meanflow"))
        assert "Traceback" not in server.log_path.read_text()


def make_small_disk_command(directory, megabytes):
    """Returns a `meanflow` command that runs with a private tmpfs mounted at `directory`."""
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, directory]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return [*command, *MEANFLOW_COMMAND]


def test_update_is_retried_when_disk_space_is_freed(
    repository_copy, generator, other_generator, tmp_path
):
    (temp_directory := tmp_path / "tmp").mkdir()
    environment = {"TMPDIR": str(temp_directory)}
    message = get_serve_error(
        repository_copy,
        command=make_small_disk_command(temp_directory, 1),
        env=os.environ | environment,
    )
    assert f"The disk that holds {temp_directory}" in message and "TMPDIR" in message

    with run_server(
        repository_copy,
        command=make_small_disk_command(temp_directory, 64),
        environment=environment,
    ) as server:
        filler_file = Path(f"/proc/{server.process.pid}/root{temp_directory}/ballast")
        with pytest.raises(OSError, match="No space"):
            filler_file.write_bytes(bytes(64 * 2**20))
        new_export = roll_back_export(repository_copy, "meanflow")
        wait_until_logged(
            server, f"is postponed until space is free. The disk that holds {temp_directory}"
        )
        check_served_image(server, other_generator, 1, 1)
        filler_file.unlink()
        wait_until_served(server, new_export)
        check_served_image(server, generator, 1, 1)
        assert "Restarting" not in server.log_path.read_text(), server.log_path.read_text()


def test_export_to_full_disk_reports_directory(tmp_path):
    options = ["--engine", "onnx", "--repository", tmp_path / "repository"]
    demo = Path(meanflow_serve.__file__).with_name("demo") / "fashion-mnist.pt"
    result = run_meanflow("export", demo, *options, command=make_small_disk_command(tmp_path, 1))
    assert f"The disk that holds {tmp_path / 'repository'} is full" in get_error_message(result)


def test_host_suspend_does_not_trigger_restart(repository, generator, engine_control):
    with engine_control.run_server(repository) as server, ThreadPoolExecutor(1) as executor:
        process_tree = server.get_process_tree()
        for processes, is_busy in (
            (process_tree, False),
            (process_tree[::-1], False),
            (process_tree, True),
        ):
            with engine_control.block_engine() if is_busy else nullcontext():
                if is_busy:  # the watchdog must be waiting for a response when suspended
                    executor.submit(httpx.get, f"{server.url}/generate?class_id=1", timeout=60)
                    time.sleep(3)
                for process in processes:
                    process.suspend()
                time.sleep(6)
                for process in processes:
                    process.resume()
                    time.sleep(0.1)
            time.sleep(2)
            check_served_image(server, generator, 1, 1)
        assert (
            get_running_processes(process_tree) == process_tree
            and "Restarting" not in server.log_path.read_text()
        )


def test_sighup_is_ignored_under_nohup(repository, generator):
    with run_server(repository, command=["nohup", *MEANFLOW_COMMAND]) as server:
        process_tree = server.get_process_tree()
        server.process.send_signal(signal.SIGHUP)
        time.sleep(1)
        check_served_image(server, generator, 1, 1)
        assert get_running_processes(process_tree) == process_tree


def test_serve_supports_non_ascii_paths_and_removes_temporary_files(
    repository_copy, other_generator, tmp_path
):
    """The virtual environment, source, repository and a very long TMPDIR are all under HOME."""
    home = tmp_path / "josé's home"
    (temp_directory := home / ("temporary files " * 8).strip()).mkdir(parents=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"], check=True)
    shutil.copytree(Path(meanflow_serve.__file__).parent, home / "src" / "meanflow_serve")
    (home / "packages").symlink_to(Path(psutil.__file__).parents[1])
    packages = Path(sysconfig.get_path("purelib", vars={"base": home / "venv"}))
    (packages / "home.pth").write_text(f"{home / 'src'}\n{home / 'packages'}\n", "utf-8")
    command = [home / "venv" / "bin" / "python", *MEANFLOW_COMMAND[1:]]
    environment = {"TMPDIR": str(temp_directory), "HOME": str(home)}
    with run_server(
        repository_copy.rename(home / "modèles"), command=command, environment=environment
    ) as server:
        check_served_image(server, other_generator, "café", 1)
        link_directory = Path(server.find_triton_process("tritonserver").cwd())
    assert not link_directory.exists()
    assert [path for path in temp_directory.iterdir() if "torchinductor" not in path.name] == []
