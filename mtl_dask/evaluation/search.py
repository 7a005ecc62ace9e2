"""Score a grid of (ν, λ) on held-out rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.block import Block, Column
from mtl_dask.data.encoding import encoded
from mtl_dask.data.source import Source
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.evaluation import cross_validation
from mtl_dask.evaluation.cross_validation import Split, fold_moments, held_out_errors
from mtl_dask.evaluation.folds import fold_column, group_fold, row_fold, with_folds
from mtl_dask.evaluation.metrics import LOSSES, defined_mean
from mtl_dask.evaluation.periods import as_times, even_cuts, period_of
from mtl_dask.evaluation.row_scoring import held_out_row_scores
from mtl_dask.evaluation.settings import SearchSettings
from mtl_dask.features import Encoder
from mtl_dask.moments import Moments
from mtl_dask.solvers.problem import Structure
from mtl_dask.solvers.targets import ClassWeight, moment_problem, with_targets
from mtl_dask.threads import serial_blas

FROM_MOMENTS = ("mse", "rmse", "r2", "explained_variance")
FOR_REGRESSION = (*FROM_MOMENTS, "mae")
MOST_CANDIDATES = 10_000


@dataclass(frozen=True, eq=False)
class SearchResult:
    scoring: str
    #: How the rows were split, in words.
    splitting: str
    #: A row per candidate: "nu", and "lam" under partial pooling.
    candidates: pd.DataFrame
    #: (candidates, splits), NaN where a split leaves the metric undefined.
    scores: np.ndarray

    @property
    def sign(self) -> int:
        """1 where a greater score is better, else -1."""
        return -1 if self.scoring in LOSSES else 1

    @property
    def means(self) -> np.ndarray:
        return defined_mean(self.scores.T)

    @property
    def deviations(self) -> np.ndarray:
        return np.sqrt(defined_mean((self.scores.T - self.means) ** 2))

    @property
    def best(self) -> int:
        return int(np.nanargmax(self.sign * self.means))

    @property
    def best_params(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.candidates.iloc[self.best].items()}

    @property
    def edge(self) -> str | None:
        """A sentence, if the best candidate lies on the grid's edge."""
        ends = [
            f"{name} = {value:g} is the {'smallest' if value == tried.min() else 'largest'} tried"
            for name, value in self.best_params.items()
            if (tried := self.candidates[name]).nunique() > 1
            and value in (tried.min(), tried.max())
        ]
        where = f"The best point is on the grid's edge: {' and '.join(ends)}."
        return f"{where} A wider grid may do better." if ends else None

    def summary(self) -> dict[str, Any]:
        """The outcome, as JSON values."""
        return {
            "scoring": self.scoring,
            "splitting": self.splitting,
            "candidates": len(self.candidates),
            "best": self.best_params,
            "score": float(self.means[self.best]),
            "edge": self.edge,
        }


@dataclass(frozen=True)
class Search:
    settings: SearchSettings
    structure: Structure
    classifies: bool
    class_weight: ClassWeight

    def run(
        self, source: Source, encoder: Encoder, validation: Source | None = None
    ) -> tuple[SearchResult, Moments]:
        """The scores, and the moments of the source's rows for the final fit."""
        self._check(validation)
        accumulate = partial(
            fold_moments,
            classifies=self.classifies,
            class_weight=self.class_weight,
            fold_of=fold_column,
        )
        if validation is None:
            folds, fold_of, splitting = self._folding(source)
            scored = encoded(with_folds(source, fold_of), encoder)
            training = moments = accumulate(scored, folds=folds)
            splits = self._splits(moments)
        else:
            scored = encoded(with_folds(validation, partial(_constant, 1)), encoder)
            training = accumulate(encoded(source, encoder), fold_of=None)
            held_out = accumulate(scored, folds=2)
            if not len(training.cells) or not len(held_out.cells):
                raise DataError("the training rows and the validation rows must not be empty")
            moments, splits = Moments.merge([training, held_out]), [Split(np.array([0]), 1)]
            splitting = f"a validation set of {held_out.rows.sum():,} rows"
        if self.classifies and len(moments.classes) < 2:
            raise DataError(f"y holds only one class, {moments.classes.tolist()[0]!r}")

        training, scoring = training.collapsed(classes=False), self.settings.scoring
        with serial_blas():
            candidates = self._candidates(training)
            pairs = candidates.reindex(columns=["nu", "lam"], fill_value=0.0).to_numpy()
            grid = (moments, splits, self.structure, self.class_weight, pairs)
            if scoring in FROM_MOMENTS:
                scores = self._from_errors(held_out_errors(*grid), moments, splits)
            else:
                scores = held_out_row_scores(scored, *grid, scoring)
        if np.isnan(scores).all():
            raise DataError(f"{scoring} is undefined, since y does not vary in the held-out rows")
        return SearchResult(scoring, splitting, candidates, scores), training

    def _check(self, validation: Source | None) -> None:
        settings = self.settings
        if settings.scoring != "mse" and (settings.scoring in FOR_REGRESSION) == self.classifies:
            kind = "classifier" if self.classifies else "regressor"
            raise SettingsError(f"the scoring {settings.scoring!r} does not apply to a {kind}")
        if settings.lam and self.structure.pooling != "partial":
            raise SettingsError(f"lam has no effect with pooling={self.structure.pooling!r}")
        if validation is not None and settings.columns:
            raise SettingsError("a validation set takes the place of folds by group or time")
        if validation is not None and not validation.schema.target:
            raise DataError("the validation set has no target")
        if (count := len(settings.nu or [0]) * len(settings.lam or [0])) > MOST_CANDIDATES:
            raise SettingsError(f"the grid has {count:,} points; the limit is {MOST_CANDIDATES:,}")

    def _folding(self, source: Source) -> tuple[int, Callable[[Block], np.ndarray], str]:
        settings, folds = self.settings, self.settings.folds
        if settings.time is not None:
            column = _column(source, settings.time)
            if settings.cuts is None:
                cuts = even_cuts(source, column, folds + 1)
            else:
                cuts = np.unique(as_times(settings.cuts))
            starts = ", ".join(pd.Index(cuts).astype(str))
            splitting = f"the periods of {settings.time} that start at {starts}"
            return len(cuts) + 1, partial(period_of, cuts=cuts, column=column), splitting
        if settings.group is not None:
            fold_of = partial(group_fold, folds=folds, column=_column(source, settings.group))
            return folds, fold_of, f"{folds} folds by {settings.group}"
        return folds, partial(row_fold, folds=folds), f"{folds} folds of rows"

    def _splits(self, moments: Moments) -> list[Split]:
        if self.settings.time is None:
            splits = cross_validation.each_against_the_rest(moments)
        else:
            splits = cross_validation.each_after_the_last(moments)
        if not splits:
            raise DataError(
                f"all {moments.rows.sum():,} sample(s) fall in one fold, so none can be held out"
            )
        return splits

    def _candidates(self, moments: Moments) -> pd.DataFrame:
        """An axis that is not given spans 4¹¹, placed by the data's scale and its tasks."""
        axes: dict[str, Sequence[float] | None] = {"nu": self.settings.nu}
        if axes["nu"] is None:
            unit = moment_problem(moments, self.structure, self.class_weight).unit
            axes["nu"] = _powers_of_four(1 / unit, -8)
        if self.structure.pooling == "partial":
            axes["lam"] = self.settings.lam or _powers_of_four(len(moments.tasks), -4)
        return _grid(axes)

    def _from_errors(
        self, errors: np.ndarray, moments: Moments, splits: Sequence[Split]
    ) -> np.ndarray:
        weighted, scoring = with_targets(moments, self.class_weight), self.settings.scoring
        y = weighted.cells.select(np.array([moments.n_features]))
        folds = [y[weighted.fold == split.held_out] for split in splits]
        if scoring in LOSSES:
            means = errors / [fold.weight.sum() for fold in folds]
            return means if scoring == "mse" else np.sqrt(means)
        totals = np.array([(f.pooled() if scoring == "r2" else f).scatter.sum() for f in folds])
        return 1 - errors / np.where(totals > 0, totals, np.nan)


def _powers_of_four(scale: float, lowest: int) -> list[float]:
    return [2.0 ** (round(np.log2(scale)) + 2 * power) for power in range(lowest, lowest + 12)]


def _grid(axes: Mapping[str, Any]) -> pd.DataFrame:
    """In the order of scikit-learn's `ParameterGrid`."""
    names = sorted(axes)
    return pd.DataFrame(product(*(axes[name] for name in names)), columns=names)[list(axes)]


def _column(source: Source, name: str) -> Callable[[Block], Column]:
    schema = source.schema
    if name == schema.task:
        return _task
    if name in schema.keep + schema.categorical + schema.dates:
        return partial(_kept, name)
    raise DataError(f"the data has no column {name!r} to split by")


def _task(block: Block) -> Column:
    return block.task


def _kept(name: str, block: Block) -> Column:
    return block.columns[name]


def _constant(fold: int, block: Block) -> np.ndarray:
    return np.full(len(block), fold)
