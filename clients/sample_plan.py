"""The class and seed of each row of a sample run, and the record that identifies the run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from meanflow_serve.errors import InvalidInput
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.protocol.inputs import (
    MAX_SEED,
    match_class_name,
    parse_integer,
    resolve_class_id,
)
from meanflow_serve.system.files import SAMPLE_RECORD_FORMAT

SAMPLE_FORMAT_VERSION = 1
IMF_SEED = 42
MAX_SELECTED_CLASSES = 8000  # limits --classes so that the record fits in a zip file's comment

SampleOrder = Literal["mixed", "imf"]


@dataclass(frozen=True)
class SamplePlan:
    """The images that a sample run generates.

    The class and field names are stored: sweep keys hash its repr, and records hold its fields.
    """

    count: int
    first_seed: int = 0
    order: SampleOrder = "mixed"
    classes: tuple[int, ...] | None = None  # None selects all classes

    def __post_init__(self) -> None:
        if self.first_seed + self.count - 1 > MAX_SEED:
            raise InvalidInput(f"The last seed would exceed {MAX_SEED}. Lower --first-seed.")

    def iterate_rows(self, num_classes: int, start: int = 0) -> Iterator[tuple[int, int]]:
        """Yields the class ID and seed of each row, beginning at row `start`."""
        classes = self.classes or range(num_classes)
        for i in range(start, self.count):
            if self.order == "mixed":
                yield classes[i % len(classes)], self.first_seed + i
            else:  # i // 50 for 50,000 images of 1,000 classes
                yield classes[i * len(classes) // self.count], (self.first_seed + i) ^ IMF_SEED


def parse_classes(
    text: str, class_names: tuple[str, ...], numbers_first: bool = False
) -> tuple[int, ...]:
    """Parses a comma-separated list of class IDs, ranges and names, such as "3,10-19,tench".

    A class name takes precedence over an ID with the same digits. `numbers_first` reverses this,
    to resume runs started by release 0.6.0.
    """
    classes: list[int] = []
    for item in filter(None, map(str.strip, text.split(","))):
        first, last = (parse_integer(item.split("-", 1)[end]) for end in (0, -1))
        if (
            first is None
            or last is None
            or (match_class_name(item, class_names) and not numbers_first)
        ):
            classes.append(resolve_class_id(item, class_names))
        elif first > last:
            raise InvalidInput(f"--classes has the descending range {item}.")
        else:  # a range is equivalent to listing its numbers
            numbers = range(first, last + 1)[: MAX_SELECTED_CLASSES + 1]
            classes += (
                resolve_class_id(n if numbers_first else str(n), class_names) for n in numbers
            )
    if not 0 < len(classes) <= MAX_SELECTED_CLASSES:
        raise InvalidInput(
            f"--classes must select 1 to {MAX_SELECTED_CLASSES} classes, such as 3,10-19."
        )
    return tuple(classes)


class SampleRecord(BaseModel):
    """A run's plan and model metadata, stored with its samples."""

    format: str = SAMPLE_RECORD_FORMAT
    format_version: int = SAMPLE_FORMAT_VERSION
    samples: SamplePlan
    model: dict[str, Any]

    @classmethod
    def from_plan(cls, plan: SamplePlan, info: ModelInfo) -> "SampleRecord":
        excluded_fields = {"max_batch", "max_queue", "images_per_second", "class_names"}
        return cls(samples=plan, model=info.model_dump(mode="json", exclude=excluded_fields))

    def describe_difference(self, other: "SampleRecord") -> str | None:
        """Describes the first image-affecting setting that differs from `other`, if any."""
        actual, expected = (
            {"fingerprint": record.model["fingerprint"], **vars(record.samples)}
            for record in (self, other)
        )
        key = next((key for key in actual if actual[key] != expected[key]), None)
        return key and f"{key.replace('_', ' ')} {actual[key]!s:.60}, not {expected[key]!s:.60}"
