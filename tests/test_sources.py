"""Chunking, row order and the type of source do not change a model."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from dask.callbacks import Callback

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.engine import scan
from mtl_dask.errors import DataError, StorageError
from mtl_dask.io.memory import arrays
from tests.oracles import assert_same, expanded_ridge, make_tasks

ROWS = 400


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    """So that a few hundred rows make many blocks, runs and levels of merging."""
    monkeypatch.setattr(arrays, "SMALL_BYTES", 1)
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(scan, "HELD_BYTES", 1000)


def cuts(rng):
    """Uneven chunk sizes, some of them zero."""
    return tuple(np.diff([0, *sorted(rng.integers(0, ROWS, 5).tolist() * 2), ROWS]).tolist())


def as_numpy(rng, folder, *columns):
    return Dataset.from_arrays(*columns)


def as_fortran(rng, folder, X, *others):
    return Dataset.from_arrays(np.asfortranarray(X), *others)


def as_sparse(rng, folder, X, *others):
    return Dataset.from_arrays(sp.coo_matrix(X), *others)


def as_pandas(rng, folder, X, *others):
    return Dataset.from_arrays(pd.DataFrame(X), *map(pd.Series, others))


def as_dask(rng, folder, X, *others):
    lazy = [da.from_array(column, (cuts(rng),)) for column in others]
    return Dataset.from_arrays(da.from_array(X, (cuts(rng), 3)), *lazy)


def as_dask_of_unknown_sizes(rng, folder, *columns):
    lazy = [da.from_array(column, int(rng.integers(30, 200))) for column in columns]
    return Dataset.from_arrays(*(a[da.ones(ROWS, dtype=bool, chunks=a.chunks[:1])] for a in lazy))


def as_dask_frame(rng, folder, X, *others):
    lazy = [dd.from_pandas(pd.Series(column), npartitions=3) for column in others]
    return Dataset.from_arrays(dd.from_pandas(pd.DataFrame(X), npartitions=7), *lazy)


def write_group(rng, path, columns, **options):
    group = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format", 3))
    for name, column in zip(["X", "y", "task", "sample_weight"], columns, strict=True):
        chunks = (int(rng.integers(20, ROWS)), 3)[: column.ndim]
        shards = tuple(2 * size for size in chunks) if options.get("sharded") else None
        group.create_array(name, data=column, chunks=chunks, shards=shards)
    return group


def as_zarr(rng, folder, *columns, **options):
    write_group(rng, folder, columns, **options)
    return Dataset.open(folder)


def as_zarr_2(rng, folder, *columns):
    return as_zarr(rng, folder, *columns, zarr_format=2)


def as_sharded_zarr(rng, folder, *columns):
    return as_zarr(rng, folder, *columns, sharded=True)


def as_mixture(rng, folder, *columns):
    group = write_group(rng, folder, columns)
    return Dataset.from_arrays(
        group["X"], da.from_array(columns[1], 50), columns[2], group["sample_weight"]
    )


FORMS = [function for name, function in list(globals().items()) if name.startswith("as_")]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(2))
def test_every_form_gives_the_oracles_model(form, seed, tmp_path):
    rng = np.random.default_rng(seed)
    X, y, task = make_tasks(seed, ROWS, features=5, tasks=9)
    X[:, 1] *= rng.random(ROWS) < 0.2
    columns = X, y, task * 10 - 20, rng.uniform(0.5, 2, ROWS)
    order = np.argsort(task) if seed else rng.permutation(ROWS)
    data = form(rng, tmp_path, *(column[order] for column in columns))
    model = MultiTaskPSVR(nu=2, lam=30).fit(data)
    slopes, intercepts = expanded_ridge(*columns[:3], 2, 30, columns[3])
    assert_same(model, (slopes, intercepts))
    assert model.tasks_.tolist() == list(range(-20, 70, 10))
    expected = (X * slopes[task]).sum(axis=1) + intercepts[task]
    np.testing.assert_allclose(np.asarray(model.predict(data)), expected[order], atol=1e-8)


@pytest.mark.parametrize("form", [as_sparse, as_pandas, as_dask, as_dask_of_unknown_sizes, as_zarr])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_automatic_penalties_do_not_depend_on_the_form(form, class_weight, tmp_path):
    rng = np.random.default_rng(0)
    X, y, task = make_tasks(0, ROWS)
    columns = X, (y > 1).astype(int), task, np.ones(ROWS)
    expected = MultiTaskPSVC(class_weight=class_weight).fit(Dataset.from_arrays(*columns))
    data = form(rng, tmp_path, *columns)
    assert_same(MultiTaskPSVC(class_weight=class_weight).fit(data), expected)


@pytest.mark.parametrize("form", [as_zarr, as_dask, as_dask_frame])
def test_worker_processes_give_the_same_model_and_the_same_bits_twice(form, client, tmp_path):
    X, y, task = make_tasks(0, ROWS)
    data = form(np.random.default_rng(0), tmp_path, X, y, task, np.ones(ROWS))
    client.run(lambda dask_worker: dask_worker.state.log.clear())
    first, second = (MultiTaskPSVR(nu=2, lam=30).fit(data) for _ in range(2))
    assert_same(first, expanded_ridge(X, y, task, 2, 30))
    assert np.array_equal(first.coef_, second.coef_)
    assert "scan-" in str(client.run(lambda dask_worker: list(dask_worker.state.log)))
    np.testing.assert_allclose(
        first.predict(data).compute(), first.predict(Dataset.from_arrays(X, task=task))
    )


def test_a_cluster_sees_data_that_has_changed(client, tmp_path):
    X, y, task = make_tasks(0, ROWS)
    group = write_group(np.random.default_rng(0), tmp_path, (X, y, task, np.ones(ROWS)))
    before = MultiTaskPSVR(nu=2, lam=30).fit(Dataset.open(tmp_path))
    group["y"][:] = -y
    np.testing.assert_allclose(
        MultiTaskPSVR(nu=2, lam=30).fit(Dataset.open(tmp_path)).coef_, -before.coef_
    )


def test_one_subgroup_per_task(tmp_path):
    X, y, task = make_tasks(0, ROWS)
    for label in range(5):
        zarr.save_group(tmp_path / f"store {label}", X=X[task == label], y=y[task == label])
    zarr.open_group(tmp_path, mode="a")
    model = MultiTaskPSVR(nu=2, lam=30).fit(Dataset.open(tmp_path))
    assert model.tasks_.tolist() == [f"store {label}" for label in range(5)]
    assert_same(model, expanded_ridge(X, y, task, 2, 30))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_chunks_that_zarr_left_out_hold_the_fill_value(zarr_format, tmp_path):
    X, y, task = make_tasks(0, ROWS)
    X[100:200] = 0
    group = zarr.open_group(tmp_path, mode="w", zarr_format=zarr_format)
    for name, column in {"X": X, "y": y, "task": task}.items():
        group.create_array(name, data=column, chunks=(50, 4)[: column.ndim])
    assert group["X"].nchunks_initialized == 6
    model = MultiTaskPSVR(nu=2, lam=30).fit(Dataset.open(tmp_path))
    assert_same(model, expanded_ridge(X, y, task, 2, 30))


def test_a_folder_without_arrays_is_named(tmp_path):
    with pytest.raises(StorageError, match=tmp_path.name):
        Dataset.open(tmp_path)
    zarr.open_group(tmp_path, mode="w")
    with pytest.raises(DataError, match="neither an array X"):
        Dataset.open(tmp_path)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_default_fit_reads_once_and_prediction_waits(class_weight):
    X, y, task = make_tasks(0, ROWS)
    reads = []

    def counted(chunk):
        reads.append(len(chunk))
        return chunk

    X = da.from_array(np.column_stack([task, X]), (50, -1))
    X = X.map_blocks(counted, meta=X._meta)
    model = MultiTaskPSVC(0, class_weight=class_weight).fit(X, y > 0)
    assert sum(reads) == ROWS
    with Callback(start=lambda graph: pytest.fail("predict computed something")):
        predicted = model.predict(X)
    assert predicted.shape == (ROWS,)
    assert (predicted.compute() == (y > 0)).mean() > 0.8
