"""Flattens a deserialized checkpoint into its tensors and training settings."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from meanflow_serve.checkpoints.limits import check_limit
from meanflow_serve.errors import MeanFlowError

StoredTensor = Tensor | Callable[[], Tensor]  # a callable reads its tensor lazily
KeyPath = tuple[str, ...]
Scalar = str | int | float

# Key components that wrapper classes add. They are stripped from every key.
WRAPPER_KEYS = {
    *("module", "_module", "_orig_mod"),  # DistributedDataParallel, AveragedModel, torch.compile
    *("_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
    *("_forward_module", "_original_module"),  # Lightning
    *("_modules", "_parameters", "_buffers"),  # a pickled nn.Module
    *("_content", "_val", "_fields"),  # OmegaConf and ml_collections
}
# A scalar is a model setting only if all of its parent key components are in this set.
SETTINGS_CONTAINER_KEYS = {
    *("args", "config", "cfg", "hparams", "hyper_parameters", "params", "data", "dataset"),
    *("model", "model_args", "model_config", "model_kwargs", "net", "network"),
    *("loss", "cfg_params"),
}
MIN_ARRAY_BYTES = 1024  # a bytes object of at least this length is treated as NumPy array data


@dataclass(frozen=True)
class CheckpointContents:
    """A flattened checkpoint. Each key is the dot-separated path to a value."""

    tensors: dict[str, StoredTensor]
    settings: dict[str, object]  # indexed by both the full key and its last component
    array_keys: list[str]  # keys of all values that could be a layer's weight matrix

    @classmethod
    def from_object(cls, content: object) -> "CheckpointContents":
        contents = cls({}, {}, [])
        # Shortest keys first, so that `args.num_heads` overrides `args.model.num_heads`.
        for parts, value in sorted(_iterate_leaves(content), key=lambda leaf: len(leaf[0])):
            key = ".".join(parts)
            if isinstance(value, Tensor) or (callable(value) and not isinstance(value, type)):
                if contents.tensors.setdefault(key, value) is not value:
                    raise MeanFlowError(
                        f"The checkpoint has two tensors for {key}. Save a single state dict."
                    )
                if not isinstance(value, Tensor) or value.ndim > 1:
                    contents.array_keys.append(key)
            elif isinstance(value, bytes) and len(value) >= MIN_ARRAY_BYTES:
                contents.array_keys.append(key)
            elif (
                parts
                and SETTINGS_CONTAINER_KEYS.issuperset(parts[:-1])
                and isinstance(value, Scalar)
            ):
                contents.settings.setdefault(parts[-1], value)
                contents.settings.setdefault(key, value)
        return contents


def _iterate_leaves(content: object) -> Iterator[tuple[KeyPath, object]]:
    """Yields (key path, value) for every non-container value, skipping reference cycles."""
    stack: list[tuple[KeyPath, object, tuple[int, ...]]] = [((), content, ())]
    entry_count = 0
    while stack:
        key, node, ancestor_ids = stack.pop()
        node = vars(node) if isinstance(node, argparse.Namespace) else node
        if not isinstance(node, Mapping | list | tuple):
            yield key, node
        elif id(node) not in ancestor_ids:
            ancestor_ids = (*ancestor_ids, id(node))
            check_limit("levels of nesting", len(ancestor_ids))
            children = node.items() if isinstance(node, Mapping) else enumerate(node)
            # Skip scalars that cannot be settings: a loss history, for example, may be very long.
            in_settings = SETTINGS_CONTAINER_KEYS.issuperset(key)
            selected = [
                (name, child)
                for name, child in children
                if not isinstance(child, Scalar) or (in_settings and isinstance(name, str))
            ]
            entry_count += len(selected) + len(node) // 20  # skipped scalars also cost time
            check_limit("entries", entry_count)
            for index, (name, child) in enumerate(selected):
                parts = str(name if isinstance(name, str | int) else index).split(".")
                child_key = (*key, *(part for part in parts if part not in WRAPPER_KEYS))
                stack.append((child_key, child, ancestor_ids))
