"""The generator, which is both the float32 reference and the module that an export traces."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from meanflow_serve.errors import InvalidInput, NonFiniteImageError
from meanflow_serve.model.decoder import VaeDecoder
from meanflow_serve.model.networks.base import Network
from meanflow_serve.model.noise import make_noise
from meanflow_serve.protocol.inputs import check_seeds, resolve_class_id, zip_classes_and_seeds
from meanflow_serve.protocol.spec import Rounding, Spec
from meanflow_serve.protocol.tensors import DTYPES, get_engine_input_shapes

# `images` and `decode` process about this many pixels per chunk, which bounds activation memory.
CHUNK_PIXELS = 256 * 256

ClassIds = Iterable[int | str] | Tensor  # IDs or names, as in `/generate`


def to_pixels(x: Tensor, rounding: Rounding = "half_even") -> Tensor:
    """Converts images [N,C,H,W] in [-1, 1] to uint8 [N,H,W,C]."""
    levels = (x * 127.5 + (128.0 if rounding == "half_up" else 127.5)).clamp(0, 255)
    levels = levels.round() if rounding == "half_even" else levels.floor()
    return levels.permute(0, 2, 3, 1).to(torch.uint8)


def make_zero_inputs(
    batch_size: int, noise_shape: tuple[int, ...], device: str
) -> tuple[Tensor, ...]:
    """Returns an all-zero batch of generator inputs, for tracing and warmup."""
    return tuple(
        torch.zeros(shape, dtype=getattr(torch, DTYPES[name]), device=device)
        for name, shape in get_engine_input_shapes(batch_size, noise_shape).items()
    )


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disables gradients, and forces IEEE float32 for convolutions and matmuls within the block.

    cuDNN defaults to TF32, which has the mantissa of fp16, and the calling program may have
    lowered other precisions too. The settings are restored on exit.
    """
    backends: Any = torch.backends
    op_settings = (
        backends.cudnn.conv,
        backends.cuda.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
    )
    with ExitStack() as stack, torch.no_grad():
        for settings in op_settings:
            if settings.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
                settings.fp32_precision = "ieee"
        yield


class Generator(nn.Module):
    """Maps noise and a class to pixels, through a network and, for latents, a decoder."""

    def __init__(self, spec: Spec, network: Network, decoder: VaeDecoder | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.network = network
        self.decoder = decoder
        self.class_names = spec.class_names
        self.num_classes = network.num_classes
        self.noise_shape = channels, height, width = network.shape
        if decoder is not None:
            channels = decoder.channels
            height, width = height * decoder.upsampling_factor, width * decoder.upsampling_factor
        self.image_shape = (height, width, channels)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def compute_conditioning(self, r: float, t: float, class_id: Tensor) -> Tensor:
        ones = torch.ones_like(class_id, dtype=torch.float32)
        return self.network.condition(r * ones, t * ones, class_id)

    def _integrate_flow(self, noise: Tensor, class_id: Tensor, steps: int) -> Tensor:
        z = noise * self.spec.noise_scale
        for t, r in pairwise(i / steps for i in range(steps, -1, -1)):  # from noise at 1 down to 0
            u = self.network.velocity(
                z, z.new_full((1,), t), self.compute_conditioning(r, t, class_id)
            )
            z = z - (t - r) * u
        return z

    def render_images(self, noise: Tensor, class_id: Tensor) -> Tensor:
        """Maps noise and classes [N] to images [N,C,H,W] in [-1, 1], before any rounding."""
        return self._apply_decoder(self._integrate_flow(noise, class_id, self.spec.steps))

    def forward(self, noise: Tensor, class_id: Tensor) -> tuple[Tensor, Tensor]:
        """Maps noise [N,C,H,W] and unchecked classes [N,1] to pixels [N,H,W,C] and finite [N,1]."""
        x = self.render_images(noise, class_id[:, 0])
        # A sum propagates NaN and infinity in one pass, and every runtime supports it.
        finite = x.flatten(1).sum(dim=1, keepdim=True).abs() < 1e30
        return to_pixels(x, self.spec.rounding), finite

    def sample(
        self, noise: Tensor | ArrayLike, class_id: ClassIds, steps: int | None = None
    ) -> Tensor:
        """Maps unit Gaussian noise [N,C,H,W] and classes [N] to the output before any decoder."""
        steps = self.spec.steps if steps is None else steps
        z, class_ids = _to_tensor(noise, "noise"), self._resolve_class_ids(class_id)
        if z.shape[1:] != self.noise_shape or len(class_ids) != len(z):
            raise InvalidInput(
                f"noise must be [N, {str(self.noise_shape)[1:-1]}] and class_id [N], "
                f"not {list(z.shape)} and [{len(class_ids)}]"
            )
        if steps < 1:
            raise InvalidInput(f"steps must be 1 or more, not {steps}")
        with use_ieee_float32():
            class_id_tensor = torch.tensor(class_ids, dtype=torch.int64).to(self.device)
            return self._integrate_flow(z.to(self.device, torch.float32), class_id_tensor, steps)

    def decode(self, x: Tensor | ArrayLike) -> NDArray[np.uint8]:
        """Decodes the output of `sample` to uint8 images [N,H,W,C]."""
        x = _to_tensor(x, "x")
        if x.shape[1:] != self.noise_shape:
            raise InvalidInput(f"x must be [N, {str(self.noise_shape)[1:-1]}], not {list(x.shape)}")
        images = np.empty((len(x), *self.image_shape), np.uint8)
        for rows in self._iter_chunks(len(x)):
            with use_ieee_float32():
                chunk = self._apply_decoder(x[rows].to(self.device, torch.float32))
            if not chunk.isfinite().all():
                raise NonFiniteImageError("x, or its decoded image, has NaN or infinity.")
            images[rows] = to_pixels(chunk, self.spec.rounding).cpu().numpy()
        return images

    def _apply_decoder(self, x: Tensor) -> Tensor:
        return x if self.decoder is None else self.decoder(x)

    @property
    def chunk_size(self) -> int:
        """The number of images processed per chunk."""
        return max(1, CHUNK_PIXELS // (self.image_shape[0] * self.image_shape[1]))

    def _iter_chunks(self, image_count: int) -> Iterator[slice]:
        return (
            slice(start, start + self.chunk_size)
            for start in range(0, image_count, self.chunk_size)
        )

    def images(self, class_id: ClassIds, seed: Iterable[int]) -> NDArray[np.uint8]:
        """Generates one image per (class, seed) pair, as uint8 [N,H,W,C]."""
        class_ids, seeds = self._resolve_class_ids(class_id), _to_list(seed)
        zip_classes_and_seeds(class_ids, seeds)  # raises InvalidInput if the lengths differ
        check_seeds(seeds)
        images = np.empty((len(seeds), *self.image_shape), np.uint8)
        for rows in self._iter_chunks(len(seeds)):
            noise = make_noise(seeds[rows], self.noise_shape).to(self.device)
            with use_ieee_float32():
                pixels, finite = self(noise, torch.tensor(class_ids[rows]).to(self.device)[:, None])
            if not finite.all():
                row = rows.start + int(finite.int().argmin())
                raise NonFiniteImageError(
                    f"The model produced NaN or infinity for class {class_ids[row]}, "
                    f"seed {seeds[row]}. Its weights are corrupt, or its training diverged."
                )
            images[rows] = pixels.cpu().numpy()
        return images

    def _resolve_class_ids(self, class_id: ClassIds) -> list[int]:
        return [resolve_class_id(value, self.class_names) for value in _to_list(class_id)]


def _to_tensor(x: Tensor | ArrayLike, name: str) -> Tensor:
    try:
        # Copy, because PyTorch rejects negative strides and non-native byte order.
        return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float32))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{name} must be a tensor or an array of numbers: {error}") from error


def _to_list(values: Any) -> list[Any]:
    values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InvalidInput(f"class_id and seed are sequences: pass [{values!r}], not {values!r}")
    return [value.tolist() if isinstance(value, Tensor | np.generic) else value for value in values]
