import time

import pytest

from goals import TARGETS, SpeedTarget, format_export_table, format_speed_table
from support.artifact_cache import get_or_create_artifact
from support.autotune import select_fastest_config
from support.compare import ComparisonConfig, ComparisonResult, StartupMetrics
from support.models import MODELS
from support.report import Measurement, format_measurements


def make_stage_loader(name, seconds):
    def run_stage(names):
        time.sleep(seconds)
        return [[*names, name]]

    return lambda: run_stage


STAGES = [
    {
        "exact network": make_stage_loader("exact", 0.01),
        "lossy network": make_stage_loader("lossy", 0),
    },
    {
        "exact decoder": make_stage_loader("exact", 0.05),
        "lossy decoder": make_stage_loader("lossy", 0),
    },
]


@pytest.mark.parametrize(
    ("psnr_penalty", "expected_label", "rejected_count"),
    [
        (5, "lossy network, lossy decoder", 0),
        (15, "exact network, lossy decoder", 1),
        (25, "exact network, exact decoder", 3),
    ],
)
def test_autotune_selects_fastest_config_that_reaches_40_db(
    psnr_penalty, expected_label, rejected_count
):
    tuned = select_fastest_config(
        STAGES, [[]], lambda run: 60 - psnr_penalty * run([])[0].count("lossy")
    )
    assert tuned.label == expected_label
    assert tuned.run([])[0] == [part.split()[0] for part in expected_label.split(", ")]
    assert sum("was rejected" in note for note in tuned.notes) == rejected_count


def make_measurements(server_psnr=41.0):
    return [
        Measurement("lossy", [0.1], min_psnr=39.9, throughput=10),
        Measurement("low latency", [0.4], throughput=2.5),
        Measurement("high throughput", [0.5], throughput=4),
        Measurement("meanflow-serve: POST /generate", [0.2], min_psnr=server_psnr, throughput=5),
    ]


def parse_table_cells(markdown):
    return [line.strip("| ").split(" | ") for line in markdown.splitlines()[2:]]


def test_baseline_below_40_db_is_listed_but_excluded_from_speedup():
    lossy, *_, server = parse_table_cells(format_measurements(make_measurements()))
    assert lossy[0] == "lossy (under 40 dB)"
    assert server[-1] == "2.00"


def test_speed_target_checks_latency_throughput_and_psnr():
    config = ComparisonConfig("model", (), 1, batch_size=4)
    results = [
        (SpeedTarget(config, 1.5), ComparisonResult(config, "M", "CPU", make_measurements(psnr)))
        for psnr in (41, 39)
    ]
    unbatched, batched, low_psnr, _ = parse_table_cells(format_speed_table(results))
    assert unbatched == ["M", "CPU", "low latency", "400", "200", "41.0", "2.00", "1.5", "Yes"]
    assert batched[2:] == ["high throughput", "250", "200", "41.0", "1.25", "1.5", "No"]
    assert low_psnr[-1] == "No"


def test_start_times_are_stated_in_eager_images():
    target = TARGETS["headline"]
    measurements = [*make_measurements(), Measurement("PyTorch eager float32", [4.0])]
    result = ComparisonResult(
        target.config, "M", "CPU", measurements, startup=StartupMetrics(120, 4.2e9, 6)
    )
    [row] = parse_table_cells(format_export_table([(target, result)]))
    assert row[-1] == "30 (25) and 1.5 (2) eager images, 4.2 (5) GB"


def test_targets_exclude_tuning_photo_set():
    assert not any("tuning" in MODELS[target.config.model].caption for target in TARGETS.values())


def test_artifact_cache_writes_once_and_discards_failed_writes():
    def write_and_fail(path):
        path.write_text("partial")
        raise OSError

    with pytest.raises(OSError):
        get_or_create_artifact("example", write_and_fail)
    get_or_create_artifact("example", lambda path: path.write_text("complete"))
    assert get_or_create_artifact("example", write_and_fail).read_text() == "complete"
