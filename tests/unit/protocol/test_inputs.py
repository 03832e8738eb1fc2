import difflib

import pytest

from helpers import CLASS_NAMES
from meanflow_serve.checkpoints.families.family import get_default_class_names
from meanflow_serve.errors import InvalidInput
from meanflow_serve.protocol.inputs import resolve_class_id

IMAGENET_CLASS_NAMES = get_default_class_names(1000)


@pytest.mark.parametrize(
    ("names", "value", "class_id"),
    [
        (CLASS_NAMES, " sea_lion", 1),
        (CLASS_NAMES, "CAFE\u0301", 5),
        (CLASS_NAMES, "7", 6),
        (IMAGENET_CLASS_NAMES, "Golden Retriever", 207),
        (IMAGENET_CLASS_NAMES, "tench", 0),
        (IMAGENET_CLASS_NAMES, "tinca tinca", 0),
        (IMAGENET_CLASS_NAMES, "tench, Tinca tinca", 0),
        (IMAGENET_CLASS_NAMES, "missile", 657),
        (IMAGENET_CLASS_NAMES, "cardigan", 474),
        (IMAGENET_CLASS_NAMES, " 207", 207),
        (("1", "2", "3"), "1", 0),
        (("1", "2", "3"), 1, 1),
        (IMAGENET_CLASS_NAMES, "toilet paper", 999),
    ],
)
def test_resolve_class_id_matches_normalized_names_and_synonyms(names, value, class_id):
    assert resolve_class_id(value, names) == class_id


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("crane", r"ambiguous.*\(134\).*\(517\)"),
        (10**5000, "not a number of over 60 digits"),
        ("golden retreiver", r"unknown.*'golden retriever' \(207\)"),
        ("retriever", r"unknown.*'golden retriever' \(207\)"),
    ],
    ids=["shared", "huge", "misspelled", "partial"],
)
def test_resolve_class_id_rejects_ambiguous_and_unknown_values(value, message):
    with pytest.raises(InvalidInput, match=message):
        resolve_class_id(value, IMAGENET_CLASS_NAMES)


@pytest.mark.parametrize(
    "value", ["speceis number 4711", "zpecies number 4711", "species numbr 4711"]
)
def test_suggestions_use_bounded_number_of_comparisons(value, monkeypatch):
    names = tuple(f"species number {i}" for i in range(10_000))
    compared_names, real_set_seq1 = [], difflib.SequenceMatcher.set_seq1

    def record_comparison(matcher, name):
        compared_names.append(name)
        real_set_seq1(matcher, name)

    monkeypatch.setattr(difflib.SequenceMatcher, "set_seq1", record_comparison)
    with pytest.raises(InvalidInput, match=r"Nearest: 'species number 4711' \(4711\)"):
        resolve_class_id(value, names)
    assert 0 < len(compared_names) < 60
