import numpy as np
import pytest

from meanflow_serve.system.row_file import RowFile, save_progress_periodically


def test_rows_are_written_at_offsets_and_partial_row_is_not_counted(tmp_path):
    row_file = RowFile(tmp_path / "rows", row_bytes=2, header_bytes=3)
    assert row_file.create_and_count_rows() == 0
    row_file.write_rows(
        [(2, np.uint8([5, 6])), (0, np.uint8([[1, 2], [3, 4]])), (3, np.uint8([7]))]
    )
    assert list(row_file.path.read_bytes()) == [0, 0, 0, 1, 2, 3, 4, 5, 6, 7]
    assert row_file.create_and_count_rows() == 3


@pytest.mark.parametrize(("interval_seconds", "expected"), [(-1, "0 1 2 3"), (600, "0 3")])
def test_progress_is_saved_after_flush_and_on_error(tmp_path, interval_seconds, expected):
    path, row_count, saved_counts = tmp_path / "done", 0, []

    def flush():
        assert not path.exists() or int(path.read_text()) < row_count
        saved_counts.append(str(row_count))

    with (
        pytest.raises(KeyError),
        save_progress_periodically(path, lambda: str(row_count), flush, interval_seconds) as save,
    ):
        for _ in range(2):
            row_count += 1
            save()
        row_count += 1
        raise KeyError
    assert (" ".join(saved_counts), path.read_text()) == (expected, "3")
