"""Detects the family of a published checkpoint from its tensor names, and builds its network."""

import argparse
from dataclasses import replace
from pathlib import Path

from meanflow_serve.checkpoints.contents import CheckpointContents
from meanflow_serve.checkpoints.families import (
    alphaflow,
    cifar,
    dmf,
    fd_loss,
    flax,
    imf,
    imf_diffusers,
    pmf,
    sit,
    soflow,
)
from meanflow_serve.checkpoints.families.family import TensorKeyError, WeightSet
from meanflow_serve.checkpoints.families.weight_sets import WeightSetIndex
from meanflow_serve.checkpoints.limits import CheckpointTooLargeError
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.base import Network
from meanflow_serve.protocol.spec import Spec

# In detection order: the first family whose markers match is used.
FAMILIES = (
    fd_loss.FAMILY,
    pmf.FAMILY,
    imf.FAMILY,
    imf_diffusers.FAMILY,
    sit.FAMILY,
    alphaflow.FAMILY,
    soflow.FAMILY,
    dmf.FAMILY,
    flax.FAMILY,
    cifar.FAMILY,
)
CUSTOM_NETWORK_HINT = 'To serve a custom network, see "Your own network" in docs/models.md.'


def load_published_network(
    content: object, path: Path, overrides: Overrides
) -> tuple[Network, Spec]:
    """Detects the family of the deserialized `content`, and returns its network and spec."""
    contents = CheckpointContents.from_object(content)
    for family in FAMILIES:
        if (weight_sets := WeightSetIndex.from_contents(family, contents)).prefixes:
            break
    else:
        raise MeanFlowError(
            f"{path} is not a checkpoint of a known model: its tensors match neither the native "
            f"format nor {', '.join(family.name for family in FAMILIES)}.\n{CUSTOM_NETWORK_HINT}"
        )
    use_raw = family.prefers_raw_weights and family.raw_name in weight_sets.prefixes
    default_name = family.raw_name if use_raw else None
    name = weight_sets.select_name(overrides.weights or default_name)
    settings = contents.settings | ({"num_heads": overrides.heads} if overrides.heads else {})
    options = overrides.get_family_options(family.name, family.options)
    args = argparse.Namespace()
    vars(args).update(settings | {f"--{key}": value for key, value in options.items()})
    weights = WeightSet(weight_sets.get_tensors(name), weight_sets.prefixes[name], args, path)
    try:
        network, spec = family.build(weights, overrides.steps or 1)
    except CheckpointTooLargeError:
        raise
    except TensorKeyError as error:
        raise MeanFlowError(
            f"{path} has some tensor names of {family.name}, but a different architecture: "
            f"{error}\n{CUSTOM_NETWORK_HINT}"
        ) from error
    except MeanFlowError as error:
        raise MeanFlowError(f"{path} has the layout of {family.name}, but {error}") from error
    if name not in (default_name, *family.ema_names, *weight_sets.ema_names):
        spec.assumed["weights"] = f"its only weight set ({name}) is intended for sampling"
    return network, replace(spec, weights=name)
