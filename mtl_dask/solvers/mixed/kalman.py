"""The Kalman filter and disturbance smoother of a local level, for many series at once.

The entries of series t are bounds[t]:bounds[t + 1]. Each has the variance of its noise, and that
of the step after it.
"""

import numpy as np

from mtl_dask.kernels.compilation import kernel


@kernel
def gains_of(
    bounds: np.ndarray, noise: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What does not depend on the values, from a start that knows nothing.

    For each entry, the Kalman gain and one over the innovation's standard deviation; each level's
    weight at the end; and what the series tells of each step and of each transient effect.
    """
    gains, end_weight = np.zeros((2, len(noise))), np.empty(len(bounds) - 1)
    information = np.empty((2, len(noise)))
    for level in range(len(end_weight)):
        first = bounds[level]
        gains[0, first], variance = 1.0, noise[first] + step[first]
        for i in range(first + 1, bounds[level + 1]):
            precision = 1 / (variance + noise[i])
            gains[0, i], gains[1, i] = variance * precision, np.sqrt(precision)
            variance = gains[0, i] * noise[i] + step[i]
        later = end_weight[level] = 1 / variance
        for i in range(bounds[level + 1] - 1, first - 1, -1):
            gain, precision = gains[0, i], gains[1, i] ** 2
            information[0, i], information[1, i] = later, precision + gain**2 * later
            later = precision + (1 - gain) ** 2 * later
    return gains, end_weight, information


@kernel
def filter_columns(
    bounds: np.ndarray,
    gain: np.ndarray,
    whitening: np.ndarray,
    values: np.ndarray,
    innovations: np.ndarray,
    state: np.ndarray,
) -> None:
    """Fill in the whitened innovations, and each series' last state, which starts at zero."""
    for level in range(len(state)):
        for i in range(bounds[level], bounds[level + 1]):
            for j in range(values.shape[1]):
                error = values[i, j] - state[level, j]
                state[level, j] += gain[i] * error
                innovations[i, j] = whitening[i] * error


@kernel
def smooth_columns(
    bounds: np.ndarray,
    gain: np.ndarray,
    whitening: np.ndarray,
    innovations: np.ndarray,
    later: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill in the step after each entry and its own noise, each over its variance.

    `later` starts as that of each series' last step.
    """
    for level in range(len(later)):
        for i in range(bounds[level + 1] - 1, bounds[level] - 1, -1):
            for j in range(innovations.shape[1]):
                own = whitening[i] * innovations[i, j] - gain[i] * later[level, j]
                scores[0, i, j], scores[1, i, j] = later[level, j], own
                later[level, j] += own
