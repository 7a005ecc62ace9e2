"""A night's models, trials and baselines are the same wherever their moments lie."""

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from mtl_dask import MultiTaskRegressor
from mtl_dask.moments import merging
from tests.nights import Chain, assert_same_model, day

TASKS, ROWS = 400, 12_000
STEPS = ("target", "spill", "pause", "terminate")
OWN, SHARED = ["a", "b"], [f"x{j}" for j in range(17)]
LINEAR = {"slopes": OWN, "curves": False, "task_curves": False, "interactions": False}
MODEL = LINEAR | {"groups": ["region"]}


@pytest.fixture
def small_workers():
    """Their limit is far below what Python takes, so nothing may act on it but our own budget."""
    unmanaged = {f"distributed.worker.memory.{step}": False for step in STEPS}
    with (
        dask.config.set(unmanaged),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="4MB",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
    ):
        yield cluster


def sales(number):
    rng = np.random.default_rng(number)
    frame = pd.DataFrame(rng.normal(size=(ROWS, 19)), columns=OWN + SHARED)
    store = rng.integers(TASKS, size=ROWS)
    units = np.sin(store // 20) + np.cos(store) * frame.a + frame.x0 + rng.normal(size=ROWS)
    return frame.assign(store=store, region=store // 20, day=pd.Timestamp(day(number)), units=units)


def test_in_memory_on_threads_and_sharded(tmp_path, small_workers, monkeypatch):
    # Fewer shards are quicker, and unlike those of a scan.
    monkeypatch.setattr(merging, "SHARDS_PER_THREAD", 1)
    settings = {"model": MODEL, "features": {"shared_only": SHARED}}
    settings["window"] = {"half_life_days": 2}
    threads, sharded = (Chain(tmp_path / place, **settings) for place in ("threads", "sharded"))
    for chain in (threads, sharded):
        for number in range(3):
            chain.drop(number, sales(number))
    # The first night leaves whole moments in the cache, which the workers must share out.
    sharded.run(0)
    with Client(small_workers):
        record = sharded.run(2)
    assert (record.outcome, record.rows_accumulated) == ("promoted", 2 * ROWS)
    assert list(sharded.folder.glob("work/cache/*-2-of-2"))

    expected = threads.run(2)
    assert record.scores.keys() == {"multi-task", "pooled", "separate", "task-mean"}
    for model, scores in expected.scores.items():
        assert record.scores[model] == pytest.approx(scores, rel=1e-6)
    rows, parameters = threads.rows(), threads.model().get_params()
    weight = 0.5 ** ((rows.day.max() - rows.day).dt.days / 2)
    in_memory = MultiTaskRegressor(**parameters)
    in_memory.fit(rows.drop(columns="units"), rows.units, weight)
    for chain in (threads, sharded):
        assert_same_model(chain.model(), in_memory)
    np.testing.assert_allclose(
        sharded.model().standard_errors()[0], in_memory.standard_errors()[0], rtol=1e-5
    )

    # What the workers cached serves a night without them.
    for chain in (threads, sharded):
        chain.drop(3, sales(3))
        assert chain.run(3).rows_accumulated == ROWS
    assert_same_model(sharded.model(), threads.model())
