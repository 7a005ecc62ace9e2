"""The command line's default models: groups, families, and what a night takes from the last."""

import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskPSVR, MultiTaskRegressor, load
from mtl_dask.pipeline.loading import build_pipeline, load_pipeline
from mtl_dask.pipeline.runner import run_pipeline
from mtl_dask.pipeline.training import carried_terms
from tests.nights import Chain, assert_same_model, command, day

COLUMNS = ("--task", "store", "--target", "units")
LINEAR = {"slopes": False, "curves": False, "task_curves": False, "interactions": False}
NO_GATE = {"enabled": False}


def sales(number, rows=3000, stores=12):
    """Stores lie in regions, and are crossed with products."""
    rng = np.random.default_rng(number)
    store, product, price = (
        rng.integers(stores, size=rows),
        rng.integers(9, size=rows),
        rng.random(rows),
    )
    level = np.sin(store // 3 * 2) + 0.3 * np.cos(store) + np.sin(5 * price) + 0.4 * np.sin(product)
    frame = pd.DataFrame({"store": store, "region": store // 3, "product": product, "price": price})
    return frame.assign(day=pd.Timestamp(day(number)), units=level + 0.5 * rng.normal(size=rows))


def counts(number, rows=1500):
    frame = sales(number, rows)
    return frame.assign(units=np.random.default_rng(number).poisson(np.exp(frame.units / 2)))


def fit(tmp_path, frame, *flags):
    frame.drop(columns="day").to_csv(tmp_path / "rows.csv", index=False)
    return command("fit", tmp_path / "rows.csv", *COLUMNS, "--out", tmp_path / "model", *flags)


def test_fit_saves_what_the_estimator_fits(tmp_path):
    frame = sales(0, 800)
    code, out, err = fit(tmp_path, frame, "--group", "region", "--group", "product")
    assert code == 0, err
    X = frame.drop(columns=["day", "units"])
    expected = MultiTaskRegressor("store", ["region", "product"]).fit(X, frame.units)
    np.testing.assert_allclose(load(tmp_path / "model").predict(X), expected.predict(X), atol=1e-6)
    rmse = {line.split()[0]: float(line.split()[1]) for line in out.splitlines()[-4:]}
    assert rmse["multi-task"] < 0.6 < min(rmse["pooled"], rmse["separate"], rmse["task-mean"])


@pytest.mark.parametrize(
    ("flags", "labels", "estimator"),
    [
        ((), False, "MultiTaskRegressor"),
        ((), True, "MultiTaskClassifier"),
        (("--family", "binomial"), False, "MultiTaskClassifier"),
        (("--nu", 1), False, "MultiTaskPSVR"),
        (("--class-weight", "balanced"), True, "MultiTaskPSVC"),
        (("--set", "pooling=none"), False, "MultiTaskPSVR"),
    ],
)
def test_the_model_follows_the_target_and_the_flags(tmp_path, flags, labels, estimator):
    frame = sales(0, 200)[["day", "store", "product", "units"]]
    frame["units"] = (frame.units > 0).astype(bool if labels else int)
    assert fit(tmp_path, frame, "--holdout", 0, *flags).code == 0
    assert type(load(tmp_path / "model")).__name__ == estimator


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--group", "regoin"), "no column 'regoin': did you mean 'region'?"),
        (("--group", "store"), "'store' is the task"),
        (("--group", "units"), "'units' is the target"),
        (("--group", "region", "--group", "region"), "'region' is named twice"),
        (("--group", "price"), "'price' has a different label in each of the 200 rows"),
        (("--family", "poisson"), "the poisson family needs a target that is"),
        (("--family", "poison"), "'family' parameter"),
    ],
)
def test_bad_groups_and_families_are_named(tmp_path, flags, message):
    code, _, err = fit(tmp_path, sales(0, 200), *flags)
    assert code == 1
    assert message in err
    assert not (tmp_path / "model").exists()


def test_the_task_mean_of_counts_is_a_rate_per_exposure(tmp_path):
    rng = np.random.default_rng(0)
    store, hours = rng.integers(5, size=2000), rng.uniform(1, 30, 2000)
    frame = pd.DataFrame({"store": store, "log_hours": np.log(hours)})
    frame.assign(units=rng.poisson(hours * (1 + store))).to_parquet(tmp_path / "rows.parquet")
    fields = {"name": "rates", "out": str(tmp_path / "model"), "model": {"family": "poisson"}}
    fields["data"] = {"source": str(tmp_path / "rows.parquet"), "task": "store", "target": "units"}
    scores = run_pipeline(build_pipeline(fields | {"features": {"offset": "log_hours"}})).scores
    # The deviance of a Poisson count about its true mean is about one.
    assert {name: each["deviance"] for name, each in scores.items()} == pytest.approx(
        {"multi-task": 1, "task-mean": 1}, abs=0.15
    )


def test_a_night_from_cached_moments_is_a_plain_fit(tmp_path):
    model = LINEAR | {"groups": ["region"], "slopes": ["price"], "drift": False}
    chain = Chain(tmp_path, {"features": ["price"]}, model=model, window={"days": 2})
    for number in range(3):
        chain.drop(number, sales(number))
        record = chain.run(number)
        assert (record.outcome, record.rows_accumulated) == ("promoted", 3000)
    rows = chain.rows(1)
    expected = MultiTaskRegressor("store", **model).fit(
        rows[["store", "region", "price"]], rows.units
    )
    assert_same_model(chain.model(), expected)


def test_terms_are_carried_until_half_the_rows_are_new(tmp_path, monkeypatch):
    monkeypatch.setattr(carried_terms, "FEW_ROWS", 0)
    chain, knots, read = (
        Chain(tmp_path, {"features": ["price"]}, model={"groups": ["region"]}),
        [],
        [],
    )
    chain.drop(0, sales(0, 6000))
    for number in range(1, 5):
        chain.drop(number, sales(number, 4000))
        record = chain.run(number)
        assert record.outcome == "promoted", record.reason
        knots.append(chain.model().model_.basis.expansions[0].margins[0].knots.tolist())
        read.append(record.rows_accumulated)
    assert read == [10_000, 4000, 4000, 22_000]
    assert knots[0] == knots[1] == knots[2] != knots[3]
    fresh = sales(9)
    assert np.abs(chain.model(3).predict(fresh) - chain.model(4).predict(fresh)).mean() < 0.02


def test_a_night_of_counts_starts_from_the_champion(tmp_path):
    model = LINEAR | {"groups": ["product"], "family": "poisson"}
    chain = Chain(tmp_path, model=model)
    for number in range(6):
        chain.drop(number, counts(number, 500))
    chain.run(4)
    assert chain.run(5).outcome == "promoted"
    rows = chain.rows()
    X, warm = rows.drop(columns=["day", "units"]), chain.model()
    cold = MultiTaskRegressor("store", **model).fit(X, rows.units)
    np.testing.assert_allclose(warm.predict(X), cold.predict(X), rtol=0.01)
    assert warm.n_passes_ <= 4 < cold.n_passes_


def test_the_gate_rejects_counts_in_other_units(tmp_path):
    chain = Chain(tmp_path, model=LINEAR | {"groups": ["region"], "family": "poisson"})
    chain.drop(0, counts(0))
    chain.run(0)
    chain.drop(1, counts(1).assign(units=lambda rows: 12 * rows.units))
    record = chain.run(1)
    assert record.outcome == "rejected"
    assert "deviance" in record.reason.lower()


def test_pooled_products_follow_the_means_that_fill_gaps(tmp_path):
    shared = [f"x{j}" for j in range(19)]
    features = {"shared_only": shared}
    chain = Chain(tmp_path, {"features": ["price", *shared]}, features=features, gate=NO_GATE)
    for number in range(3):
        frame = sales(number, 1000)
        frame[shared] = np.random.default_rng(number).normal(size=(1000, 19))
        chain.drop(number, frame.assign(price=(frame.price + number).mask(frame.index % 7 == 0)))
        assert chain.run(number).rows_accumulated == 1000
    rows = chain.rows()
    expected = MultiTaskPSVR("store", features=features)
    assert_same_model(chain.model(), expected.fit(rows[["store", "price", *shared]], rows.units))


def test_init_proposes_groups_and_a_family(tmp_path):
    frame = counts(0, 600).rename(columns={"product": "product_id"})
    frame = frame.assign(region="r" + frame.region.astype(str), sky=np.resize(["sun", "rain"], 600))
    frame.to_parquet(tmp_path / "rows.parquet")
    file = tmp_path / "pipeline.yaml"
    assert command("init", tmp_path / "rows.parquet", *COLUMNS, "--out", file).code == 0
    pipeline = load_pipeline(file)
    assert pipeline.model.parameters == {"groups": ["product_id", "region"], "family": "poisson"}
    assert pipeline.data.features == ("price", "sky")
    code, out, _ = command("run", file, "--dry-run")
    assert code == 0
    assert "MultiTaskRegressor" in out
    assert "product_id (9 levels), region (4 levels)" in out
