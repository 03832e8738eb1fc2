"""Deterministic noise from seeds."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


def make_noise(
    seeds: Sequence[int], shape: Sequence[int], map_function: Callable[..., Iterable[Any]] = map
) -> torch.Tensor:
    """Samples unit Gaussian noise [N,C,H,W] on the CPU. Each row depends only on its own seed.

    Pass a thread pool's `map` as `map_function` to sample the rows in parallel.
    """
    noise = torch.empty(len(seeds), *shape, dtype=torch.float32, device="cpu")
    list(map_function(_fill_row, noise, seeds))
    return noise


def _fill_row(row: torch.Tensor, seed: int) -> None:
    row.normal_(generator=torch.Generator().manual_seed(int(seed)))
