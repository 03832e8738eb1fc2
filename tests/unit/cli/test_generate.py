import numpy as np
import pytest
from PIL import Image

from helpers import ROOT
from meanflow_serve import MeanFlowError
from meanflow_serve.cli import app
from meanflow_serve.protocol.fidelity import compute_min_psnr


@pytest.fixture
def run_generate(pixel_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: app(
        ["generate", str(pixel_checkpoint), *arguments], standalone_mode=False
    )


def test_grid_has_row_per_class_and_column_per_seed(run_generate, generator, pixel_checkpoint):
    run_generate("--classes", "café,0", "--seeds", "4-5, 9")
    with Image.open("grid.png") as file:
        images = np.asarray(file).reshape(2, 16, 3, 16, 3).swapaxes(1, 2).reshape(6, 16, 16, 3)
        metadata = [file.text[key] for key in ("model", "class", "class_id", "seed")]
    assert compute_min_psnr(images, generator.images([5, 5, 5, 0, 0, 0], [4, 5, 9] * 2)) > 60
    assert metadata == [str(pixel_checkpoint), "café; cat", "5,0", "4,5,9"]


def test_grid_supports_tiff(run_generate, generator):
    for seed in ("1", "2"):  # the second run overwrites the first run's file
        run_generate("--classes", "0", "--seeds", seed, "--out", "grid.tiff")
    with Image.open("grid.tiff", formats=["TIFF"]) as file:
        assert compute_min_psnr(np.asarray(file)[None], generator.images([0], [2])) > 60


def test_generate_rejects_model_repository():
    with pytest.raises(MeanFlowError, match="is a model repository"):
        app(["generate", str(ROOT / "tests/released/files/repository")], standalone_mode=False)


def test_directory_output_has_file_per_class_and_seed(run_generate, generator, tmp_path):
    for steps in ("2", "1"):  # the second run overwrites the first run's files
        run_generate("--classes", "2", "--seeds", "7-8", "--out", "new/images", "--steps", steps)
    paths = sorted((tmp_path / "new" / "images").iterdir())
    assert [path.name for path in paths] == ["class2_seed7.png", "class2_seed8.png"]
    with Image.open(paths[1]) as file:
        assert compute_min_psnr(np.asarray(file)[None], generator.images([2], [8])) > 60
        assert (file.text["class"], file.text["seed"]) == (generator.class_names[2], "8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "6-4"], "descending range"),
        (["--seeds", "-1"], "numbers and ranges"),
        (["--seeds", "4294967296"], "from 0 to 4294967295"),
        (["--seeds", "0-4000000000"], "1 to 100000 seeds"),
        (["--seeds", "0-99999", "--out", "large.png"], "Pass a directory"),
        (["--classes", "dog", "--out", "a.png"], "unknown"),
        (["--out", "grid.jpg"], r"must be a \.png or \.tiff file or a directory"),
        (["--out", "grid.bmp"], r"must be a \.png or \.tiff file or a directory"),
        ([], "not written by `meanflow generate`"),
    ],
)
def test_invalid_arguments_are_rejected_without_output(run_generate, tmp_path, arguments, message):
    Image.new("L", (1, 1)).save(tmp_path / "grid.png")
    with pytest.raises(MeanFlowError, match=message):
        run_generate(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["grid.png"]
    assert Image.open(tmp_path / "grid.png").size == (1, 1)
