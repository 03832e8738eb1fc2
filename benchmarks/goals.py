"""Measures the project's speed targets on this CPU, and prints Markdown tables.

Prints each target's comparison as soon as it finishes, then the speed and export summaries.
"""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from support.arguments import parse_positive_int
from support.compare import ComparisonConfig, ComparisonResult, run_comparison
from support.implementations import CPU_BASELINES
from support.isa_limits import ISA_LIMITS, is_supported, masks_any_feature
from support.models import HEADLINE_MODEL, MODELS, TRAINED_UNET
from support.report import find_fastest_baseline, format_markdown_table, save_latency_chart

# The other baselines are much slower, so most targets omit them.
FAST_BASELINES = ("openvino", "ncnn")
# The headline model's start targets. The times are in units of one eager float32 image.
MAX_COLD_START_IMAGES, MAX_WARM_START_IMAGES, MAX_EXPORT_BYTES = 25, 2, 5e9


@dataclass(frozen=True)
class SpeedTarget:
    config: ComparisonConfig
    min_speedup: float  # over the fastest baseline
    has_start_targets: bool = False


def _make_http_config(
    model: str, round_count: int, baselines: tuple[str, ...] = FAST_BASELINES, **options: object
) -> ComparisonConfig:
    return ComparisonConfig(model, baselines, round_count, include_grpc=False, **options)


TARGETS = {
    "headline": SpeedTarget(ComparisonConfig(HEADLINE_MODEL, CPU_BASELINES, 10), 2.5, True),
    "vnni": SpeedTarget(_make_http_config(HEADLINE_MODEL, 8, isa_limit="vnni"), 2.5),
    "avx2": SpeedTarget(_make_http_config(HEADLINE_MODEL, 8, isa_limit="avx2"), 2.5),
    "pmf": SpeedTarget(_make_http_config("synthetic-pmf-b16", 20, ("openvino",)), 2),
    "pmf-vnni": SpeedTarget(
        _make_http_config("synthetic-pmf-b16", 20, ("openvino",), isa_limit="vnni"), 2
    ),
    "pmf-avx2": SpeedTarget(
        _make_http_config("synthetic-pmf-b16", 20, ("openvino",), isa_limit="avx2"), 2
    ),
    "unet": SpeedTarget(ComparisonConfig(TRAINED_UNET, CPU_BASELINES, 50, include_grpc=False), 2),
    "unet-vnni": SpeedTarget(_make_http_config(TRAINED_UNET, 20, isa_limit="vnni"), 2),
    "unet-avx2": SpeedTarget(_make_http_config(TRAINED_UNET, 20, isa_limit="avx2"), 2),
    # ONNX Runtime runs only float32, so it is most competitive on this target.
    "fp32": SpeedTarget(
        _make_http_config(
            HEADLINE_MODEL, 8, ("onnx", *FAST_BASELINES), precision="fp32", batch_size=4
        ),
        1,
    ),
    "512": SpeedTarget(_make_http_config("photo-b2-512", 4), 2.5),
    "large": SpeedTarget(_make_http_config("photo-l2", 8), 2.5),
}


def _describe_workload(result: ComparisonResult) -> list[str]:
    return [
        result.model + ", `--precision fp32`" * (result.config.precision == "fp32"),
        result.host,
    ]


def format_speed_table(results: list[tuple[SpeedTarget, ComparisonResult]]) -> str:
    rows = []
    for target, result in results:
        server = next(
            measurement for measurement in result.measurements if not measurement.is_baseline
        )
        for batched in [False, True][: 1 + (result.config.batch_size > 1)]:
            workload, host = _describe_workload(result)
            workload += f", in batches of {result.config.batch_size}" * batched
            if (baseline := find_fastest_baseline(result.measurements, batched)) is None:
                rows.append([workload, host, "No baseline reached 40 dB", *[""] * 6])
                continue
            baseline_seconds, server_seconds = (
                1 / measurement.throughput if batched else measurement.median_latency
                for measurement in (baseline, server)
            )
            values = [
                f"{baseline_seconds * 1e3:,.0f}",
                f"{server_seconds * 1e3:,.0f}",
                f"{server.min_psnr:.1f}",
            ]
            is_met = (
                server.passes_parity and baseline_seconds / server_seconds >= target.min_speedup
            )
            outcome = [
                f"{baseline_seconds / server_seconds:.2f}",
                f"{target.min_speedup:g}",
                "Yes" if is_met else "No",
            ]
            rows.append([workload, host, baseline.label, *values, *outcome])
    header = ["Model", "CPU", "Fastest baseline", "Baseline, ms/image", "`POST /generate`, ms"]
    return format_markdown_table([*header, "Min PSNR, dB", "Speedup", "Target", "Met"], rows)


def format_export_table(results: list[tuple[SpeedTarget, ComparisonResult]]) -> str:
    rows = []
    for target, result in results:
        startup, outcome = result.startup, "No target"
        seconds = startup.cold_start_seconds, startup.warm_start_seconds
        if target.has_start_targets:
            eager = next(x for x in result.measurements if "eager" in x.label)
            cold, warm = (value / eager.median_latency for value in seconds)
            outcome = (
                f"{cold:.0f} ({MAX_COLD_START_IMAGES}) and {warm:.1f} ({MAX_WARM_START_IMAGES}) "
                f"eager images, {startup.peak_bytes / 1e9:.1f} ({MAX_EXPORT_BYTES / 1e9:g}) GB"
            )
        values = f"{seconds[0]:.0f} s", f"{startup.peak_bytes / 1e9:.1f} GB", f"{seconds[1]:.1f} s"
        rows.append([*_describe_workload(result), *values, outcome])
    header = ["Model", "CPU", "Cold start, including export", "Peak memory", "Warm start"]
    return format_markdown_table([*header, "Measured (target)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)}; default: all")
    add_argument("--rounds", type=parse_positive_int, help="override each target's round count")
    add_argument(
        "--tuning", action="store_true", help="use the tuning photo set instead of the held-out set"
    )
    add_argument(
        "--chart", type=Path, help="save a PNG latency chart of the first target to this path"
    )
    args = parser.parse_args()
    if unknown_names := set(args.targets) - set(TARGETS):
        parser.error(f"unknown target {min(unknown_names)!r}. Choose from: {', '.join(TARGETS)}")

    results, failed_names = [], []
    for name in args.targets or TARGETS:
        config = TARGETS[name].config
        if config.isa_limit and not is_supported(isa_limit := ISA_LIMITS[config.isa_limit]):
            print(f"Skipped {name}: this CPU does not support {isa_limit.required_flag}.\n")
            continue
        if config.isa_limit and not args.targets and not masks_any_feature(isa_limit):
            print(f"Skipped {name}: its ISA limit has no effect on this CPU.\n")
            continue
        if args.tuning and f"{config.model}-tuning" in MODELS:
            config = replace(config, model=f"{config.model}-tuning")
        try:
            result = run_comparison(replace(config, round_count=args.rounds or config.round_count))
        except Exception as error:  # keep the other targets' results, which take minutes each
            print(f"Target {name} failed. {type(error).__name__}: {error}", file=sys.stderr)
            failed_names.append(name)
            continue
        print(f"{result}\n", flush=True)
        if args.chart and not results:
            save_latency_chart(result.measurements, result.model, result.host, args.chart)
        results.append((TARGETS[name], result))
    print(f"{format_speed_table(results)}\n\n{format_export_table(results)}")
    if failed_names:
        sys.exit(f"Failed targets: {', '.join(failed_names)}.")


if __name__ == "__main__":
    main()
