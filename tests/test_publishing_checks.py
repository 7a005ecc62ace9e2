"""Rows unlike any that the champion knows leave the last scores in place."""

import numpy as np
import pandas as pd
import pytest

from mtl_dask.errors import DataError
from tests.nights import Chain, command, sales

SCORING = {"source": "next.parquet", "out": "scores.csv"}


def with_sky(rows):
    rainy = rows.index % 3 == 0
    return rows.assign(
        sky=np.where(rainy, "rain", "sun"), units=rows.units + 4 * rainy, junk=rows.index % 7
    )


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    hooks = {"failed": "cat > alert"}
    chain = Chain(tmp_path_factory.mktemp("publishing"), scoring=SCORING, hooks=hooks)
    for number in range(3):
        chain.drop(number, with_sky(sales(number)))
    score(chain, lambda rows: rows)
    return chain


def score(chain, change):
    change(with_sky(sales(3))).drop(columns="units").to_parquet(chain.folder / "next.parquet")
    return command("run", chain.file).code


WRONG = {
    "other units": ("price", lambda rows: rows.eval("price = 100 * price")),
    "smaller units": ("visits", lambda rows: rows.eval("visits = visits / 100")),
    "a few tasks' units": (
        "visits",
        lambda rows: rows.eval("visits = visits * (1 + 99 * (store == 2))"),
    ),
    "one wild value": (
        "visits",
        lambda rows: rows.assign(visits=rows.visits.mask(rows.index == 7, 1e6)),
    ),
    "an empty column": ("visits", lambda rows: rows.assign(visits=np.nan)),
    "renamed levels": ("sky", lambda rows: rows.assign(sky=rows.sky.str[0])),
}


@pytest.mark.parametrize(("column", "change"), WRONG.values(), ids=WRONG)
def test_nothing_is_published_and_the_hook_hears_which_column(chain, column, change):
    before = (chain.folder / "scores.csv").read_bytes()
    (chain.folder / "alert").unlink(missing_ok=True)
    assert score(chain, change) == 1
    assert (chain.folder / "scores.csv").read_bytes() == before
    assert f"column {column!r}" in (chain.folder / "alert").read_text()


UNUSUAL = {
    "a busy day": lambda rows: rows.eval("visits = visits + 3"),
    "one price for all": lambda rows: rows.assign(price=3.5),
    "a feature without effect": lambda rows: rows.eval("junk = junk + 9"),
    "a new level": lambda rows: rows.assign(sky="snow"),
    "new tasks": lambda rows: rows.eval("store = store + 3"),
    "one row": lambda rows: rows[:1],
}


@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
def test_rows_that_are_merely_unusual_are_scored(chain, change):
    before = (chain.folder / "scores.csv").read_bytes()
    assert score(chain, change) == 0
    assert (chain.folder / "scores.csv").read_bytes() != before


@pytest.mark.parametrize("workdir", ["work", None])
def test_a_classifier_is_checked_too_unless_the_check_is_off(tmp_path, workdir):
    chain = Chain(tmp_path, scoring=SCORING, workdir=workdir, out="model")
    chain.drop(0, sales(0, each=200).eval("units = units > 10"))
    sales(1).eval("visits = 100 * visits").to_parquet(tmp_path / "next.parquet")
    with pytest.raises(DataError, match=r"column 'visits' .* add to scoring `check: false`"):
        chain.run()
    assert not (tmp_path / "scores.csv").exists()
    chain.configure(scoring=SCORING | {"check": False})
    chain.run()
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 400
