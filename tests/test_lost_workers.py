"""What lay on a worker that dies is made again, so that each row still counts once."""

import os
import signal
import warnings
from contextlib import nullcontext
from functools import partial

import dask.config
import numpy as np
import pytest
import zarr
from distributed import Client

from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.core import progress
from mtl_dask.engine.partitions import Partitions
from mtl_dask.io.memory import arrays
from mtl_dask.moments import scanning, shuffle
from tests.clusters import wait_for
from tests.oracles import assert_same, make_tasks


@pytest.fixture(scope="module")
def own_client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with Client(n_workers=2, **options) as client:
        yield client


def kill_holder(client, prefix):
    """The worker with the most results of that name. Its nanny starts another."""
    client.wait_for_workers(2)
    held = {
        w: [k for k in keys if str(k).startswith(prefix)] for w, keys in client.has_what().items()
    }
    victim = max(held, key=lambda worker: len(held[worker]))
    assert held[victim]
    os.kill(client.run(os.getpid, workers=[victim])[victim], signal.SIGKILL)
    wait_for(lambda: victim not in client.nthreads())


def test_shards_are_made_again_during_the_pass_and_after_it(own_client, tmp_path, monkeypatch):
    X, y, task = make_tasks(0, 4000, tasks=100)
    group = zarr.open_group(tmp_path, mode="w")
    for name, values in {"X": X, "y": y, "task": task}.items():
        group.create_array(name, data=values, chunks=(250, *values.shape[1:]))
    monkeypatch.setattr(arrays, "SMALL_BYTES", 1)
    monkeypatch.setattr(scanning, "WHOLE_BYTES", 1000)
    monkeypatch.setattr(shuffle, "LEAST_BYTES", 1)
    monkeypatch.setattr(shuffle, "SHARDS_PER_THREAD", 2)
    waves, sharded = [], scanning.Statistics.sharded

    def after_a_wave(steps):
        waves.append(steps)
        if len(waves) == 2:
            kill_holder(own_client, "add")

    def listener(description, total):
        return nullcontext(after_a_wave if "shard" in description else int)

    def then_lose_some(client, futures):
        statistics = sharded(client, futures)
        kill_holder(client, "moments")
        return statistics

    monkeypatch.setattr(scanning.Statistics, "sharded", then_lose_some)
    with progress.listening(listener):
        model = MultiTaskPSVR(nu=1, lam=30).fit(Dataset.open(tmp_path))
    assert len(waves) == 4
    np.testing.assert_array_equal(model.model_.details["task_rows"], np.unique_counts(task).counts)
    assert_same(model, MultiTaskPSVR(nu=1, lam=30).fit(Dataset.from_arrays(X, y, task)), 1e-9)


def test_a_large_table_reaches_the_workers_without_a_warning(own_client):
    parts, table = Partitions(own_client.map(int, [2, 3]), own_client), np.ones(10_000)
    low = dask.config.set({"distributed.admin.large-graph-warning-threshold": 1000})
    with low, warnings.catch_warnings(action="error", category=UserWarning):
        scaled = parts.map(partial(np.multiply, table))
    assert [each.sum() for each in scaled] == [20_000, 30_000]
