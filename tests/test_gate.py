import json

import numpy as np
import pandas as pd
import pytest

from mtl_dask.errors import SettingsError, StorageError
from mtl_dask.pipeline import retraining
from tests.nights import Chain, command, day, sales


@pytest.fixture
def chain(tmp_path):
    chain = Chain(tmp_path)
    chain.land(0, 1, 2)
    assert chain.run(2).outcome == "promoted"
    return chain


def advance(chain, *numbers):
    for number in numbers:
        chain.land(number)
        record = chain.run(number)
    return record


SPOILED = {
    "shuffled": lambda rows: rows.assign(units=np.random.default_rng(0).permutation(rows.units)),
    "cents": lambda rows: rows.assign(units=100 * rows.units),
    "a feature's scale": lambda rows: rows.assign(visits=100 * rows.visits),
    "one huge value": lambda rows: rows.assign(units=rows.units.mask(rows.index < 3, 1e6)),
}


@pytest.mark.parametrize("spoil", SPOILED.values(), ids=SPOILED)
def test_a_night_of_wrong_rows_is_rejected(chain, spoil):
    chain.drop("bad", spoil(sales(3)))
    code, _, err = command("run", chain.file)
    assert (code, chain.registry.find().number) == (3, 1)
    assert "is not promoted" in err
    assert command("run", chain.file).code == 0
    chain.path("bad").unlink()
    assert advance(chain, 3).outcome == "promoted"


def test_wrong_rows_are_rejected_when_every_file_is_written_again(chain):
    chain.land(0, 1, 2)
    chain.drop("bad", SPOILED["shuffled"](sales(3)))
    assert "known rows" in chain.run().reason


def test_wrong_rows_appended_to_one_long_file_are_rejected(tmp_path):
    chain, good = Chain(tmp_path), pd.concat(map(sales, range(3)))
    chain.drop("all", good)
    chain.run()
    chain.drop("all", pd.concat([good, SPOILED["shuffled"](sales(3))]))
    assert "known rows" in chain.run().reason


def test_worse_settings_are_rejected_and_the_champion_goes_stale(chain):
    chain.configure(model={"nu": 1e-9, "lam": 1}, hooks={"stale": "touch stale"})
    assert [chain.run(2).stale, advance(chain, 3).stale] == [False, False]
    record = advance(chain, 4)
    assert (record.outcome, record.stale, record.champion) == ("rejected", True, 1)
    assert (chain.folder / "stale").exists()
    assert command("models", "promote", chain.file, 4).code == 0
    assert not chain.run(4).stale


def test_harm_to_one_small_task_is_seen_though_the_total_hides_it(tmp_path):
    chain = Chain(tmp_path, gate={"tolerance": 10})
    chain.drop("a", sales(0, each=400))
    chain.run()
    rows = sales(1, each=400)
    chain.drop("b", rows.assign(units=rows.units + 4 * (rows.store == 3)))
    record = chain.run()
    assert "1 of 5 tasks" in record.reason
    assert record.gate[1]["worst_tasks"] == [3]


def test_too_few_rows_to_judge_by(chain):
    chain.configure(gate={"min_rows": 1000})
    assert "too few to judge by" in advance(chain, 3).reason


def test_a_target_without_noise_is_not_rejected_for_rounding(tmp_path):
    chain = Chain(tmp_path)
    for number in range(4):
        chain.drop(number, sales(number).eval("units = store + 2 * visits"))
        assert chain.run().outcome == "promoted"


def test_neither_model_was_fitted_on_the_rows_that_compare_them(tmp_path):
    """With nearly as many features as rows, a model would have no error on rows that it knew."""
    chain, rng = Chain(tmp_path, model={"nu": 1e4, "lam": 1}), np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(400, 100))).add_prefix("x")
    chain.drop("a", sales(0).join(noise))
    chain.run()
    chain.drop("b", sales(1).join(noise[::-1].reset_index(drop=True)))
    trials = [c for c in chain.run().gate if c["check"] in ("trial", "new rows")]
    assert [min(c["champion"], c["challenger"]) > 1 for c in trials] == [True, True]


@pytest.mark.parametrize(
    ("features", "outcome"), [(["visits"], "promoted"), (["price"], "rejected")]
)
def test_a_challenger_with_fewer_features(chain, features, outcome):
    chain = Chain(chain.folder, {"features": features}, gate={"min_rows": 20})
    record = advance(chain, 3)
    assert record.outcome == outcome
    assert record.gate[1]["count"] == pytest.approx(0.2 * 1200, rel=0.2)


def test_another_target_needs_a_person(chain):
    assert "target columns differ" in Chain(chain.folder, {"target": "visits"}).run().reason


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_model_that_did_not_converge_is_never_promoted(tmp_path):
    model = {"type": "dirty-classifier", "lambda_b": 1e-3, "lambda_s": 1e-3, "max_iter": 1}
    chain = Chain(tmp_path, model=model, gate={"enabled": False})
    chain.drop("a", sales(0).eval("units = units > 10"))
    record = chain.run()
    assert (record.outcome, record.champion) == ("rejected", None)
    with pytest.raises(SettingsError, match="did not converge"):
        chain.registry.promote(1)
    assert "no champion" in command("predict", chain.file, chain.path("a"), "--out", "s.csv").err


def test_drift_names_the_features_that_moved(tmp_path):
    chain = Chain(tmp_path)
    flags = {"sky": "sun", "open": 0, "steady": lambda rows: rows.index % 2}
    for number in range(2):
        chain.drop(number, sales(number).assign(**flags))
        assert chain.run().drift == {}
    chain.drop(2, sales(2).assign(**flags | {"sky": "fog", "open": 1, "price": np.nan}))
    assert chain.run().drift.keys() == {"sky", "open", "price"}


def test_an_older_run_never_replaces_a_newer_model(chain):
    record = chain.run(1)
    assert (record.outcome, record.champion) == ("rejected", 1)
    assert chain.registry.state().rejections == 0


def test_a_rollback_during_a_run_stands(chain, monkeypatch):
    advance(chain, 3)
    judge = retraining.judge
    monkeypatch.setattr(retraining, "judge", lambda *a: chain.registry.rollback() and judge(*a))
    record = advance(chain, 4)
    assert (record.outcome, record.champion) == ("pinned", 1)


def test_rollbacks_walk_back_and_pruning_spares_what_is_in_use(chain):
    advance(chain, 3, 4)
    chain.drop(day(0), sales(0, seed=1))
    advance(chain, 5, 6)
    for expected in (4, 3):
        assert f"version {expected}, pinned" in command("models", "rollback", chain.file).out
    prune = ("models", "prune", chain.file, "--grace-hours", 0, "--keep")
    assert "2 version(s), 0 segment(s)" in command(*prune, 1).out
    assert list(chain.registry.versions()) == [2, 3, 5]
    assert len(list(chain.folder.glob("work/registry/versions/*"))) == 3
    assert "no version 4" in command("models", "promote", chain.file, 4).err
    chain.registry.release()
    advance(chain, 7, 8)
    assert "3 version(s), 1 segment(s)" in command(*prune, 0).out
    advance(chain, 9)
    chain.assert_fitted_on(chain.rows())


def test_list_show_diff_and_log(chain):
    chain.drop("new", sales(3, range(3, 7)))
    chain.configure(model={"nu": 2})
    chain.run(3)
    command("models", "rollback", chain.file, "--reason", "[bold]cents")

    def ask(verb, *arguments):
        text = command("models", verb, chain.folder / "work", *arguments)
        assert text.code == 0
        return text.out, json.loads(command("models", verb, chain.file, *arguments, "--json").out)

    assert [row["role"] for row in ask("list")[1]] == ["champion, pinned", ""]
    text, lineage = ask("show", 2)
    assert (lineage["rows"], len(lineage["files"]), lineage["last_day"]) == (1520, 4, str(day(3)))
    assert "settings.model.nu: 2" in text
    text, found = ask("diff", 1, 2)
    assert found["values"]["settings.model.nu"] == [None, 2]
    assert found["files"]["added"] == [str(chain.path("new"))]
    assert "tasks added: 5, 6" in text
    assert found["shared_coefficients"]["visits"][1] == chain.model(2).shared_coef_[1]
    assert ask("log")[0].endswith("rollback 1 ([bold]cents)\n")


@pytest.mark.parametrize("name", ["version.json", "model/model.json", "model/*.npz"])
def test_an_altered_version_is_refused(chain, name):
    (path,) = chain.folder.glob(f"work/registry/versions/*/{name}")
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(StorageError, match="checksum differs"):
        chain.model()


def test_columns_that_come_and_go_do_not_stop_promotions(tmp_path):
    chain = Chain(tmp_path, window={"days": 2}, gate={"min_rows": 10})
    for number in range(4):
        extra = {"promo": 1.0, "sky": "sun", "opened": pd.Timestamp(day(0))} if number == 1 else {}
        chain.drop(number, sales(number, each=200).assign(**extra))
        assert chain.run(number).outcome == "promoted"
    chain.assert_fitted_on(chain.rows(2).dropna(axis=1))


@pytest.mark.parametrize("model", [{}, {"class_weight": "balanced"}, {"type": "logistic"}], ids=str)
def test_a_classifier_is_promoted_until_labels_are_swapped(tmp_path, model):
    chain = Chain(tmp_path, model=model)
    for number, outcome in enumerate(["promoted", "promoted", "rejected"]):
        rows = sales(number, each=150 + 150 * (number == 2))
        chain.drop(number, rows.assign(units=(rows.units > 10) ^ (number == 2)))
        assert chain.run().outcome == outcome
