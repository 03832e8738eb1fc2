"""Selects validation samples from the classes that are likely to have the largest errors.

A decoder's error differs by 5 dB or more between classes, and a reference image per class is too
expensive. The network alone is cheap, so it runs on a pool of dissimilar classes. Only the outputs
that predict a large error become validation samples.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from meanflow_serve.export.fast_references import ApproximateNetwork
from meanflow_serve.export.sensitivity_search import choose_batch_size, convert_linear_layers
from meanflow_serve.model.generator import Generator, use_ieee_float32
from meanflow_serve.model.noise import make_noise

POOL_SIZE = 64
FIRST_SEED = 2**31 + 2**16  # after the seeds of the sensitivity search
ROUGHEST_COUNT = 3
DISTANCE_FEATURE_COUNT = 256  # the conditioning features used for the distance between classes
CLASS_CHUNK_SIZE = 256


def select_class_inputs(
    generator: Generator, approximate: ApproximateNetwork | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the class samples' class IDs and seeds."""
    class_id = select_diverse_classes(generator, POOL_SIZE)
    seeds = torch.arange(FIRST_SEED, FIRST_SEED + POOL_SIZE)
    network, statistics = approximate or convert_linear_layers(generator), []
    batches = torch.arange(POOL_SIZE).split(choose_batch_size(generator))
    for batch in tqdm(batches, "Ranking classes", leave=False, disable=None):
        noise = make_noise(seeds[batch].tolist(), generator.noise_shape)
        statistics.append(_compute_statistics(network.sample(noise, class_id[batch])))
    rows = _select_extremes(*torch.cat(statistics, dim=1))
    return class_id[rows].numpy(), seeds[rows].numpy()


def select_diverse_classes(generator: Generator, count: int) -> Tensor:
    """Returns `count` classes by farthest-point sampling of their conditioning.

    Classes repeat only if fewer than `count` have different conditioning.
    """
    features = []
    for classes in torch.arange(generator.num_classes).split(CLASS_CHUNK_SIZE):
        with use_ieee_float32():
            condition = (
                generator.compute_conditioning(0.0, 1.0, classes).reshape(len(classes), -1).float()
            )
        columns = torch.randperm(condition.shape[1], generator=torch.Generator().manual_seed(0))
        features.append(condition[:, columns[:DISTANCE_FEATURE_COUNT]])
    points = torch.cat(features)
    selected = [int((points - points.mean(0)).norm(dim=1).argmax())]
    distances = torch.full([len(points)], torch.inf)
    while len(selected) < count:
        distances = distances.minimum((points - points[selected[-1]]).norm(dim=1))
        if not distances.max() > 0:
            break
        selected.append(int(distances.argmax()))
    return torch.tensor(selected)[torch.arange(count) % len(selected)]


def _compute_statistics(outputs: Tensor) -> Tensor:
    """Returns each output's norm, norm of neighboring differences, and absmax, as [3,N]."""
    differences = torch.cat([outputs.diff(dim=axis).flatten(1) for axis in (2, 3)], 1).norm(dim=1)
    return torch.stack([outputs.flatten(1).norm(dim=1), differences, outputs.abs().amax((1, 2, 3))])


def _select_extremes(norm: Tensor, differences: Tensor, absmax: Tensor) -> list[int]:
    """Returns the indices of the network outputs whose statistics predict the largest errors.

    The best predictor is roughness, the norm of neighboring differences over the output's norm.
    One extreme of each other statistic covers models on which it predicts less well.
    """
    roughest = (differences / norm).argsort(descending=True, stable=True)[:ROUGHEST_COUNT]
    others = norm.argmin(), differences.argmax(), absmax.argmax()
    return sorted(set(map(int, (*roughest, *others))))
