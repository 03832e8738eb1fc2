"""Feature extractors: Inception v3 and DINOv2."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.model.generator import use_ieee_float32
from meanflow_serve.system.files import ensure_cache_directory
from meanflow_serve.system.hub_timeouts import cap_hub_timeouts

INCEPTION_FILE = "weights-inception-2015-12-05-6726825d.pth"
INCEPTION_RELEASE_URL = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0"
INCEPTION_URL = f"{INCEPTION_RELEASE_URL}/{INCEPTION_FILE}"
INCEPTION_HASH = "6726825d"  # the published prefix of the file's SHA-256
DINOV2_IMAGE_SIZE = (224, 224)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class FeatureExtractor:
    """Maps RGB images [N,3,H,W] to features [N,D]."""

    network: Callable[[NDArray[np.uint8]], Tensor]
    classifier: NDArray[np.float32] | None = None  # Inception's final weight matrix, without bias

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        with use_ieee_float32():
            return self.network(pixels).cpu().numpy()


def load_extractor(name: str, weights: Path | None, device: str) -> FeatureExtractor:
    if name.startswith("dinov2"):
        return _load_dinov2(name, device)
    return _load_inception(weights, device)


def _load_inception(weights: Path | None, device: str) -> FeatureExtractor:
    if weights:
        _verify_inception_weights(weights)
    try:
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
    except (ImportError, RuntimeError) as error:  # RuntimeError: mismatched torchvision and torch
        raise MeanFlowError(
            "FID requires torch-fidelity and a torchvision that matches PyTorch "
            f"({summarize_error(error)}).\n"
            'Run `pip install ".[fid]"` in a new environment, or use --features dinov2.'
        ) from error
    weights = weights or _download_inception()
    network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], str(weights)).to(device)
    classifier = network.fc.weight.detach().cpu().numpy()
    return FeatureExtractor(
        lambda pixels: network(torch.from_numpy(pixels).to(device))[0], classifier
    )


def _verify_inception_weights(path: Path) -> None:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if not digest.startswith(INCEPTION_HASH):
        raise MeanFlowError(
            f"{path} is not the 2015 Inception checkpoint that defines FID: its SHA-256 starts "
            f"with {digest[:8]}, not {INCEPTION_HASH}.\nDownload it from {INCEPTION_URL}"
        )
    # torch-fidelity unpickles the file unsafely, and a 32-bit hash prefix can be forged.
    torch.load(path, weights_only=True)


def _download_inception() -> Path:
    path = ensure_cache_directory("extractors") / INCEPTION_FILE
    try:
        if not path.exists():
            torch.hub.download_url_to_file(INCEPTION_URL, str(path), INCEPTION_HASH)
    except (OSError, RuntimeError) as error:
        raise MeanFlowError(
            f"Cannot download Inception: {summarize_error(error)}\n"
            f"Download {INCEPTION_URL} on another host, and pass it with --weights."
        ) from error
    _verify_inception_weights(path)
    return path


def _load_dinov2(name: str, device: str) -> FeatureExtractor:
    """Loads DINOv2. The features are its class token after a bicubic resize to 224x224."""
    if find_spec("transformers") is None:
        raise MeanFlowError('DINOv2 requires transformers. Run `pip install ".[dinov2]"`.')
    from transformers import Dinov2Model

    cap_hub_timeouts()
    try:
        network: Any = Dinov2Model.from_pretrained(f"facebook/{name}").eval().to(device)
    except OSError as error:
        raise MeanFlowError(f"Cannot load facebook/{name}: {summarize_error(error)}") from error
    mean, std = (torch.tensor(x, device=device) for x in (IMAGENET_MEAN, IMAGENET_STD))

    def extract_features(pixels: NDArray[np.uint8]) -> Tensor:
        resized = [
            Image.fromarray(image).resize(DINOV2_IMAGE_SIZE, Image.Resampling.BICUBIC)
            for image in pixels.transpose(0, 2, 3, 1)
        ]
        x = torch.from_numpy(np.array(resized)).to(device)
        return network(((x / 255 - mean) / std).permute(0, 3, 1, 2)).pooler_output

    return FeatureExtractor(extract_features)
