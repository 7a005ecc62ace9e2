"""A gradual change is followed and an abrupt one is not, and one rejection brings no others."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from tests.nights import Chain, day, sales


def failed(record):
    return [check["check"] for check in record.gate if check["status"] == "failed"]


def nights(chain, rows, numbers):
    """The outcome of each, as + for promoted."""
    marks = ""
    for number in numbers:
        chain.drop(day(number), rows(number))
        marks += "+" if chain.run(number).outcome == "promoted" else "-"
    return marks


def in_season(number):
    """The share of sales rises from a fifth to two thirds in nine days."""
    rows = sales(number, each=400)
    chance = expit(-1.6 + 0.3 * number + rows.visits)
    return rows.assign(units=np.random.default_rng(100 + number).random(len(rows)) < chance)


def growing(number):
    rows = sales(number, each=200)
    return rows.assign(units=rows.units + 0.25 * number)


@pytest.mark.parametrize(
    "sections", [{"model": {"drift": False}}, {"model": {}, "window": {"days": 7}}], ids=str
)
def test_a_classifier_follows_the_season(tmp_path, sections):
    assert nights(Chain(tmp_path, **sections), in_season, range(9)) == "+" * 9


def test_a_trend_is_followed_again_once_a_wrong_day_has_left_the_window(tmp_path):
    def rows(number):
        return growing(number).eval("visits = -visits") if number == 4 else growing(number)

    assert nights(Chain(tmp_path, window={"days": 4}), rows, range(10)) == "++++----++"


def test_a_trend_is_followed_after_a_pause_but_a_step_is_not(tmp_path):
    chain = Chain(tmp_path)
    assert nights(chain, growing, range(2)) == "++"
    for number in range(2, 12):
        chain.drop(day(number), growing(number))
    assert nights(chain, growing, [12]) == "+"
    assert nights(chain, lambda n: growing(n).eval("units = units + 6"), range(13, 17)) == "----"


def test_rows_that_are_restated_a_little_worse_are_allowed_less_harm(tmp_path):
    chain = Chain(tmp_path, gate={"tolerance": 0.3, "task_tolerance": 100})
    chain.drop(day(0), sales(0, each=2000))
    chain.run()
    chain.drop(day(0), sales(0, each=2000).eval("units = units + 0.55"))
    assert "trial" in failed(chain.run())


@pytest.fixture
def drifting(tmp_path):
    """Each store's level follows a walk of its own. The champion has seen 30 days of it."""
    walks = np.random.default_rng(0).normal(0, 0.15, (40, 5)).cumsum(axis=0)

    def rows(number):
        rows = sales(number, each=60)
        return rows.assign(units=rows.units + walks[number, rows.store])

    chain = Chain(tmp_path, model={})
    chain.drop("history", pd.concat(map(rows, range(30))))
    assert chain.run(29).outcome == "promoted"
    return chain, rows


def test_a_wrong_day_that_only_the_latest_level_takes_on_is_rejected(drifting):
    chain, rows = drifting
    chain.drop(day(30), rows(30).eval("units = units + 3"))
    chain.drop(day(31), rows(31).eval("units = units + 3"))
    record = chain.run(31)
    assert "forecast" in failed(record)
    assert not {"serving model", "trial"} & set(failed(record))
    assert "exclude: [2024-04-03, 2024-04-04]" in record.reason
    assert nights(chain, rows, [30, 31, 32]) == "+++"


def test_a_drifting_champion_that_learned_from_a_wrong_day_is_replaced(drifting):
    chain, rows = drifting
    chain.drop(day(30), rows(30).eval("units = units + 3"))
    chain.registry.promote(chain.run(30).version)
    assert nights(chain, rows, [30]) == "+"


def test_a_model_that_catches_up_with_a_trend_replaces_one_that_lags(tmp_path):
    chain = Chain(tmp_path, model={"drift": False})
    chain.drop("history", pd.concat(map(growing, range(20))))
    chain.run(19)
    chain.configure(model={})
    assert nights(chain, growing, [20]) == "+"
    ahead = growing(21)
    errors = [chain.model(n).predict(ahead.drop(columns="units")) - ahead.units for n in (1, 2)]
    assert errors[1].pow(2).mean() < errors[0].pow(2).mean() / 2


def test_a_level_that_was_learned_from_an_unfamiliar_feature_is_not_trusted(drifting):
    chain, rows = drifting
    chain.configure(gate={"tolerance": 10, "task_tolerance": 10})
    chain.drop(day(30), rows(30).eval("visits = visits / 100"))
    record = chain.run(30)
    assert failed(record) == ["forecast"]
    assert "column 'visits' of the new rows runs from" in record.reason
    chain.drop("more", pd.concat(rows(n).eval("visits = visits / 100") for n in range(31, 40)))
    chain.configure(window={"days": 15})
    assert "cannot be trusted" not in chain.run(39).reason


def test_a_stuck_target_surprises_whatever_its_loss(tmp_path):
    chain = Chain(tmp_path)
    assert nights(chain, in_season, [5, 6]) == "++"
    chain.drop(day(7), in_season(7).assign(units=False))
    found = {check["check"]: check for check in chain.run(7).gate}["earlier champions"]
    assert "an earlier champion's" in found["detail"]
