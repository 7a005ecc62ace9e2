"""A gradual change is followed and an abrupt one is not, and one rejection brings no others."""

import numpy as np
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
    """The share of sales rises from a fifth to two thirds in two weeks."""
    rows = sales(number, each=400)
    chance = expit(-1.6 + 0.18 * number + rows.visits)
    return rows.assign(units=np.random.default_rng(number).random(len(rows)) < chance)


def growing(number):
    rows = sales(number, each=200)
    return rows.assign(units=rows.units + 0.25 * number)


@pytest.mark.parametrize("window", [{"days": 10}, {}], ids=str)
def test_a_classifier_follows_the_season(tmp_path, window):
    assert nights(Chain(tmp_path, window=window), in_season, range(14)) == "+" * 14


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
