"""Caches the training images as pixels or latents, and loads batches from the cache.

Rows are keyed by the hash of their source pixels, so interrupted preprocessing resumes, and only
new or modified images are encoded. Completed files are immutable.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.data.dataset import DatasetSummary, ImageDataset
from meanflow_serve.errors import MeanFlowError, translate_disk_full_errors
from meanflow_serve.model.decoder import get_downsampling_factor, get_latent_statistics
from meanflow_serve.protocol.spec import Latents
from meanflow_serve.system.files import write_file
from meanflow_serve.training.cache_shards import (
    KEY_BYTES,
    AppendRows,
    RowKeys,
    ShardedRows,
    ShardStore,
    hash_content,
)

CACHE_VERSION = 2  # hashed into the directory name, so each version has a separate cache
DIGEST_BYTES = 32
GPU_BATCH_PIXELS = 32 * 256 * 256  # approximate pixel count of a VAE encoder batch on a GPU
DISK_FULL_HINT = "The images cached so far are kept. Free disk space, or choose another --cache."


@dataclass(frozen=True)
class CacheManifest:
    """Describes a filled cache, so that any rank can read it without opening the image files."""

    directory: str
    shard_names: list[str]
    index_file: str  # contains an int64 triple (shard index, row, label) per image
    row_shape: tuple[int, ...]
    dtype: str
    digest: str
    summary: DatasetSummary

    def open_rows(self) -> tuple[ShardedRows, NDArray[np.int64]]:
        """Returns the memory-mapped rows [N, views, C, H, W] and their labels [N]."""
        index = np.fromfile(Path(self.directory, self.index_file), np.int64).reshape(-1, 3)
        paths = [Path(self.directory, f"{name}.rows") for name in self.shard_names]
        return ShardedRows(paths, index[:, :2], self.row_shape, self.dtype), index[:, 2]


class ImageCache:
    """Caches pixels, or latents if `vae` is set. With `flip`, each row has a second, flipped view.

    A file lock serializes the runs and hosts that share both the cache directory and the dataset.
    """

    def __init__(
        self, dataset: ImageDataset, model_config: ModelConfig, vae: Any, flip: bool, root: Path
    ) -> None:
        self.dataset, self.vae, self.flip = dataset, vae, flip
        channels, size = model_config.architecture.channels, model_config.architecture.side
        # A latent row stores the posterior's mean and std, which are resampled for each batch.
        self.row_shape = (1 + flip, 2 * channels if vae else channels, size, size)
        self.dtype = np.dtype(np.float32 if vae else np.uint8)
        if vae:
            channels, size = vae.config.in_channels, size * get_downsampling_factor(vae)
        self.image_size, self.channels = (size, size), channels
        config_hash = hashlib.sha256(ascii((CACHE_VERSION, self.row_shape, size)).encode())
        if vae:  # private config keys only record where the VAE was loaded from
            config_hash.update(
                ascii(sorted(item for item in vae.config.items() if item[0][0] != "_")).encode()
            )
            for tensor in vae.state_dict().values():
                config_hash.update(tensor.cpu().contiguous().numpy().data)
        self.directory = root / config_hash.hexdigest()[:16]
        dataset_root = os.path.commonpath([path.absolute() for path in dataset.files])
        self._writer_id = hash_content(os.fsencode(dataset_root))
        self.shards = ShardStore(
            self.directory, math.prod(self.row_shape) * self.dtype.itemsize, self._writer_id
        )
        # The .survey file caches the result of `hash_images` until an image file changes.
        self._hashes_path = self.directory / f"{dataset.hash_file_metadata()}.survey"

    def hash_images(self, store: bool = False) -> tuple[str, RowKeys]:
        """Returns a digest of all labels and pixels, and the row key of each image.

        If any file has changed, decodes every image, so a corrupt one fails before encoding starts.
        Writes only if `store` is set and there is no VAE: pixels are then cached in the same pass.
        """
        if not store or self.vae:
            return self._load_hashes() or self._compute_hashes()
        with self._lock_cache():
            if hashes := self._load_hashes():
                return hashes
            with self.shards.open_writer() as append_rows:
                digest, keys = self._compute_hashes(append_rows)
            self._save_hashes(digest, keys)
            return digest, keys

    def fill(self, digest: str, keys: RowKeys) -> CacheManifest:
        """Encodes the missing rows and writes the index, given the result of `hash_images`."""
        with self._lock_cache():
            self._save_hashes(digest, keys)
            self.shards.commit_pending_rows()
            shard_names = self.shards.select_shards(keys)
            locations = self.shards.locate_rows(keys, shard_names)
            if (missing := np.flatnonzero(locations[:, 0] < 0)).size:
                unique_indices = np.sort(missing[np.unique(keys[missing], return_index=True)[1]])
                self._add_rows(unique_indices.tolist(), keys)
                shard_names.append(hash_content(keys[unique_indices].tobytes()))
                locations = self.shards.locate_rows(keys, shard_names)
            index = np.column_stack([locations, self.dataset.labels]).astype(np.int64).tobytes()
            _write_if_changed(index_path := self.directory / f"{hash_content(index)}.index", index)
        return CacheManifest(
            str(self.directory.absolute()),
            shard_names,
            index_path.name,
            self.row_shape,
            self.dtype.name,
            digest,
            self.dataset.summary,
        )

    @contextmanager
    def _lock_cache(self) -> Iterator[None]:
        with translate_disk_full_errors(self.directory.parent, DISK_FULL_HINT):
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / f"{self._writer_id}.lock"):
                yield

    def _load_hashes(self) -> tuple[str, RowKeys] | None:
        content = self._hashes_path.read_bytes() if self._hashes_path.exists() else b""
        if len(content) != DIGEST_BYTES + KEY_BYTES * len(self.dataset.labels):
            return None
        return content[:DIGEST_BYTES].hex(), np.frombuffer(content[DIGEST_BYTES:], np.uint64)

    def _save_hashes(self, digest: str, keys: RowKeys) -> None:
        _write_if_changed(self._hashes_path, bytes.fromhex(digest) + keys.tobytes())

    def _compute_hashes(self, append_rows: AppendRows | None = None) -> tuple[str, RowKeys]:
        """Hashes every image. If `append_rows` is set, passes it the rows that are not cached."""
        labels = self.dataset.labels
        digest, keys = hashlib.sha256(labels.tobytes()), np.zeros(len(labels), np.uint64)
        stored_keys = self.shards.read_stored_keys() if append_rows else set()
        for indices, pixels in self._decode_batches(range(len(labels)), 64, "Reading images"):
            digest.update(pixels.tobytes())
            keys[indices] = batch_keys = list(map(_hash_pixels, pixels))
            new_rows = {key: i for i, key in enumerate(batch_keys) if key not in stored_keys}
            if append_rows and new_rows:
                append_rows(list(new_rows), self._encode_rows(pixels[list(new_rows.values())]))
                stored_keys.update(new_rows)
        return digest.hexdigest(), keys

    def _add_rows(self, missing_indices: Sequence[int], keys: RowKeys) -> None:
        batch_size = 256
        if self.vae:
            gpu_batch_size = math.ceil(GPU_BATCH_PIXELS / math.prod(self.image_size))
            batch_size = 1 if self.vae.device.type == "cpu" else gpu_batch_size
        with self.shards.open_writer() as append_rows:
            for indices, pixels in self._decode_batches(
                missing_indices, batch_size, "Encoding" if self.vae else "Storing"
            ):
                if (batch_keys := list(map(_hash_pixels, pixels))) != keys[indices].tolist():
                    raise MeanFlowError(
                        "The dataset changed while it was being read. Run the command again."
                    )
                append_rows(batch_keys, self._encode_rows(pixels))

    def _decode_batches(
        self, indices: Sequence[int], batch_size: int, description: str
    ) -> Iterator[tuple[list[int], NDArray[np.uint8]]]:
        """Yields (image indices, pixels) in batches, and shows a progress bar."""
        remaining_indices = iter(indices)
        with tqdm(desc=description, total=len(indices), leave=False, disable=None) as progress:
            for pixels in self.dataset.iter_batches(
                indices, batch_size, self.image_size, self.channels
            ):
                yield list(islice(remaining_indices, len(pixels))), pixels
                progress.update(len(pixels))

    def _encode_rows(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        views = [pixels, pixels[..., ::-1].copy()] if self.flip else [pixels]
        return np.stack(list(map(self._encode_latents, views)) if self.vae else views, axis=1)

    def _encode_latents(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        x = normalize_pixels(torch.tensor(pixels, device=self.vae.device))
        posterior = self.vae.encode(x).latent_dist
        return torch.cat([posterior.mean, posterior.std], dim=1).cpu().numpy()


def _hash_pixels(pixels: NDArray[np.uint8]) -> int:
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:KEY_BYTES])


def _write_if_changed(path: Path, content: bytes) -> None:
    """Writes `content` unless `path` already has it, so a filled cache needs no free space."""
    if not (path.exists() and path.read_bytes() == content):
        write_file(path, content)


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Maps pixel values from [0, 255] to [-1, 1]."""
    return pixels / 127.5 - 1


@lru_cache(maxsize=2)
def _get_epoch_permutation(image_count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(image_count)


@dataclass(frozen=True)
class BatchLoader:
    """Loads shuffled training batches from the cached rows."""

    rows: ShardedRows
    labels: NDArray[np.int64]
    latents: Latents | None

    def load_batch(
        self, step: int, batch_size: int, seed: int, rng: torch.Generator, batch_slice: slice
    ) -> tuple[Tensor, Tensor]:
        """Returns x and the class IDs for `batch_slice` of the global batch at `step`.

        Reads only that slice, but draws random numbers for the global batch, so that the result
        is independent of the world size.
        """
        image_count, view_count = self.rows.shape[:2]
        sample_numbers = range(step * batch_size, (step + 1) * batch_size)[batch_slice]
        positions = (divmod(number, image_count) for number in sample_numbers)
        indices = [_get_epoch_permutation(image_count, seed, epoch)[i] for epoch, i in positions]
        views = (
            torch.randint(2, (batch_size,), generator=rng).numpy()[batch_slice]
            if view_count == 2
            else 0
        )
        values = torch.from_numpy(self.rows[indices, views])
        labels = torch.from_numpy(self.labels[indices])
        if self.latents is None:
            return normalize_pixels(values), labels
        mean, std = values.chunk(2, dim=1)
        latent = mean + std * torch.randn((batch_size, *mean.shape[1:]), generator=rng)[batch_slice]
        channel_mean, channel_std = get_latent_statistics(self.latents, latent.shape[1])
        return (latent - channel_mean) / channel_std * self.latents.scale, labels
