"""Each feature gives the same model in memory, on threads, and sharded over worker processes."""

from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.base import clone

from mtl_dask import (
    Dataset,
    MultiTaskLogistic,
    MultiTaskPSVC,
    MultiTaskPSVR,
    MultiTaskRegressor,
    MultiTaskSearchCV,
)
from mtl_dask.core.block import Block
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators import mixed_fit
from mtl_dask.moments import Accumulator, scanning, shuffle
from tests.oracles import assert_same, make_tasks

pytestmark = [
    pytest.mark.filterwarnings("ignore::mtl_dask.estimators.search.GridEdgeWarning"),
    pytest.mark.filterwarnings("ignore::mtl_dask.errors.NewTaskWarning"),
]

ROWS, TASKS = 3000, 150
#: Moments past an eighth of this are sharded. Those of 150 tasks take at least 18 kB.
MEMORY_LIMIT = "100 kB"
FEW, MANY = [f"x{j}" for j in range(3)], [f"x{j}" for j in range(14)]
GRID = {"nu": [0.1, 10], "lam": [30, 300, 30_000]}
POOLED = {"shared_only": MANY[1:-1]}


def case(estimator, target="y", columns=FEW):
    return estimator, target, columns


def search(estimator, grid=GRID, **options):
    return MultiTaskSearchCV(estimator, grid, cv=3, **options)


def psvr(**parameters):
    return MultiTaskPSVR("shop", **parameters)


CASES = {
    "default": case(psvr()),
    "fixed": case(psvr(nu=2, lam=30, standardize=False, intercept="penalized")),
    "isotropic": case(psvr(covariance="isotropic")),
    "separate": case(psvr(pooling="none")),
    "pooled": case(psvr(pooling="full")),
    "full covariance": case(psvr(covariance="full")),
    "shared-only columns": case(psvr(features=POOLED), columns=MANY),
    "nested groups": case(psvr(groups=["region"]), columns=[*FEW, "region"]),
    "class weights": case(MultiTaskPSVC("shop", class_weight="balanced"), "label"),
    "search": case(search(psvr())),
    "search of few ratios": case(search(psvr(nu=1), {"lam": [30, 3000]}, scoring="r2")),
    "search by rows": case(search(MultiTaskPSVC("shop"), scoring="accuracy"), "label"),
    "search by task": case(search(psvr(), group_column="shop")),
    "search with shared-only columns": case(search(psvr(features=POOLED)), columns=MANY),
    "logistic": case(MultiTaskLogistic("shop", 1, 300, class_weight="balanced"), "sold"),
    "poisson": case(
        MultiTaskRegressor(
            "shop", family="poisson", slopes=["x0"], curves=False, interactions=False
        ),
        "count",
        FEW[:2],
    ),
}


@pytest.fixture(scope="module")
def small_cluster():
    """No Python process fits in the limit, so Dask is told not to act on it."""
    actions = ("target", "spill", "pause", "terminate")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        dask.config.set({f"distributed.worker.memory.{action}": False for action in actions}),
        LocalCluster(n_workers=2, memory_limit=MEMORY_LIMIT, **options) as cluster,
    ):
        yield cluster


@pytest.fixture
def shards(monkeypatch):
    """How many shards each sharded pass made. Each part is a run, so that there are waves."""
    made, real = [], scanning.shard_moments

    def counted(*arguments):
        made.append(len(futures := real(*arguments)))
        return futures

    monkeypatch.setattr(scanning, "shard_moments", counted)
    monkeypatch.setattr(shuffle, "plan_runs", lambda source, *_: [[p] for p in source.parts])
    return made


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    X, y, task = make_tasks(0, ROWS, len(MANY), TASKS)
    y = (y - y.mean()) / y.std() + rng.normal(size=10)[task % 10] / 2 + X[:, 0] / 2
    return pd.DataFrame(X + 100 * (np.arange(len(MANY)) == 2), columns=MANY).assign(
        shop=[f"shop {each}" for each in task],
        region=[f"region {each % 10}" for each in task],
        y=y,
        label=np.digitize(y, np.quantile(y, [0.02, 0.6])),
        sold=y > np.median(y),
        count=rng.poisson(np.exp(y / 3)),
    )


def stored(rows, folder, target, columns):
    """As files that are large enough to be read on workers would be."""
    for number in range(6):
        part = rows[number * ROWS // 6 : (number + 1) * ROWS // 6]
        part[["shop", target, *columns]].to_parquet(folder / f"{number}.parquet")
    return replace(Dataset.from_files(folder, task="shop", target=target), in_memory=False)


def figures(model, X):
    found = {"coef": model.coef_, "intercept": model.intercept_, "predictions": model.predict(X)}
    if isinstance(model, MultiTaskPSVR):
        found["standard errors"] = model.standard_errors()[0]
    if isinstance(model, MultiTaskSearchCV):
        found["scores"] = model.result_.scores
    if hasattr(model, "predict_proba"):
        found["probabilities"] = model.predict_proba(X)
    return found


@pytest.mark.parametrize("name", CASES)
def test_every_form_gives_the_same_model(name, rows, small_cluster, shards, monkeypatch, tmp_path):
    estimator, target, columns = CASES[name]
    X, data = rows[["shop", *columns]], stored(rows, tmp_path, target, columns)
    # A sample that held all the rows would be fitted here.
    monkeypatch.setattr(mixed_fit, "SAMPLE_ROWS", ROWS // 3)
    expected = figures(clone(estimator).fit(X, rows[target]), X)
    on_threads = clone(estimator).fit(data)
    assert not shards
    with Client(small_cluster):
        sharded = clone(estimator).fit(data)
    assert min(shards) > 1
    for model in (on_threads, sharded):
        for figure, values in figures(model, X).items():
            assert_allclose(values * 1.0, expected[figure] * 1.0, 1e-5, 1e-6, err_msg=figure)


@pytest.mark.parametrize("grid", [GRID, {"nu": [1], "lam": [30, 3000]}])
def test_a_validation_set_scores_as_refits_do_with_pooled_products(
    grid, rows, small_cluster, shards, tmp_path
):
    X, later = rows[["shop", *MANY]], rows[::7].replace({"shop": {"shop 3": "a new shop"}})
    later = later.assign(x5=later.x5 + 1)
    with Client(small_cluster):
        found = search(psvr(features=POOLED), grid).fit(
            stored(rows, tmp_path, "y", MANY), validation=(later[X.columns], later.y)
        )
    assert shards
    assert "a new shop" not in found.tasks_
    for parameters, score in zip(found.cv_results_["params"], found.result_.means, strict=True):
        model = psvr(features=POOLED, **parameters).fit(X, rows.y)
        assert score == pytest.approx(np.mean((model.predict(later[X.columns]) - later.y) ** 2))
        if parameters == found.best_params_:
            assert_same(found, model, 1e-7)


def test_a_search_refuses_groups(rows):
    with pytest.raises(SettingsError, match=r"groups=\['region'\] are learned"):
        search(psvr(groups=["region"])).fit(rows[["shop", "region", *FEW]], rows.y)


def test_errors_name_their_cause(small_cluster, shards):
    X, y, task = make_tasks(0, ROWS, tasks=TASKS)
    with Client(small_cluster):
        model = MultiTaskPSVR(nu=1, lam=1).fit(
            Dataset.from_arrays(da.from_array(X, (500, -1)), y, task)
        )
        with pytest.raises(SettingsError, match="spread over a cluster"):
            model.partial_fit(Dataset.from_arrays(X, y, task))
        X[2900, 1] = np.inf
        with pytest.raises(DataError, match="'x1' holds infinity in row 2900"):
            model.fit(Dataset.from_arrays(da.from_array(X, (500, -1)), y, task))


def test_a_shard_counts_a_wave_once_if_its_task_runs_twice():
    shard = shuffle._Shard(lambda: Accumulator(["x0", "x1", "x2", "x3"], ["y"]))
    for wave in (0, 0, 1, 0, 1):
        shard.add(wave, [[[Block(*make_tasks(wave, rows=50))]]], 0)
    assert [shard.moments().rows.sum() for _ in range(2)] == [100, 100]
