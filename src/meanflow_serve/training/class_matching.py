"""Matches a dataset's classes to the classes of the model being fine-tuned."""

import logging
import re
from collections import Counter
from contextlib import suppress

from meanflow_serve.checkpoints.families.family import IMAGENET_CLASS_COUNT, get_default_class_names
from meanflow_serve.errors import InvalidInput
from meanflow_serve.protocol.inputs import match_class_name, parse_integer, resolve_class_id

log = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 5


def match_classes(names: tuple[str, ...], model_names: tuple[str, ...]) -> list[int | None]:
    """Returns the index of each of `names` in `model_names`, or None, and logs the match count."""
    matches: list[int | None]
    if names == model_names or _is_imagenet(names, model_names):
        matches = list(range(len(names)))
    else:
        # Duplicate names are ambiguous: ImageNet has two classes named "crane".
        name_counts = Counter(model_names)
        index_by_name = {name: i for i, name in enumerate(model_names) if name_counts[name] == 1}
        matches = [
            index_by_name[name] if name in index_by_name else _find_class_index(name, model_names)
            for name in names
        ]
    new_names = [name for name, match in zip(names, matches, strict=True) if match is None]
    message = f"{len(names) - len(new_names)} of {len(names)} classes matched the --init model."
    if new_names:
        name_list = ", ".join(map(repr, new_names[:MAX_LOGGED_NAMES]))
        name_list += " and more" * (len(new_names) > MAX_LOGGED_NAMES)
        log.warning("%s New classes start from the null class embedding: %s.", message, name_list)
    else:
        log.info("%s", message)
    return matches


def _is_imagenet(names: tuple[str, ...], model_names: tuple[str, ...]) -> bool:
    """Returns whether an ImageNet model is given 1,000 sorted WordNet IDs, its class order."""
    return (
        all(re.fullmatch("n[0-9]{8}", name) for name in names)
        and list(names) == sorted(names)
        and len(names) == IMAGENET_CLASS_COUNT
        and model_names == get_default_class_names(IMAGENET_CLASS_COUNT)
    )


def _find_class_index(name: str, model_names: tuple[str, ...]) -> int | None:
    """Resolves `name` as a class name or a class index, as `/generate` does."""
    with suppress(InvalidInput):
        # If the model's classes are named "1", "2", ..., then "0" is a new class, not an index.
        if (number := parse_integer(name)) is not None and all(map(str.isdecimal, model_names)):
            indices = match_class_name(name, model_names)
            return next(iter(indices or match_class_name(str(number), model_names)), None)
        return resolve_class_id(name, model_names)
    return None
