"""Compares the server with baseline implementations on the same inputs, with interleaved runs."""

import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.protocol.fidelity import compute_min_psnr
from support import isa_limits
from support.implementations import (
    FIRST_SEED,
    BenchmarkWorkload,
    InferenceWorker,
    NotApplicableError,
    ReferenceImages,
)
from support.models import MODELS, get_model_path
from support.report import (
    PROJECT_LABEL,
    Measurement,
    describe_host,
    format_measurements,
    get_peak_rss_bytes,
    reset_peak_rss,
)
from support.workers import start_worker

THROUGHPUT_DURATION_SECONDS = 3.0
HTTP_CLIENT_COUNT, GRPC_CLIENT_COUNT = 32, 4
# These runtimes have no environment variable that limits their instruction set.
BASELINES_NEEDING_CPUID_MASK = ("ncnn", "onnx")
SERVER = "server"

TimedImage = tuple[NDArray[np.uint8], float]  # an image and its latency in seconds


@dataclass(frozen=True)
class ComparisonConfig:
    model: str | None  # a key of `MODELS`, or a MODEL argument of `meanflow export`
    implementations: tuple[str, ...]  # names from `BASELINES` and `STANDALONE_ENGINES`
    round_count: int
    batch_size: int = 1
    device: str = "cpu"
    precision: str = "auto"
    isa_limit: str | None = None
    include_server: bool = True
    include_grpc: bool = True  # whether the server is also timed through gRPC
    reuse_export: bool = False


@dataclass(frozen=True)
class StartupMetrics:
    """The server's startup times, and its peak memory during the cold start."""

    cold_start_seconds: float  # includes the export
    peak_bytes: int
    warm_start_seconds: float


@dataclass
class ComparisonResult:
    config: ComparisonConfig
    model: str
    host: str
    measurements: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Implementations that failed to start on a GPU.
    failures: list[str] = field(default_factory=list)
    profiles: list[str] = field(default_factory=list)  # GPU kernel profiles, as text
    startup: StartupMetrics | None = None

    def __str__(self) -> str:
        config = self.config
        heading = f"{self.model}; {self.host}; {config.round_count} rounds"
        heading += f"; --precision {config.precision}" * (config.precision != "auto")
        heading += f"; images/s in batches of {config.batch_size}" * (config.batch_size > 1)
        notes = "".join(f"\n- {note}" for note in self.notes)
        return f"{heading}.\n\n{format_measurements(self.measurements)}\n{notes}"


@dataclass
class BenchmarkTarget:
    """A running implementation or server endpoint, and its measurement."""

    measurement: Measurement
    pids: list[int]
    generate_one: Callable[[int, int], TimedImage]  # takes a class ID and a seed
    # Generates one image per seed at maximum throughput.
    generate_many: Callable[[Sequence[int]], object]
    profile_kernels: Callable[[int], str] | None = None  # takes a batch size


def run_comparison(
    config: ComparisonConfig,
    exclusive_timing: Callable[[], AbstractContextManager[None]] = nullcontext,
    timeout_seconds: float | None = None,
) -> ComparisonResult:
    """Starts all implementations, then times them inside the `exclusive_timing` context.

    `timeout_seconds` limits the startup of each worker process.
    """
    isa_limit = isa_limits.ISA_LIMITS.get(config.isa_limit)
    if isa_limit and not isa_limits.is_supported(isa_limit):
        raise MeanFlowError(f"This CPU does not support {isa_limit.required_flag}. Omit --hold.")
    benchmark_model = MODELS.get(config.model)
    model = str(get_model_path(config.model)) if benchmark_model else config.model
    workload = BenchmarkWorkload(
        model,
        config.device,
        config.batch_size,
        config.round_count,
        config.precision == "fp32",
        bool(isa_limit),
    )
    with start_worker() as (pool, _):  # keeps the model out of this process's memory
        reference = pool.submit(ReferenceImages.from_workload, workload).result()
    height, width = reference.images.shape[1:3]
    title = f"{reference.description}, {width}x{height}" + (
        f", {benchmark_model.caption}" if benchmark_model else ""
    )
    result = ComparisonResult(config, title, describe_host(isa_limit and isa_limit.title))
    environment = isa_limits.make_environment(isa_limit) if isa_limit else {}
    unlimited_baselines = (
        BASELINES_NEEDING_CPUID_MASK if isa_limit and "LD_PRELOAD" not in environment else ()
    )

    with patch.dict(os.environ, environment), ExitStack() as stack:

        def start_targets(name: str) -> list[BenchmarkTarget]:
            try:
                if name in unlimited_baselines:
                    raise NotApplicableError(
                        "limiting its ISA requires a C compiler and CPUID faulting"
                    )
                if name == SERVER:
                    return _start_server_targets(stack, workload, reference, result)
                return [
                    _start_worker_target(stack, name, workload, reference, result, timeout_seconds)
                ]
            except NotApplicableError as reason:
                result.notes.append(f"Skipped {name}: {reason}.")
            except Exception as error:
                if config.device == "cpu":
                    raise
                traceback.print_exc()  # GPU time is limited, so measure the others anyway
                result.failures.append(f"{name} failed to start: {error!r:.200}")
            return []

        # On a CPU, start sequentially so that autotuning is undisturbed, and export first, before
        # any baseline uses memory. On a GPU, compile concurrently.
        names = [SERVER] * config.include_server + list(config.implementations)
        with ThreadPoolExecutor(1 if config.device == "cpu" else len(names)) as threads:
            targets = sorted(
                chain(*threads.map(start_targets, names)),
                key=lambda target: not target.measurement.is_baseline,
            )
        with exclusive_timing():
            result.measurements = _measure_targets(targets, config.batch_size, reference)
            for target, batch_size in product(targets, sorted({1, config.batch_size})):
                if target.profile_kernels and config.device != "cpu":
                    title = f"{target.measurement.label} at batch size {batch_size}, µs per image:"
                    result.profiles.append(f"{title}\n{target.profile_kernels(batch_size)}")
    return result


def _start_worker_target(
    stack: ExitStack,
    name: str,
    workload: BenchmarkWorkload,
    reference: ReferenceImages,
    result: ComparisonResult,
    timeout_seconds: float | None,
) -> BenchmarkTarget:
    print(f"Starting {name}.", file=sys.stderr)
    # Kill the worker if its startup times out, so that its compilation cannot disturb the timing.
    with ExitStack() as startup_stack:
        pool, pid = startup_stack.enter_context(start_worker())
        label, autotune_notes = pool.submit(
            InferenceWorker.start, name, workload, reference
        ).result(timeout_seconds)
        stack.push(startup_stack.pop_all())
    if autotune_notes:
        pool.submit(InferenceWorker.release_memory).result()
        result.notes.append(f"Autotuning of {name}: {' '.join(autotune_notes)}")

    def generate_one(class_id: int, seed: int) -> TimedImage:
        images, seconds = pool.submit(InferenceWorker.generate_timed, [class_id], [seed]).result()
        return images[0], seconds

    def generate_many(seeds: Sequence[int]) -> object:
        return pool.submit(
            InferenceWorker.generate_batches, np.reshape(seeds, (-1, workload.batch_size))
        ).result()

    def profile_kernels(batch_size: int) -> str:
        return pool.submit(InferenceWorker.profile_kernels, batch_size).result()

    return BenchmarkTarget(Measurement(label), [pid], generate_one, generate_many, profile_kernels)


def _start_server_targets(
    stack: ExitStack,
    workload: BenchmarkWorkload,
    reference: ReferenceImages,
    result: ComparisonResult,
) -> list[BenchmarkTarget]:
    import httpx
    import tritonclient.grpc as triton

    from support.harness import decode_image, infer_grpc, run_server

    print("Starting the server.", file=sys.stderr)
    arguments = (
        workload.model,
        "--device",
        workload.device,
        "--precision",
        result.config.precision,
    )
    if result.config.reuse_export:
        server = stack.enter_context(run_server(*arguments))
    else:
        # Empty caches force a cold start, and an export by the current code.
        cache_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cache_environment = {
            name: str(cache_directory / name)
            for name in ("MEANFLOW_CACHE", "TORCHINDUCTOR_CACHE_DIR")
        }
        start = time.perf_counter()
        with run_server(*arguments, wait_for="", environment=cache_environment) as server:
            peak_bytes = server.measure_startup_peak_rss()
            cold_start_seconds = time.perf_counter() - start
            print(server.log_path.read_text(), file=sys.stderr)
        start = time.perf_counter()
        server = stack.enter_context(run_server(*arguments, environment=cache_environment))
        warm_start_seconds = time.perf_counter() - start
        result.startup = StartupMetrics(cold_start_seconds, peak_bytes, warm_start_seconds)
        result.notes.append(
            f"Server cold start, including the export: {cold_start_seconds:.0f} s and "
            f"{peak_bytes / 1e9:.1f} GB. Warm start: {warm_start_seconds:.0f} s."
        )
    http_client = stack.enter_context(httpx.Client(base_url=server.url, timeout=600))
    grpc_client = stack.enter_context(triton.InferenceServerClient(server.grpc_address))
    info = http_client.get("/info").json()

    def generate_one_http(class_id: int, seed: int) -> TimedImage:
        start = time.perf_counter()
        response = http_client.post("/generate", json={"class_id": class_id, "seed": seed})
        seconds = time.perf_counter() - start
        return decode_image(response.raise_for_status().content), seconds

    def generate_one_grpc(class_id: int, seed: int) -> TimedImage:
        start = time.perf_counter()
        [image] = infer_grpc(grpc_client, [class_id], [seed]).as_numpy("image")
        return image, time.perf_counter() - start

    # Concurrency stays within `max_queue`, because rejected requests would inflate the throughput.
    def generate_many_http(seeds: Sequence[int]) -> None:
        bodies = [{"class_id": seed % reference.num_classes, "seed": seed} for seed in seeds]
        for status, content, _ in server.post_concurrently(
            bodies, min(HTTP_CLIENT_COUNT, info["max_queue"])
        ):
            if status != 200:
                raise RuntimeError(f"The server returned status {status}: {content.decode()}")

    def generate_many_grpc(seeds: Sequence[int]) -> object:
        batch_size = min(workload.batch_size, info["max_batch"], info["max_queue"])
        batches = np.split(np.array(seeds), range(batch_size, len(seeds), batch_size))
        with ThreadPoolExecutor(min(GRPC_CLIENT_COUNT, info["max_queue"] // batch_size)) as threads:
            return list(
                threads.map(
                    lambda batch: infer_grpc(grpc_client, batch % reference.num_classes, batch),
                    batches,
                )
            )

    pids = [process.pid for process in server.get_process_tree()]
    engine = f"{info['engine']} {info['precision']}"
    endpoints = {"POST /generate": (generate_one_http, generate_many_http)}
    if result.config.include_grpc:
        endpoints["gRPC"] = generate_one_grpc, generate_many_grpc
    return [
        BenchmarkTarget(Measurement(f"{PROJECT_LABEL}: {name}, {engine}"), pids, *functions)
        for name, functions in endpoints.items()
    ]


def _measure_targets(
    targets: list[BenchmarkTarget], batch_size: int, reference: ReferenceImages
) -> list[Measurement]:
    print("Timing.", file=sys.stderr)
    for target in targets:
        reset_peak_rss(target.pids)
    for pair, expected in zip(reference.class_seed_pairs, reference.images, strict=True):
        for target in targets:
            image, seconds = target.generate_one(*pair)
            target.measurement.min_psnr = min(
                target.measurement.min_psnr, compute_min_psnr(image[None], expected[None])
            )
            target.measurement.latencies.append(seconds)
            time.sleep(0.03)  # lets this target's spin-waiting threads go idle
    for target in targets:
        measurement = target.measurement
        # A baseline is credited with the higher of its unbatched and batched throughputs.
        measurement.throughput = 1 / measurement.median_latency if measurement.is_baseline else 0.0
        if not measurement.is_baseline or batch_size > 1:
            image_count = batch_size * max(
                2 // batch_size,
                1,
                round(THROUGHPUT_DURATION_SECONDS / measurement.median_latency / batch_size),
            )
            start = time.perf_counter()
            target.generate_many(range(2 * FIRST_SEED, 2 * FIRST_SEED + image_count))
            measurement.throughput = max(
                measurement.throughput, image_count / (time.perf_counter() - start)
            )
        measurement.peak_bytes = get_peak_rss_bytes(target.pids)
    return [target.measurement for target in targets]
