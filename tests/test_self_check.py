"""The default fit judges itself by leave-one-out, on a sample that represents every group."""

import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskRegressor
from mtl_dask.estimators import mixed_fit
from mtl_dask.estimators.trials import Trials
from mtl_dask.moments.hashing import label_hashes
from tests.mixed_oracles import expanded_design, learned_sds
from tests.nights import command


def test_leave_one_out_losses_are_those_of_dense_refits(monkeypatch):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"task": rng.integers(0, 12, 150), "x": rng.normal(size=150)})
    y = rng.normal(size=12)[X.task] + rng.normal(3, 1, 12)[X.task] * X.x + rng.normal(size=150)
    trials, checked = [], Trials.checked

    def recorded(*arguments):
        trials.append(checked(*arguments))
        return trials[-1]

    monkeypatch.setattr(Trials, "checked", recorded)
    model = MultiTaskRegressor("task").fit(X, y)
    sd = learned_sds(model)
    variances = {"task": {name: sd["task", name] for name in ("(intercept)", "x")}}
    Z, precision = expanded_design(X, ["x"], variances, {"x": X.x.mean()})
    precision[0] = sd["(shared)", "x"] ** -2
    system = Z.T @ Z + np.diag(precision * model.noise_variance_)
    left_out = [
        z @ np.linalg.solve(system - np.outer(z, z), Z.T @ y - z * own)
        for z, own in zip(Z, y, strict=True)
    ]
    errors = np.sqrt(trials[0].losses.values)
    np.testing.assert_allclose(np.sort(errors), np.sort(abs(y - left_out)), atol=1e-6)


def test_a_fit_that_steps_down_says_so(tmp_path):
    # The large counts have another slope than the many small ones, which a negative binomial obeys.
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"task": rng.integers(0, 100, 3000), "x": rng.integers(0, 2, 3000)})
    y = rng.poisson(np.where(X.task < 3, 900, np.exp(1.5 * X.x)) * rng.gamma(3, 1 / 3, len(X)))
    for family, steps_down in ("negative_binomial", True), ("poisson", False):
        model = MultiTaskRegressor("task", family=family, slopes=False, noise="common").fit(X, y)
        model.save(tmp_path / family)
        said = command("explain", tmp_path / family).out
        assert ("stepped down to the Poisson family" in said) == steps_down


@pytest.mark.parametrize("rank", [0, 3, 500])
def test_small_tasks_get_their_slopes_whatever_a_huge_one_is_called(monkeypatch, rank):
    monkeypatch.setattr(mixed_fit, "SAMPLE_ROWS", 10_000)
    rng, names = np.random.default_rng(0), np.arange(200, 1200)
    huge = names[np.argsort(label_hashes(names, None, "task"))[rank]]
    task = np.where(rng.random(100_000) < 0.9, huge, rng.integers(0, 200, 100_000))
    X = pd.DataFrame({"task": task, "x": rng.normal(size=len(task))})
    y = rng.normal(size=1200)[task] + rng.normal(0, 0.5, 1200)[task] * X.x + rng.normal(size=len(X))
    sd = learned_sds(MultiTaskRegressor("task").fit(X, y))
    assert sd["task", "x"] == pytest.approx(0.5, rel=0.2)


def test_a_crossed_group_with_more_levels_than_sampled_rows_gets_its_slopes(monkeypatch):
    monkeypatch.setattr(mixed_fit, "SAMPLE_ROWS", 10_000)
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(0, [100, 6000], (120_000, 2)), columns=["user", "item"])
    X["x"] = rng.normal(size=len(X))
    y = rng.normal(size=100)[X.user] + rng.normal(size=6000)[X.item] + rng.normal(size=len(X))
    y += rng.normal(0, 0.4, 6000)[X.item] * X.x
    sd = learned_sds(MultiTaskRegressor("user", ["item"]).fit(X, y))
    assert sd["item", "x"] == pytest.approx(0.4, rel=0.1)
