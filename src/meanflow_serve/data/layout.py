"""Detects the classes of an extracted dataset, below any wrapper and split directories."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.data.directories import DirectoryNode, SkippedEntry, is_preview_directory
from meanflow_serve.data.labels import (
    check_class_count,
    encode_json_labels,
    read_dataset_json,
    sort_class_names,
)
from meanflow_serve.errors import MeanFlowError

DATASET_JSON = "dataset.json"
# Each pattern matches one word in the name of a split, as in `train`, `seg_test` or `ValSet`.
SPLIT_PATTERNS = {
    "train": "train(ing)?",
    "val": "val(id(ation|ate)?)?|dev|eval(uation)?",
    "test": "test(ing)?|holdout|pred(ict(ion)?)?|unlabell?ed",
}
MAX_SPLIT_DIRECTORIES = 4  # among more directories, one named `train` is assumed to be a class
GENERIC_DIRECTORY_NAMES = {"data", "images", "img", "imgs", "train"}  # do not name a single class
VERSION_1_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}


@dataclass(frozen=True)
class DatasetLayout:
    """The image files of a dataset, and their labels."""

    directory: Path  # the directory in which the classes were found
    files: list[Path]
    labels: NDArray[np.int64]
    class_names: tuple[str, ...]
    skipped: list[SkippedEntry]
    label_file: Path | None = None

    @classmethod
    def from_class_files(
        cls, directory: Path, files_by_class: dict[str, list[Path]], skipped: list[SkippedEntry]
    ) -> "DatasetLayout":
        check_class_count(len(files_by_class), directory)
        files = [path for paths in files_by_class.values() for path in paths]
        labels = np.repeat(
            np.arange(len(files_by_class)), [len(paths) for paths in files_by_class.values()]
        )
        return cls(directory, files, labels, tuple(files_by_class), skipped)


def detect_layout(root: DirectoryNode) -> DatasetLayout:
    """Descends through wrapper directories and the training split until it finds the classes."""
    directory, single_class_name = root, root.path.resolve().name
    skipped: list[SkippedEntry] = []
    while True:
        label_file = directory.path / DATASET_JSON
        json_labels = read_dataset_json(label_file) if label_file.is_file() else False
        if json_labels is None:
            break  # dataset.json declares the dataset unlabeled
        if json_labels is not False:
            files = directory.list_images()
            encoded_labels, missing_files = encode_json_labels(json_labels, label_file, files)
            skipped += [(f"missing files listed in {DATASET_JSON}", path) for path in missing_files]
            return DatasetLayout(directory.path, files, *encoded_labels, skipped, label_file)
        children, image_files = directory.image_subdirectories, directory.listing.image_files
        if split := _find_training_split(directory):
            skipped += _list_images_outside_split(directory, split)
            directory = split
        elif len(children) == 1 and not image_files:
            directory = children[0]
            if directory.name.lower() not in GENERIC_DIRECTORY_NAMES:
                single_class_name = directory.name
        elif not children or (
            len(children) == 1 and directory is not root and not _has_class_directories(children[0])
        ):
            break  # a single class, which may have some of its images in a subdirectory
        elif image_files:
            raise MeanFlowError(
                f"{image_files[0]} is outside the class directories, so it has no class. "
                "Move it into a class directory, or out of the dataset."
            )
        else:
            return _read_class_directories(directory, skipped)
    return DatasetLayout.from_class_files(
        directory.path, {single_class_name: directory.list_images()}, skipped
    )


def _read_class_directories(directory: DirectoryNode, skipped: list[SkippedEntry]) -> DatasetLayout:
    children = {child.name: child for child in directory.image_subdirectories}
    if len(children) <= MAX_SPLIT_DIRECTORIES:
        for name, child in children.items():
            if re.fullmatch(SPLIT_PATTERNS["train"], name.lower()) and _has_class_directories(
                child
            ):
                raise MeanFlowError(
                    f"{child.path} could be a class or the training split. "
                    "Pass it as the dataset path if it is the split, or rename it if it is a class."
                )
    skipped += [
        ("directories without images", child.path)
        for child in directory.listing.subdirectories
        if child.name not in children
    ]
    files_by_class = {}
    for name in sort_class_names(list(children)):
        child = children[name]
        nested_names = {nested.name for nested in child.image_subdirectories}
        if len(children) > 2 and children.keys() - {name} <= nested_names:
            raise MeanFlowError(
                f"{child.path} duplicates the class directories, so it is not a class. "
                "Remove it, or pass it as the dataset path."
            )
        if split := _find_training_split(child):  # some datasets have splits inside each class
            skipped += _list_images_outside_split(child, split)
        files_by_class[name] = (split or child).list_images()
    return DatasetLayout.from_class_files(directory.path, files_by_class, skipped)


def _get_split_kind(name: str) -> str | None:
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
    kinds = (
        kind
        for kind, pattern in SPLIT_PATTERNS.items()
        if any(re.fullmatch(f"({pattern})(sets?|data|images)?", word) for word in words)
    )
    return next(kinds, None)


def _find_training_split(directory: DirectoryNode) -> DirectoryNode | None:
    """Returns the training split if the subdirectories are splits, or None if they are classes.

    A class can also be named `train` or `test tube`. The names must therefore match at least two
    kinds of split, and either every name matches or the training split has class directories.
    """
    split_kinds = {child: _get_split_kind(child.name) for child in directory.image_subdirectories}
    if len(set(split_kinds.values()) - {None}) < 2:
        return None
    training_splits = [child for child, kind in split_kinds.items() if kind == "train"]
    if not all(split_kinds.values()) and not any(map(_has_class_directories, training_splits)):
        return None
    if len(training_splits) != 1:
        names = ", ".join(child.name for child in split_kinds if split_kinds[child])
        raise MeanFlowError(
            f"{directory.path} contains the splits {names:.200}; expected exactly one training "
            "split. Pass the directory of the split to use."
        )
    return training_splits[0]


def _has_class_directories(directory: DirectoryNode) -> bool:
    while len(directory.image_subdirectories) == 1:
        directory = directory.image_subdirectories[0]
    return bool(directory.image_subdirectories) and not directory.listing.image_files


def _list_images_outside_split(
    directory: DirectoryNode, split: DirectoryNode
) -> list[SkippedEntry]:
    paths = [
        path
        for child in directory.image_subdirectories
        if child is not split
        for path in child.list_images()
    ]
    return [
        ("images outside the training split", path)
        for path in paths + directory.listing.image_files
    ]


def detect_version_1_layout(source: Path) -> DatasetLayout:
    """Lists the images as release 0.2.0 did, to resume a run that it started.

    Every subdirectory is a class, and classes are sorted lexically.
    """

    def filter_images(paths: Iterable[Path]) -> list[Path]:
        return sorted(
            path
            for path in paths
            if path.suffix.lower() in VERSION_1_SUFFIXES
            and not any(p[0] == "." or p == "__MACOSX" for p in path.relative_to(source).parts)
            and not (path.is_dir() or is_preview_directory(path.parent))
        )

    entries = sorted(source.iterdir())
    files_by_class = {
        path.name: files for path in entries if (files := filter_images(path.rglob("*")))
    }
    return DatasetLayout.from_class_files(
        source, files_by_class or {source.resolve().name: filter_images(entries)}, []
    )
