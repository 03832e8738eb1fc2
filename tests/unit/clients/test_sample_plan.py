from collections import Counter

import pytest

from helpers import CLASS_NAMES
from meanflow_serve import MeanFlowError
from meanflow_serve.clients.sample_plan import SamplePlan, parse_classes


def test_sample_orders_match_published_protocols():
    assert list(SamplePlan(50_000, order="imf").iterate_rows(1000)) == [
        (i // 50, i ^ 42) for i in range(50_000)
    ]
    rows = list(SamplePlan(50_000).iterate_rows(1000))
    assert list(SamplePlan(50_000).iterate_rows(1000, 49_999)) == [(999, 49_999)]
    assert set(Counter(class_id for class_id, _ in rows[:5000]).values()) == {5}
    with pytest.raises(MeanFlowError, match="--first-seed"):
        SamplePlan(2, first_seed=2**32 - 1)


def test_parse_classes_accepts_ids_ranges_and_names():
    assert parse_classes(" 4 , 0 - 2,sea lion,", CLASS_NAMES) == (4, 0, 1, 2, 1)
    for text, message in [
        ("0-8", "0 to 6"),
        ("3-1", "descending range"),
        (",", "1 to"),
        ("-1", "0 to 6"),
        ("9" * 5000, "unknown"),
    ]:
        with pytest.raises(MeanFlowError, match=message):
            parse_classes(text, CLASS_NAMES)


def test_class_names_take_precedence_unless_numbers_first():
    names = ("1", "2", "3", "18-25")
    assert parse_classes("1,2-3,18-25,0", names) == (0, 1, 2, 3, 0)
    assert parse_classes("1,2-3", names, numbers_first=True) == (1, 2, 3)
