"""Inception Score, precision, recall and KID, as ADM's evaluator and torch-fidelity define them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from meanflow_serve.model.generator import use_ieee_float32

SEED = 2020  # torch-fidelity's seed, so that the same features reproduce its values
INCEPTION_SCORE_SPLIT_COUNT = 10
NEIGHBOR_COUNT = 3
KID_SUBSET_COUNT, KID_SUBSET_SIZE = 100, 1000
MAX_BLOCK_ELEMENTS = 2**25  # limits the pairwise distances held in memory at once

Matrix = NDArray[np.float32]


def compute_inception_score(features: Matrix, classifier: Matrix) -> float:
    """Returns the mean Inception Score over random splits of `features`.

    The rows are shuffled first, because splits of class-ordered samples would score too low.
    """
    order, scores = np.random.RandomState(SEED).permutation(len(features)), []
    bounds = np.arange(INCEPTION_SCORE_SPLIT_COUNT + 1) * len(order) // INCEPTION_SCORE_SPLIT_COUNT
    for rows in np.split(order, bounds[1:-1]):
        log_p = torch.from_numpy(features[rows] @ classifier.T).double().log_softmax(1)
        p = log_p.exp()
        divergence = (p * log_p).sum(1) - torch.xlogy(p, p.mean(0)).sum(1)
        scores.append(divergence.mean().exp().item())
    return float(np.mean(scores))


def compute_kid(generated: Matrix, reference: Matrix, device: str) -> float:
    """Returns the unbiased squared MMD with a cubic kernel, averaged over random subsets."""
    rng, total, n = np.random.RandomState(SEED), 0.0, KID_SUBSET_SIZE
    with use_ieee_float32():
        for _ in tqdm(range(KID_SUBSET_COUNT), "KID", leave=False, disable=None):
            x, y = (
                torch.from_numpy(features[rng.choice(len(features), n, replace=False)]).to(device)
                for features in (generated, reference)
            )
            xx, yy, xy = ((a @ b.T / x.shape[1] + 1).pow(3) for a, b in ((x, x), (y, y), (x, y)))
            within_set_term = (xx + yy).fill_diagonal_(0).sum(dtype=torch.float64) / (n - 1)
            total += float(within_set_term - 2 * xy.sum(dtype=torch.float64) / n) / n
    return total / KID_SUBSET_COUNT


def compute_precision_and_recall(
    generated: Matrix, reference: Matrix, device: str
) -> tuple[float, float]:
    """Returns the fraction of each set inside the other's manifold (Kynkäänniemi et al., 2019).

    A set's manifold is the union of balls that reach each member's third nearest neighbor.
    """
    center = reference.mean(0)  # centering reduces cancellation error in the distances
    x, y = (torch.from_numpy(features - center).to(device) for features in (generated, reference))
    progress_bar = tqdm(
        desc="Precision and recall",
        total=2 * len(x) + len(y),
        unit="image",
        leave=False,
        disable=None,
    )
    with progress_bar, use_ieee_float32():
        x_radii, y_radii = (_compute_squared_radii(points, progress_bar) for points in (x, y))
        precise_count, is_recalled = 0, torch.zeros_like(y_radii, dtype=torch.bool)
        blocks = _iterate_distance_blocks(x, y, progress_bar)
        for block, radii in zip(blocks, x_radii.split(_get_block_row_count(y)), strict=True):
            precise_count += int((block <= y_radii).any(1).sum())
            is_recalled |= (block <= radii[:, None]).any(0)
    return precise_count / len(x), int(is_recalled.sum()) / len(y)


def _compute_squared_radii(points: Tensor, progress_bar: Any) -> Tensor:
    """Returns each point's squared distance to its NEIGHBOR_COUNT-th nearest neighbor."""
    blocks = _iterate_distance_blocks(points, points, progress_bar)
    # The + 1 skips the point itself.
    return torch.cat([block.topk(NEIGHBOR_COUNT + 1, largest=False)[0][:, -1] for block in blocks])


def _get_block_row_count(columns: Tensor) -> int:
    return max(1, MAX_BLOCK_ELEMENTS // len(columns))


def _iterate_distance_blocks(rows: Tensor, columns: Tensor, progress_bar: Any) -> Iterator[Tensor]:
    """Yields the squared distances from each block of `rows` to all `columns`."""
    squared_norms = torch.linalg.vector_norm(columns, dim=1).square()
    for block in rows.split(_get_block_row_count(columns)):
        distances = squared_norms.addmm(block, columns.T, alpha=-2)
        yield distances.add_(block.square().sum(1, keepdim=True))
        progress_bar.update(len(block))
