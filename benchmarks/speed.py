"""Compares the latency and throughput of the server and the baselines, in interleaved rounds.

The default MODEL is photo-b2, a latent DiT-B/2 constructed to output 256x256 photographs.
"""

import argparse
import sys
from pathlib import Path

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system.devices import resolve_devices
from support.arguments import parse_positive_int
from support.compare import ComparisonConfig, run_comparison
from support.implementations import (
    BASELINES,
    CPU_BASELINES,
    ENGINE,
    GPU_BASELINES,
    STANDALONE_ENGINES,
)
from support.isa_limits import ISA_LIMITS
from support.models import HEADLINE_MODEL, MODELS
from support.report import save_latency_chart


def parse_arguments() -> tuple[ComparisonConfig, Path | None]:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("model", nargs="?", help=f"{', '.join(MODELS)}, or a MODEL of `meanflow export`")
    add_argument(
        "--peers",
        nargs="*",
        choices=BASELINES,
        help="baselines to run; default: all for the device",
    )
    add_argument("--rounds", type=parse_positive_int, default=15)
    add_argument(
        "--batch",
        type=parse_positive_int,
        help="batch size for the throughput measurement; default: 32 on a GPU, else 1",
    )
    add_argument("--device", default="auto")
    add_argument(
        "--precision",
        choices=["auto", "fp32"],
        default="auto",
        help="precision of the server and the baselines",
    )
    add_argument(
        "--hold",
        choices=ISA_LIMITS,
        dest="isa_limit",
        help="limit the CPU's instruction set to AVX2, or to AVX-512 VNNI without bfloat16",
    )
    add_argument(
        "--reuse-export", action="store_true", help="use the cached export if there is one"
    )
    add_argument(
        "--engine-only",
        action="store_true",
        help="run engines without the server: torch on a CPU, all engines on a GPU",
    )
    add_argument(
        "--random-weights",
        action="store_true",
        help="use iMF-B/2 with random weights, which needs no download",
    )
    add_argument("--chart", type=Path, help="save a PNG latency chart to this path")
    args = parser.parse_args()
    if args.random_weights and (args.model or not args.engine_only):
        parser.error("--random-weights requires --engine-only and cannot be used with MODEL")
    device = resolve_devices(args.device).primary_device
    on_cpu = device == "cpu"
    if not on_cpu and (args.isa_limit or {"openvino", "ncnn"} & set(args.peers or ())):
        parser.error("--hold, openvino and ncnn require --device cpu")
    model = None if args.random_weights else args.model or HEADLINE_MODEL
    if model and model not in MODELS and Path(model).exists():
        model = str(Path(model).resolve())
    baselines = (CPU_BASELINES if on_cpu else GPU_BASELINES) if args.peers is None else args.peers
    engines = [ENGINE] if on_cpu else list(STANDALONE_ENGINES)
    config = ComparisonConfig(
        model,
        (*baselines, *engines * args.engine_only),
        args.rounds,
        args.batch or (1 if on_cpu else 32),
        device,
        args.precision,
        args.isa_limit,
        include_server=not args.engine_only,
        reuse_export=args.reuse_export,
    )
    return config, args.chart


def main() -> None:
    config, chart_file = parse_arguments()
    result = run_comparison(config)
    print(result)
    for measurement in result.measurements:
        if not measurement.is_baseline and len(measurement.latencies) >= 10:
            ratio = measurement.latencies[0] / measurement.latencies[9]
            print(f"- {measurement.label}: the first latency was {ratio:.2f}x the tenth.")
    if chart_file:
        save_latency_chart(result.measurements, result.model, result.host, chart_file)
    if result.failures:
        sys.exit("\n".join(result.failures))


if __name__ == "__main__":
    try:
        main()
    except MeanFlowError as error:
        sys.exit(str(error))
