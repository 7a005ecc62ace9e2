"""The gate's evidence cannot age out, vanish or be restated away, and a rejection says why."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from mtl_dask import load
from mtl_dask.errors import StorageError
from mtl_dask.pipeline.gate import reference
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.runner import run_pipeline
from tests.nights import Chain, command, day, sales
from tests.test_splits import clicks


def started(folder, days=3, data=None, **sections):
    chain = Chain(folder, data, **sections)
    chain.land(*range(days))
    assert chain.run(days - 1).outcome == "promoted"
    return chain


def checks(record):
    return {check["check"]: check for check in record.gate}


def kept(chain):
    return reference.read_reference(chain.registry, chain.registry.find()).sample


def in_cents(rows):
    return rows.eval("units = 100 * units")


@pytest.mark.parametrize(
    "data", [{}, {"features": ["visits", "price"]}, {"features": ["visits", "price", "day"]}]
)
def test_other_columns_are_compared_on_the_same_rows(tmp_path, data):
    chain = Chain(tmp_path, {"features": ["visits", "price", "junk"]})
    for number in range(3):
        chain.drop(number, sales(number).assign(junk=lambda rows: rows.index % 7, constant=1))
    chain.run()
    rows, record = len(kept(chain)), Chain(tmp_path, data).run()
    assert (record.outcome, checks(record)["trial"]["count"]) == ("promoted", rows)


def test_a_feature_that_the_champion_lacks_counts_for_the_challenger(tmp_path):
    started(tmp_path, data={"features": ["price"]})
    record = Chain(tmp_path, {"features": ["visits"]}, model={"type": "mtl-feat"}).run()
    assert record.outcome == "promoted"
    assert checks(record)["trial"]["challenger"] == pytest.approx(1, abs=0.25)
    record = Chain(tmp_path, {"features": ["price"]}).run()
    assert "since the champion: data.features, model.covariance, model.type" in record.reason


def test_a_wrong_day_is_rejected_for_as_long_as_it_is_in_the_window(tmp_path):
    chain, outcomes = started(tmp_path, window={"days": 3}), []
    for number in range(3, 7):
        chain.drop(day(number), in_cents(sales(3)) if number == 3 else sales(number))
        outcomes.append(chain.run(number).outcome)
    assert outcomes == ["rejected"] * 3 + ["promoted"]


def test_a_wild_value_in_a_held_out_row_is_rejected_though_the_trial_is_sound(tmp_path):
    chain = started(tmp_path, days=4)
    held = np.isin((rows := sales(3)).visits, kept(chain).column("visits"))
    chain.drop(day(3), rows.assign(units=rows.units.mask(rows.index == held.argmax(), 999_999)))
    record = chain.run()
    found = checks(record)
    assert (found["trial"]["status"], found["serving model"]["status"]) == ("passed", "failed")
    assert f"column 'units' of {chain.path(day(3))}" in record.reason


def by_store(chain, spoil=None, stores=range(10)):
    for store in stores:
        rows = sales(0, [store], each=200)
        chain.drop(store, spoil(rows) if spoil else rows)


def test_files_of_most_tasks_vanish(tmp_path):
    by_store(chain := Chain(tmp_path))
    chain.run()
    for store in range(2, 10):
        chain.path(store).unlink()
    record = chain.run()
    assert {checks(record)[name]["status"] for name in ("missing rows", "missing tasks")} == {
        "failed"
    }
    assert f"8 file(s) have gone, such as {chain.path(9)}: restore them" in record.reason


def test_tasks_that_stop_arriving_are_missed_when_they_leave_the_window(tmp_path):
    chain = started(tmp_path, window={"days": 2})
    for number in (3, 4):
        chain.drop(day(number), sales(number, range(2), each=200))
        record = chain.run(number)
    assert "it lacks 3 of the champion's 5 tasks" in record.reason


def test_a_task_that_is_still_to_be_scored_may_not_leave_the_window(tmp_path):
    sales(9).to_parquet(tmp_path / "next.parquet")
    chain = started(
        tmp_path, window={"days": 2}, scoring={"source": "next.parquet", "out": "a.csv"}
    )
    for number in (3, 4):
        chain.drop(day(number), sales(number, range(4), each=100))
        record = chain.run(number)
    assert "20% of the rows to score have tasks that only the champion knows" in record.reason


@pytest.mark.parametrize("stores", [range(10), [4]])
def test_files_are_restated_wrongly(tmp_path, stores):
    by_store(chain := Chain(tmp_path))
    chain.run()
    by_store(chain, in_cents, stores)
    record = chain.run()
    assert record.outcome == "rejected"
    assert "column 'units'" in record.reason


@pytest.mark.parametrize("time", ["day", None])
def test_one_file_is_rewritten_every_night(tmp_path, time):
    chain, outcomes = Chain(tmp_path, {"time": time, "features": ["price", "visits"]}), []
    for number in range(4):
        rows = pd.concat(map(sales, range(number, number + 3)))
        chain.drop("all", rows.eval("visits = -visits") if number == 2 else rows)
        outcomes.append(chain.run().outcome)
    assert outcomes == ["promoted", "promoted", "rejected", "promoted"]


@pytest.mark.parametrize("remedy", ["corrected", "excluded", "left the window"])
def test_a_champion_that_learned_from_a_wrong_day_is_replaced(tmp_path, remedy):
    chain = Chain(tmp_path)
    chain.land(1, 2)
    chain.drop(day(0), in_cents(sales(0)))
    chain.run(2)
    if remedy == "corrected":
        chain.land(0)
    else:
        chain.configure(window={"exclude": [day(0)]} if remedy == "excluded" else {"days": 2})
    assert chain.run(2).outcome == "promoted"


def test_harm_that_comes_a_little_each_night_adds_up(tmp_path):
    chain = Chain(tmp_path, gate={"task_tolerance": 100})
    chain.drop("history", sales(0, each=4000))
    chain.run()
    for number in range(1, 20):
        chain.drop(number, sales(number, each=200).eval("units = units + 1.5"))
        if (record := chain.run()).outcome != "promoted":
            break
    assert [c["check"] for c in record.gate if c["status"] == "failed"] == ["earlier champions"]
    assert command("models", "promote", chain.file, record.version).code == 0
    chain.drop("next", sales(20, each=200).eval("units = units + 1.5"))
    assert chain.run().outcome == "promoted"


def test_a_day_unlike_any_other_is_allowed_less_harm(tmp_path):
    chain = Chain(tmp_path, gate={"tolerance": 0.1, "task_tolerance": 100})
    chain.drop("history", sales(0, each=8000))
    chain.run()
    chain.drop("wrong", sales(1, each=200).eval("units = units + 10"))
    found = checks(chain.run())["trial"]
    assert found["status"] == "failed"
    assert found["challenger"] < 1.1 * found["champion"]


def test_clean_nights_of_repeated_rows_pass_and_make_a_small_change_surprising(tmp_path):
    chain, rng = Chain(tmp_path, {"time": None}), np.random.default_rng(0)
    for number in range(7):
        chain.drop(number, clicks(4000, number + 1))
        assert chain.run().outcome == "promoted"
    for number in range(7, 14):
        rows = clicks(4000, number + 1)
        chain.drop(number, rows.assign(store=rng.permutation(rows.store)))
        if (record := chain.run()).outcome != "promoted":
            break
    found = checks(record)["earlier champions"]
    assert found["status"] == "failed"
    assert found["challenger"] < 1.05 * found["champion"]


@pytest.mark.parametrize(("copies", "outcome"), [(2, "promoted"), (4, "rejected")])
def test_a_day_of_duplicates_is_allowed_less_harm(tmp_path, copies, outcome):
    chain = started(tmp_path, days=6, gate={"tolerance": 0.4, "task_tolerance": 100})
    chain.drop("again", pd.concat([sales(6).eval("units = units + 1.2")] * copies))
    assert chain.run().outcome == outcome


def test_a_wild_reference_row_hides_no_harm(tmp_path):
    chain = started(tmp_path, gate={"task_tolerance": 1e9})
    held = np.isin((rows := sales(0)).visits, kept(chain).column("visits"))
    chain.drop(day(0), rows.assign(units=rows.units.mask(rows.index == held.argmax(), 150)))
    command("models", "promote", chain.file, chain.run().version)
    chain.drop(day(3), sales(3).eval("units = units + 4"))
    assert checks(chain.run())["serving model"]["status"] == "failed"


@pytest.mark.parametrize(
    ("column", "spoil"),
    [
        ("units", "units = 100 * units"),
        ("units", "units = -units"),
        ("visits", "visits = 100 * visits"),
        ("visits", "visits = -visits"),
    ],
)
def test_a_rejection_names_the_cause_and_the_remedies_work(tmp_path, column, spoil):
    chain = started(tmp_path)
    chain.land(4)
    chain.drop(day(3), sales(3).eval(spoil))
    reason = chain.run().reason
    assert f"column {column!r} of {chain.path(day(3))}, on 2024-03-07" in reason
    assert "add to window `exclude: [2024-03-07]`" in reason
    chain.configure(window={"exclude": ["2024-03-07"]})
    assert chain.run().champion == 3
    assert command(*shlex.split(reason.partition("mtl-dask ")[2])).code == 0
    assert chain.registry.find().number == 2


def test_a_check_that_cannot_be_made_says_so(tmp_path):
    chain = Chain(tmp_path, report=True)
    for number in range(2):
        chain.drop(number, sales(number, range(100), each=10))
        code, out, _ = command("run", chain.file)
    unmade = "no task has 30 held-out known rows"
    assert (code, f"Not checked: each task, since {unmade}" in out) == (0, True)
    assert f"each task: not checked: {unmade}" in command("models", "show", chain.file).out
    report = max(tmp_path.glob("work/runs/*/report.html"), key=lambda path: path.stat().st_mtime)
    assert unmade in report.read_text()


def test_the_reference_is_bounded_checked_and_stays_in_the_registry(tmp_path):
    chain = Chain(tmp_path, gate={"known_rows": 1000}, out="model", features={"drop": ["name"]})
    for number in range(5):
        chain.drop(number, sales(number, each=300).assign(name="a secret"))
        assert chain.run().outcome == "promoted"
    sample = kept(chain)
    assert len(sample) == pytest.approx(200, rel=0.25)
    assert np.unique(sample.column("day"), return_counts=True)[1] == pytest.approx([40] * 5, abs=20)
    assert np.isin(sample.column("units"), chain.rows().units).all()
    path = Path(str(chain.registry.place(chain.registry.find())), "reference")
    assert b"a secret" not in path.read_bytes()
    value = sample.column("visits")[0].tobytes()
    assert value in path.read_bytes()
    assert not any(value in file.read_bytes() for file in (tmp_path / "model").iterdir())
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(StorageError, match="checksum differs"):
        kept(chain)


def test_a_night_reads_only_new_files_for_the_reference(tmp_path, monkeypatch):
    chain, read, label = started(tmp_path), [], reference._labelled
    monkeypatch.setattr(reference, "_labelled", lambda *a: read.append(a[-1].origin) or label(*a))
    chain.land(3)
    chain.run()
    assert read == [str(chain.path(day(3)))]
    nightly = kept(chain)
    chain.configure(workdir="cold")
    chain.run()
    assert sorted(nightly.column("units")) == sorted(kept(chain).column("units"))


def test_with_no_known_rows_no_version_holds_any(tmp_path):
    chain = started(tmp_path, gate={"known_rows": 0})
    chain.land(3)
    found = checks(record := chain.run())
    assert (found["serving model"]["status"], found["new rows"]["status"]) == (
        "not checked",
        "passed",
    )
    assert record.outcome == "promoted"
    assert not list(tmp_path.glob("work/registry/versions/*/reference"))


def test_a_first_champion_of_few_rows_is_no_obstacle(tmp_path):
    chain = Chain(tmp_path)
    chain.drop("few", sales(0, each=12))
    chain.run()
    chain.land(1)
    assert chain.run().outcome == "promoted"


def test_sparse_rows_that_gain_features(tmp_path):
    chain = Chain(tmp_path, {"source": "drops", "task": None, "target": [], "time": None})
    outcomes = []
    for number, sign in enumerate([1, 1, -1]):
        rows = sales(number, each=200)
        X = rows[["visits", "price"][: number + 1]].to_numpy()
        path = str(tmp_path / f"drops/{number}.svm")
        dump_svmlight_file(X, sign * rows.units, path, query_id=rows.store.tolist())
        outcomes.append(chain.run().outcome)
    assert outcomes == ["promoted", "promoted", "rejected"]


@pytest.mark.parametrize(("spoil", "outcome"), [(None, "promoted"), (in_cents, "rejected")])
def test_a_work_directory_of_format_1_carries_on(tmp_path, spoil, outcome):
    """Its champion has no reference, and its 90 rows have moved, so none of them is known."""
    shutil.copytree(Path(__file__).parent / "fixtures/format-1", folder := tmp_path / "old")
    rows = pd.read_csv(folder / "rows.csv")
    more = pd.concat([rows] * 4)
    (spoil(more) if spoil else more).to_csv(folder / "rows.csv", index=False)
    record = run_pipeline(load_pipeline(folder / "pipeline.yaml"))
    assert (record.outcome, record.version) == (outcome, 2)
    assert command("models", "show", folder / "workdir", 1).code == 0
    assert len(json.loads(command("models", "list", folder / "workdir", "--json").out)) == 2


@pytest.mark.parametrize("change", [{"batch": 7}, {"price": None, "cost": 2.0}], ids=str)
def test_a_stray_or_renamed_column_leaves_the_champion_scoring(tmp_path, change):
    tomorrow = sales(9).drop(columns="units")
    tomorrow.to_parquet(tmp_path / "next.parquet")
    chain = started(tmp_path, scoring={"source": "next.parquet", "out": "out.csv"}, out="model")
    chain.drop(day(3), sales(3).assign(**change).dropna(axis=1))
    tomorrow[:100].to_parquet(tmp_path / "next.parquet")
    record, stray = chain.run(), list(change)[-1]
    assert (record.outcome, record.scoring["rows"], record.champion) == ("rejected", 100, 1)
    assert len(load(tmp_path / "model").predict(tomorrow)) == len(tomorrow)
    assert f"add to features `drop: [{stray}]`" in record.reason
    chain.configure(features={"drop": [stray]})
    assert chain.run().outcome == "promoted"
