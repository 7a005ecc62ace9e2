"""Platt's logistic fit of classes on held-out scores, in the simplest form that the rows support.

Least squares on ±1 squeezes a rare class's scores toward −1 and gives a middle class flat ones.
The first needs an intercept, and the second may need the other classes' scores too.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize
from scipy.special import ndtri

from mtl_dask.core.threads import serial_blas

#: Classes draw on each other's scores along at most so many principal directions.
MOST_DIRECTIONS = 16


class HeldOutScores(NamedTuple):
    """The held-out scores of sets of rows that share a class."""

    weight: np.ndarray
    label: np.ndarray
    #: (sets, points, outputs): equally likely scores.
    points: np.ndarray
    #: (sets, outputs): a known part of the log-odds.
    odds: np.ndarray
    #: The number of rows behind the sets, and the typical leverage of one.
    observations: float
    leverage: float


class _Fit(NamedTuple):
    #: Schwarz's criterion, halved.
    criterion: float
    slope: float
    #: (features, outputs)
    coefficients: np.ndarray


def platt(scores: HeldOutScores, needs_intercepts: bool) -> np.ndarray:
    """(outputs, outputs + 1): the matrix and, last, the intercepts that give the log-odds."""
    sets, count, outputs = scores.points.shape
    points = scores.points.reshape(-1, outputs)
    share = np.repeat(scores.weight / (scores.weight.sum() * count), count)
    with serial_blas():
        centre = share @ points
        directions = _directions(points - centre, share, scores.leverage)
        features = np.column_stack([np.ones(sets * count), (points - centre) @ directions])
        fits = [] if needs_intercepts else [_fit(scores, share, points, features[:, :0], 0.0)]
        for width in sorted({1, features.shape[1]}):
            fits.append(_fit(scores, share, points, features[:, :width], centre))
    _, slope, coefficients = min(fits, key=lambda fit: fit.criterion)
    matrix, intercepts = slope * np.eye(outputs), np.zeros(outputs)
    if len(coefficients) > 1:
        matrix += (directions @ coefficients[1:]).T
    if len(coefficients):
        intercepts = coefficients[0] - matrix @ centre
    return np.column_stack([matrix, intercepts])


def standard_points(count: int, dimensions: int) -> np.ndarray:
    """Equally likely points of a standard Gaussian, the same every time."""
    quantiles = ndtri((np.arange(count) + 0.5) / count)
    points = np.random.default_rng(0).permuted(np.tile(quantiles, (dimensions, 1)), axis=1).T
    if dimensions >= count:
        return points / quantiles.std()
    # So few points are correlated by chance.
    left, _, right = np.linalg.svd(points, full_matrices=False)
    return left @ right * np.sqrt(count)


def _directions(gaps: np.ndarray, share: np.ndarray, leverage: float) -> np.ndarray:
    """(outputs, directions), each of unit variance. One score has no others to draw on."""
    if gaps.shape[1] == 1:
        return np.empty((1, 0))
    values, vectors = np.linalg.eigh((gaps.T * share) @ gaps)
    # Leaving a row out moves its scores away from its class. Where they hardly vary otherwise,
    # that would give the class away.
    kept = np.flatnonzero(values > max((10 * leverage) ** 2, 1e-10))[-MOST_DIRECTIONS:]
    return vectors[:, kept] / np.sqrt(values[kept])


def _fit(
    scores: HeldOutScores,
    share: np.ndarray,
    points: np.ndarray,
    features: np.ndarray,
    centre: np.ndarray | float,
) -> _Fit:
    """One slope on each class's own score less `centre`, and each class's on the features."""
    count, outputs = scores.points.shape[1:]
    classes, total = max(outputs, 2), scores.observations
    # Classes come first, since sums along a short last axis are slow.
    gaps, known = (points - centre).T.copy(), scores.odds.T.repeat(count, axis=1)
    scale = np.sqrt(np.mean(gaps**2 @ share)) + 1e-6
    # As in Platt's method, one more row of each class keeps separable data from certainty.
    truth = (total * (np.arange(classes)[:, None] == scores.label) + 1) / (total + classes)
    truth = truth.repeat(count, axis=1) * share

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.zeros(truth.shape)
        odds[-outputs:] = parameters[1:].reshape(-1, outputs).T @ features.T + known
        odds[-outputs:] += parameters[0] / scale * gaps
        odds -= odds.max(axis=0)
        chances = np.exp(odds)
        sums = chances.sum(axis=0)
        errors = (chances * (share / sums) - truth)[-outputs:]
        gradient = np.append(np.vdot(errors, gaps) / scale, (errors @ features).T)
        return share @ np.log(sums) - np.vdot(truth, odds), gradient

    start = np.append(2 * scale, np.zeros(features.shape[1] * outputs))
    # A positive slope keeps the order of the scores.
    bounds = [(1e-3 * scale, None), *[(None, None)] * (len(start) - 1)]
    options = {"gtol": 1e-9, "ftol": 1e-14, "maxiter": int(np.clip(2**25 / truth.size, 25, 500))}
    best = scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, options=options)
    criterion = total * best.fun + features.shape[1] * (classes - 1) * np.log(total + 1) / 2
    return _Fit(criterion, best.x[0] / scale, best.x[1:].reshape(-1, outputs))
