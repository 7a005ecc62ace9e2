"""Score a grid of (ν, λ) on held-out rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import require_two_classes
from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, SettingsError, require_rows
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.metrics.scores import LOSSES, defined_mean
from mtl_dask.moments import Moments
from mtl_dask.selection import cross_validation, wide
from mtl_dask.selection.cross_validation import Split, fold_moments, held_out_errors
from mtl_dask.selection.folds import group_fold, row_fold, with_folds
from mtl_dask.selection.periods import as_times, even_cuts, period_of
from mtl_dask.selection.row_scoring import held_out_row_scores
from mtl_dask.selection.settings import SearchSettings
from mtl_dask.solvers.mixed.grid import Solutions
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Problem, Structure
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight, with_targets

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
    ) -> tuple[SearchResult, Moments | None]:
        """The scores, and for the final fit the moments of the source's rows, unless it is wide."""
        self._check(validation)
        if validation is None:
            folds, fold_of, splitting = self._folding(source)
            sources = [with_folds(source, fold_of)]
        else:
            folds, splitting = 2, "the validation set"
            sources = [
                with_folds(s, partial(_constant, k)) for k, s in enumerate([source, validation])
            ]
        sources = [encoded(each, encoder) for each in sources]
        held = wide.held_if_wide(sources)
        rows = wide.rows_of(held, self.classifies) if held else None
        if rows and not rows.suit_dual(self.structure):
            held = rows = None
        parts = [
            fold_moments(each, self.classifies, self.class_weight, folds)
            for each in (map(wide.without_features, held) if held else sources)
        ]
        require_rows(min(len(part.cells) for part in parts))
        if validation is None:
            moments, splits = parts[0], self._splits(parts[0])
        else:
            moments, splits = Moments.merge(parts), [Split(np.array([0]), 1)]
        require_two_classes(moments.classes if self.classifies else None)

        training, objective = parts[0].collapsed(classes=False), (self.structure, self.class_weight)
        with serial_blas():
            problem = (
                rows.problem(*objective) if rows else IsotropicProblem.of(training, *objective)
            )
            candidates = self._candidates(problem)
            del problem
            scores = self._scores((held or sources)[-1], moments, rows, splits, candidates)
        result = SearchResult(self.settings.scoring, splitting, candidates, scores)
        if np.isnan(scores).all():
            raise DataError(f"{result.scoring} is undefined: y does not vary in the held-out rows")
        return result, None if held else training

    def _scores(
        self,
        scored: Source,
        moments: Moments,
        rows: Rows | None,
        splits: Sequence[Split],
        candidates: pd.DataFrame,
    ) -> np.ndarray:
        pairs = candidates.reindex(columns=["nu", "lam"], fill_value=0.0).to_numpy()
        grid, scoring = (self.structure, self.class_weight, pairs), self.settings.scoring
        if scoring in FROM_MOMENTS:
            if rows:
                return self._from_errors(wide.dual_errors(rows, splits, *grid), moments, splits)
            return self._from_errors(held_out_errors(moments, splits, *grid), moments, splits)

        def solve(split: Split) -> Iterator[Solutions]:
            if rows:
                return wide.dual_solutions(rows, split, *grid)
            return cross_validation.split_solutions(moments, split, *grid)

        return held_out_row_scores(scored, moments, splits, solve, len(pairs), scoring)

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

    def _candidates(self, problem: Problem) -> pd.DataFrame:
        """An axis that is not given spans 4¹¹, placed by the data's scale and its tasks."""
        axes = {"nu": self.settings.nu or _powers_of_four(1 / problem.unit, -8)}
        if self.structure.pooling == "partial":
            axes["lam"] = self.settings.lam or _powers_of_four(problem.n_tasks, -4)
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
