"""The Family descriptor for published checkpoints, and helpers shared by the family loaders."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from meanflow_serve.checkpoints.contents import StoredTensor
from meanflow_serve.checkpoints.limits import check_limit
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.base import Network
from meanflow_serve.protocol.spec import Guidance, Latents, Rounding, Spec

# Maps a state dict key to a checkpoint key, or to several keys whose tensors are concatenated.
KeyMapper = Callable[[str], str | Sequence[str]]
IMAGENET_CLASS_COUNT = 1000


class TensorKeyError(MeanFlowError):
    """A checkpoint has a missing or unexpected tensor for its family."""


def apply_key_rules(name: str, rules: Mapping[str, str]) -> str:
    """Applies each {regular expression: replacement} rule to `name`, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class WeightSet:
    """One state dict of a checkpoint. Indexing it returns a float32 tensor."""

    tensors: Mapping[str, StoredTensor]
    prefix: str  # the checkpoint's key prefix, stripped from the keys of `tensors`
    args: argparse.Namespace  # training settings, plus family options under their "--name"
    source: Path
    translate_key: Callable[[str], str] = str  # maps a requested key to a key of `tensors`

    def with_key_rules(self, rules: Mapping[str, str]) -> "WeightSet":
        """Returns a view that translates keys with `rules`, to reuse another family's loader."""
        return replace(self, translate_key=lambda key: apply_key_rules(key, rules))

    def with_tensors(self, tensors: Mapping[str, StoredTensor]) -> "WeightSet":
        updates = {self.translate_key(key): tensor for key, tensor in tensors.items()}
        return replace(self, tensors={**self.tensors, **updates})

    def __contains__(self, key: str) -> bool:
        return self.translate_key(key) in self.tensors

    def __getitem__(self, key: str) -> Tensor:
        return self._read_stored_tensor(key).detach().float()

    def _read_stored_tensor(self, key: str) -> Tensor:
        if (key := self.translate_key(key)) not in self.tensors:
            raise TensorKeyError(f"the tensor {self.prefix}{key} is missing.")
        stored = self.tensors[key]
        tensor = stored() if callable(stored) else stored
        check_limit("elements in one tensor", tensor.numel())
        if not tensor.is_floating_point():
            raise MeanFlowError(f"the tensor {self.prefix}{key} is {tensor.dtype}, not a float.")
        return tensor

    def get_shape(self, key: str, ndim: int) -> tuple[int, ...]:
        shape = tuple(self._read_stored_tensor(key).shape)
        if len(shape) != ndim or 0 in shape:
            raise self._create_shape_error([key])
        return shape

    def count_blocks(self, key_prefix: str) -> int:
        """Counts the blocks whose keys start with `key_prefix` followed by a block index."""
        key_prefix = self.translate_key(f"{key_prefix}0.").removesuffix("0.")
        matches = (re.match(re.escape(key_prefix) + r"([0-9]{1,3})\.", key) for key in self.tensors)
        return max((int(match[1]) + 1 for match in matches if match), default=1)

    def get_positive_int_setting(self, names: Sequence[str]) -> int | None:
        """Returns the first of the settings `names` that is a positive integer, or None."""
        values = (vars(self.args).get(name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), None)

    def fill(self, network: nn.Module, map_key: KeyMapper, ignore: str = "$^") -> None:
        """Loads a meta-device `network`. Every unused key must match the regex `ignore`."""
        check_limit("parameters", sum(weight.numel() for weight in network.parameters()))
        state_dict, used_keys = {}, set[str]()
        for name, target in network.state_dict().items():
            keys = [mapped] if isinstance(mapped := map_key(name), str) else list(mapped)
            used_keys.update(map(self.translate_key, keys))
            parts = [_to_native_layout(self[key], target) for key in keys]
            mismatched_keys = [
                key
                for key, part in zip(keys, parts, strict=True)
                if part.ndim != target.ndim or part.shape[1:] != target.shape[1:]
            ]
            if mismatched_keys or sum(map(len, parts)) != len(target):
                raise self._create_shape_error(mismatched_keys or keys)
            state_dict[name] = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
        for key in self.tensors:
            if key not in used_keys and not re.search(ignore, key):
                raise TensorKeyError(f"the tensor {self.prefix}{key} is unexpected.")
        network.load_state_dict(state_dict, assign=True)
        network.eval().requires_grad_(False)

    def _create_shape_error(self, keys: list[str]) -> MeanFlowError:
        shapes = ", ".join(
            f"{self.prefix}{self.translate_key(key)} {list(self[key].shape)}" for key in keys
        )
        return MeanFlowError(f"a tensor shape does not match the architecture: {shapes}.")


def _to_native_layout(tensor: Tensor, target: Tensor) -> Tensor:
    if (tensor.ndim, target.ndim) == (4, 2):  # patch embedding: Conv2d weight -> Linear weight
        return tensor.permute(0, 2, 3, 1).flatten(1)
    return tensor.squeeze(0) if tensor.ndim == target.ndim + 1 else tensor


@dataclass(frozen=True)
class Family:
    """Describes how to detect and load the checkpoints of one published code base."""

    name: str
    # Keys that no later entry of FAMILIES has. Each prefix they occur under is one weight set.
    markers: tuple[str, ...]
    # Takes the weights and the step count, which the recommended guidance can depend on.
    build: Callable[[WeightSet, int], tuple[Network, Spec]]
    ema_names: tuple[str, ...] = ("ema",)  # weight sets to sample from, in order of preference
    raw_name: str = "model"  # the weight set that `--weights raw` selects
    prefers_raw_weights: bool = False  # True if the authors sample from raw_name, not from an EMA
    options: tuple[str, ...] = ()  # the FAMILY_OPTIONS that `build` reads from `weights.args`


def add_uniform_schedule_assumption(assumed: dict[str, str], steps: int) -> None:
    """Records that multi-step sampling differs from the authors' custom schedule."""
    if steps > 1:
        assumed["schedule"] = (
            "uniform steps without noise injection are suitable, unlike in its authors' FID runs"
        )


def read_guidance_settings(weights: WeightSet, *settings: str) -> Guidance | None:
    """Returns the Guidance in the named `settings`, or None if any is missing or invalid.

    `settings` names omega, kappa, t_min and t_max, in that order. Trailing ones may be omitted.
    """
    try:
        return Guidance(*(vars(weights.args)[name] for name in settings))
    except (KeyError, TypeError, MeanFlowError):
        return None


def get_default_class_names(class_count: int) -> tuple[str, ...]:
    """Returns the ImageNet names for 1000 classes, and otherwise the class IDs as strings."""
    if class_count != IMAGENET_CLASS_COUNT:
        return tuple(map(str, range(class_count)))
    lines = Path(__file__).with_name("imagenet.txt").read_text("utf-8").splitlines()
    return tuple(line for line in lines if not line.startswith("#"))


def create_spec(
    network: Network,
    description: str,
    guidance: Guidance | None,
    latents: Latents,
    rounding: Rounding,
    assumed: dict[str, str],
) -> Spec:
    """Returns the Spec of a latent-space `network`, with the default class names."""
    class_names = get_default_class_names(network.num_classes)
    return Spec(description, class_names, guidance, latents, rounding=rounding, assumed=assumed)
