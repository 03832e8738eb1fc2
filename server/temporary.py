"""A server that lives for one command. Separate from launch.py to avoid importing the gateway."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.server.settings import open_listener
from meanflow_serve.system.processes import set_parent_death_signal

LOOPBACK_HOST = "127.0.0.1"


@contextmanager
def run_temporary_server(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Runs `meanflow serve --no-gateway` in a subprocess. Yields its gRPC address and API key."""
    with open_listener(LOOPBACK_HOST, 0, "--server") as listener:
        port = listener.getsockname()[1]
    api_key = secrets.token_hex(16)
    command = [sys.executable, "-P", "-m", "meanflow_serve", "serve", *arguments, "--no-gateway"]
    with subprocess.Popen(
        [*command, "--host", LOOPBACK_HOST, "--grpc-port", str(port)],
        env=os.environ | {"MEANFLOW_API_KEY": api_key},
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=set_parent_death_signal,
    ) as process:
        try:
            assert process.stdout is not None
            if not any(line.startswith(b"Ready:") for line in process.stdout):
                if (exit_code := process.wait()) > 0:
                    sys.exit(exit_code)  # the subprocess has already printed its error
                raise MeanFlowError("The server was terminated during startup.")
            yield f"{LOOPBACK_HOST}:{port}", api_key
        finally:
            process.terminate()
