import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.server import limits
from meanflow_serve.system import host


def test_check_shared_memory_rejects_oversized_batch(model_info, monkeypatch):
    monkeypatch.setattr(host, "get_free_shared_memory", lambda: 64 * 2**20)
    limits.check_shared_memory(model_info)
    model_info.noise_shape, model_info.image_shape = (3, 512, 512), (512, 512, 3)
    with pytest.raises(
        MeanFlowError, match=r"needs 107 MiB in /dev/shm .* 64 MiB is free\.\n.*shm-size"
    ):
        limits.check_shared_memory(model_info)


@pytest.mark.parametrize(
    ("throughput", "expected"), [(0.5, 16), (50, 250), (5000, 1024), (None, 40)]
)
def test_queue_length_scales_with_throughput(model_info, throughput, expected):
    model_info.images_per_second = throughput
    assert limits.compute_queue_length(model_info) == expected
    timeout = limits.compute_request_timeout(model_info, expected)
    assert timeout > 2 * expected / model_info.throughput


def test_queue_length_is_bounded_by_batch_size_and_memory(model_info, monkeypatch):
    model_info.images_per_second, model_info.max_batch = 10_000, 256
    assert limits.compute_queue_length(model_info) == 8192
    # One image's noise is 3,072 bytes.
    monkeypatch.setattr(host, "get_memory_limit", lambda: 4 * 100 * 3072)
    assert limits.compute_queue_length(model_info) == 100
