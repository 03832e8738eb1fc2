"""Export and rollback over a corrupt configuration, and recovery from a stalled validation run."""

import shutil
import time
from functools import partial

import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.export import validation_run
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.publish import open_workspace, roll_back_export
from meanflow_serve.repository import CONFIG_FILE, PREVIOUS_CONFIG_FILE, ExportedModel, find_models
from meanflow_serve.system import deadlines, processes

OPTIONS = ExportOptions(engine="onnx", device="cpu", max_batch=2)


@pytest.fixture
def repository_copy(two_export_repository, tmp_path):
    return shutil.copytree(two_export_repository, tmp_path / "repository")


def test_truncated_config_is_detected_and_rolled_back(repository_copy):
    config = repository_copy / "meanflow" / CONFIG_FILE
    previous = ExportedModel.from_directory(repository_copy / "meanflow", PREVIOUS_CONFIG_FILE)
    content = config.read_bytes().rstrip()
    for length in {*range(120), *range(0, len(content), 17), content.index(b"ensemble_scheduling")}:
        config.write_bytes(content[:length])
        with pytest.raises(MeanFlowError, match="Export the model again"):
            find_models(repository_copy)
        assert roll_back_export(repository_copy, "meanflow") == previous
        assert find_models(repository_copy) == [previous]
    config.unlink()
    assert roll_back_export(repository_copy, "meanflow") == previous


@pytest.mark.parametrize(
    ("length", "files"), [(0, [CONFIG_FILE]), (500, [CONFIG_FILE, PREVIOUS_CONFIG_FILE])]
)
def test_export_repairs_truncated_config(
    repository_copy, generator, few_validation_samples, length, files
):
    previous = ExportedModel.from_directory(repository_copy / "meanflow", PREVIOUS_CONFIG_FILE)
    for path in (repository_copy / "meanflow" / name for name in files):
        path.write_bytes(path.read_bytes()[:length])
    assert [export(generator, repository_copy, OPTIONS)] == find_models(repository_copy)
    if PREVIOUS_CONFIG_FILE not in files:
        assert roll_back_export(repository_copy, "meanflow") == previous


@pytest.mark.parametrize("content", ["torn {", 'backend: "python"'])
def test_workspace_rejects_unrelated_model(tmp_path, content):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / CONFIG_FILE).write_text(content)
    with (
        pytest.raises(MeanFlowError, match="not a MeanFlow export"),
        open_workspace(tmp_path, "other"),
    ):
        pass


def test_stalled_validation_falls_back_to_next_engine(
    generator, tmp_path, monkeypatch, few_validation_samples
):
    stalled_engines = []

    def stall_first_call(function, description):
        if stalled_engines:
            return function()
        stalled_engines.append(function.__self__.candidate.engine)
        return processes.call_in_child(partial(time.sleep, 600), description)

    monkeypatch.setattr(deadlines, "STALL_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(validation_run, "call_in_child", stall_first_call)
    export(generator, tmp_path, ExportOptions(device="cpu", precision="fp32", max_batch=2))
    assert find_models(tmp_path)[0].manifest.info.engine not in stalled_engines
