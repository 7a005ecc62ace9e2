"""Coverage of predictive intervals by the randomised probability integral transform."""

import numpy as np

from mtl_dask.model.intervals import outcomes


def covered(model, X, y, level):
    """For each row under a log link: the chance that its transform is in the central interval.

    A count, or a zero, spans a range of probabilities, of which the transform is a random one.
    """
    y, chances, start = np.asarray(y, float), [], 0
    for block in model._conformed_source(X).blocks():
        distribution, own = outcomes(model.model_, block), y[start : start + len(block)]
        start += len(block)
        low = distribution.cdf(own - 1e-6)
        high = np.maximum(distribution.cdf(own), low + 1e-12)
        tail = (1 - level) / 2
        chances.append(
            (np.clip(high, tail, 1 - tail) - np.clip(low, tail, 1 - tail)) / (high - low)
        )
    return np.concatenate(chances)
