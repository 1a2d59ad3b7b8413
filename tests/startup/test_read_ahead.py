"""Reading the weights into the page cache during the imports."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from hybrid3d.startup import read_ahead


@pytest.fixture
def starts_read(tmp_path, monkeypatch):
    """starts_read(rank, host_bytes) lists where that rank of two reads in a file of 10 chunks."""
    (tmp_path / "model.safetensors").write_bytes(bytes(95))
    monkeypatch.setattr(read_ahead, "CHUNK_BYTES", 10)

    def read(rank, host_bytes):
        starts, open_file = [], Path.open

        def recording(*arguments, **options):
            opened = open_file(*arguments, **options)
            opened.seek = starts.append
            return opened

        with monkeypatch.context() as patch:
            patch.setattr(read_ahead, "local_host_memory", lambda: host_bytes)
            patch.setattr(Path, "open", recording)
            place = SimpleNamespace(local_rank=rank, local_size=2)
            read_ahead._read({tmp_path, tmp_path / "missing"}, place, threading.Event())
        return starts

    return read


def test_a_nodes_ranks_read_each_chunk_once_between_them(starts_read):
    assert sorted(starts_read(0, 1000) + starts_read(1, 1000)) == list(range(0, 100, 10))


def test_a_model_that_would_fill_the_page_cache_is_not_read(starts_read):
    assert starts_read(0, 200) == []
