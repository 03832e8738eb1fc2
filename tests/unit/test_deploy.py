"""Checks the deployment files with their official validators. No container image is built."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
import yaml

from helpers import ROOT, run_meanflow
from meanflow_serve.cli import app

DEPLOY = ROOT / "deploy"


def check_cli_arguments(arguments):
    typer.main.get_command(app).commands[arguments[0]].make_context(arguments[0], arguments[1:])


@pytest.mark.parametrize("name", ["triton.yaml", "gateway.yaml"])
def test_kubernetes_manifests_are_valid(name):
    path = DEPLOY / "kubernetes" / name
    validator = Path(sys.executable).with_name("kubernetes-validate")
    result = run_meanflow("--strict", path, command=[validator])
    assert result.returncode == 0 and result.stdout.count("passed") == 2, result.stdout
    pod = next(yaml.safe_load_all(path.read_text()))["spec"]["template"]["spec"]
    check_cli_arguments(pod["containers"][0]["args"])


def test_autoscaler_manifests_are_valid():
    validator = Path(sys.executable).with_name("kubernetes-validate")
    result = run_meanflow(
        "--strict", DEPLOY / "kubernetes" / "autoscaler.yaml", command=[validator]
    )
    assert result.returncode == 0 and result.stdout.count("passed") == 2, result.stdout


def test_alert_rules_pass_promtool_tests():
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    result = run_meanflow(
        "test", "rules", Path(__file__).with_name("alerts.yaml"), command=["promtool"]
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_rolling_update_requires_no_spare_gpu():
    spec = next(yaml.safe_load_all((DEPLOY / "kubernetes" / "triton.yaml").read_text()))["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    probe = spec["template"]["spec"]["containers"][0]["startupProbe"]
    assert spec["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]


@pytest.mark.slow
@pytest.mark.parametrize("names", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_files_are_valid_and_require_api_key(names):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = ["docker-compose", *(f"--file={DEPLOY / name}" for name in names), "config"]
    assert "choose a key" in run_meanflow(command=command).stderr
    result = run_meanflow(
        command=command, env=os.environ | {"MEANFLOW_API_KEY": "k", "MODEL": "/m"}
    )
    assert result.returncode == 0, result.stderr
    for service in yaml.safe_load(result.stdout)["services"].values():
        arguments = service["command"]
        check_cli_arguments(shlex.split(arguments) if isinstance(arguments, str) else arguments)
