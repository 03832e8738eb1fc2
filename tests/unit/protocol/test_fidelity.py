import numpy as np
import pytest

from meanflow_serve.protocol.fidelity import compute_min_psnr, iter_validation_batches


def test_min_psnr_uses_image_with_largest_error():
    reference = np.full((3, 2, 2, 1), 100, np.uint8)
    images = reference - np.uint8([0, 51, 1]).reshape(3, 1, 1, 1)
    # 20 log10(255 / 51).
    assert compute_min_psnr(images, reference) == pytest.approx(13.979, abs=1e-3)
    assert compute_min_psnr(reference, reference) == 100


@pytest.mark.parametrize(
    ("sample_count", "batch_sizes", "max_batch"), [(1024, (1, 2, 4), 6), (8, (1, 16), 100)]
)
def test_validation_batches_cover_every_sample_and_batch_size(sample_count, batch_sizes, max_batch):
    batches = list(iter_validation_batches(sample_count, batch_sizes, max_batch))
    assert set(np.concatenate(batches)) == set(range(sample_count))
    assert set(map(len, batches)) == {1, 2, 3, *batch_sizes, max_batch}
