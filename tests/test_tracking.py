"""Realised accuracy: each new row is scored once, by the version that served, and decay is told."""

import json
import shutil
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, mean_poisson_deviance

from mtl_dask.errors import LockedError
from mtl_dask.pipeline import retraining
from mtl_dask.pipeline.config.spec import Decay
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.opening import open_workdir
from mtl_dask.pipeline.registry import history as history_module
from mtl_dask.pipeline.registry.history import History, HistoryEntry, sums_in
from mtl_dask.pipeline.registry.pruning import prune
from mtl_dask.pipeline.runner import run_pipeline
from mtl_dask.pipeline.tracking import errors
from mtl_dask.pipeline.tracking.decay import decay_in
from mtl_dask.storage.folder import Folder
from tests.conftest import ROOT
from tests.nights import Chain, command, day, sales

UNDATED = {"time": None, "features": ["price", "visits"]}
NO_GATE = {"enabled": False}


def history(chain):
    return History(open_workdir(str(chain.file)).history)


def counted(chain):
    """The version, day and rows of all that the history holds."""
    sums = sums_in(history(chain).entries()).to_dict("records")
    days = {str(day(number)): number for number in range(30)}
    return [(row["version"], days.get(row["day"]), round(row["rows"])) for row in sums]


def scored(record):
    return sum(each["rows"] for each in record.realised)


def test_the_figures_are_those_of_the_version_that_served(tmp_path, monkeypatch):
    chain = Chain(tmp_path)
    chain.land(0, 1)
    assert chain.run(1).realised == []
    known, new, model = chain.rows(), sales(2, range(6), each=500), chain.model()
    chain.drop(day(2), new)
    monkeypatch.setattr(errors, "INTERVAL_ROWS", 1500)
    result = command("run", chain.file, "--as-of", day(2))

    with pytest.warns(UserWarning, match="task"):
        error, band = model.predict(new) - new.units, model.predict_quantiles(new, [0.05, 0.95])
    means = new.store.map(known.groupby("store").units.mean()).fillna(known.units.mean())
    ratio = np.square(error).sum() / np.square(means - new.units).sum()
    first, second = json.loads(command("models", "list", chain.file, "--json").out)
    assert second["realised"] is None
    assert first["realised"] == {
        **{"version": 1, "first_day": str(day(2)), "last_day": str(day(2)), "rows": 3000},
        "metric": "squared error",
        "loss": pytest.approx(np.square(error).mean()),
        "relative_loss": pytest.approx(ratio),
        "wape": pytest.approx(error.abs().sum() / new.units.abs().sum()),
        "bias": pytest.approx(error.sum() / new.units.abs().sum()),
        "coverage": pytest.approx(new.units.between(*band.T).mean(), abs=0.02),
    }
    assert f"Version 1 on 3,000 new rows: squared error {np.square(error).mean():.4g}" in result.out
    for arguments in (["list", chain.file], ["show", chain.file, 1]):
        assert f"{ratio:.3f}" in command("models", *arguments).out


@pytest.mark.parametrize("kind", ["counts", "binary", "classes", "targets"])
def test_other_outcomes(tmp_path, kind):
    def rows(number):
        rows = sales(number).assign(hours=lambda rows: np.log(rows.price), size=lambda r: r.price)
        units = {
            "counts": (rows.units * rows.price).clip(0).round(),
            "binary": rows.units > 10,
            "classes": np.array(["low", "mid", "top"])[np.digitize(rows.units, [9, 11])],
        }
        return rows.assign(units=units.get(kind, rows.units))

    data, settings = {"features": ["visits"]}, {"features": {"weight": "size"}}
    if kind == "counts":
        terms = dict.fromkeys(["curves", "task_curves", "interactions", "slopes"], False)
        settings = {"features": {"offset": "hours"}, "model": {"family": "poisson", **terms}}
    elif kind == "targets":
        data |= {"task": None, "target": ["units", "price"]}
    chain = Chain(tmp_path, data, **settings, report=True)
    for number in range(4):
        chain.drop(day(number), new := rows(number))
        if number in (0, 3):
            record = chain.run(number)
    new, model, (found,) = pd.concat(map(rows, (1, 2, 3))), chain.model(1), record.realised
    known = rows(0).groupby("store")
    if kind == "counts":
        rate = rows(0).units.sum() / rows(0).price.sum()
        row = rows(0).price.mean()
        means = new.store.map((known.units.sum() + row * rate) / (known.price.sum() + row))
        loss, baseline = (
            mean_poisson_deviance(new.units, p) for p in (model.predict(new), means * new.price)
        )
    elif kind == "targets":
        y, earlier = new[["units", "price"]], rows(0)
        means = np.average(earlier[list(y)], axis=0, weights=earlier["size"])
        loss, baseline = (
            np.average(np.square(p - y).mean(axis=1), weights=new["size"])
            for p in (model.predict(new), means)
        )
    else:
        weights = rows(0).pivot_table("size", "store", "units", "sum", fill_value=0)
        weights += weights.sum() / len(rows(0))
        rates = weights.div(weights.sum(axis=1), axis=0).loc[new.store]
        loss, baseline = (
            log_loss(new.units, p, sample_weight=new["size"])
            for p in (model.predict_proba(new), rates)
        )
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert found["relative_loss"] == pytest.approx(loss / baseline, rel=1e-2)
    page = (tmp_path / "work/runs" / record.id / "report.html").read_text()
    assert ("Actual and forecast" in page) == (kind != "classes")
    assert "Error by horizon" in page


@pytest.mark.parametrize("where", ["local", "s3"])
def test_each_row_counts_once(tmp_path, where, request, monkeypatch):
    chain = Chain(tmp_path, workdir=request.getfixturevalue("s3_url") if where == "s3" else "work")
    chain.land(0)
    chain.run(0)
    # A run dies after it has scored the day.
    chain.land(1)
    with monkeypatch.context() as patched:
        patched.setattr(retraining, "train", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            chain.run(1)
    assert [chain.run(1).outcome, chain.run(1).outcome] == ["promoted", "unchanged"]
    # A wrong day is rejected, and then restated.
    chain.drop(day(2), sales(2).assign(units=lambda rows: 100 * rows.units))
    assert chain.run(2).outcome == "rejected"
    chain.land(2, 3)
    assert chain.run(3).version == 4
    # Late rows go to the version that served on their day. Older ones had none.
    chain.drop("late", pd.concat([sales(n, [7], each=30) for n in (0, 1, 3)]))
    chain.run(3)
    chain.registry.rollback(2)
    chain.land(4)
    assert chain.run(4).outcome == "pinned"
    # The files are compacted, and the pinned version has still not been fitted on them.
    rows = pd.concat([chain.rows(), sales(5)])
    shutil.rmtree(tmp_path / "drops")
    (tmp_path / "drops").mkdir()
    chain.drop("all", rows.sample(frac=1, random_state=0))
    chain.run(5)
    once = [(1, 1, 400), (2, 2, 400), (2, 3, 400), (2, 3, 30), (1, 1, 30), (2, 4, 400), (2, 5, 400)]
    assert counted(chain) == once
    assert sum(name.startswith("seen") for name in history(chain).folder.children()) == 1

    chain.configure(window={"exclude": [day(2)]})
    chain.run(5)
    assert counted(chain) == [each for each in once if each[1] != 2]


def test_one_file_with_times_of_day(tmp_path):
    chain = Chain(tmp_path, gate=NO_GATE)
    rows = pd.concat(map(sales, range(4)), ignore_index=True)
    rows["day"] += pd.to_timedelta(rows.index % 20, "h")
    for end in ("2024-03-04 05:00", "2024-03-04 10:00", "2024-03-05 05:00"):
        chain.drop("all", rows[rows.day < end])
        chain.run()
    # A replay of a file that has later rows already, with a step back.
    chain.drop("all", rows)
    assert [scored(chain.run(number)) for number in (1, 2, 1, 3)] == [300, 400, 0, 400]
    assert counted(chain)[:3] == [(1, 0, 100), (2, 0, 200), (2, 1, 100)]


def test_rows_without_dates(tmp_path):
    chain = Chain(tmp_path, UNDATED, gate=NO_GATE)

    def night(*dropped, **files):
        for name in dropped:
            chain.path(name).unlink()
        for name, frames in files.items():
            chain.drop(name, pd.concat(frames))
        return chain.run()

    a, b, c, d, e, f = map(sales, range(6))
    assert scored(night(a=[a])) == 0
    assert scored(night(b=[b], copy=[a])) == 400
    model, (appended,) = chain.model(), night(b=[b, c]).realised
    assert appended["loss"] == pytest.approx(np.square(model.predict(c) - c.units).mean())
    assert scored(night(b=[b.assign(units=b.units + 1), c])) == 0
    assert scored(night("a", "copy", d=[d])) == 400
    assert scored(night("d", moved=[d])) == 0
    assert scored(night(a=[a], e=[e])) == 400
    assert scored(night("moved", "e", compacted=[e[::-1], d])) == 0
    assert scored(night(f=[f])) == 400


def test_rows_that_the_champion_cannot_score_do_not_fail_the_night(tmp_path):
    chain = Chain(tmp_path, gate=NO_GATE)
    chain.land(0)
    chain.run(0)
    chain.land(1)
    chain.configure(data=chain.settings["data"] | {"features": ["visits"]})
    result = command("run", chain.file, "--as-of", day(1))
    assert (result.code, "version 1 cannot be scored on the new rows" in result.err) == (0, True)
    chain.land(2)
    chain.run(2)
    # One that it does not know is no obstacle.
    chain.land(3)
    chain.configure(data=chain.settings["data"] | {"features": ["price", "visits"]})
    chain.run(3)
    assert counted(chain) == [(2, 2, 400), (3, 3, 400)]


@pytest.mark.parametrize("data", [{}, UNDATED], ids=["dated", "undated"])
def test_a_damaged_history_costs_no_night_and_counts_no_fitted_row(tmp_path, data):
    chain = Chain(tmp_path, data)
    chain.land(0, 1)
    chain.run()
    entry = tmp_path / "work/history/0000000001.json"
    entry.write_text(entry.read_text().replace("totals", "total") if data else "{")
    chain.land(2)
    result = command("run", chain.file)
    assert (result.code, "0000000001.json is damaged" in result.err) == (0, True)
    chain.land(3)
    chain.run()
    assert counted(chain) == ([(2, None, 400)] if data else [(1, 2, 400), (2, 3, 400)])


@pytest.mark.parametrize(
    "fixture", sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda p: p.name
)
def test_an_earlier_work_directory_carries_on(tmp_path, fixture):
    stored = shutil.copytree(fixture, tmp_path / "stored")
    pipeline, rows = load_pipeline(stored / "pipeline.yaml"), pd.read_csv(stored / "rows.csv")
    assert run_pipeline(pipeline).realised == []
    command("models", "rollback", stored / "pipeline.yaml", 1)
    new = rows[:50].assign(day="2026-01-01")
    pd.concat([rows, new]).to_csv(stored / "rows.csv", index=False)
    (found,) = run_pipeline(pipeline).realised
    assert (found["version"], found["rows"]) == (1, 50)


def test_the_hook_is_called_on_lasting_decay_only(tmp_path):
    hooks = {"decayed": 'echo "$MTL_DASK_RUN_DECAY" >> calls'}
    chain, rng = Chain(tmp_path, hooks=hooks, decay={"periods": 3}), np.random.default_rng(0)
    chain.land(0)
    chain.run(0)
    chain.registry.rollback(1)

    def nights(numbers, broken):
        for number in numbers:
            rows = sales(number)
            chain.drop(
                day(number), rows.assign(visits=rng.permutation(rows.visits)) if broken else rows
            )
        return chain.run(numbers[-1]).decay

    assert not any([nights(range(1, 9), False), nights([9, 10], True), nights([11], False)])
    assert not nights([12, 13], True)
    assert not (tmp_path / "calls").exists()
    assert f"since {day(12)}" in nights([14], True)
    assert not nights([15], False)
    assert (tmp_path / "calls").read_text().count("in each of the last 3 periods") == 1


def test_decay_goes_by_neither_scale_nor_a_few_rows():
    def decay(losses, baselines, rows=100):
        entries = [
            HistoryEntry(
                n, str(n), ["store", "units"], [{"day": None, "metric": "", "rows": rows} | sums]
            )
            for n, pair in enumerate(zip(losses, baselines, strict=True))
            if (sums := dict(zip(["loss", "baseline_loss"], pair, strict=True)))
        ]
        return decay_in(entries, Decay())

    usual = [1.0] * 20
    assert "since run 20" in decay(usual + [1.5] * 5, [2] * 25)
    assert not decay(usual + [9] * 5, [2] * 20 + [18] * 5)
    assert not decay(usual + [1.5] * 5, [2] * 25, rows=10)
    assert not decay([0.5, 1, 2, 1.5] * 5 + [1.8] * 5, [2] * 25)
    assert not decay([1e-25] * 20 + [1e-20] * 5, [2] * 25)
    assert not decay(usual + [1.5] * 5, [None] * 25)


def test_pruning_bounds_the_history(tmp_path, monkeypatch):
    chain = Chain(tmp_path)
    for number in range(4):
        chain.land(number)
        chain.run(number)
    monkeypatch.setattr(history_module, "RECENT", 2)
    workdir = open_workdir(str(chain.file))
    assert prune(workdir, 1, timedelta(0), timedelta(1)).history == 0
    assert prune(workdir, 1, timedelta(0), timedelta(-1)).history == 2
    chain.land(4)
    chain.drop("late", sales(1, [7]))
    chain.run(4)
    assert counted(chain) == [(2, 2, 400), (3, 3, 400), (4, 4, 400)]


def test_of_two_runs_at_once_one_counts_the_rows(s3_url):
    history, entries = (
        History(Folder.at(s3_url) / "history"),
        [HistoryEntry(1, run, []) for run in "ab"],
    )
    history.add(entries[0], {"by": "a"})
    with pytest.raises(LockedError):
        history.add(entries[1], {"by": "b"})
    assert history.entries() == entries[:1]
    assert history.seen(entries[0])["by"] == "a"
