"""Each task's mean, which a version keeps as its baseline, and the tasks that are plotted."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from mtl_dask.metrics.baselines import NaiveForecasts
from mtl_dask.model import Model

log = logging.getLogger(__name__)

PLOTTED = 4
#: A task that was plotted stays so while it is among this many of the largest.
CANDIDATES = 20


def means_document(means: Model) -> dict[str, Any]:
    """Given the model of the tasks' means. The last level is for a new task."""
    levels = means.coefficients.intercepts
    if means.classes is None:
        levels = (means.family.mean(levels) if means.family else levels)[:, 0]
    else:
        chances = expit(levels)
        levels = np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances
        levels = levels / levels.sum(axis=1, keepdims=True)
    return {"tasks": task_labels(means), "levels": levels}


def as_forecasts(document: dict[str, Any]) -> NaiveForecasts:
    """The mean stands for the last value too, which is not kept."""
    return NaiveForecasts(document["tasks"], np.stack([document["levels"]] * 2, axis=1))


def task_labels(model: Model) -> np.ndarray:
    return np.array(model.schema.target, object) if model.columns_are_tasks else model.tasks


def plotted_tasks(
    model: Model, means: NaiveForecasts | None, wanted: Sequence[str], before: Collection[str] = ()
) -> dict[int, str]:
    """Names by position among the model's tasks: those wanted, or the largest."""
    if model.classes is not None and (len(model.classes) > 2 or model.calibration is None):
        return {}
    labels = task_labels(model)
    if wanted:
        positions = {str(label): position for position, label in enumerate(labels.tolist())}
        for name in [name for name in wanted if name not in positions]:
            log.warning("report_tasks names %r, which the model does not know", name)
        return {positions[name]: name for name in wanted if name in positions}
    sizes = np.array(model.details.get("task_rows", np.ones(len(labels))), float)
    if means and model.classes is None and len(means.tasks) == len(labels):
        levels = means.levels[:-1, 0]
        sizes = sizes * levels if levels.min() >= 0 else sizes
    largest = np.argsort(-sizes, kind="stable")[:CANDIDATES].tolist() if len(labels) > 1 else []
    largest.sort(key=lambda position: str(labels[position]) not in before)
    return {position: str(labels[position]) for position in largest[:PLOTTED]}
