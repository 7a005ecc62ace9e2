"""Files that are cut short or held open, and file systems that lack or repeat an operation."""

import errno
import os
import pickle
import stat

import numcodecs
import numpy as np
import psutil
import pyarrow as pa
import pytest
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec

from mtl_dask import Dataset, ingest
from mtl_dask.errors import StorageError
from mtl_dask.io.formats.zarr_chunks import fast_reader
from mtl_dask.storage import disk, reading
from mtl_dask.storage.folder import Folder
from tests.files import sales

X = np.random.default_rng(0).normal(size=(2000, 4))
LAYOUTS = {
    "plain": {"compressors": None},
    "checksummed": {"compressors": Crc32cCodec()},
    "zstd": {},
    "gzip": {"compressors": GzipCodec()},
    "blosc": {"compressors": BloscCodec()},
    "blosc by column": {"compressors": numcodecs.Blosc(), "zarr_format": 2, "order": "F"},
    "zlib": {"compressors": numcodecs.Zlib(), "zarr_format": 2},
    "sharded": {"compressors": BloscCodec(), "chunks": (500, 4), "shards": X.shape},
}


def one_chunk(path, layout):
    array = zarr.create_array(path, name="X", data=X, **{"chunks": X.shape} | LAYOUTS[layout])
    chunk = max((path / "X").rglob("*"), key=lambda file: file.is_file() * file.stat().st_size)
    return pickle.loads(pickle.dumps(fast_reader(array))), chunk


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_truncated_chunk_is_named_and_rows_already_read_are_unharmed(tmp_path, layout):
    reader, chunk = one_chunk(tmp_path, layout)
    rows = reader[700:1900]
    for size in (chunk.stat().st_size - 200, 4096, 8, 0):
        os.truncate(chunk, size)
        if size or layout != "sharded":
            with pytest.raises(StorageError, match=r"X.* is damaged"):
                reader[0:2000]
    np.testing.assert_array_equal(rows, X[700:1900])


@pytest.mark.parametrize("layout", ["plain", "checksummed", "blosc"])
def test_a_chunk_truncated_once_it_is_open_is_named(tmp_path, monkeypatch, layout):
    (reader, chunk), allocate = one_chunk(tmp_path, layout), pa.allocate_buffer
    monkeypatch.setattr(
        pa, "allocate_buffer", lambda size: os.truncate(chunk, 4096) or allocate(size)
    )
    with pytest.raises(StorageError, match=f"{chunk} is damaged"):
        reader[0:2000]


def test_a_checksum_taken_in_pieces_is_the_one_that_zarr_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 999)
    np.testing.assert_array_equal(one_chunk(tmp_path, "checksummed")[0][0:2000], X)


def test_rows_held_in_memory_keep_no_file_open(tmp_path):
    for day in range(20):
        sales(20, day).to_parquet(tmp_path / f"{day}.parquet")
    ingest(str(tmp_path / "*.parquet"), tmp_path / "store", task="store", target="units")
    blocks = list(Dataset.open(tmp_path / "store").blocks())
    assert sum(map(len, blocks)) == 400
    assert [file for file in psutil.Process().open_files() if str(tmp_path) in file.path] == []


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(("name", "replace"), [("link", False), ("replace", True)])
def test_a_request_that_nfs_repeats_has_succeeded(tmp_path, monkeypatch, name, replace):
    operation = getattr(os, name)
    monkeypatch.setattr(os, name, lambda *paths: [operation(*paths) for _ in range(2)])
    (folder := Folder.at(tmp_path)).write("a", b"ours", replace=replace)
    with pytest.raises(FileExistsError):
        folder.write("a", b"ours", replace=False)
    (tmp_path / ".nfs00000000004a2b").touch()
    assert (folder.names(), folder.read("a")) == (["a"], b"ours")


def test_a_file_system_without_hard_links_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with pytest.raises(StorageError, match=f"{tmp_path} has no hard links.*use a local disk"):
        Folder.at(tmp_path).write("a", b"", replace=False)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_flushed_is_no_obstacle(tmp_path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", files_only)
    Folder.at(tmp_path).write("new/a", b"kept")
    assert (tmp_path / "new" / "a").read_bytes() == b"kept"


def test_an_interrupted_exchange_of_folders_puts_the_old_one_back(tmp_path, monkeypatch):
    for name in ("old", "new"):
        (tmp_path / name / name).mkdir(parents=True)
    rename = os.replace
    monkeypatch.setattr(
        os, "replace", lambda a, b: failing(errno.EIO)() if a.name == "new" else rename(a, b)
    )
    with pytest.raises(OSError, match="Input/output"):
        disk.publish(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old" / "old").is_dir()


def test_only_abandoned_partial_files_are_removed(tmp_path):
    old, fresh = (tmp_path / f".{digit * 32}.partial" for digit in "01")
    for path in (old, fresh, users := tmp_path / ".download.partial"):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, 0))
    disk.remove_abandoned(tmp_path)
    assert set(tmp_path.iterdir()) == {fresh, users}
