"""Score a grid of (ν, λ) on held-out rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import require_two_classes
from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.source import Part, Source, Step, read_part
from mtl_dask.errors import DataError, SettingsError, require_rows
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.metrics.scores import LOSSES, defined_mean
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.cross_validation import Split, each_after_the_last, each_against_the_rest
from mtl_dask.selection.folds import group_fold, row_fold, with_folds
from mtl_dask.selection.held_out import Folded, FoldedStatistics
from mtl_dask.selection.periods import as_times, even_cuts, kept_column, period_of
from mtl_dask.selection.row_scoring import held_out_row_scores
from mtl_dask.selection.settings import SearchSettings
from mtl_dask.selection.wide import FoldedRows, held_if_wide
from mtl_dask.solvers.mixed.problem import Problem, Structure
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight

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
class GridSearch:
    settings: SearchSettings
    structure: Structure
    classifies: bool
    class_weight: ClassWeight
    #: The estimator's pass over encoded rows, which are in so many folds.
    accumulate: Callable[[Source, int], Statistics]

    def run(
        self, source: Source, encoder: Encoder, validation: Source | None = None
    ) -> tuple[SearchResult, Statistics | None]:
        """The scores, and for the refit the statistics of the source's rows, unless it is wide."""
        self._check(validation)
        if validation is None:
            folds, fold_of, splitting = self._folding(source)
            rows = scored = encoded(with_folds(source, fold_of), encoder)
        else:
            folds, splitting = 2, "the validation set"
            training, scored = (
                encoded(each.map(partial(_in_fold, fold)), encoder)
                for fold, each in enumerate([source, validation])
            )
            rows = _concatenated(training.in_any_order(), scored.in_any_order())
        folded, held = self._folded(rows, folds)
        targets, scoring = folded.targets, self.settings.scoring
        require_rows(len(targets.cells))
        splits = self._splits(targets, validation is not None)
        require_two_classes(targets.classes if self.classifies else None)

        refitted = list(range(folds)) if validation is None else [0]
        with serial_blas():
            candidates = self._candidates(partial(folded.problem, refitted))
            pairs = candidates.reindex(columns=["nu", "lam"], fill_value=0.0).to_numpy()
            if scoring in FROM_MOMENTS:
                scores = self._from_errors(folded.errors(splits, pairs), targets, splits)
            else:
                scores = held_out_row_scores(held or scored, folded, splits, pairs, scoring)
        if np.isnan(scores).all():
            raise DataError(f"{scoring} is undefined: y does not vary in the held-out rows")
        result = SearchResult(scoring, splitting, candidates, scores)
        if not isinstance(folded, FoldedStatistics):
            return result, None
        statistics = folded.statistics
        if validation is not None:
            statistics = statistics.of_folds(refitted).without_unused_classes()
        return result, statistics.view(partial(Moments.collapsed, classes=False))

    def _folded(self, rows: Source, folds: int) -> tuple[Folded, Source | None]:
        """And the rows, if they are now in memory."""
        objective = self.structure, self.class_weight
        if held := held_if_wide(rows):
            few = Rows.of(list(held.blocks()), held.schema, self.classifies)
            if few.suit_dual(self.structure):
                return FoldedRows(*objective, few), held
        return FoldedStatistics(*objective, self.accumulate(held or rows, folds)), held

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

    def _splits(self, moments: Moments, has_validation: bool) -> list[Split]:
        if has_validation:
            require_rows(np.bincount(moments.fold, minlength=2).min())
        in_order = has_validation or self.settings.time is not None
        splits = (each_after_the_last if in_order else each_against_the_rest)(moments.fold)
        if not splits:
            raise DataError(
                f"all {moments.rows.sum():,} sample(s) fall in one fold, so none can be held out"
            )
        return splits

    def _candidates(self, whole: Callable[[], Problem]) -> pd.DataFrame:
        """An axis that is not given spans 4¹¹, placed by the data's scale and its tasks."""
        whole = cache(whole)
        axes = {"nu": self.settings.nu or _powers_of_four(1 / whole().unit, -8)}
        if self.structure.pooling == "partial":
            axes["lam"] = self.settings.lam or _powers_of_four(whole().n_tasks, -4)
        return _grid(axes)

    def _from_errors(
        self, errors: np.ndarray, targets: Moments, splits: Sequence[Split]
    ) -> np.ndarray:
        scoring = self.settings.scoring
        folds = [targets.cells[targets.fold == split.held_out] for split in splits]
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
        return partial(kept_column, name)
    raise DataError(f"the data has no column {name!r} to split by")


def _task(block: Block) -> Column:
    return block.task


def _in_fold(fold: int, block: Block) -> Block:
    return replace(block, fold=np.full(len(block), fold, np.intp))


def _concatenated(first: Source, second: Source) -> Source:
    parts = [
        replace(part, read=partial(_read, part, source.steps))
        for source in (first, second)
        for part in source.parts
    ]
    in_memory = first.in_memory and second.in_memory
    return Source(first.schema, parts, {**first.graph, **second.graph}, in_memory)


def _read(part: Part, steps: Sequence[Step], *inputs: Any) -> Iterator[Block]:
    return read_part(part, inputs, steps)
