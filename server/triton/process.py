"""Starts, monitors and stops one tritonserver process."""

import asyncio
import logging
import re
import subprocess
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress

import psutil

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.server.triton.cleanup import kill_triton
from meanflow_serve.server.triton.directories import SOCKET_PORT, TritonDirectories
from meanflow_serve.server.triton.environment import prepare_environment
from meanflow_serve.server.triton.installation import TritonInstallation

log = logging.getLogger(__name__)

EXIT_TIMEOUT_SECONDS = 1  # covers only in-flight responses, since the queues are drained first
NO_GPU_LOG_MESSAGE = "unable to create stream"  # harmless; logged per ensemble on a CPU-only host
LOAD_ERROR_PATTERN = "error while|failed to l|Poll failed"  # log lines that explain a failed start
CONFIG_REJECTED_PATTERN = "Poll failed|Invalid argument: "


def _build_command(installation: TritonInstallation, directories: TritonDirectories) -> list[str]:
    return [
        str(installation.binary),
        f"--model-repository={directories.storage_link / 'models'}",
        f"--backend-directory={directories.storage_link / 'backends'}",
        # The prefix identifies this server's shared memory, for cleanup if Triton is killed.
        f"--backend-config=python,shm-region-prefix-name={directories.link_directory.name}_",
        # Loading a model executes code. In poll mode, Triton rejects all load requests.
        "--model-control-mode=poll",
        "--repository-poll-secs=1",
        "--strict-readiness=false",  # a failed update leaves the other models ready
        "--disable-auto-complete-config",
        # No TCP port: clients connect through the gRPC proxy or gateway, which authenticate them.
        f"--grpc-address={directories.socket_address.removesuffix(f':{SOCKET_PORT}')}",
        f"--grpc-port={SOCKET_PORT}",
        "--grpc-http2-max-ping-strikes=0",  # Connection sends keepalive pings during a request
        "--allow-http=false",
        "--allow-metrics=false",
        f"--exit-timeout-secs={EXIT_TIMEOUT_SECONDS}",
        f"--log-info={log.isEnabledFor(logging.DEBUG)}",
    ]


def _parse_log_message(line: str) -> str:
    """Returns the first line of the message in a Triton log entry."""
    return line.partition("\\n")[0].split('] "', 1)[-1].rstrip('"')


class TritonProcess:
    """A running Triton. Its output is logged at DEBUG until `is_serving`, and then at WARNING."""

    def __init__(self, installation: TritonInstallation, directories: TritonDirectories) -> None:
        self.directories, self.is_serving = directories, False
        self.log_lines: deque[str] = deque(maxlen=200)
        self.process = subprocess.Popen(
            _build_command(installation, directories),
            env=prepare_environment(installation, directories),
            cwd=directories.link_directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            # Ctrl-C must reach only the gateway, so that in-flight requests can finish.
            start_new_session=True,
        )
        self.log_reader = threading.Thread(target=self._read_log, daemon=True)
        self.log_reader.start()

    def _read_log(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in filter(None, map(str.strip, lines)):
                self.log_lines.append(line)
                is_warning = self.is_serving and NO_GPU_LOG_MESSAGE not in line
                log.log(logging.WARNING if is_warning else logging.DEBUG, "triton: %s", line)

    def find_workers(self, stage_name: str) -> list[psutil.Process]:
        """Returns the Python backend processes of a stage. A native backend has none."""
        workers = []
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.NoSuchProcess):
                    if any(stage_name in argument for argument in child.cmdline()):
                        workers.append(child)
        return workers

    def get_stage_pids(self, stage_names: Collection[str], uses_native_backend: bool) -> list[int]:
        """Returns the PIDs of the processes that run `stage_names`.

        That is Triton's PID for a native backend, and during GPU initialization at startup.
        """
        workers = [worker.pid for stage in stage_names for worker in self.find_workers(stage)]
        return (
            [self.process.pid]
            if uses_native_backend or not (workers or self.is_serving)
            else workers
        )

    def check_configs_accepted(self, names: Collection[str]) -> None:
        """Raises if Triton rejected the config of any of `names`, which only its log reports."""
        for line in list(self.log_lines):
            if re.search(CONFIG_REJECTED_PATTERN, line) and any(name in line for name in names):
                raise MeanFlowError(f"Triton cannot load the model: {_parse_log_message(line)}")

    def check_alive(self) -> None:
        """Raises if Triton has exited. For a failed start, the error quotes the cause."""
        if (status := self.process.poll()) is None:
            return
        message = f"Triton stopped with status {status}."
        if not self.is_serving:
            self.log_reader.join(1)
        if not self.is_serving and self.log_lines:
            causes = (line for line in list(self.log_lines) if re.search(LOAD_ERROR_PATTERN, line))
            cause = _parse_log_message(next(causes, self.log_lines[-1]))
            message += f" {cause}\nRun with --verbose for the full log."
        raise MeanFlowError(message)

    async def stop(self) -> None:
        self.is_serving = False
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.process.wait, EXIT_TIMEOUT_SECONDS)

    def kill(self) -> None:
        self.is_serving = False
        self.process.kill()
        kill_triton(self.directories.link_directory)
        self.process.wait()
