import os
import shutil

import numpy as np
import pytest
from PIL import Image

from helpers import PIXEL_MODEL_CONFIG, read_files
from meanflow_serve import MeanFlowError
from meanflow_serve.data.dataset import ImageDataset, load_dataset
from meanflow_serve.system.row_file import RowFile
from meanflow_serve.training import cache_shards
from meanflow_serve.training.image_cache import ImageCache


def get_row_colors(rows):
    return rows[range(rows.shape[0]), 0][:, :, -1, -1].tolist()


@pytest.fixture
def fill_cache(dataset_directory, tmp_path):
    """A function that fills the cache, verifies its rows against the images, and returns them."""

    def fill(source=dataset_directory, store=True):
        dataset = load_dataset(source)
        cache = ImageCache(dataset, PIXEL_MODEL_CONFIG, None, False, tmp_path / "cache")
        rows, labels = cache.fill(*cache.hash_images(store)).open_rows()
        assert get_row_colors(rows) == [
            np.asarray(Image.open(p))[0, 0].tolist() for p in dataset.files
        ]
        assert labels.tolist() == dataset.labels.tolist()
        return rows

    return fill


@pytest.fixture
def encoded_images(monkeypatch):
    """A list of the images that have been encoded into rows."""
    images, encode_rows = [], ImageCache._encode_rows

    def record_images(self, pixels):
        images.extend(pixels)
        return encode_rows(self, pixels)

    monkeypatch.setattr(ImageCache, "_encode_rows", record_images)
    return images


def test_images_are_decoded_once_across_restarts(fill_cache, monkeypatch):
    decoded_indices, iter_batches = [], ImageDataset.iter_batches

    def record_indices(self, rows, *rest):
        decoded_indices.extend(rows)
        return iter_batches(self, rows, *rest)

    monkeypatch.setattr(ImageDataset, "iter_batches", record_indices)
    for _ in range(2):
        fill_cache()
        assert decoded_indices == list(range(6))


@pytest.mark.parametrize("store", [True, False])
def test_second_run_does_not_modify_existing_shards(
    fill_cache, dataset_directory, tmp_path, encoded_images, store
):
    first_rows = fill_cache()
    original_colors, original_files = get_row_colors(first_rows), read_files(tmp_path / "cache")
    for name in ("00.png", "01.png", "1.png"):
        color = "green" if name == "1.png" else "black"
        Image.new("RGB", (8, 8), color).save(dataset_directory / "blue" / name)
    (dataset_directory / "red" / "0.png").unlink()
    encoded_images.clear()
    fill_cache(store=store)
    assert get_row_colors(first_rows) == original_colors
    assert original_files.items() <= read_files(tmp_path / "cache").items()
    assert len(encoded_images) == 2  # the two black images share a row


def test_moved_and_relabeled_dataset_reuses_cached_rows(
    fill_cache, dataset_directory, tmp_path, encoded_images
):
    fill_cache()
    moved_directory = shutil.copytree(dataset_directory, tmp_path / "moved")
    (moved_directory / "blue").rename(moved_directory / "sky")
    fill_cache(moved_directory)
    assert len(encoded_images) == 6


@pytest.mark.parametrize("suffix", ["rows", "keys", "index", "survey"])
@pytest.mark.parametrize("corrupt_file", [os.unlink, lambda path: os.truncate(path, 21)])
def test_truncated_or_deleted_cache_file_is_rebuilt(fill_cache, tmp_path, suffix, corrupt_file):
    fill_cache()
    (path,) = tmp_path.glob(f"cache/*/*.{suffix}")
    content = path.read_bytes()
    corrupt_file(path)
    fill_cache()
    assert path.read_bytes() == content


def test_partially_written_rows_are_discarded(fill_cache, monkeypatch):
    def write_zeros_and_interrupt(self, runs, write=RowFile.write_rows):
        write(self, [(row, values * 0) for row, values in runs])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowFile, "write_rows", write_zeros_and_interrupt)
        fill_cache()
    fill_cache()


def test_image_modified_between_hashing_and_encoding_is_rejected(dataset_directory, tmp_path):
    cache = ImageCache(
        load_dataset(dataset_directory), PIXEL_MODEL_CONFIG, None, False, tmp_path / "cache"
    )
    hashes = cache.hash_images()
    Image.new("RGB", (8, 8), "green").save(dataset_directory / "red" / "0.png")
    with pytest.raises(MeanFlowError, match="changed while it was being read"):
        cache.fill(*hashes)


def test_incremental_additions_keep_shard_count_bounded(fill_cache, dataset_directory, monkeypatch):
    monkeypatch.setattr(cache_shards, "MAX_SHARDS", 2)
    for level in range(6):
        Image.new("RGB", (8, 8), (level, 0, 0)).save(dataset_directory / "red" / f"new{level}.png")
        assert len(fill_cache()._shards) <= 3
