"""Searches for the noise at which a network amplifies rounding error the most.

A trained network's output is nearly constant over a wide region of noise, and changes rapidly at
the boundary between two regions. The rare seeds on a boundary amplify every engine's rounding
error. A random seed seldom lies on one, but the slerp interval between two seeds' noise often
crosses one, and bisection locates it in a few forward passes. The search runs only the network, so
its result applies to every engine.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from meanflow_serve.errors import NonFiniteImageError
from meanflow_serve.export.fast_references import ApproximateNetwork
from meanflow_serve.export.parity import HighSensitivityInputs
from meanflow_serve.export.rewrites.layers import find_layers, replace_layers
from meanflow_serve.model.generator import Generator, to_pixels, use_ieee_float32
from meanflow_serve.model.noise import make_noise

# The initial number of slerp intervals, and the number of steepest ones kept after each bisection.
# They are the same for every model, since SENSITIVITY_MARGIN was measured with these values.
INTERVAL_COUNT = 32
RETAINED_INTERVAL_COUNTS = (32, 24, 16, 12, 8, 6, 4, 4, 3)
FORWARD_PASS_COUNT = 3 * INTERVAL_COUNT + sum(RETAINED_INTERVAL_COUNTS[:-1])
FIRST_SEED = 2**31  # far from the other validation seeds, and from commonly used small seeds
# An approximate network bisects only while the intervals' mean change is this many times its error,
# so that rounding does not decide which intervals are the steepest.
MIN_CHANGE_RATIO = 20
MAX_BATCH, MAX_BATCH_VALUES = 8, 2**21


class _PointwiseConv(nn.Module):
    """A linear layer as a 1x1 convolution, which PyTorch runs up to twice as fast on AMD."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        image = x.reshape(1, 1, -1, x.shape[-1]).movedim(-1, 1)
        y = F.conv2d(image, self.weight[..., None, None], self.bias)
        return y.movedim(1, -1).reshape(*x.shape[:-1], -1)


def choose_batch_size(generator: Generator) -> int:
    """Returns a batch size for float32 passes whose memory does not grow with the image size."""
    return max(1, min(MAX_BATCH, MAX_BATCH_VALUES // math.prod(generator.noise_shape)))


def convert_linear_layers(generator: Generator) -> Generator:
    """Returns a copy whose linear layers are convolutions, for faster float32 passes."""
    linears = find_layers(generator, nn.Linear)
    return replace_layers(generator, {name: _PointwiseConv(x) for name, x in linears.items()})


def find_sensitive_inputs(
    generator: Generator, classes: Sequence[int], approximate: ApproximateNetwork | None = None
) -> HighSensitivityInputs:
    """Returns the endpoints of the steepest intervals. `classes` has INTERVAL_COUNT class IDs."""
    class_id, noise, outputs, sensitivity = find_steepest_intervals(
        generator, torch.tensor(classes), approximate
    )
    images = outputs.flatten(0, 1)
    if generator.decoder is not None:
        with use_ieee_float32():
            rows = tqdm(images.split(1), "Decoding sensitive noise", leave=False, disable=None)
            images = torch.cat([generator.decoder(row) for row in rows])
    if not images.isfinite().all():
        raise NonFiniteImageError(
            "The model produced NaN or infinity for a noise input. "
            "Its weights are corrupt, or its training diverged."
        )
    first, second = images.clamp(-1, 1).permute(0, 2, 3, 1).flatten(1).chunk(2)
    return HighSensitivityInputs(
        class_id.repeat(2).numpy(),
        noise.flatten(0, 1).numpy(),
        to_pixels(images, generator.spec.rounding).contiguous().numpy(),
        F.normalize(second - first).repeat(2, 1).numpy(),
        sensitivity.repeat(2).numpy(),
    )


def find_steepest_intervals(
    generator: Generator, class_id: Tensor, approximate: ApproximateNetwork | None = None
) -> tuple[Tensor, ...]:
    """Returns the steepest intervals' class IDs, noise, outputs and relative sensitivity.

    Noise and outputs are those of both endpoints, [2,N,C,H,W]. Relative sensitivity is an
    interval's slope divided by the mean slope of the initial intervals. The outputs are always
    those of `generator`, even if `approximate` performs the first bisections.
    """
    generator = convert_linear_layers(generator)
    batch_size = choose_batch_size(generator)
    seeds = range(FIRST_SEED, FIRST_SEED + 2 * INTERVAL_COUNT)
    noise = make_noise(seeds, generator.noise_shape).unflatten(0, (2, INTERVAL_COUNT))
    with tqdm(
        desc="Searching for sensitive noise", total=FORWARD_PASS_COUNT, leave=False, disable=None
    ) as progress:

        def run_network(noise: Tensor, class_id: Tensor) -> Tensor:
            chunks = []
            for rows, classes in zip(
                noise.split(batch_size), class_id.split(batch_size), strict=True
            ):
                chunks.append((approximate or generator).sample(rows, classes))
                progress.update(len(rows))
            return torch.cat(chunks)

        def run_endpoints() -> Tensor:
            return torch.stack([run_network(endpoint, class_id) for endpoint in noise])

        def switch_to_float32() -> Tensor:
            nonlocal approximate
            approximate, progress.total = None, FORWARD_PASS_COUNT + 2 * len(class_id)
            return run_endpoints()

        outputs = run_endpoints()
        angle = math.pi / 2  # independent Gaussian vectors are nearly orthogonal
        if approximate and _compute_changes(outputs).mean() < MIN_CHANGE_RATIO * approximate.error:
            outputs = switch_to_float32()
        # Errors would raise the mean slope, and so lower the margin that the sensitivity gives.
        max_error = 2 * approximate.error if approximate else 0.0
        mean_slope = _to_slope(_compute_changes(outputs).mean() - max_error, angle).clamp(min=1e-20)
        for retained_count in RETAINED_INTERVAL_COUNTS:
            angle /= 2
            # This scale keeps the variance at 1, so the midpoint is as likely as seeded noise.
            midpoint = noise.sum(0) / (2 * math.cos(angle))
            output = run_network(midpoint, class_id)
            changes = torch.stack(
                [(endpoint - output).flatten(1).norm(dim=1) for endpoint in outputs]
            )
            change, far_index = changes.max(0)
            near_index = 1 - far_index, torch.arange(len(midpoint))
            noise[near_index], outputs[near_index] = midpoint, output
            steepest = change.argsort(descending=True, stable=True)[:retained_count]
            class_id, noise, outputs = class_id[steepest], noise[:, steepest], outputs[:, steepest]
            # The last bisection leaves the reference outputs.
            if approximate and (
                retained_count == RETAINED_INTERVAL_COUNTS[-1]
                or change[steepest].mean() < MIN_CHANGE_RATIO * approximate.error
            ):
                outputs = switch_to_float32()
    return class_id, noise, outputs, _to_slope(_compute_changes(outputs), angle) / mean_slope


def _compute_changes(outputs: Tensor) -> Tensor:
    """Returns the distance between the outputs at each interval's endpoints."""
    return (outputs[1] - outputs[0]).flatten(1).norm(dim=1)


def _to_slope(change: Tensor, angle: float) -> Tensor:
    """Divides `change` by an interval's chord length on the unit sphere."""
    return change / (2 * math.sin(angle / 2))
