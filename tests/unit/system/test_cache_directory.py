import errno
import tempfile

import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.checkpoints.hub import fetch_checkpoint
from meanflow_serve.export.cache import get_cached_export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.system.files import ensure_cache_directory


def raise_read_only_error(*arguments, **options):
    """Simulates a read-only file system, since file permissions do not apply to root."""
    raise OSError(errno.EROFS, "Read-only file system")


def test_unwritable_home_error_suggests_meanflow_cache(tmp_path, monkeypatch, generator):
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MEANFLOW_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with pytest.raises(MeanFlowError, match=r"home/.*Set MEANFLOW_CACHE"):
        get_cached_export(generator, ExportOptions(device="cpu"))


def test_read_only_cache_is_usable_only_if_populated(tmp_path, monkeypatch):
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path))
    (ensure_cache_directory("filled") / "weights").touch()
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only_error)
    assert ensure_cache_directory("filled") == tmp_path / "filled"
    for name, require_writable in (("empty", False), ("filled", True)):
        with pytest.raises(MeanFlowError, match=r"Read-only file system\. Set MEANFLOW_CACHE"):
            ensure_cache_directory(name, require_writable)


def test_read_only_hub_cache_error_suggests_hf_home(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_read_only_error)
    with pytest.raises(MeanFlowError, match="Set HF_HOME"):
        fetch_checkpoint("imf-b2")
