"""Winograd's minimal filtering algorithm for 3x3 convolutions (Lavin and Gray, 2016).

Along one axis, m outputs need only m + 2 multiplications: the inputs and the weights are each
transformed, multiplied elementwise, and transformed back. A 4x4 tile takes 36 multiplications
instead of 144. The transforms amplify rounding error, and more so for larger tiles.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

# By tile size: the points are 0, infinity, and these with both signs. For size 4 they amplify
# rounding error by 14 dB, where the usual 1 and 2 give 21 dB. Sizes 2 and 6 give 4 and 26 dB.
INTERPOLATION_POINTS = {2: (1.0,), 4: (2 / 3, 3 / 2), 6: (1.0, 2.0, 0.5)}
# After nearest-neighbor 2x upsampling, the transformed input is zero at -1, which saves a GEMM.
UPSAMPLING_INTERPOLATION_POINTS = INTERPOLATION_POINTS | {4: (1.0, 2.0)}


@dataclass(frozen=True)
class WinogradTransforms:
    """The matrices for one axis. `inputs` and `outputs` are sparse factors, applied in order."""

    inputs: tuple[Matrix, ...]
    weights: Matrix
    outputs: tuple[Matrix, ...]

    @property
    def window_size(self) -> int:
        """The number of inputs that a tile reads along one axis. The next tile shares two."""
        return self.inputs[0].shape[1]

    @property
    def point_count(self) -> int:
        return len(self.weights)


@cache
def get_transforms(tile_size: int, upsamples: bool) -> WinogradTransforms:
    """Returns the transforms for `tile_size`. With `upsamples`, they include 2x upsampling."""
    point_table = UPSAMPLING_INTERPOLATION_POINTS if upsamples else INTERPOLATION_POINTS
    points = [0.0, *(sign * point for point in point_table[tile_size] for sign in (1, -1))]

    def make_vandermonde(count: int) -> Matrix:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inputs = np.linalg.inv(make_vandermonde(tile_size + 2)).T
    weights, outputs = make_vandermonde(3), make_vandermonde(tile_size).T
    # Opposite points differ only in the sign of their odd terms, so a butterfly computes both.
    butterfly = np.eye(tile_size + 2)
    for i in range(3 if upsamples else 1, tile_size + 1, 2):
        butterfly[i : i + 2, i : i + 2] = [[1, 1], [1, -1]]
    if upsamples:
        inputs = inputs @ np.eye(tile_size // 2 + 2)[(np.arange(tile_size + 2) + 1) // 2]
    is_nonzero = np.abs(inputs).max(1) > 1e-9
    inputs, weights, outputs = inputs[is_nonzero], weights[is_nonzero], outputs[:, is_nonzero]
    butterfly = butterfly[is_nonzero][:, is_nonzero]
    # Moving a factor from the inputs to the weights saves one multiplication per row.
    factors = np.array([row[np.abs(row) > 1e-9][-1] for row in inputs])[:, None]
    inverse_butterfly = np.linalg.inv(butterfly)
    inputs, weights = inputs / factors, weights * factors
    return WinogradTransforms(
        (inputs,) if upsamples else (inverse_butterfly @ inputs, butterfly),
        weights,
        (butterfly, outputs @ inverse_butterfly),
    )
