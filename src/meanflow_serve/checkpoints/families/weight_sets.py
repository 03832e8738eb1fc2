"""Finds the weight sets in a checkpoint, and distinguishes EMA weights from raw weights."""

import re
from dataclasses import dataclass

from meanflow_serve.checkpoints.contents import CheckpointContents, StoredTensor
from meanflow_serve.checkpoints.families.family import Family
from meanflow_serve.errors import MeanFlowError

UNNAMED = "unnamed"  # the name of a set whose keys have no prefix
AVERAGE_COUNTER_KEY = "n_averaged"  # PyTorch's AveragedModel saves this beside the weights
EMA_PATTERN = re.compile(
    r"(?<![a-z])(ema|swa(?![a-z]))|ema(?![a-z])|shadow|polyak|averag"
    r"|(?<!exp_)(?<!square_)(?<!grad_)avg",  # these three prefixes mark optimizer moments
    re.IGNORECASE,
)
# An EMA library may keep the raw weights inside its own state, as in `ema.online_model`.
RAW_PATTERN = re.compile(
    r"online|backup|stored|collected|(?<![a-z])(raw|(no|non|without)[-_]?ema)", re.I
)


def _is_ema_key(key: str) -> bool:
    return bool(EMA_PATTERN.search(key)) and not RAW_PATTERN.search(key)


@dataclass(frozen=True)
class WeightSetIndex:
    family: Family
    contents: CheckpointContents
    prefixes: dict[str, str]  # weight set name -> key prefix

    @classmethod
    def from_contents(cls, family: Family, contents: CheckpointContents) -> "WeightSetIndex":
        # Skip opt_state: Optax saves its moments under the same keys as the weights.
        prefixes = {
            key.removesuffix(marker)
            for key in contents.tensors
            for marker in family.markers
            if f".{key}".endswith(f".{marker}") and "opt_state." not in key
        }
        # Name a set by the last component of its prefix, unless that is ambiguous or hides "ema".
        short_names = {
            prefix: prefix.rstrip(".").rpartition(".")[2] or UNNAMED for prefix in prefixes
        }
        is_unambiguous = len(prefixes) == 1 or (
            len(set(short_names.values())) == len(prefixes)
            and all(_is_ema_key(p) == _is_ema_key(name) for p, name in short_names.items())
        )
        names = (
            short_names
            if is_unambiguous
            else {prefix: prefix.rstrip(".") or UNNAMED for prefix in prefixes}
        )
        return cls(family, contents, {names[prefix]: prefix for prefix in sorted(prefixes)})

    @property
    def ema_names(self) -> list[str]:
        return [
            name
            for name, prefix in self.prefixes.items()
            if prefix + AVERAGE_COUNTER_KEY in self.contents.tensors or self._is_ema_prefix(prefix)
        ]

    def _is_ema_prefix(self, prefix: str) -> bool:
        """Returns whether `prefix` has an EMA name with no nested EMA, such as `ema.shadow`."""
        if not _is_ema_key(prefix):
            return False
        *_, last_match = EMA_PATTERN.finditer(prefix)
        ema_prefix = prefix[: prefix.index(".", last_match.end()) + 1]
        nested_keys = (
            key.removeprefix(ema_prefix)
            for key in self.contents.array_keys
            if key.startswith(ema_prefix)
        )
        return not any(map(_is_ema_key, nested_keys))

    def select_name(self, requested: str | None) -> str:
        """Resolves `--weights` to a set name. Never substitutes raw weights for EMA weights."""
        ema_names = self.ema_names
        other_names = [name for name in self.prefixes if name not in ema_names]
        # Detect EMA weights that are not a state dict, such as a list of unnamed tensors.
        ema_keys = filter(_is_ema_key, self.contents.array_keys)
        ema_key = max(ema_keys, key=lambda key: len(EMA_PATTERN.findall(key)), default=None)
        message = f"The checkpoint has no {requested!r} weights."
        if requested == "raw" and requested not in self.prefixes:
            raw_names = [name for name in other_names if name == self.family.raw_name]
            matches = raw_names or (other_names if ema_names or ema_key else [])
        elif requested not in (None, "ema"):
            matches = [name for name in self.prefixes if name == requested]
        elif ema_names:
            matches = [name for name in self.family.ema_names if name in ema_names][:1] or ema_names
            message = "The checkpoint has several sets of EMA weights."
        elif ema_key:
            matches = []
            message = (
                f"The checkpoint has EMA weights, such as {ema_key:.80}, but not "
                "under the network's tensor names.\nTo sample from them, copy them into the model "
                "and save that state dict. The other sets are raw weights."
            )
        elif len(other_names) > 1:
            matches, message = [], "Cannot determine which weights in the checkpoint are the EMA."
        else:
            matches = other_names if requested is None or other_names == [UNNAMED] else []
        if len(matches) != 1:
            raise MeanFlowError(f"{message} Set --weights to one of: {', '.join(self.prefixes)}.")
        return matches[0]

    def get_tensors(self, name: str) -> dict[str, StoredTensor]:
        """Returns the tensors of the set `name`, excluding nested weight sets and EMA state."""
        prefix = self.prefixes[name]
        nested_prefixes = tuple(
            p for p in self.prefixes.values() if p != prefix and p.startswith(prefix)
        )
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self.contents.tensors.items()
            if key.startswith(prefix)
            and not key.startswith(nested_prefixes)
            and not EMA_PATTERN.search(key.removeprefix(prefix))
        }
