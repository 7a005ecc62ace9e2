"""Metrics of several models on the same rows, overall and per task, from one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import pandas as pd

from mtl_dask.engine.source import Source
from mtl_dask.errors import NoRowsError, SettingsError
from mtl_dask.metrics.ranking import Areas, Ranking
from mtl_dask.metrics.tally import Tally, deviance_family, loss_names, output_count, scan_tally
from mtl_dask.model import Model
from mtl_dask.model.families import Family
from mtl_dask.moments import Moments

#: The metrics of which less is better.
LOSSES = frozenset({"deviance", "mse", "rmse", "mae", "log_loss"})


@dataclass(frozen=True)
class Difference:
    """One model's loss less another's, row by row. Above zero, the first is worse."""

    loss: str
    mean: float
    standard_error: float
    #: By task: "rows", "mean" and "standard_error", which is NaN for a single row.
    per_task: pd.DataFrame = field(repr=False)


@dataclass(frozen=True, eq=False)
class Scores:
    """One model's metrics. One that is undefined, such as the AUC of a single class, is NaN."""

    overall: dict[str, float]
    #: Rows whose weight is not zero.
    rows: int
    #: By task: "rows" and the metrics.
    per_task: pd.DataFrame = field(repr=False)
    #: How far each overall ranking metric can be from its exact value; zero where it is exact.
    error_bounds: dict[str, float] = field(repr=False)
    #: Random rows for plots: "weight", "predicted" and "observed".
    sample: pd.DataFrame = field(repr=False)
    _tally: Tally = field(repr=False)
    _columns: dict[str, int] = field(repr=False)
    _deviance_family: Family | None = field(repr=False)

    def is_paired_with(self, other: "Scores") -> bool:
        """Whether one call scored both models, and so on the same rows."""
        return other._tally is self._tally

    def minus(self, other: "Scores", loss: str | None = None, balanced: bool = False) -> Difference:
        """The paired difference from another model that was evaluated in the same call.

        `loss` is "deviance" (of one family), "squared_error", "absolute_error", "log_loss" or
        "error" (the share of wrong classes); by default the first that both have. `balanced`
        weighs all classes equally.
        """
        tally = self._tally
        if not self.is_paired_with(other):
            raise SettingsError("only models from one call of evaluate are scored on the same rows")
        comparable = self._deviance_family == other._deviance_family
        shared = [name for name in self._columns if name in other._columns]
        shared = [name for name in shared if comparable or name != "deviance"]
        if (loss := loss or shared[0]) not in shared:
            raise SettingsError(f"loss must be one of {shared}, not {loss!r}")
        contrast = np.zeros((tally.losses.cells.width, 1))
        contrast[self._columns[loss]] += 1
        contrast[other._columns[loss]] -= 1
        losses, spread = tally.losses, tally.spread
        _, means, errors = by_task = _paired(losses, spread, contrast, losses.task, balanced)
        _, mean, error = _paired(losses, spread, contrast, 0 * losses.task, balanced)
        if tally.row_spread and not balanced:
            squares = _squares_about(tally.row_spread, contrast, mean).sum()
            weight = losses.cells.weight.sum() / len(losses.tasks)
            error = _standard_error(np.array([squares]), weight, np.array([self.rows]))
        columns = {"rows": by_task[0], "mean": means, "standard_error": errors}
        frame = pd.DataFrame(columns, self.per_task.index)
        return Difference(loss, float(mean[0]), float(error[0]), frame)


def evaluate(source: Source, models: Mapping[str, Model]) -> dict[str, Scores]:
    """Score each model on the raw rows of a source. New tasks get the shared model."""
    if not models:
        raise SettingsError("there is no model to evaluate")
    tally = scan_tally(source, list(models.values()))
    if not tally.rows:
        raise NoRowsError(
            "there are no rows to evaluate: the data is empty, or every weight is zero"
        )
    losses, first = tally.losses, next(iter(models.values()))
    tasks = first.tasks if first.columns_are_tasks else tally.tasks
    positions = iter(range(losses.cells.width))
    rankings = zip(tally.overall, tally.by_task, strict=True)
    # Scores outlive the scan, and need only the small parts of its result.
    kept = replace(tally, overall=[], by_task=[])

    results = {}
    for number, (name, model) in enumerate(models.items()):
        columns = dict(zip(loss_names(model), positions, strict=False))
        together = _from_losses(losses, columns, np.zeros_like(losses.task))
        overall = {metric: float(values[0]) for metric, values in together.items()}
        per_task, bounds = _from_losses(losses, columns, losses.task), {}
        if ranked := list(islice(rankings, output_count(model))):
            pooled = macro_areas([pair[0] for pair in ranked], 1)._asdict()
            apart = macro_areas([pair[1] for pair in ranked], len(tasks))._asdict()
            for metric in ("auc", "average_precision"):
                per_task[metric], error = apart[metric], f"{metric}_error"
                overall[metric], bounds[metric] = float(pooled[metric][0]), float(pooled[error][0])
                overall[f"mean_task_{metric}"] = float(defined_mean(apart[metric]))
                bounds[f"mean_task_{metric}"] = float(defined_mean(apart[error]))
                if np.nansum(apart[error]):
                    per_task[error] = apart[error]
        frame = pd.DataFrame({"rows": losses.task_rows, **per_task}, pd.Index(tasks, name="task"))
        sample = tally.sample[:, [1, 2 + 2 * number, 3 + 2 * number]]
        sampled = pd.DataFrame(sample, columns=["weight", "predicted", "observed"])
        results[name] = Scores(
            overall, tally.rows, frame, bounds, sampled, kept, columns, deviance_family(model)
        )
    return results


def macro_areas(rankings: Sequence[Ranking], groups: int) -> Areas:
    """The mean over the classes, each against the rest."""
    return Areas(*defined_mean(np.array([ranking.areas(groups) for ranking in rankings])))


def defined_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the first axis of what is not NaN, and NaN where that is nothing."""
    return _ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))


def _from_losses(
    losses: Moments, columns: Mapping[str, int], group: np.ndarray
) -> dict[str, np.ndarray]:
    """The metrics that are sums over rows, for each group of cells."""
    cells = losses.cells
    weight = np.bincount(group, cells.weight)

    def mean(loss: str, cell_weight: np.ndarray = cells.weight) -> np.ndarray:
        values = np.maximum(cells.mean[:, columns[loss]] + losses.origin[columns[loss]], 0)
        return np.bincount(group, cell_weight * values) / np.bincount(group, cell_weight)

    if "squared_error" in columns:
        squares = mean("squared_error") * weight
        variation = cells.grouped(group, len(weight)).squares()[:, -1]
        return {
            **({"deviance": mean("deviance")} if "deviance" in columns else {}),
            "rmse": np.sqrt(squares / weight),
            "mae": mean("absolute_error"),
            "r2": 1 - _ratio(squares, variation),
            "explained_variance": 1 - _ratio(squares, np.bincount(group, cells.squares()[:, -1])),
        }
    return {
        "accuracy": 1 - mean("error"),
        "balanced_accuracy": 1 - mean("error", cells.weight * losses.balancing(group)),
        **({"log_loss": mean("log_loss")} if "log_loss" in columns else {}),
    }


def _paired(
    losses: Moments, spread: Moments, contrast: np.ndarray, group: np.ndarray, balanced: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, the weighted mean of a contrast of losses, and its standard error, by group."""
    factor = losses.balancing(group) if balanced else 1.0
    weight = losses.cells.weight * factor
    total, rows = np.bincount(group, weight), np.bincount(group, losses.rows).astype(np.int64)
    values = (losses.cells.mean @ contrast + losses.origin @ contrast)[:, 0]
    mean = np.bincount(group, weight * values) / total
    squares = np.bincount(group, factor**2 * _squares_about(spread, contrast, mean[group]))
    return rows, mean, _standard_error(squares, total, rows)


def _squares_about(spread: Moments, contrast: np.ndarray, centre: np.ndarray) -> np.ndarray:
    cells = spread.cells.transformed(contrast)
    gap = cells.mean[:, 0] + spread.origin @ contrast - centre
    return np.maximum(cells.scatter[:, 0], 0) + cells.weight * gap**2


def _standard_error(squares: np.ndarray, weight: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.sqrt(squares * _ratio(rows, rows - 1)) / weight


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)
