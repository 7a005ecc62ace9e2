"""The generator, and the loaders against tidy copies that were made apart from them."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dask
import numpy as np
import pandas as pd
import pytest
import zarr

from mtl_dask import Dataset, MultiTaskPSVR, datasets
from mtl_dask.datasets import cache, generated, make_tasks
from mtl_dask.errors import SettingsError, StorageError


def arrays(path):
    group = zarr.open_group(path, mode="r")
    return [group[name][:] for name in ("X", "y", "task")]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(generated, "CHUNK_ENTRIES", 7000)


def test_rows_follow_the_stated_coefficients(tmp_path, small_chunks):
    made = make_tasks(tmp_path / "rows.zarr", 6000, 5, 20, noise=0.5)
    X, y, task = arrays(tmp_path / "rows.zarr")
    assert np.bincount(task).tolist() == [300] * 20
    assert len(np.unique(X, axis=0)) == 6000
    assert np.std(y - (X * made.coef[task]).sum(axis=1)) == pytest.approx(0.5, rel=0.05)
    assert made.own.std() == pytest.approx(0.3, rel=0.2)
    np.testing.assert_allclose(MultiTaskPSVR().fit(made.data).coef_, made.coef, atol=0.12)


def test_dirty_structure_and_classes(tmp_path):
    options = {"structure": "dirty", "support": 10, "overlap": 0.3, "classes": True, "noise": 0}
    made = make_tasks(tmp_path / "rows", 500, 40, 3, **options)
    X, y, task = arrays(tmp_path / "rows")
    assert (made.coef != 0).sum(axis=1).tolist() == [10] * 3
    assert np.bincount((made.coef != 0).sum(axis=0)).tolist() == [16, 21, 0, 3]
    assert (made.shared != 0).sum() == 9
    np.testing.assert_array_equal(y, (X * made.coef[task]).sum(axis=1) > 0)


def test_the_seed_alone_decides_the_rows(tmp_path, client):
    make_tasks(tmp_path / "cluster", 300)
    with dask.config.set(scheduler="threads"):
        make_tasks(tmp_path / "threads", 300)
        make_tasks(tmp_path / "other", 300, seed=1)
    np.testing.assert_equal(arrays(tmp_path / "cluster"), arrays(tmp_path / "threads"))
    assert (arrays(tmp_path / "other")[1] != arrays(tmp_path / "threads")[1]).all()


def test_an_unfinished_group_does_not_open(tmp_path, monkeypatch):
    monkeypatch.setattr(generated._Recipe, "write_chunk", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_tasks(tmp_path / "rows", 100)
    with pytest.raises(StorageError):
        Dataset.open(tmp_path / "rows")


@pytest.mark.parametrize(
    "wrong", [{"rows": 0}, {"noise": np.nan}, {"overlap": 2}, {"structure": "x"}, {"support": 99}]
)
def test_wrong_settings_write_nothing(tmp_path, wrong):
    with pytest.raises(SettingsError, match=next(iter(wrong))):
        make_tasks(tmp_path / "rows", **{"structure": "dirty", **wrong})
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for place in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(StorageError, match="not empty"):
            make_tasks(place, 100)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "copy"),
    [
        ("school", "school.csv"),
        ("landmine", "landmine.csv"),
        ("srbct", "srbct.parquet"),
        ("yeast", "yeast.parquet"),
        ("office_caltech", "office_caltech_surf.parquet"),
    ],
)
def test_loaders_equal_the_tidy_copies(shared_data, name, copy):
    data = getattr(datasets, f"fetch_{name}")(shared_data / "originals", download=False)
    read = pd.read_csv if copy.endswith("csv") else pd.read_parquet
    tidy = read(shared_data / copy).drop(columns="sample", errors="ignore")
    splits = [tidy.pop("split") == "test"] if "split" in tidy else []
    if name == "school":
        splits = pd.read_csv(shared_data / "school_splits.csv").to_numpy().T[1:] == 1
    np.testing.assert_array_equal(data.test_rows, splits)
    loaded = pd.concat([data.X, data.y], axis=1).reset_index(drop=True)
    assert sorted(loaded) == sorted(tidy)
    for numbers in (True, False):
        columns = [c for c, kind in tidy.dtypes.items() if (kind.kind in "iuf") == numbers]
        compare = np.testing.assert_allclose if numbers else np.testing.assert_array_equal
        compare(loaded[columns].to_numpy(), tidy[columns].to_numpy())


def test_addresses_are_those_of_the_sources(shared_data):
    sources = pd.read_csv(shared_data / "originals" / "SOURCES.tsv", sep="\t", index_col="file")
    listed = pd.read_csv(cache.REGISTRY, sep=" ", comment="#", names=["file", "sum", "url"])
    expected = "https://raw.githubusercontent.com/" + sources.agg("/".join, axis=1)
    assert dict(zip(listed.file, listed.url, strict=True)) == expected.to_dict()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder on a loopback server, whose file "rows" is all that the registry lists."""
    folder = tmp_path / "served"
    folder.mkdir()
    (folder / "rows").write_bytes(b"1,2,3")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        checksum, port = hashlib.sha256(b"1,2,3").hexdigest(), server.server_port
        (tmp_path / "list").write_text(f"rows sha256:{checksum} http://127.0.0.1:{port}/rows")
        monkeypatch.setattr(cache, "REGISTRY", tmp_path / "list")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MTL_DASK_DATA", str(tmp_path / "cache"))
        yield folder
        server.shutdown()


def test_a_file_is_fetched_once_and_again_if_damaged(served, tmp_path):
    with pytest.raises(StorageError, match="rows is not in"):
        cache.original("rows", None, download=False)
    path = cache.original("rows", None, download=True)
    assert path == tmp_path / "cache" / "rows"
    path.write_bytes(b"1,2")
    with pytest.raises(StorageError, match="checksum"):
        cache.original("rows", None, download=False)
    assert cache.original("rows", None, download=True).read_bytes() == b"1,2,3"
    shutil.rmtree(served)
    assert cache.original("rows", None, download=True) == path


def test_a_changed_or_missing_original_is_an_error(served, tmp_path):
    (served / "rows").write_bytes(b"other")
    with pytest.raises(StorageError, match="does not match"):
        cache.original("rows", None, download=True)
    (served / "rows").unlink()
    with pytest.raises(StorageError, match="404"):
        cache.original("rows", None, download=True)
    assert not list((tmp_path / "cache").iterdir())
