"""Queue lengths, timeouts and shared memory requirements, derived from a model's metadata."""

import math

from meanflow_serve.engines import ENGINES
from meanflow_serve.errors import InsufficientSpaceError
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.system import host

TARGET_QUEUE_SECONDS = 5
MIN_QUEUE_LENGTH = 16
# For a fast model, request handling costs more than inference. This many requests take about 1 s.
MAX_QUEUED_REQUESTS = 1024
MAX_QUEUED_BATCHES = 32
MIN_REQUEST_TIMEOUT_SECONDS = 30.0
# The load timeout is this base plus allowances for compilation, reading files and running batches.
LOAD_TIMEOUT_SECONDS = 300
COMPILE_TIMEOUT_SECONDS = 3600
MIN_LOAD_BYTES_PER_SECOND = 2**20
LOAD_BATCH_COUNT = 100
SHARED_MEMORY_OVERHEAD_BYTES = 8 * 2**20  # used by the three stages, excluding their tensors
FRAGMENTATION_FACTOR = 1.5  # under load, the stages' pools measured 1.3 times their tensors' size


def compute_queue_length(info: ModelInfo) -> int:
    """Returns the limit on queued and running images. Their noise must fit in 1/4 of memory."""
    memory_bound = host.get_memory_limit() // 4 // (4 * math.prod(info.noise_shape))
    max_length = min(memory_bound, max(MAX_QUEUED_REQUESTS, MAX_QUEUED_BATCHES * info.max_batch))
    return max(MIN_QUEUE_LENGTH, min(max_length, int(info.throughput * TARGET_QUEUE_SECONDS)))


def check_shared_memory(info: ModelInfo) -> None:
    """Raises unless a full batch fits in shared memory, whose exhaustion crashes Triton."""
    # Each stage keeps a separate copy of its inputs and outputs in shared memory.
    bytes_per_image = 2 * 4 * math.prod(info.noise_shape) + 3 * math.prod(info.image_shape)
    required_bytes = info.engine_count * (
        FRAGMENTATION_FACTOR * bytes_per_image * info.max_batch + SHARED_MEMORY_OVERHEAD_BYTES
    )
    if (free_bytes := host.get_free_shared_memory()) is not None and free_bytes < required_bytes:
        raise InsufficientSpaceError(
            f"{info.name} needs {required_bytes / 2**20:.0f} MiB in {host.SHARED_MEMORY_DIRECTORY} "
            f"for a batch of {info.max_batch}, but only {free_bytes / 2**20:.0f} MiB is free.\n"
            "Increase shared memory (--shm-size in Docker), or export with a smaller --max-batch."
        )


def compute_request_timeout(info: ModelInfo, queue_length: int) -> float:
    """Returns 3 times the expected seconds to drain a full queue and one running batch."""
    return max(MIN_REQUEST_TIMEOUT_SECONDS, 3 * (queue_length + info.max_batch) / info.throughput)


def compute_load_timeout(info: ModelInfo, file_bytes: int) -> float:
    """Returns the seconds allowed for a model to load, warm up and pass the parity check."""
    may_compile = ENGINES[info.engine].uses_torch_compile or info.device != "cpu"
    work_seconds = file_bytes / MIN_LOAD_BYTES_PER_SECOND + LOAD_BATCH_COUNT * info.batch_seconds
    return LOAD_TIMEOUT_SECONDS + COMPILE_TIMEOUT_SECONDS * may_compile + work_seconds


def compute_retry_after(info: ModelInfo, queue_length: int) -> int:
    """Returns the Retry-After value: the seconds needed to drain half of a full queue."""
    return math.ceil(queue_length / info.throughput / 2)
