"""Compares the training step time with a direct implementation of the paper's algorithm.

All variants use the same network, batch, guidance and precision. Each runs in a separate process,
and their steps are interleaved.
"""

import typer

from meanflow_serve.system.devices import resolve_devices
from support.report import describe_host
from support.training_comparison import TRAINER_VARIANTS, choose_precision, measure_steps


def main(
    model: str = "T/4",
    batch: int = 64,
    rounds: int = 20,
    device: str = "auto",
    fp32: bool = False,
    compiled: bool = True,
) -> None:
    device = resolve_devices(device).primary_device
    precision = "fp32" if fp32 else choose_precision(device)
    variants = [variant for variant in TRAINER_VARIANTS if compiled or "compiled" not in variant]
    results = measure_steps(variants, (model, batch, device, precision), rounds)
    print(f"{model}, batch {batch}, {precision}, {rounds} rounds; {describe_host()}\n")
    print("| | Median ms | Speedup over baseline | Peak GB |\n|---|---|---|---|")
    baseline_seconds, _ = next(iter(results.values()))
    for variant, (median, peak_bytes) in results.items():
        speedup = baseline_seconds / median
        print(f"| {variant} | {median * 1e3:.0f} | {speedup:.2f} | {peak_bytes / 1e9:.2f} |")


if __name__ == "__main__":
    typer.run(main)
