"""What the studies share: drawing rows, and choosing parameters without the test rows."""

from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from mtl_dask import Dataset, MultiTaskSearchCV, evaluate

#: With these, a model is the one in its paper: raw features, and a constant among them.
AS_PUBLISHED = {"standardize": False, "intercept": "penalized"}
PAPER_GRID = 2.0 ** np.arange(-2, 10)
DEFAULTS = "Defaults, untuned"


@dataclass(frozen=True)
class Settings:
    short: bool = False
    cache: Path | None = None
    #: In place of each study's own number of random draws.
    repeats: int | None = None

    def load(self, fetch):
        return fetch(self.cache, download=not self.short)

    def draws(self, count):
        return range(self.repeats or (1 if self.short else count))

    def some(self, values):
        """All of the values, or in the short form the first two."""
        return list(values)[: 2 if self.short else None]

    def grid(self, grid):
        """A grid, or in the short form its first point."""
        return {name: values[: 1 if self.short else None] for name, values in grid.items()}


class Rows(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    task: Any = None

    @classmethod
    def of(cls, data):
        if data.task_column is None:
            return cls(data.X.to_numpy(float), data.y.to_numpy())
        X, task = data.X.drop(columns=data.task_column), data.X[data.task_column]
        return cls(X.to_numpy(float), data.y.to_numpy(), pd.factorize(task)[0])

    def take(self, rows):
        return Rows(*(None if column is None else column[rows] for column in self))

    @property
    def data(self):
        return Dataset.from_arrays(*self)


class Split(NamedTuple):
    train: Rows
    validation: Rows
    test: Rows


def shuffled_ranks(groups, seed):
    """Each row's place, from 1, in a random order of its group, and that group's size."""
    grouped = pd.Series(np.random.default_rng(seed).random(len(groups))).groupby(groups)
    return grouped.rank().to_numpy(), grouped.transform("size").to_numpy()


def three_way(rows, rank, count):
    """The first `count` of each group train. The others are halved into validation and test."""
    held_out = rank > count
    return Split(
        *map(rows.take, (~held_out, held_out & (rank % 2 == 1), held_out & (rank % 2 == 0)))
    )


def searched(estimator, train, validation=None, scoring="mse", nu=PAPER_GRID, lam=PAPER_GRID):
    """A proximal model with the best ν and λ: on validation rows, or else by 5-fold CV."""
    grid = {"nu": nu, "lam": lam} if estimator.pooling == "partial" else {"nu": nu}
    search = MultiTaskSearchCV(estimator, grid, scoring=scoring)
    return search.fit(train.data, validation=validation and validation.data).best_estimator_


def validated(estimator, grid, train, validation, scoring):
    """Any other model, fitted with the point of a grid that is best on the validation rows."""
    data = train.data
    fits = {str(at): clone(estimator).set_params(**at).fit(data) for at in ParameterGrid(grid)}
    scores = evaluate(fits, validation.data)
    return fits[max(scores, key=lambda at: scores[at].overall[scoring])]


def percent(model, rows, metric):
    return 100 * evaluate(model, rows.data).overall[metric]


def chosen(model):
    """The tuned parameters, for the record."""
    names = ("nu", "lam", "gamma", "groups", "C", "alpha")
    given = {name: value for name, value in model.get_params().items() if name in names}
    return " ".join(f"{name}={value:g}" for name, value in given.items() if isinstance(value, Real))
