"""Validation of classes and seeds, shared by the Python, HTTP and gRPC interfaces."""

import difflib
import heapq
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import TypeVar

from meanflow_serve.errors import InvalidInput

T = TypeVar("T")

DEFAULT_MODEL_NAME = "meanflow"  # the name of a model that was exported without --name
# PyTorch's CPU generator reads only 32 bits of a seed, so larger ones would repeat images.
MAX_SEED = 2**32 - 1
MAX_SUGGESTIONS = 5  # classes listed in one error message
NEIGHBOR_COUNT = 12  # names on each side in sort order that a misspelled name is compared with


def check_class_ids(class_ids: Iterable[object], num_classes: int) -> None:
    _check_integer_range("class_id", class_ids, num_classes - 1)


def check_seeds(seeds: Iterable[object]) -> None:
    _check_integer_range("seed", seeds, MAX_SEED)


def zip_classes_and_seeds(classes: Sequence[T], seeds: Sequence[int]) -> list[tuple[T, int]]:
    """Returns (class, seed) pairs. Raises InvalidInput if the lengths differ."""
    if len(classes) != len(seeds):
        raise InvalidInput(f"{len(classes)} classes need as many seeds, not {len(seeds)}")
    return list(zip(classes, seeds, strict=True))


def _check_integer_range(field: str, values: Iterable[object], max_value: int) -> None:
    for value in values:
        is_integer = isinstance(value, Integral) and not isinstance(value, bool)
        if not (is_integer and 0 <= value <= max_value):  # type: ignore[operator]
            raise InvalidInput(
                f"{field} must be an integer from 0 to {max_value}, not {_format_value(value)}"
            )


def _format_value(value: object) -> str:
    is_huge = isinstance(value, int) and value.bit_length() > 200  # repr rejects long integers
    return "a number of over 60 digits" if is_huge else f"{value!r:.60}"


def normalize_name(name: str) -> str:
    """Returns the form used for comparison, ignoring case, underscores and extra whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def parse_integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*-?[0-9]{1,30}\s*", text) else None


def find_duplicate_names(class_names: Iterable[str]) -> list[str]:
    """Returns the first group of names that are equal after normalization, or an empty list."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for name in class_names:
        spellings[normalize_name(name)].append(name)
    return next((group for group in spellings.values() if len(group) > 1), [])


@lru_cache(maxsize=64)
def _build_name_index(class_names: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """Maps each normalized name to at most MAX_SUGGESTIONS class IDs.

    A name may list synonyms, as in "tench, Tinca tinca". A full name takes precedence over a first
    synonym, which takes precedence over the other synonyms.
    """
    tiers: list[dict[str, tuple[int, ...]]] = [{}, {}, {}]
    for class_id, name in enumerate(class_names):
        synonyms = list(map(normalize_name, name.split(","))) if "," in name else []
        groups = [normalize_name(name)], synonyms[:1], set(filter(None, synonyms[1:]))
        for tier, keys in zip(tiers, groups, strict=True):
            for key in keys:
                tier[key] = (*tier.get(key, ()), class_id)[:MAX_SUGGESTIONS]
    full_names, first_synonyms, other_synonyms = tiers
    for key, class_ids in (other_synonyms | first_synonyms).items():
        full_names.setdefault(key, class_ids)
    return full_names


def _find_similar_classes(name: str, class_names: tuple[str, ...]) -> list[int]:
    """Returns the IDs of classes whose names contain the word `name`, then the closest spellings.

    Fuzzy matching is slow. A typo preserves a name's prefix or its suffix, so only the nearest
    names in prefix and suffix order are compared. A full sort would hold the GIL for too long.
    """
    index, candidates = _build_name_index(class_names), set[str]()
    for step in (1, -1):
        target = name[::step]
        successors = heapq.nsmallest(
            NEIGHBOR_COUNT, (k for key in index if (k := key[::step]) >= target)
        )
        predecessors = heapq.nlargest(
            NEIGHBOR_COUNT, (k for key in index if (k := key[::step]) < target)
        )
        candidates.update(key[::step] for key in successors + predecessors)
    word_matches = [key for key in index if name and name in key and f" {name} " in f" {key} "]
    keys = word_matches[:MAX_SUGGESTIONS] + difflib.get_close_matches(name, candidates)
    return list(dict.fromkeys(i for key in keys for i in index[key]))


def match_class_name(text: str, class_names: tuple[str, ...]) -> Sequence[int]:
    """Returns the IDs of the classes named `text`, at the highest precedence that has a match."""
    return _build_name_index(class_names).get(normalize_name(text), ())


def resolve_class_id(
    value: int | str | None, class_names: tuple[str, ...], field: str = "class_id"
) -> int:
    """Returns the class ID for `value`, which a client sent in `field`.

    A string is matched against `class_names` first, and parsed as an integer if nothing matches.
    An int is always an ID.
    """
    valid_values = f"an integer from 0 to {len(class_names) - 1}, or a class name from /info"
    if value is None:
        if len(class_names) == 1:
            return 0
        raise InvalidInput(f"{field} is missing. Expected {valid_values}")
    if not isinstance(value, str):
        _check_integer_range(field, [value], len(class_names) - 1)
        return value

    matches = match_class_name(value, class_names)
    if len(matches) == 1:
        return matches[0]
    if not matches and (number := parse_integer(value)) is not None:
        return resolve_class_id(number, class_names, field)
    problem = "is ambiguous" if matches else "is unknown"
    matches = matches or _find_similar_classes(normalize_name(value[:100]), class_names)
    suggestions = ", ".join(f"{class_names[i]!r} ({i})" for i in matches[:MAX_SUGGESTIONS])
    raise InvalidInput(
        f"{field} {value!r:.60} {problem}. Expected {valid_values}"
        + (f". Nearest: {suggestions}" if suggestions else "")
    )
