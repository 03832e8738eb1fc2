"""Runs the GPU tests, times the engines and a training step, and prints one table.

The three jobs compile concurrently and are then timed sequentially. `tests/gpu/run.sh` installs the
packages that a minimal GPU host lacks, and runs this command.
"""

import argparse
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from meanflow_serve.system.devices import resolve_devices
from support import compare, training_comparison
from support.implementations import GPU_BASELINES, STANDALONE_ENGINES
from support.report import describe_host, find_fastest_baseline, format_markdown_table

ROOT = Path(__file__).parents[1]
BUILD_TIMEOUT_SECONDS = 450  # leaves time to measure within ten minutes
ROUND_COUNT = 30
TABLE_HEADER = ["Workload", "Implementation", "Median, ms", "Images/s", "Min PSNR, dB", "Speedup"]

TableRows = list[list[str]]


class TimingScheduler:
    """A barrier and a lock: a job is timed only while no other job is compiling or being timed."""

    def __init__(self, job_count: int) -> None:
        self._job_count, self._ready_thread_ids = job_count, set[int]()
        self._condition = threading.Condition()

    @contextmanager
    def exclusive_timing(self) -> Iterator[None]:
        with self._condition:
            self._ready_thread_ids.add(threading.get_ident())
            self._condition.notify_all()
            self._condition.wait_for(lambda: len(self._ready_thread_ids) == self._job_count)
            yield

    def run_job(self, job: Callable[[], TableRows]) -> TableRows:
        """Returns the job's table rows, or one failure row if it raises an exception."""
        try:
            return job()
        except Exception as error:
            traceback.print_exc()
            return [make_failure_row(job.__name__, f"{error!r:.200}")]
        finally:
            with self.exclusive_timing():
                pass


def make_failure_row(workload: str, message: str) -> list[str]:
    return [workload, f"FAILED: {message}", "", "", "", ""]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--model", help="a MODEL of `meanflow export`; default: iMF-B/2 with random weights"
    )
    add_argument("--device", default="cuda")
    add_argument("--batch", type=int, default=32, help="batch size for the throughput measurement")
    add_argument("--training-model", default="B/2")
    add_argument("--training-batch", type=int, default=64)
    add_argument("--tests", default="not serve", help="pytest's -k expression")
    return parser.parse_args()


def main() -> None:
    arguments, scheduler = parse_arguments(), TimingScheduler(3)
    device = resolve_devices(arguments.device).primary_device

    def run_tests() -> TableRows:
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-k", arguments.tests, "-q"]
        command += ["--numprocesses", "auto", "--maxprocesses", "4"]
        result = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=BUILD_TIMEOUT_SECONDS
        )
        print(result.stdout)
        summary = result.stdout.splitlines()[-1]
        if result.returncode:
            return [make_failure_row("GPU tests", summary)]
        return [["GPU tests", summary, "", "", "", ""]]

    def compare_engines() -> TableRows:
        implementations = (*GPU_BASELINES, *STANDALONE_ENGINES)
        config = compare.ComparisonConfig(
            arguments.model,
            implementations,
            ROUND_COUNT,
            arguments.batch,
            device,
            include_server=False,
        )
        result = compare.run_comparison(config, scheduler.exclusive_timing, BUILD_TIMEOUT_SECONDS)
        print(*result.profiles, *result.notes, sep="\n\n")
        baseline = find_fastest_baseline(result.measurements)
        batched_baseline = find_fastest_baseline(result.measurements, batched=True)
        assert baseline and batched_baseline, "no baseline reached 40 dB"
        return [
            [
                result.model,
                measurement.title,
                f"{measurement.median_latency * 1e3:,.2f}",
                f"{measurement.throughput:,.0f}",
                f"{measurement.min_psnr:.1f}",
                f"{baseline.median_latency / measurement.median_latency:.2f}; "
                f"{measurement.throughput / batched_baseline.throughput:.2f} batched",
            ]
            for measurement in result.measurements
        ] + [make_failure_row(result.model, failure) for failure in result.failures]

    def compare_training() -> TableRows:
        model, batch_size = arguments.training_model, arguments.training_batch
        results = training_comparison.measure_steps(
            training_comparison.GPU_TRAINER_VARIANTS,
            (model, batch_size, device, training_comparison.choose_precision(device)),
            ROUND_COUNT,
            scheduler.exclusive_timing,
            BUILD_TIMEOUT_SECONDS,
        )
        baseline_seconds, _ = next(iter(results.values()))
        workload = f"Training step, {model}, batch {batch_size}"
        return [
            [
                workload,
                label,
                f"{seconds * 1e3:,.1f}",
                f"{batch_size / seconds:,.0f}",
                "",
                f"{baseline_seconds / seconds:.2f}",
            ]
            for label, (seconds, _) in results.items()
        ]

    jobs = run_tests, compare_engines, compare_training
    with ThreadPoolExecutor(len(jobs)) as threads:
        rows = [row for job_rows in threads.map(scheduler.run_job, jobs) for row in job_rows]
    print(f"\n{describe_host()}\n\n{format_markdown_table(TABLE_HEADER, rows)}")
    sys.exit(any(row[1].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    main()
