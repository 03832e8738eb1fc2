"""Prometheus metrics of the gateway and of each Triton replica, served at `/metrics`."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from meanflow_serve.clients.pool import Replica
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.server.gateway.routing import GatewayPool

STAGE_DURATION = Histogram(
    "meanflow_generate_seconds",
    "Request latency by stage.",
    ["model", "stage"],
    buckets=[0.00025 * 2**i for i in range(18)],
)
RESPONSE_COUNTER = Counter(
    "meanflow_responses", "Responses to image generation requests.", ["model", "status"]
)
ERROR_COUNTER = Counter("meanflow_refusals", "Errors on any route, by type.", ["model", "type"])
MODEL_SCOPE_KEY = "meanflow.model"  # ASGI scope key of the request's model name, once resolved

# Name -> (help text, getter on a ModelStatistics message). The names match Triton's metrics port.
TRITON_METRICS = {
    "nv_inference_count": ("Images processed.", lambda m: m.inference_count),
    "nv_inference_exec_count": ("Batches executed.", lambda m: m.execution_count),
    "nv_inference_request_success": (
        "Successful requests.",
        lambda m: m.inference_stats.success.count,
    ),
    "nv_inference_request_failure": ("Failed requests.", lambda m: m.inference_stats.fail.count),
    "nv_inference_queue_duration_us": (
        "Queue time, summed over requests.",
        lambda m: m.inference_stats.queue.ns / 1e3,
    ),
    "nv_inference_compute_infer_duration_us": (
        "Compute time, summed over requests.",
        lambda m: m.inference_stats.compute_infer.ns / 1e3,
    ),
}


_get_stage_histogram = cache(STAGE_DURATION.labels)


def record_duration(model: str, stage: str, start_time: float) -> None:
    """Records a stage that started at the `time.perf_counter()` value `start_time`."""
    _get_stage_histogram(model, stage).observe(time.perf_counter() - start_time)


class _TritonCollector(Collector):
    """Converts Triton's gRPC statistics to metrics, so that replicas need no metrics port."""

    def __init__(self, statistics: dict[str, dict[str, Any]]) -> None:
        self.statistics = statistics

    def collect(self) -> Iterator[Metric]:
        up_gauge = GaugeMetricFamily(
            "meanflow_replica_up", "1 if the replica is ready.", labels=["replica"]
        )
        counters = {
            name: Metric(name, help_text, "unknown")
            for name, (help_text, _) in TRITON_METRICS.items()
        }
        batch_counter = Metric("meanflow_batches", "Batches executed, by batch size.", "counter")
        busy_counter = Metric(
            "meanflow_engine_busy_seconds", "Time spent executing batches.", "counter"
        )
        for address, models in self.statistics.items():
            up_gauge.add_metric([address], bool(models))
            for stage, model_statistics in models.items():
                labels = {"replica": address, "model": stage}
                for name, (_, get_value) in TRITON_METRICS.items():
                    counters[name].add_sample(name, labels, get_value(model_statistics))
                if stage.endswith(".engine"):
                    for batch in model_statistics.batch_stats:
                        batch_labels = labels | {"size": str(batch.batch_size)}
                        batch_counter.add_sample(
                            f"{batch_counter.name}_total", batch_labels, batch.compute_infer.count
                        )
                    seconds = (
                        sum(batch.compute_infer.ns for batch in model_statistics.batch_stats) / 1e9
                    )
                    busy_counter.add_sample(f"{busy_counter.name}_total", labels, seconds)
        yield from (up_gauge, *counters.values(), batch_counter, busy_counter)


async def _fetch_statistics(replica: Replica) -> dict[str, Any]:
    with suppress(MeanFlowError):
        if replica.models:
            return await replica.connection.get_statistics()
    return {}


class _ModelStatusCollector(Collector):
    def __init__(self, pool: GatewayPool) -> None:
        self.pool = pool

    def collect(self) -> Iterator[Metric]:
        up_gauge = GaugeMetricFamily(
            "meanflow_model_up", "1 if any replica serves the model.", labels=["model"]
        )
        help_text = "1 if the model's latest export failed to load."
        failed_gauge = GaugeMetricFamily("meanflow_update_failed", help_text, labels=["model"])
        queue_gauge = GaugeMetricFamily(
            "meanflow_queued_images", "Images that are waiting or running.", labels=["model"]
        )
        for name in sorted(names := self.pool.get_model_names()):
            up_gauge.add_metric(
                [name], any(name in replica.models for replica in self.pool.get_ready_replicas())
            )
        if self.pool.local:
            directory = self.pool.local.failed_updates_directory
            failed_names = {
                path.name.encode(errors="replace").decode() for path in directory.glob("*")
            }
            [replica] = self.pool.replicas.values()
            for name in sorted(names):
                queue_gauge.add_metric([name], replica.get_load(name))
            for name in sorted(names | failed_names):
                failed_gauge.add_metric([name], name in failed_names)
        yield from (up_gauge, failed_gauge, queue_gauge)


async def render_metrics(pool: GatewayPool) -> bytes:
    """Returns all metrics in the Prometheus text format."""
    replicas = list(pool.replicas.values())
    statistics = await asyncio.gather(*map(_fetch_statistics, replicas))
    triton_collector = _TritonCollector(
        {r.address: s for r, s in zip(replicas, statistics, strict=True)}
    )
    # Initialize each series to 0, because rate() misses the first increments of a new series.
    for name in pool.get_model_names():
        for stage in ("triton", "encode"):
            STAGE_DURATION.labels(name, stage)
        for status in (200, 429, 500, 503):
            RESPONSE_COUNTER.labels(name, status)
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # aggregate over all workers
        MultiProcessCollector(registry := CollectorRegistry())
    return b"".join(map(generate_latest, (registry, _ModelStatusCollector(pool), triton_collector)))
