"""The vector kernels against plain NumPy, at every width around the edges of a vector."""

import os
import pickle
import subprocess
import sys
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskPSVR
from mtl_dask.core import limits
from mtl_dask.core.block import Block
from mtl_dask.core.by_column import ByColumn
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.schema import positional_names
from mtl_dask.errors import DataError, LimitError
from mtl_dask.kernels.batched import solve_packed
from mtl_dask.model.products import Coefficients, row_scores
from mtl_dask.moments import Accumulator, Moments
from mtl_dask.solvers.mixed.marginal import Marginal

WIDTHS = [*range(1, 19), 31, 64, 130]


def layouts(X):
    """The same values: in rows, between columns that must not be read, and as columns."""
    padded = np.pad(X, ((0, 0), (1, 1)), constant_values=np.nan)
    return X, padded[:, 1:-1], ByColumn(list(X.T.copy()))


def accumulated(X, Y, task, weight):
    parts = []
    for half in (slice(170), slice(170, None)):
        targets = positional_names("y", Y.shape[1])
        accumulator = Accumulator(positional_names("x", X.shape[1]), targets)
        accumulator.add(Block(X, Y, task, weight).take(half))
        parts.append(accumulator.result())
    return Moments.merge(parts)


@pytest.mark.parametrize("n", WIDTHS)
def test_moments_of_every_width(n):
    rng = np.random.default_rng(n)
    X, Y = rng.normal(5, 1, (400, n)), rng.normal(size=(400, 1 + n % 3))
    # From tasks of one row to one of several tiles.
    task, weight = rng.geometric(0.6, 400), rng.exponential(size=400) if n % 2 else None
    for form in layouts(X):
        moments = accumulated(form, Y, task, weight)
        for cell, scatter in enumerate(moments.cells.matrices()):
            rows = task == moments.tasks[cell]
            values, weights = (
                np.hstack([X, Y])[rows],
                (np.ones(400) if n % 2 == 0 else weight)[rows],
            )
            mean = np.average(values, 0, weights)
            np.testing.assert_allclose(moments.cells.mean[cell] + moments.origin, mean, 0, 1e-12)
            expected = (weights * (values - mean).T) @ (values - mean)
            np.testing.assert_allclose(scatter, expected, 0, 1e-10)


@pytest.mark.parametrize(("value", "problem"), [(np.inf, "infinity"), (1e200, "too large")])
def test_a_bad_value_is_found_in_any_column(value, problem):
    for column in range(21):
        values = np.ones((400, 21))
        values[99, column] = value
        with pytest.raises(DataError, match=problem):
            accumulated(values[:, :20], values[:, 20:], None, None)


@pytest.mark.parametrize("n", WIDTHS)
def test_scores_of_every_width(n):
    rng = np.random.default_rng(n)
    X, codes = rng.normal(size=(50, n)), rng.integers(-1, 4, 50)
    slopes, intercepts = rng.normal(size=(5, 3, n)), rng.normal(size=(5, 3))
    expected = np.einsum("rj,rkj->rk", X, slopes[codes]) + intercepts[codes]
    for form in layouts(X):
        scores = row_scores(form, codes, Coefficients(slopes, intercepts))
        np.testing.assert_allclose(scores, expected, 0, 1e-12)


@pytest.mark.parametrize(("count", "size"), [(1, 1), (3, 5), (8, 16), (21, 9), (2, 70)])
def test_ridge_systems_side_by_side(count, size):
    rng = np.random.default_rng(size)
    rows, sides = rng.normal(size=(count, 7, size)), rng.normal(size=(count, size, 2))
    scatter, ridge = rows.mT @ rows, np.geomspace(0.1, 1e4, size)
    positions, systems = np.arange(size**2).reshape(size, size), scatter + np.diag(ridge)
    solved = solve_packed(scatter.reshape(count, -1), positions, ridge, sides, invert=True)
    np.testing.assert_allclose(solved.solutions, np.linalg.solve(systems, sides), 0, 1e-10)
    np.testing.assert_allclose(np.log(solved.pivots).sum(axis=1), np.linalg.slogdet(systems)[1])
    np.testing.assert_allclose(solved.inverses, np.linalg.inv(systems), 0, 1e-9)


def test_the_same_with_the_narrower_vectors_of_other_processors(tmp_path):
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    script = (
        "import sys, pytest, mtl_dask.kernels.vectors as v; sys.exit(v.LANES != 4 or pytest.main())"
    )
    arguments = [__file__, "-q", "-p", "no:cacheprovider", "-k", "every_width or side_by_side"]
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=os.environ | generic, capture_output=True
    )
    assert result.returncode == 0, result.stdout.decode()


@pytest.mark.parametrize("n", [1, 2, 12])
def test_the_marginal_likelihood_is_that_of_the_rows(n):
    rng = np.random.default_rng(n)
    X, Y = rng.normal(size=(9, n)), rng.normal(size=(9, 2))
    unshared, nus = Marginal((Y**2).sum(axis=0), 0.0, 9.0), np.geomspace(1e-3, 1e3, 5)
    covariances = np.eye(9) + nus[:, None, None] * (X @ X.T)
    squares = (Y * np.linalg.solve(covariances, Y)).sum(axis=1)
    expected = 9 * np.log(squares).sum(axis=1) + 2 * np.linalg.slogdet(covariances)[1]
    np.testing.assert_allclose(unshared.with_shared(X.T @ X, X.T @ Y).deviance(nus), expected)
    np.testing.assert_allclose(unshared.with_shared(X @ X.T, Y, dual=True).deviance(nus), expected)


def test_columns_act_as_their_matrix():
    columns = [np.arange(5), np.arange(5, dtype="f4") / 2, np.arange(5) > 2]
    X, expected = ByColumn(columns), np.column_stack(columns)
    for found in (X[1:], X[[1, 2, 3, 4]], (2 * X - X)[1:], pickle.loads(pickle.dumps(X))[1:]):
        np.testing.assert_array_equal(found, expected[1:], strict=True)


@pytest.mark.parametrize("known", [[5, -3, 7], [0, 10**12], [-(2**63), 1 - 2**63], [2**62 - 9]])
def test_integer_labels_are_found_whatever_their_range(known):
    asked = [*known, 6, 4, -4, 8, 2**63 - 1, 2 - 2**63, -(2**62)]
    codes, block = LabelCodes("task", np.array(known)), Block(np.empty((len(asked), 0)))
    expected = [known.index(label) if label in known else -1 for label in asked]
    for column in (np.array(asked), pd.Categorical(asked)):
        assert codes.find(column, block).tolist() == expected
    assert codes.find(np.array([2**64 - 3], np.uint64), block).tolist() == [-1]


@pytest.mark.parametrize("position", [0, 4, 9])
def test_a_column_major_array_gives_the_model_of_a_row_major_one(position):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(5000, 10)), rng.normal(size=5000)
    X[:, position] = rng.integers(0, 7, 5000)
    by_row, by_column = (MultiTaskPSVR(position).fit(each, y) for each in (X, X.copy("F")))
    np.testing.assert_allclose(by_column.predict(X.copy("F")), by_row.predict(X), 0, 1e-12)


def test_a_chunk_of_another_width_than_it_claims_is_refused():
    X, y = np.eye(12, 4), np.arange(12.0)
    short = da.from_array(X, (6, 4)).map_blocks(lambda chunk: chunk[:, :3], dtype=float)
    for work in (partial(MultiTaskPSVR().fit, y=y), MultiTaskPSVR().fit(X, y).predict):
        with pytest.raises(DataError, match="3 features, where 4"):
            np.asarray(work(short))


def test_too_many_tasks_are_refused_before_their_rows_pile_up(monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: 2**27)
    accumulator = Accumulator(positional_names("x", 200), ["y"])
    with pytest.raises(LimitError, match="1,000 cell"):
        accumulator.add(Block(np.ones((1000, 200)), np.ones(1000), np.arange(1000)))


def test_a_part_with_no_rows_leaves_the_nesting_as_it_was():
    def moments(*blocks):
        accumulator = Accumulator(["x"], ["y"], parents=["region"])
        for block in blocks:
            accumulator.add(block)
        return accumulator.result()

    task = np.array([4, 5, 6])
    block = Block(np.ones((3, 1)), np.arange(3.0), task, columns={"region": task // 2})
    merged = Moments.merge([moments(), moments(block), moments()])
    assert merged.tasks.tolist() == [4, 5, 6]
    assert merged.parents["region"].tolist() == [2, 2, 3]
    assert not len(Moments.merge([moments()]).rows)
