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

from mtl_dask.model import Coefficients
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.cells import pack, packed_positions
from mtl_dask.solvers.mixed import MixedProblem
from mtl_dask.solvers.posterior import posterior
from mtl_dask.solvers.rows import Rows
from mtl_dask.solvers.targets import ClassWeight, with_targets
from mtl_dask.threads import serial_blas

POINTS = 64
#: So few parameters need only a sample of the tasks: about this many matrix entries' worth.
SAMPLE_ENTRIES, SAMPLE_TASKS = 2**21, (8, 2000)


class Scores(NamedTuple):
    """The held-out scores of groups of rows that share a task and a class."""

    weight: np.ndarray
    label: np.ndarray
    #: (groups, outputs) and (groups, outputs, outputs)
    mean: np.ndarray
    covariance: np.ndarray
    #: (groups, outputs): a known part of the log-odds.
    odds: np.ndarray


def calibrate(
    moments: Moments,
    class_weight: ClassWeight,
    problem: MixedProblem,
    factor: np.ndarray,
    pooling: str,
    coefficients: Coefficients,
) -> np.ndarray:
    """(outputs, 2): the slope and intercept that turn each score into log-odds."""
    n, moments = moments.n_features, by_class(moments)
    odds = _task_odds(moments, leave_out=True) if class_weight == "balanced" else None
    count = np.clip(SAMPLE_ENTRIES // (n + len(moments.classes)) ** 2, *SAMPLE_TASKS)
    step = max(1, len(moments.tasks) // count)
    chosen = moments.task % step == 0
    sample = moments.select(chosen)
    weighted, tasks = with_targets(sample, class_weight).cells, sample.task // step
    with serial_blas():
        uncertainty = posterior(problem.with_cells(problem.cells[::step]), factor, pooling)
        rows = tasks % len(uncertainty.noise)
        gap = sample.cells.mean + (sample.origin - uncertainty.centres[rows])
        gap = np.column_stack([gap, np.ones(len(gap))])
        gram = weighted.weight[:, None, None] * gap[:, :, None] * gap[:, None, :]
        gram[:, :n, :n] += weighted.matrices(np.arange(n))
        covariances = uncertainty.covariances[rows].take(packed_positions(n + 1), axis=1)
        leverage = np.einsum("cij,cij->c", covariances, gram) / _counts(sample)

        slopes, intercepts = (array[sample.task] for array in coefficients)
        mean = np.einsum("ckj,cj->ck", slopes, sample.cells.mean + sample.origin) + intercepts
        scatter = slopes @ sample.cells.matrices() @ slopes.swapaxes(1, 2)
        # Leaving a row out divides its error by 1 − leverage. A task's only row has no such limit.
        growth, targets = 1 / np.maximum(1 - leverage, 1e-3), weighted.mean[:, n:]
        scores = Scores(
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
    mean, outline = left_out(), rows.outline
    odds = np.zeros_like(mean)
    if class_weight == "balanced":
        cells, keys = (each.task * len(outline.classes) + each.label for each in (outline, rows))
        odds = _task_odds(outline, leave_out=True)[np.searchsorted(cells, keys)]
    weight = rows.weight * (outline.observations / rows.weight.sum())
    exact = np.zeros((*mean.shape, mean.shape[1]))
    return platt(Scores(weight, rows.label, mean, exact, odds), keep_decision=class_weight is None)


def platt(scores: Scores, keep_decision: bool) -> np.ndarray:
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


def task_odds(moments: Moments) -> np.ndarray:
    """(tasks + 1, outputs): the log-odds that balancing took from each task, beyond the usual."""
    return np.pad(_task_odds(by_class(moments), leave_out=False), ((0, 1), (0, 0)))


def by_class(moments: Moments) -> Moments:
    """One cell per task and class. A ±1 target column is split into its two classes."""
    moments, n = moments.collapsed(classes=False), moments.n_features
    if not moments.n_targets:
        return moments
    cells, scatter = moments.cells, moments.cells.matrices()
    target = cells.mean[:, n] + moments.origin[n]
    mixed = scatter[:, n, n] > 1e-12 * cells.weight
    gap = scatter[:, n, :n] / np.where(mixed, scatter[:, n, n], np.inf)[:, None]
    # Only the sum of the two classes' scatter is known, so each gets its share.
    within = pack(scatter[:, :n, :n] - gap[:, :, None] * scatter[:, None, n, :n])
    shares = (1 + np.outer(target, [-1, 1])) / 2
    cell, label = np.nonzero(shares > 1e-12)
    share, rows = shares[cell, label], moments.rows[cell]
    mean = cells.mean[cell, :n] + gap[cell] * (2 * label - 1 - target[cell])[:, None]
    return replace(
        moments,
        task=moments.task[cell],
        fold=moments.fold[cell],
        label=label,
        rows=np.maximum(np.rint(rows * share), 1).astype(np.int64),
        cells=Cells(cells.weight[cell] * share, mean, within[cell] * share[:, None]),
        origin=moments.origin[:n],
    )


def _counts(moments: Moments) -> np.ndarray:
    """The observations in each cell."""
    return moments.cells.weight if moments.whole_weights else moments.rows


def _task_odds(moments: Moments, leave_out: bool) -> np.ndarray:
    """For each task; or for each cell, as if one of its rows had not been seen."""
    weight = np.zeros((len(moments.tasks), len(moments.classes)))
    weight[moments.task, moments.label] = moments.cells.weight
    totals, overall = weight.sum(axis=1), weight.sum(axis=0) / weight.sum()
    sizes = np.bincount(moments.task, _counts(moments), len(weight))
    counts, seen = weight * (sizes / totals)[:, None], overall > 0
    # Frequencies are pulled toward the overall ones as far as chance explains their differences.
    expected = np.outer(sizes, overall[seen])
    chi_squared = ((counts[:, seen] - expected) ** 2 / expected).sum() / max(seen.sum() - 1, 1)
    room = max(sizes.sum() - sizes @ sizes / sizes.sum() - (len(sizes) - 1), 1)
    prior = 1 / np.clip((chi_squared - (len(sizes) - 1)) / room, 1e-9, 0.5) - 1
    if leave_out:
        counts = counts[moments.task]
        counts[np.arange(len(counts)), moments.label] *= 1 - 1 / _counts(moments)
    ratio = np.divide(counts, overall, out=np.zeros_like(counts), where=seen)
    logs = np.log((ratio + prior) / (counts.sum(axis=1, keepdims=True) + prior))
    return np.diff(logs) if len(overall) == 2 else logs


def _standard_points(dimensions: int) -> np.ndarray:
    """Equally likely points of a standard Gaussian, the same every time."""
    quantiles = ndtri((np.arange(POINTS) + 0.5) / POINTS)
    quantiles /= quantiles.std()
    return np.random.default_rng(0).permuted(np.tile(quantiles, (dimensions, 1)), axis=1).T
