"""Lists the image files in a directory tree, and records the skipped entries by category."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from meanflow_serve.data.image_io import IMAGE_SUFFIXES, TIFF_SUFFIXES
from meanflow_serve.system.files import (
    GENERATE_SOFTWARE_TAG,
    RUN_CHECKPOINT_FILE,
    RUN_PREVIEWS_DIRECTORY,
    SAMPLE_RECORD_FILE,
    SAMPLE_RECORD_FORMAT,
    SWEEP_GRIDS_DIRECTORY,
    SWEEP_PLOT_FILE,
    SWEEP_WORK_DIRECTORY,
)

# Metadata that archivers, operating systems and file servers create. Some contains thumbnails.
OS_METADATA_PATTERN = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|@__thumb|[@#$]recycle(\.bin)?|RECYCLER|lost\+found"
    r"|System Volume Information|PaxHeaders?(\.\w+)?|Thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)
UNSUPPORTED_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),  # camera raw formats
    *(".exr", ".heic", ".heif", ".jxl", ".svg"),
}

SkippedEntry = tuple[str, Path]  # (category, path); the category is a plural noun for the log
OTHER_FILES = "other files"
MARKER_SEARCH_BYTES = 512  # meanflow writes its marker within this prefix of an output file


def is_preview_directory(directory: Path) -> bool:
    """Returns whether `directory` contains a training run's previews, which are not data."""
    return (
        directory.name == RUN_PREVIEWS_DIRECTORY
        and (directory.parent / RUN_CHECKPOINT_FILE).exists()
    )


def is_meanflow_output(path: Path) -> bool:
    """Returns whether `evaluate`, `sample` or `generate` wrote the file or directory `path`."""
    if (
        path.name in (SWEEP_PLOT_FILE, SWEEP_GRIDS_DIRECTORY)
        and path.with_name(SWEEP_WORK_DIRECTORY).is_dir()
    ):
        return True
    if path.suffix.lower() in (".png", *TIFF_SUFFIXES):
        return _has_marker(path, GENERATE_SOFTWARE_TAG)
    return path.is_dir() and _has_marker(path / SAMPLE_RECORD_FILE, SAMPLE_RECORD_FORMAT)


def _has_marker(path: Path, marker: str) -> bool:
    if not path.is_file():  # opening a FIFO would block
        return False
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return marker.encode() in file.read(MARKER_SEARCH_BYTES)
    return False


@dataclass
class DirectoryListing:
    """The entries of one directory. Each list is sorted by name."""

    image_files: list[Path] = field(default_factory=list)
    subdirectories: list["DirectoryNode"] = field(default_factory=list)
    skipped: list[SkippedEntry] = field(default_factory=list)


class DirectoryNode:
    """A directory that is scanned lazily, at most once. Symlinks are followed."""

    def __init__(
        self, path: Path, ancestors: frozenset[Path] = frozenset(), skip_outputs: bool = False
    ) -> None:
        self._skip_outputs = skip_outputs
        self.path, self.name, self._resolved_path = path, path.name, path.resolve()
        # A symlink to an ancestor would form a cycle, and include the images of other classes.
        self._ancestors = ancestors | {self._resolved_path, *self._resolved_path.parents}

    @cached_property
    def listing(self) -> DirectoryListing:
        listing = DirectoryListing()
        with os.scandir(self.path) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            path = self.path / entry.name
            is_broken_link = entry.is_symlink() and not path.exists()
            if OS_METADATA_PATTERN.fullmatch(entry.name):
                listing.skipped.append(("hidden or system files", path))
            elif self._skip_outputs and is_meanflow_output(path):
                listing.skipped.append(("outputs of meanflow", path))
            elif path.suffix.lower() in IMAGE_SUFFIXES and (is_broken_link or entry.is_file()):
                listing.image_files.append(path)  # a broken symlink raises when it is opened
            elif is_broken_link:
                listing.skipped.append(("broken symlinks", path))
            elif path.suffix.lower() in UNSUPPORTED_SUFFIXES:
                listing.skipped.append(("images to convert to JPEG or PNG", path))
            elif not entry.is_dir():
                listing.skipped.append((OTHER_FILES, path))
            elif is_preview_directory(path):
                listing.skipped.append(("previews of training runs", path))
            elif path.resolve() in self._ancestors:
                listing.skipped.append(("cyclic symlinks", path))
            else:
                listing.subdirectories.append(
                    DirectoryNode(path, self._ancestors, self._skip_outputs)
                )
        return listing

    def walk(self) -> Iterator[DirectoryListing]:
        """Yields the listings of this tree depth-first, visiting each resolved path once."""
        visited_paths, stack = set(), [self]
        while stack:
            directory = stack.pop()
            if directory._resolved_path not in visited_paths:
                visited_paths.add(directory._resolved_path)
                stack += reversed(directory.listing.subdirectories)
                yield directory.listing

    def list_images(self) -> list[Path]:
        """Returns the image files at any depth, sorted by path."""
        return sorted(path for listing in self.walk() for path in listing.image_files)

    @cached_property
    def image_subdirectories(self) -> list["DirectoryNode"]:
        """The subdirectories that contain an image at any depth."""
        return [
            subdirectory
            for subdirectory in self.listing.subdirectories
            if any(listing.image_files for listing in subdirectory.walk())
        ]
