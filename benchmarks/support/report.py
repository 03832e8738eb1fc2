"""Host descriptions, peak memory readings, and tables and charts of benchmark results."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from meanflow_serve.protocol.fidelity import DEFAULT_MIN_PSNR, MAX_PSNR
from meanflow_serve.system.devices import get_cpu_precisions

PROJECT_LABEL = "meanflow-serve"  # the label prefix of every measurement that is not a baseline


def describe_host(isa_limit_title: str | None = None) -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = match[1] if match else platform.machine()
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    capabilities = (
        f"limited to {isa_limit_title}"
        if isa_limit_title
        else f"with {'/'.join(sorted(get_cpu_precisions()))}"
    )
    return f"{cpu_name}, {os.cpu_count()} cores {capabilities}{gpu}"


def reset_peak_rss(pids: list[int]) -> None:
    """Resets the peak RSS (VmHWM) of each process to its current RSS."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def get_peak_rss_bytes(pids: list[int]) -> int:
    """Returns the sum of the processes' peak RSS (VmHWM), which psutil does not expose on Linux."""
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))


@dataclass
class Measurement:
    label: str
    latencies: list[float] = field(default_factory=list)  # seconds
    min_psnr: float = MAX_PSNR  # dB
    throughput: float = 0.0  # images per second
    peak_bytes: int = 0

    @property
    def is_baseline(self) -> bool:
        return not self.label.startswith(PROJECT_LABEL)

    @property
    def median_latency(self) -> float:
        return statistics.median(self.latencies)

    @property
    def passes_parity(self) -> bool:
        """Whether every image reached `DEFAULT_MIN_PSNR`. Only then is its speed comparable."""
        return self.min_psnr >= DEFAULT_MIN_PSNR

    @property
    def title(self) -> str:
        return self.label + ("" if self.passes_parity else f" (under {DEFAULT_MIN_PSNR:.0f} dB)")


def find_fastest_baseline(
    measurements: list[Measurement], batched: bool = False
) -> Measurement | None:
    """Returns the fastest baseline that passes parity: by throughput if `batched`, else latency."""
    baselines = [
        measurement
        for measurement in measurements
        if measurement.passes_parity and measurement.is_baseline
    ]
    return min(
        baselines,
        key=lambda measurement: -measurement.throughput if batched else measurement.median_latency,
        default=None,
    )


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *row_lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([header_line, "|---" * len(header) + "|", *row_lines])


def format_measurements(measurements: list[Measurement]) -> str:
    fastest = find_fastest_baseline(measurements)
    header = ["", "Median, ms", "p99, ms", "Images/s", "Peak memory, GB", "Min PSNR, dB"]
    rows = [
        [
            measurement.title,
            f"{measurement.median_latency * 1e3:,.1f}",
            f"{np.percentile(measurement.latencies, 99) * 1e3:,.1f}",
            f"{measurement.throughput:,.2f}",
            f"{measurement.peak_bytes / 1e9:.1f}",
            f"{measurement.min_psnr:.1f}",
            f"{fastest.median_latency / measurement.median_latency:.2f}" if fastest else "",
        ]
        for measurement in measurements
    ]
    return format_markdown_table([*header, "Speedup over the fastest baseline"], rows)


def save_latency_chart(measurements: list[Measurement], model: str, host: str, path: Path) -> None:
    from matplotlib.figure import Figure

    measurements = sorted(measurements, key=lambda measurement: measurement.median_latency)
    figure = Figure(figsize=(9, 0.8 + 0.33 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    colors = ["#afb8c1" if measurement.is_baseline else "#1f6feb" for measurement in measurements]
    bars = axes.barh(
        [measurement.title for measurement in measurements],
        [measurement.median_latency * 1e3 for measurement in measurements],
        color=colors,
    )
    axes.bar_label(bars, fmt="{:,.0f} ms", padding=4)
    axes.set(xticks=[], xmargin=0.15)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle(f"{model}\nMedian latency per image; {host}", fontsize=10)
    figure.savefig(path, dpi=110)
