import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import meanflow_serve
from helpers import PIXEL_MODEL_CONFIG, load_exported_engine, read_files
from meanflow_serve import MeanFlowError
from meanflow_serve.engines import open_vino
from meanflow_serve.export import validation_run
from meanflow_serve.export.cache import get_cached_export
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.trace import write_program
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.repository import find_models
from meanflow_serve.system.devices import get_cpu_precisions, has_bfloat16

ONNX_OPTIONS = ExportOptions(engine="onnx", device="cpu", max_batch=8)


@pytest.mark.parametrize(
    ("engine", "precision", "min_psnr"),
    [
        ("onnx", "fp32", 60),
        ("openvino", "fp32", 60),
        ("openvino", "auto", 40),
        ("torch", "fp32", 60),
        pytest.param("llvm", "fp32", 60, marks=pytest.mark.avx2),
        pytest.param("llvm", "int16", 55, marks=pytest.mark.avx2),
    ],
)
def test_engines_match_pytorch_at_any_batch_size(
    latent_checkpoint, tmp_path, few_validation_samples, engine, precision, min_psnr
):
    generator = meanflow_serve.load(latent_checkpoint)
    model = export(generator, tmp_path, ExportOptions("m", engine, precision, "cpu", max_batch=5))
    if precision == "auto":
        assert model.manifest.info.precision == ("bf16" if has_bfloat16("cpu") else "fp32")
    assert model.manifest.info.images_per_second > 0
    run_engine = load_exported_engine(model)
    for batch_size in (1, 2, 3, 5):
        classes, seeds = [6 - i for i in range(batch_size)], range(batch_size, 2 * batch_size)
        pixels, finite = run_engine(classes, seeds)
        assert finite.all()
        assert compute_min_psnr(pixels, generator.images(classes, seeds)) > min_psnr


def test_onnx_graph_has_no_conditioning_layers_or_paths(repository):
    path = find_models(repository)[0].engine_directory / "1" / "model.onnx"
    graph = onnx.load(path, load_external_data=False).graph
    assert not {"Sin", "Cos"} & {node.op_type for node in graph.node}
    assert not [
        t.name for t in graph.initializer if "modulation" in t.name or "embedding" in t.name
    ]
    assert b"meanflow_serve/" not in path.read_bytes()


def test_unseen_seeds_meet_default_min_psnr(demo_generator, cache_directory):
    run_engine = load_exported_engine(get_cached_export(demo_generator, ExportOptions())[0])
    seeds = np.random.default_rng(0).integers(2**31, size=6400)
    pixels = np.concatenate([run_engine(s % 10, s)[0] for s in np.split(seeds, 25)])
    assert compute_min_psnr(pixels, demo_generator.images(seeds % 10, seeds)) >= 40


@pytest.fixture
def imprecise_openvino(monkeypatch, in_process_validation):
    """Zeroes the four lowest bits of OpenVINO's pixels."""
    open_engine = validation_run.open_engine

    def open_masked_engine(name, *args):
        engine = open_engine(name, *args)
        mask = 0xF0 if name == "openvino" else 0xFF
        return lambda *inputs: ((out := engine(*inputs))[0] & mask, out[1])

    monkeypatch.setattr(validation_run, "open_engine", open_masked_engine)


def test_auto_logs_rejected_engine(generator, tmp_path, imprecise_openvino, caplog):
    model = export(generator, tmp_path, ExportOptions(device="cpu", max_batch=4))
    assert model.manifest.info.engine == ("llvm" if "int16" in get_cpu_precisions() else "onnx")
    assert "Not using openvino fp32" in caplog.text


def test_requested_precision_below_parity_requires_min_psnr(
    generator, repository, tmp_path, imprecise_openvino
):
    directory = shutil.copytree(repository, tmp_path / "repository")
    original_files = read_files(directory)
    options = ExportOptions(engine="openvino", precision="fp32", device="cpu", max_batch=4)
    with pytest.raises(MeanFlowError, match=r"below 40\. --min-psnr 2\d would allow it"):
        export(generator, directory, options)
    assert read_files(directory) == original_files

    model = export(generator, directory, replace(options, min_psnr=20))
    assert model.manifest.info.fingerprint != find_models(repository)[0].manifest.info.fingerprint


def test_failed_publish_keeps_previous_export(generator, repository, tmp_path, monkeypatch):
    directory = shutil.copytree(repository, tmp_path / "repository")
    original_files = read_files(directory)
    replace_file = type(directory).replace

    def replace_or_fail(self, target):
        if target.parent == directory / "meanflow":
            raise OSError("No space left on device")
        return replace_file(self, target)

    monkeypatch.setattr(type(directory), "replace", replace_or_fail)
    with pytest.raises(MeanFlowError, match="repository is full"):
        export(generator, directory, ONNX_OPTIONS)
    assert original_files.items() <= read_files(directory).items()


def test_export_does_not_overwrite_unrelated_model(generator, tmp_path):
    (tmp_path / "meanflow").mkdir()
    (tmp_path / "meanflow" / "config.pbtxt").write_text('backend: "python"')
    with pytest.raises(MeanFlowError, match="not a MeanFlow export"):
        export(generator, tmp_path, ONNX_OPTIONS)


def test_cache_is_keyed_on_content_and_options(generator):
    def get_export(options):
        return get_cached_export(generator, options)[0]

    first = get_export(ONNX_OPTIONS)
    assert get_export(ONNX_OPTIONS) == first
    fingerprint = first.manifest.info.fingerprint
    (first.ensemble_directory / "config.pbtxt").write_text('name: "mean')
    assert get_export(ONNX_OPTIONS).manifest.info.fingerprint == fingerprint
    assert get_export(replace(ONNX_OPTIONS, max_batch=2)).manifest.info.max_batch == 2
    generator.network.head.bias[0] += 1
    assert get_export(ONNX_OPTIONS).manifest.info.fingerprint != fingerprint


def test_write_program_stores_no_paths_and_preserves_strides(latent_checkpoint, tmp_path):
    generator = meanflow_serve.load(latent_checkpoint)
    strides = [weight.stride() for weight in generator.parameters()]
    write_program(generator, tmp_path / "model.pt2")
    assert b"site-packages" not in (tmp_path / "model.pt2").read_bytes()
    assert [weight.stride() for weight in generator.parameters()] == strides


def test_runtimes_load_no_telemetry(repository, tmp_path):
    directory = find_models(repository)[0].engine_directory / "1"
    script = f"""
import sys
from pathlib import Path
from meanflow_serve.engines import EngineSetup, open_engine
for engine in ("openvino", "onnx"):
    open_engine(engine, Path({str(directory)!r}), EngineSetup("fp32", "cpu", (3, 16, 16), (1,)))
print([name for name, module in sys.modules.items() if module and "telemetry" in name])
"""
    # Both runtimes store a telemetry ID in $HOME. OpenVINO disables telemetry if $CI is set.
    environment = {"HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.stdout == b"[]\n", result.stderr
    assert not list(tmp_path.iterdir())


def test_openvino_keeps_only_residual_adds_in_float32(repository):
    model = open_vino.ov.Core().read_model(
        find_models(repository)[0].engine_directory / "1" / "model.onnx"
    )
    open_vino._keep_residuals_in_float32(open_vino.ov.Core(), model)
    marked = [op for op in model.get_ops() if "DisablePrecisionConversion_0" in op.get_rt_info()]
    assert len(marked) == 2 * PIXEL_MODEL_CONFIG.architecture.depth
