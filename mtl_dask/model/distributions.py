"""The distribution of a new outcome: the family's noise about a predictor that is uncertain.

Under a log link that is a mixture over a Gaussian predictor, taken on evenly spaced points.
Variance too fine for the points to resolve is matched by widening each point's own distribution.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from mtl_dask.model.families import LARGEST_LOG, Family, Gamma, NegativeBinomial, Tweedie

#: Up to this variance of the predictor, a mixture is as good as one distribution with its moments.
NARROW = 0.02
#: In standard deviations. Points blur into each other once they have a variance of `_BLUR`.
_POINTS, _BLUR = np.linspace(-4.5, 4.5, 19), 1 / 16
#: A quantile of amounts is found to this relative accuracy, and is at least this share of the mean.
_ACCURACY, _LEAST = 1e-7, 1e-100


@dataclass(frozen=True)
class Outcomes:
    """Under a log link. Each array has an entry for each outcome."""

    family: Family
    #: The log of the mean, and the variance of the predictor.
    log_mean: np.ndarray
    variance: np.ndarray
    #: The factor on the family's variance, for a row of weight one, and the rows' typical weight.
    dispersion: np.ndarray
    row_weight: float
    #: Counts come in whole multiples of this. It is under one for rates, weighted by exposure.
    unit: float = 1.0

    @property
    def are_counts(self) -> bool:
        return not isinstance(self.family, Gamma | Tweedie)

    def take(self, rows: np.ndarray) -> Self:
        arrays = {name: value[rows] for name, value in vars(self).items() if np.ndim(value)}
        return replace(self, **arrays)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        """The chance of each outcome being at most its y."""
        chance, wide = np.empty(len(y)), self.variance > NARROW
        narrow = self.take(~wide)
        chance[~wide] = narrow._matched_cdf(y[~wide], narrow.log_mean, narrow.variance)
        if wide.any():
            own, weights = self.take(wide), special.softmax(-(_POINTS**2) / 2)
            large = _exp(own.log_mean + 2 * np.sqrt(own.variance))
            noise = np.log1p(own._relative_variance(large, 0 * large))
            blur = np.clip(_BLUR * own.variance - noise, 0, 1)
            spread = own.variance - blur
            points = own.log_mean - spread / 2 + np.outer(_POINTS, np.sqrt(spread))
            chance[wide] = weights @ own._matched_cdf(y[wide], points, blur)
        return np.where(y < 0, 0.0, chance)

    def quantile(self, level: float) -> np.ndarray:
        """The least outcome whose `cdf` reaches the level, by bisection."""
        mean = _exp(self.log_mean)
        sd = mean * np.sqrt(self._relative_variance(mean, np.minimum(self.variance, 100)))
        # Markov's and Cantelli's inequalities bracket it.
        high = np.minimum(mean / (1 - level), mean + sd * np.sqrt(level / (1 - level)))
        low = np.maximum(mean - sd * np.sqrt((1 - level) / level), _LEAST * mean)
        if self.are_counts:
            low, high = np.ceil(low / self.unit) - 2, np.ceil(high / self.unit)
        else:
            high[self.cdf(np.zeros(len(mean))) >= level] = 0
        step = float(self.are_counts)
        while len(rows := np.flatnonzero(high - low > np.maximum(step, _ACCURACY * high))):
            if self.are_counts:
                middle = (low[rows] + high[rows]) // 2
            else:
                middle = np.sqrt(low[rows]) * np.sqrt(high[rows])
            reaches = self.take(rows).cdf(middle * self.unit) >= level
            high[rows[reaches]], low[rows[~reaches]] = middle[reaches], middle[~reaches]
        return high * self.unit

    def _relative_variance(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """An outcome's variance over its squared mean, given the predictor's variance."""
        noise, family = self.dispersion / self.row_weight, self.family
        if self.are_counts:
            own = np.maximum(noise, self.unit) / mean
            if isinstance(family, NegativeBinomial):
                own = own + noise * family.alpha * np.exp(variance)
        else:
            power = family.power if isinstance(family, Tweedie) else 2.0
            own = noise * mean ** (power - 2) * np.exp(power * (power - 1) * variance / 2)
        return own + np.expm1(variance)

    def _matched_cdf(self, y: np.ndarray, log_mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """That of one distribution of the family's kind, with the mixture's mean and variance."""
        mean, y = _exp(log_mean), np.maximum(y, 0)
        relative = self._relative_variance(mean, variance)
        if self.are_counts:
            # A negative binomial, which at its narrowest is all but Poisson's.
            count = mean / self.unit
            size = 1 / np.maximum(relative - 1 / count, 1e-9 / count)
            chance = size / (size + count)
            return special.betainc(size, np.floor(y / self.unit + 1e-9) + 1, chance)
        positive = np.ones(mean.shape)
        if isinstance(self.family, Tweedie):
            # Zero has its own chance, and the other amounts are taken to be gamma.
            power = 2 - self.family.power
            positive = -np.expm1(-(mean**power) * self.row_weight / (self.dispersion * power))
        shape = 1 / np.maximum((1 + relative) * positive - 1, 1e-12)
        return 1 - positive + positive * special.gammainc(shape, y * shape * positive / mean)


def _exp(logs: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(logs, -LARGEST_LOG, LARGEST_LOG))
