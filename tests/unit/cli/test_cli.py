import subprocess
import sys

import meanflow_serve
from helpers import run_meanflow


def test_version_option_prints_version():
    assert run_meanflow("--version").stdout == f"meanflow {meanflow_serve.__version__}\n"


def test_cli_import_does_not_load_torch_fastapi_or_grpc():
    script = (
        "import sys, meanflow_serve.cli; print({'torch', 'fastapi', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"
