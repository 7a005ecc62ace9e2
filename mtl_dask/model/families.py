"""How a target is distributed about its linear predictor η.

Arrays have a column for each output. `variance` is the posterior variance of η: a fit lowers the
deviance as averaged over it, and the mean of a new or thin level is averaged over it too.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special

from mtl_dask.formula.links import LARGEST_LOG

Variance = np.ndarray | float
#: A row whose mean is at the edge of the family's range keeps this much weight.
LEAST_CURVATURE = 1e-10
#: Gauss-Hermite quadrature on three points, in standard deviations, serves up to this variance.
NODE, MOST_VARIANCE = np.sqrt(3), 100.0


class Working(NamedTuple):
    """Each row's expected deviance, and the least-squares problem that stands for it nearby.

    Its slope in η is −2 × weight × residual, and its slope in the variance is the weight.
    """

    weight: np.ndarray
    residual: np.ndarray
    deviance: np.ndarray
    #: The slope in η of the log of the weight.
    skew: np.ndarray | float = 0.0


@dataclass(frozen=True)
class Family:
    name: ClassVar[str]
    #: "identity", "log", "logit" or "softmax".
    link: ClassVar[str]
    #: The targets that it can have, in words.
    support: ClassVar[str] = "a number"
    #: The least dispersion, and whether it can be more.
    least_dispersion: ClassVar[float] = 0.0
    has_dispersion: ClassVar[bool] = True

    def supports(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y)

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """A first guess of each row's predictor, given the target's rough mean."""
        raise NotImplementedError

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        """Under a log link: a row's expected weight at this mean."""
        return np.ones_like(mean)

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        raise NotImplementedError

    def averaged(self, eta: np.ndarray, variance: Variance) -> np.ndarray:
        """The link of the mean."""
        return eta

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        raise NotImplementedError

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Twice each row's loss, above the least that it can be."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gaussian(Family):
    name, link = "gaussian", "identity"

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return y

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        return eta

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        return Working(np.ones(eta.shape), y - eta, (y - eta) ** 2 + variance)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return (y - mean) ** 2


@dataclass(frozen=True)
class LogLinear(Family):
    link, support = "log", "zero or more"

    def supports(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y) & (y >= 0)

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return np.log(y + 0.3 * np.minimum(typical, 2.0) + 1e-300)

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        return bounded_exp(self.averaged(eta, variance))

    def averaged(self, eta: np.ndarray, variance: Variance) -> np.ndarray:
        return eta + variance / 2


@dataclass(frozen=True)
class Poisson(LogLinear):
    """Counts may vary more than Poisson's do, by a factor that is learned."""

    name, least_dispersion = "poisson", 1.0

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        mean = self.mean(eta, variance)
        ratio = y / mean
        deviance = 2 * (_times_log(y, ratio) - y + mean) + y * variance
        return Working(mean, ratio - 1, deviance, 1.0)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return 2 * (_times_log(y, y / mean) - y + mean)


@dataclass(frozen=True)
class NegativeBinomial(LogLinear):
    """The variance is μ + αμ²."""

    name, least_dispersion, has_dispersion = "negative_binomial", 1.0, False
    alpha: float = 0.3

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        return mean / (1 + self.alpha * mean)

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        size, middle = 1 / self.alpha, bounded_exp(eta)
        reach = NODE * np.sqrt(np.clip(variance, 1e-12, MOST_VARIANCE))
        low, high = middle * np.exp(-reach), middle * np.exp(reach)
        score = _quadrature(*((y - mean) / (size + mean) for mean in (low, middle, high))) * size
        # The slope of the score between the outer points, written so that nothing cancels.
        weight = (y + size) * size / (size + low) * middle / (size + high) * np.sinh(reach) / reach
        spread = np.log((size + low) / (size + middle) * (size + high) / (size + middle))
        deviance = self.deviance(y, middle) + (y + size) * spread / 3
        return Working(weight, score / weight, deviance, size / (size + low) - high / (size + high))

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        size = 1 / self.alpha
        ratio = (size + y) / (size + mean)
        return 2 * (_times_log(y, y / mean / ratio) - size * np.log(ratio))


@dataclass(frozen=True)
class Tweedie(LogLinear):
    """Sums of a Poisson number of gamma amounts. The variance grows as μ to the power."""

    name = "tweedie"
    power: float = 1.5

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return np.log(y + 0.3 * typical + 1e-300)

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        return mean ** (2 - self.power)

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        low, high = 1 - self.power, 2 - self.power
        falling = y * bounded_exp(low * eta + low**2 * variance / 2)
        rising = bounded_exp(high * eta + high**2 * variance / 2)
        weight = high * rising - low * falling
        deviance = 2 * (y**high / (low * high) + rising / high - falling / low)
        skew = (high**2 * rising - low**2 * falling) / weight
        return Working(weight, (falling - rising) / weight, deviance, skew)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        low, high = 1 - self.power, 2 - self.power
        return 2 * (y**high / (low * high) + mean**low * (mean / high - y / low))


@dataclass(frozen=True)
class Gamma(LogLinear):
    name, support = "gamma", "above zero"

    def supports(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y) & (y > 0)

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return np.log(y)

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        gap = np.log(y) - eta
        ratio = bounded_exp(gap + variance / 2)
        return Working(ratio, 1 - 1 / ratio, 2 * (ratio - gap - 1), -1.0)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return 2 * (y / mean - np.log(y / mean) - 1)


@dataclass(frozen=True)
class Binomial(Family):
    """y is the share of the class of each output: 1 or 0, unless it is a proportion."""

    name, link, least_dispersion, has_dispersion = "binomial", "logit", 1.0, False

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """A Newton step from the overall rate, which a rare class would take too far."""
        rate = np.clip(typical, 1e-3, 1 - 1e-3)
        return special.logit(rate) + (y - rate) / np.maximum(rate * (1 - rate), 0.1)

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        odds = bounded_exp(-eta)
        factor = np.exp(NODE * np.sqrt(np.minimum(variance, MOST_VARIANCE)))
        return _quadrature(1 / (1 + odds * factor), 1 / (1 + odds), factor / (factor + odds))

    def averaged(self, eta: np.ndarray, variance: Variance) -> np.ndarray:
        return np.log(self.mean(eta, variance) / self.mean(-eta, variance))

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        reach = NODE * np.sqrt(np.clip(variance, 1e-12, MOST_VARIANCE))
        # These are the chances of the likelier class, whose odds cannot overflow.
        distance, factor = np.abs(eta), np.exp(reach)
        odds = np.exp(-np.minimum(distance, LARGEST_LOG))
        low, middle, high = 1 / (1 + odds * factor), 1 / (1 + odds), factor / (factor + odds)
        likelier = _quadrature(low, middle, high)
        # Under a wide posterior the three points' slopes in η and in the variance part ways.
        curvature = likelier - _quadrature(low**2, middle**2, high**2)
        weight = np.maximum((high - low) / (2 * reach), np.maximum(curvature, LEAST_CURVATURE))
        mean = 0.5 + np.copysign(likelier - 0.5, eta)
        deviance = distance + (1 - 2 * y) * eta - np.log(low * high * (middle**2) ** 2) / 3
        return Working(weight, (y - mean) / weight, deviance, np.copysign(low + high - 1, -eta))

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        least = _times_log(y, y) + _times_log(1 - y, 1 - y)
        return 2 * (least - _times_log(y, mean) - _times_log(1 - y, 1 - mean))


@dataclass(frozen=True)
class Multinomial(Binomial):
    """Each class has a predictor of its own, and is fitted with the others held."""

    name: ClassVar[str] = "multinomial"
    link: ClassVar[str] = "softmax"

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """Log-odds against all other classes would count each difference twice."""
        rate, classes = np.clip(typical, 1e-3, 1 - 1e-3), len(typical)
        return np.log(rate) + (y - rate) / np.maximum(rate, 0.1) * (classes - 1) / classes

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        return special.softmax(self.averaged(eta, variance), axis=1)

    def averaged(self, eta: np.ndarray, variance: Variance) -> np.ndarray:
        """Uncertain predictors are flattened as they would be under a probit link."""
        spread = np.mean(variance, axis=1, keepdims=True) if np.ndim(variance) else variance
        return eta / np.sqrt(1 + np.pi / 4 * spread)

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        # All classes move at once, so each takes its share of the step that it would take alone.
        mean, classes = self.mean(eta), eta.shape[1]
        weight = np.maximum(mean * (1 - mean), LEAST_CURVATURE) * classes / (classes - 1)
        return Working(weight, (y - mean) / weight, self.deviance(y, mean))

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return -2 * _times_log(y, mean)


def bounded_exp(logs: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(logs, -LARGEST_LOG, LARGEST_LOG))


def _quadrature(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low + 4 * middle + high) / 6


def _times_log(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Zero where the factor is."""
    return factor * np.log(np.maximum(values, 1e-300))


FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (Gaussian, Poisson, NegativeBinomial, Tweedie, Gamma, Binomial, Multinomial)
}
