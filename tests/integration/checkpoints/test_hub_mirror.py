import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from helpers import run_meanflow

CONFIG = b'{"latent_channels": 4}'


class FakeHubHandler(BaseHTTPRequestHandler):
    """A fake Hugging Face Hub that serves the same file at every path."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(CONFIG)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)


@pytest.fixture
def mirror_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "program",
    [
        "from meanflow_serve.checkpoints.hub import fetch_checkpoint; "
        "print(fetch_checkpoint('hf://a/b/c').read_text())",
        "from meanflow_serve.model.decoder import read_vae_config; print(read_vae_config('a/b'))",
    ],
    ids=["checkpoint", "vae"],
)
def test_download_accepts_very_large_hub_timeouts(mirror_url, tmp_path, program):
    environment = {
        "HF_ENDPOINT": mirror_url,
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
    }
    result = run_meanflow(program, command=(sys.executable, "-c"), env=os.environ | environment)
    assert "latent_channels" in result.stdout, result.stderr
