import os
import socket

import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.cli import app
from meanflow_serve.system import cache_entries


@pytest.fixture
def add_entry(tmp_path, monkeypatch):
    """Adds a 1 MB entry to a cache whose limit allows three."""
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path))
    monkeypatch.setenv("MEANFLOW_CACHE_GB", "0.0035")

    def add_entry(name):
        directory = tmp_path / "exports" / (name * 16) / ("0" * 16)
        with cache_entries.create_entry(directory, f"model {name}"):
            (directory / "weights").write_bytes(bytes(10**6))
        # File timestamps have too low a resolution to order the entries.
        for entry in cache_entries.list_entries():
            os.utime(entry.path, (entry.last_used_time - 10,) * 2)
        return directory

    return add_entry


def get_entry_letters():
    return "".join(entry.source[-1] for entry in cache_entries.list_entries())


def test_lru_entry_is_evicted_unless_locked(add_entry):
    first, *_ = map(add_entry, "abcad")
    assert get_entry_letters() == "cad"
    with cache_entries.lock_entry(first / "engine"):
        list(map(add_entry, "ef1"))
        assert get_entry_letters() == "af1"


def test_new_entry_over_limit_is_kept(add_entry, monkeypatch):
    monkeypatch.setenv("MEANFLOW_CACHE_GB", "0")
    list(map(add_entry, "ab"))
    assert get_entry_letters() == "b"
    monkeypatch.setenv("MEANFLOW_CACHE_GB", "20GB")
    with pytest.raises(MeanFlowError, match="number of gigabytes"):
        add_entry("c")


def test_clear_keeps_locked_entries_and_unrelated_files(add_entry, tmp_path, capsys):
    first, _ = map(add_entry, "ab")
    (unrelated_directory := tmp_path / "exports" / "unrelated" / "notes").mkdir(parents=True)
    with cache_entries.lock_entry(first):
        app(["cache"], standalone_mode=False)
        newer, older, total = capsys.readouterr().out.splitlines()
        assert "1.00MB" in newer and newer.endswith("model b") and "in use" in older
        assert total.startswith("2.00MB")
        app(["cache", "clear"], standalone_mode=False)
    assert get_entry_letters() == "a" and unrelated_directory.exists()


def test_listing_includes_size_of_other_files(add_entry, tmp_path, capsys):
    (tmp_path / "images.pack").write_bytes(bytes(3 * 10**6))
    app(["cache"], standalone_mode=False)
    assert "3.00MB of other files" in capsys.readouterr().out


def test_sent_lock_is_held_until_socket_closes(add_entry):
    entry = add_entry("a")
    receiver, sender = socket.socketpair()
    with receiver:
        cache_entries.call_and_send_locks(lambda: add_entry("a"), sender.detach())
        assert not cache_entries.CacheEntry.from_path(entry).remove()
    assert cache_entries.CacheEntry.from_path(entry).remove()


def test_repeated_use_of_an_entry_retains_one_descriptor(tmp_path, monkeypatch):
    """An export locks the kernels' entry once per kernel, and sends its locks in one message."""
    monkeypatch.setenv("MEANFLOW_CACHE", str(tmp_path))
    with cache_entries.retain_locks() as descriptors:
        for name in ["a" * 16, "b" * 16] * 3:
            with cache_entries.create_entry(tmp_path / "kernels" / name, "kernels"):
                pass
        assert len(descriptors) == 2
