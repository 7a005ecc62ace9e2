"""Rows that exceed memory are read ahead and past the page cache, and give the same model."""

import errno
import threading

import pytest
import zarr
from zarr.codecs import Crc32cCodec

from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.engine import read_ahead
from mtl_dask.errors import StorageError
from mtl_dask.io.memory import arrays
from mtl_dask.storage import reading
from tests.oracles import assert_same, make_tasks

X, y, task = make_tasks(0, 3000)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "SMALL_BYTES", 0)
    monkeypatch.setattr(read_ahead, "machine_memory", lambda: X.nbytes - 1)
    monkeypatch.setattr(arrays, "SMALL_BYTES", 1)
    group = zarr.open_group(tmp_path, mode="w")
    for name, values in {"X": X, "y": y, "task": task}.items():
        chunks = (700, *values.shape[1:])
        group.create_array(name, data=values, chunks=chunks, compressors=Crc32cCodec())
    return Dataset.open(tmp_path)


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_model_is_the_same_whether_or_not_direct_reads_work(data, is_refused, monkeypatch):
    read, real = [], reading._read_directly

    def read_directly(path):
        read.append(path)
        if is_refused:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path)

    monkeypatch.setattr(reading, "_read_directly", read_directly)
    expected = MultiTaskPSVR(nu=1, lam=1).fit(Dataset.from_arrays(X, y, task))
    assert_same(MultiTaskPSVR(nu=1, lam=1).fit(data), expected, 1e-9)
    assert len(read) == len(set(read)) == 3 * 5


def test_rows_that_fit_keep_to_the_page_cache(data, monkeypatch):
    assert read_ahead.exceeds_memory(data, None)
    monkeypatch.setattr(read_ahead, "machine_memory", lambda: X.nbytes)
    assert not read_ahead.exceeds_memory(data, None)


def test_damage_is_still_named(data, tmp_path):
    chunk = tmp_path / "X/c/3/0"
    chunk.write_bytes(b"damage" + chunk.read_bytes()[6:])
    with pytest.raises(StorageError, match="X/c/3/0 is damaged: its checksum differs"):
        MultiTaskPSVR(nu=1, lam=1).fit(data)


def test_one_block_is_read_ahead_and_no_more():
    read = [threading.Event() for _ in range(3)]
    blocks = read_ahead.read_ahead(event.set() or event for event in read)
    assert next(blocks) is read[0]
    assert read[1].wait(60)
    blocks.close()
    assert not read[2].is_set()
