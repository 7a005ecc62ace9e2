"""Turn a proximal classifier's scores into probabilities, without reading the rows again.

The moments give the mean and covariance of the scores within each task and class. Leverages turn
those into what they would be with each row left out, since training scores flatter the model.
Platt's logistic fit then runs on points drawn from these Gaussians.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.optimize
from scipy.special import expit, log_expit, log_softmax, ndtri

from mtl_dask.core.threads import serial_blas
from mtl_dask.model import Coefficients, Uncertainty
from mtl_dask.moments.cells import packed_positions
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.frequencies import by_class, frequency_odds
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight, with_targets

POINTS = 64
#: So few parameters need only a sample of the tasks: about this many matrix entries' worth.
SAMPLE_ENTRIES, SAMPLE_TASKS = 2**21, (8, 2000)


class HeldOutScores(NamedTuple):
    """The held-out scores of groups of rows that share a task and a class."""

    weight: np.ndarray
    label: np.ndarray
    #: (groups, outputs) and (groups, outputs, outputs)
    mean: np.ndarray
    covariance: np.ndarray
    #: (groups, outputs): a known part of the log-odds.
    odds: np.ndarray


def calibrate(
    statistics: Statistics,
    class_weight: ClassWeight,
    coefficients: Coefficients,
    posterior: Callable[[], Uncertainty],
) -> np.ndarray:
    """(outputs, 2): the slope and intercept that turn each score into log-odds."""
    moments = by_class(statistics.gathered())
    n, order = moments.n_features, moments.order
    odds = frequency_odds(moments, leave_out=True) if class_weight == "balanced" else None
    count = np.clip(SAMPLE_ENTRIES // (n + len(moments.classes)) ** 2, *SAMPLE_TASKS)
    chosen = moments.task % max(1, len(moments.tasks) // count) == 0
    sample = moments.select(chosen)
    place = np.argsort(order)
    sample = replace(sample, cells=sample.cells.select(place), origin=sample.origin[place])
    weighted = with_targets(sample, class_weight).cells
    with serial_blas():
        uncertainty = posterior()
        rows = sample.task % len(uncertainty.noise)
        gap = sample.cells.mean + (sample.origin - uncertainty.centres[rows])
        gap = np.column_stack([gap, np.ones(len(gap))])
        gram = weighted.weight[:, None, None] * gap[:, :, None] * gap[:, None, :]
        gram[:, :n, :n] += weighted.matrices(np.arange(n))
        covariances = uncertainty.covariances[rows].take(packed_positions(n + 1), axis=1)
        leverage = np.einsum("cij,cij->c", covariances, gram) / sample.cell_observations

        slopes, intercepts = (array[sample.task] for array in coefficients)
        mean = np.einsum("ckj,cj->ck", slopes, sample.cells.mean + sample.origin) + intercepts
        scatter = slopes @ sample.cells.matrices() @ slopes.swapaxes(1, 2)
        # Leaving a row out divides its error by 1 − leverage. A task's only row has no such limit.
        growth, targets = 1 / np.maximum(1 - leverage, 1e-3), weighted.mean[:, n:]
        scores = HeldOutScores(
            sample.cells.weight * (moments.observations / moments.cells.weight.sum()),
            sample.label,
            targets + growth[:, None] * (mean - targets),
            scatter * (growth**2 / sample.cells.weight)[:, None, None],
            np.zeros_like(mean) if odds is None else odds[chosen],
        )
        return platt(scores, keep_decision=class_weight is None)


def calibrate_rows(
    rows: Rows, class_weight: ClassWeight, left_out: Callable[[], np.ndarray]
) -> np.ndarray:
    """The same from rows, each of which has its own left-out score."""
    mean, counts = left_out(), rows.counts
    odds = np.zeros_like(mean)
    if class_weight == "balanced":
        cells, keys = (each.task * len(counts.classes) + each.label for each in (counts, rows))
        odds = frequency_odds(counts, leave_out=True)[np.searchsorted(cells, keys)]
    weight = rows.weight * (counts.observations / rows.weight.sum())
    exact = np.zeros((*mean.shape, mean.shape[1]))
    return platt(
        HeldOutScores(weight, rows.label, mean, exact, odds), keep_decision=class_weight is None
    )


def platt(scores: HeldOutScores, keep_decision: bool) -> np.ndarray:
    """One slope, and intercepts. With `keep_decision` the predicted class stays the likeliest."""
    outputs = scores.mean.shape[1]
    values, vectors = np.linalg.eigh(scores.covariance)
    roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.swapaxes(1, 2)
    points = scores.mean[:, None] + _standard_points(outputs) @ roots
    classes, total = max(outputs, 2), scores.weight.sum()
    # As in Platt's method, one more row of each class keeps separable data from certainty.
    truth = (total * np.eye(classes)[scores.label, None] + 1) / (total + classes)
    share = scores.weight[:, None, None] / (total * POINTS)
    spread = np.array([[-1.0, 1.0]]) if outputs == 1 else np.eye(outputs)
    intercepts = np.ones((outputs, int(outputs > 1))) if keep_decision else np.eye(outputs)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        odds = parameters[0] * points + intercepts @ parameters[1:] + scores.odds[:, None]
        odds = odds @ spread
        logs = log_softmax(log_expit(odds), axis=2)
        slope = (share * (np.exp(logs) - truth) * expit(-odds)) @ spread.T
        gradient = np.append((slope * points).sum(), slope.sum(axis=(0, 1)) @ intercepts)
        return -(share * truth * logs).sum(), gradient

    start = np.append(2.0, np.zeros(intercepts.shape[1]))
    # A positive slope keeps the order of the scores.
    bounds = [(1e-3, None), *[(-30, 30)] * intercepts.shape[1]]
    options = {"gtol": 1e-9, "ftol": 1e-14}
    best = scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, options=options).x
    return np.column_stack([np.full(outputs, best[0]), intercepts @ best[1:]])


def _standard_points(dimensions: int) -> np.ndarray:
    """Equally likely points of a standard Gaussian, the same every time."""
    quantiles = ndtri((np.arange(POINTS) + 0.5) / POINTS)
    quantiles /= quantiles.std()
    return np.random.default_rng(0).permuted(np.tile(quantiles, (dimensions, 1)), axis=1).T
