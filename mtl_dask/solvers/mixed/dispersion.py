"""Learn a family's dispersion φ, or the negative binomial's α, by its likelihood.

Minus twice a row's log density is its deviance over φ, plus a part that does not depend on the
mean. That part's slope in log φ is the row's degrees of freedom: about one for a large amount or
count, and none for an amount of zero. The best φ is the deviance over their sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import special

from mtl_dask.model.families import Family, Gamma, NegativeBinomial, Tweedie, bounded_exp

#: Degrees of freedom are tabulated by the log of a row's size: its shape, claims or mean count.
LOG_SIZES = np.linspace(-20.0, 5.0, 1001)
#: One step changes φ or α by no more than this factor.
LONGEST = 30.0
#: In log α: the spacing of the differences that give its slope and curvature.
SPACING = 0.02
LEAST_ALPHA = 1e-8


@dataclass(frozen=True)
class Deviance:
    """What a pass found of the rows' deviance, beside their least-squares problem."""

    #: By how much it exceeds that problem's squares.
    excess: float
    #: The dispersion that the pass assumed, and the degrees of freedom under it.
    assumed: float
    dof: float
    #: Below this dispersion, the deviance is rounding error.
    least: float

    @property
    def bounds(self) -> tuple[float, float]:
        """Those of the dispersion, within which that problem is to be trusted."""
        return max(self.assumed / LONGEST, self.least), max(self.assumed * LONGEST, self.least)

    def gain(self, dispersion: float) -> float:
        """That of a move to the best one."""
        ratio = dispersion / self.assumed
        return float(self.dof * (ratio - 1 - np.log(ratio)))


def row_dof(
    family: Family, y: np.ndarray, log_mean: np.ndarray, precision: np.ndarray | float
) -> np.ndarray:
    """Each row's degrees of freedom, given its weight over the dispersion."""
    present: np.ndarray | float = 1.0
    if isinstance(family, Tweedie):
        table, present = _tweedie_table(family.power), y > 0
        log_size = (2 - family.power) * np.log(y + 1e-300) - np.log(2 - family.power)
    elif isinstance(family, Gamma):
        table, log_size = _gamma_table(), np.zeros(y.shape)
    else:
        table, log_size = _poisson_table(), log_mean
    spacing = LOG_SIZES[1] - LOG_SIZES[0]
    place = (log_size + (np.log(precision) - LOG_SIZES[0])) / spacing
    place = place.clip(0, len(table) - 1)
    below = place.astype(np.intp)
    rise = np.diff(table, append=table[-1]).take(below)
    return (table.take(below) + (place - below) * rise) * present


@cache
def _gamma_table() -> np.ndarray:
    shape = np.exp(LOG_SIZES)
    return 2 * shape * (LOG_SIZES - special.digamma(shape))


@cache
def _tweedie_table(power: float) -> np.ndarray:
    """From the posterior mean of the number of claims behind an amount (Dunn and Smyth)."""
    shape, claims = (2 - power) / (power - 1), np.arange(1, 300)
    logs = np.outer((1 + shape) * LOG_SIZES + shape * np.log(shape), claims)
    logs -= special.gammaln(claims + 1) + special.gammaln(shape * claims)
    return 2 * (1 + shape) * (special.softmax(logs, axis=1) @ claims - np.exp(LOG_SIZES))


@cache
def _poisson_table() -> np.ndarray:
    """The mean deviance of a Poisson count."""
    counts, mean = np.arange(1, 300), np.exp(LOG_SIZES)[:, None]
    chances = np.exp(counts * LOG_SIZES[:, None] - mean - special.gammaln(counts + 1))
    return 2 * (chances * counts * np.log(counts / mean)).sum(axis=1)


def shape_columns(
    family: NegativeBinomial, y: np.ndarray, eta: np.ndarray, variance: np.ndarray | float
) -> list[np.ndarray]:
    """Each row's loss a little below and above this α, and what it should tell of log α."""
    nearby = (replace(family, alpha=family.alpha * np.exp(step)) for step in (-SPACING, SPACING))
    losses = [each.working(y, eta, variance).deviance + least_loss(each, y) for each in nearby]
    excess = family.alpha * bounded_exp(eta)
    return [*losses, (excess / (1 + excess)) ** 2]


def least_loss(family: NegativeBinomial, y: np.ndarray) -> np.ndarray:
    """That of counts which are their own means, above Poisson's."""
    size = 1 / family.alpha
    return np.log1p(y / size) + 2 * (_stirling_error(size) - _stirling_error(y + size))


def shape_step(
    family: NegativeBinomial, loss: float, sums: Sequence[float]
) -> tuple[NegativeBinomial, float]:
    """Fisher scoring, from the sums of `shape_columns`. Returns the expected gain too."""
    below, above, expected = sums
    slope = (above - below) / (2 * SPACING)
    curvature = (above - 2 * loss + below) / SPACING**2
    # Far from the optimum the loss is not convex, and among many zeros less is told than expected.
    information = max(curvature - abs(slope), min(expected, abs(curvature) + abs(slope)), 1e-300)
    factor = np.clip(1 - slope / information, 1 / LONGEST, LONGEST)
    alpha = max(family.alpha * float(factor), LEAST_ALPHA)
    change = (alpha - family.alpha) / max(alpha, family.alpha)
    return replace(family, alpha=alpha), float(-slope * change / 2)


def _stirling_error(x: np.ndarray | float) -> np.ndarray:
    """What Stirling's formula leaves of log Γ(x). Its series keeps the digits of large values."""
    small = np.minimum(x, 100.0)
    exact = special.gammaln(small) - (small - 0.5) * np.log(small) + small - np.log(2 * np.pi) / 2
    return exact + (1 / x - 1 / small) / 12
