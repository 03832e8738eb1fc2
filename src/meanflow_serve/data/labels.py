"""Encodes labels from directory names, arrays or dataset.json as class indices."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.errors import MeanFlowError, summarize_error

MAX_CLASSES = 100_000
MAX_JSON_BYTES = 200 * 10**6  # ImageNet's dataset.json is about 50 MB
MAX_LABEL_LENGTH = 255

EncodedLabels = tuple[NDArray[np.int64], tuple[str, ...]]  # (class index per image, class names)


def sort_class_names(names: Sequence[str]) -> list[str]:
    """Sorts numerically if all names have a number after one prefix (`class_2`), else lexically."""
    matches = [re.match(r"([^0-9]*)([0-9]{1,18})", name) for name in names]
    numbers = {name: int(match[2]) for name, match in zip(names, matches, strict=True) if match}
    is_numbered = all(matches) and len({match[1] for match in matches if match}) == 1
    return sorted(sorted(names), key=numbers.__getitem__) if is_numbered else sorted(names)


def encode_labels(
    labels: NDArray[Any], source: str, sort_numerically: bool = True
) -> EncodedLabels:
    """Maps numeric, string or one-hot labels to consecutive class indices, in sorted order.

    `sort_numerically` orders string labels with `sort_class_names`. Errors name `source`.
    """
    if labels.dtype.kind not in "biufSU":
        raise MeanFlowError(f"{source} contains labels that are neither numbers nor strings.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and ((labels != 0).sum(1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise MeanFlowError(
            f"{source} has labels of shape {list(labels.shape)} that are not one-hot. "
            "Expected one label per image."
        )
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all() or (labels % 1 != 0).any():
            raise MeanFlowError(f"{source} contains non-integer labels, which are not classes.")
        labels = labels.astype(np.int64)
    unique_labels = np.unique(labels)
    check_class_count(len(unique_labels), source)
    names = [
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
        for label in unique_labels
    ]
    sorted_names = (
        sort_class_names(names) if sort_numerically and unique_labels.dtype.kind in "SU" else names
    )
    index_by_name = {name: i for i, name in enumerate(sorted_names)}
    class_indices = np.array([index_by_name[name] for name in names], np.int64)
    return class_indices[np.searchsorted(unique_labels, labels)], tuple(sorted_names)


def check_class_count(class_count: int, source: object) -> None:
    if class_count > MAX_CLASSES:
        raise MeanFlowError(
            f"{source} has {class_count} classes, which exceeds the limit of {MAX_CLASSES}. "
            "Use labels that many images share."
        )


def read_dataset_json(path: Path) -> Any:
    """Returns the `labels` entry of a dataset.json in the EDM and StyleGAN format.

    Returns None for an unlabeled dataset, and False if the file has a different schema.
    """
    if path.stat().st_size > MAX_JSON_BYTES:
        raise MeanFlowError(
            f"{path} exceeds the limit of {MAX_JSON_BYTES // 10**6} MB. "
            "Use class directories instead."
        )
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError, MemoryError) as error:
        raise MeanFlowError(
            f"Cannot read {path}: {summarize_error(error)}. Repair or remove it."
        ) from error
    labels = content.get("labels", False) if isinstance(content, dict) else False
    is_class_list = isinstance(labels, list) and labels and isinstance(labels[0], str)
    return False if is_class_list else labels


def encode_json_labels(
    entries: Any, json_path: Path, files: Sequence[Path]
) -> tuple[EncodedLabels, list[Path]]:
    """Encodes the labels of `files` from the (file, label) `entries` of dataset.json.

    Also returns the paths in `entries` that are not among `files`.
    """
    root = json_path.parent
    try:
        label_by_path = {
            root / _normalize_path(name): label for name, label in dict(entries).items()
        }
        file_labels = [
            label_by_path.pop(root / _normalize_path(str(file.relative_to(root)))) for file in files
        ]
        if any(isinstance(label, str) and len(label) > MAX_LABEL_LENGTH for label in file_labels):
            raise ValueError(f"a label exceeds the limit of {MAX_LABEL_LENGTH} characters")
        labels = np.array(file_labels)
    except KeyError as error:
        raise MeanFlowError(
            f"{json_path} has no label for {error.args[0]}. Add one, or remove the image."
        ) from error
    except (TypeError, ValueError) as error:
        raise MeanFlowError(
            f"The labels in {json_path} are not [file, label] pairs: {summarize_error(error):.200}"
        ) from error
    return encode_labels(labels, str(json_path)), list(label_by_path)


def _normalize_path(name: str) -> str:
    """Normalizes the Unicode form and separators, which differ among Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")
