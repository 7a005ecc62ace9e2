"""The distribution of a new outcome: the family's noise about a predictor that is uncertain.

Under a log link that is a mixture over a Gaussian predictor, taken on evenly spaced points.
A new task's predictor is distributed as the known tasks' are, which may be far from Gaussian.
Variance too fine for the points to resolve is matched by widening each point's own distribution.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from mtl_dask.model.families import Family, Gamma, NegativeBinomial, Tweedie, bounded_exp

#: Up to this variance of the predictor, a mixture is as good as one distribution with its moments.
NARROW = 0.02
#: In standard deviations. Points blur into each other once they have a variance of `_BLUR`.
POINTS, _BLUR = np.linspace(-4.5, 4.5, 19), 1 / 16
_WEIGHTS = special.softmax(-(POINTS**2) / 2)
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
    #: Each one's chance of not being a closure's zero.
    open_chance: np.ndarray | float = 1.0
    #: Which have a new task, whose effect is still to be added; and its quantile at each point.
    is_new: np.ndarray | None = None
    effects: tuple[float, ...] = ()

    @property
    def are_counts(self) -> bool:
        return not isinstance(self.family, Gamma | Tweedie)

    def take(self, rows: np.ndarray) -> Self:
        arrays = {name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        """The chance of each outcome being at most its y."""
        chance = np.empty(len(y))
        is_new = np.zeros(len(y), bool) if self.is_new is None else self.is_new
        is_wide = (self.variance > NARROW) & ~is_new
        is_narrow = ~(is_wide | is_new)
        narrow = self.take(is_narrow)
        chance[is_narrow] = narrow._matched_cdf(y[is_narrow], narrow.log_mean, narrow.variance)
        for rows, points_of in (is_wide, Outcomes._gaussian_points), (is_new, Outcomes._new_points):
            if rows.any():
                own = self.take(rows)
                chance[rows] = _WEIGHTS @ own._matched_cdf(y[rows], *points_of(own))
        return np.where(y < 0, 0.0, 1 - self.open_chance * (1 - chance))

    def _gaussian_points(self) -> tuple[np.ndarray, np.ndarray]:
        """(points, outcomes): each point's log mean, and the variance that is left to it."""
        blur = self._blur(self.log_mean + 2 * np.sqrt(self.variance), _BLUR * self.variance)
        spread = self.variance - blur
        return self.log_mean - spread / 2 + np.outer(POINTS, np.sqrt(spread)), blur

    def _new_points(self) -> tuple[np.ndarray, np.ndarray]:
        """The rest of the variance stretches the effects as it would a Gaussian."""
        effects = np.array(self.effects)
        own = _WEIGHTS @ (effects - _WEIGHTS @ effects) ** 2
        stretch = np.sqrt(own + self.variance) - np.sqrt(own)
        points = self.log_mean - self.variance / 2 + effects[:, None] + np.outer(POINTS, stretch)
        gaps = np.pad(np.diff(points, axis=0), ((1, 1), (0, 0)), "edge")
        blur = self._blur(points, np.minimum(gaps[1:], gaps[:-1]) ** 2 / 4)
        return points + blur / 2, blur

    def _blur(self, log_mean: np.ndarray, needed: np.ndarray) -> np.ndarray:
        """What the noise at these means leaves of the variance that hides the points' gaps."""
        mean = bounded_exp(log_mean)
        return np.clip(needed - np.log1p(self._relative_variance(mean, 0 * mean)), 0, 1)

    def quantile(self, level: float) -> np.ndarray:
        """The least outcome whose `cdf` reaches the level, by bisection."""
        low, high = self._bracket(level)
        if self.are_counts:
            low, high = np.ceil(low / self.unit) - 2, np.ceil(high / self.unit)
        else:
            high[self.cdf(np.zeros(len(high))) >= level] = 0
        step = float(self.are_counts)
        while len(rows := np.flatnonzero(high - low > np.maximum(step, _ACCURACY * high))):
            if self.are_counts:
                middle = (low[rows] + high[rows]) // 2
            else:
                middle = np.sqrt(low[rows]) * np.sqrt(high[rows])
            reaches = self.take(rows).cdf(middle * self.unit) >= level
            high[rows[reaches]], low[rows[~reaches]] = middle[reaches], middle[~reaches]
        return high * self.unit

    def _bracket(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """By Markov's inequality, and Cantelli's where the variance is known."""
        mean = bounded_exp(self.log_mean)
        sd = mean * np.sqrt(self._relative_variance(mean, np.minimum(self.variance, 100)))
        high = np.minimum(mean / (1 - level), mean + sd * np.sqrt(level / (1 - level)))
        low = (mean - sd * np.sqrt((1 - level) / level)) * (self.open_chance == 1)
        if self.is_new is not None and self.is_new.any():
            points, _ = self.take(self.is_new)._new_points()
            high[self.is_new] = _WEIGHTS @ bounded_exp(points) / (1 - level)
            low[self.is_new] = 0
        return np.maximum(low, _LEAST * mean), high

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
        mean, y = bounded_exp(log_mean), np.maximum(y, 0)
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
