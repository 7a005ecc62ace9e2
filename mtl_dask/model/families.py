"""How a target is distributed about its linear predictor η.

Arrays have a column for each output. `variance` is the posterior variance of η: the mean of a new
or thin level is the inverse link averaged over it, not the inverse link of its mode.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import special

from mtl_dask.formula.links import LARGEST_LOG, MOST_LOG_VARIANCE

Variance = np.ndarray | float
#: A row whose mean is at the edge of the family's range keeps this much weight.
LEAST_CURVATURE = 1e-10


class Working(NamedTuple):
    """The least-squares problem that stands for the loss near a predictor."""

    weight: np.ndarray
    residual: np.ndarray
    mean: np.ndarray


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

    def shape_terms(self, working: Working, variance: Variance) -> list[np.ndarray]:
        """Columns from whose sums `with_shape` learns the family's own parameter, if it has one."""
        return []

    def with_shape(self, sums: np.ndarray) -> Self:
        return self


@dataclass(frozen=True)
class Gaussian(Family):
    name, link = "gaussian", "identity"

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return y

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        return eta

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        return Working(np.ones(eta.shape), y - eta, eta)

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
        return np.exp(np.clip(self.averaged(eta, variance), -LARGEST_LOG, LARGEST_LOG))

    def averaged(self, eta: np.ndarray, variance: Variance) -> np.ndarray:
        return eta + np.minimum(variance, MOST_LOG_VARIANCE) / 2

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        """The squared mean over the variance, at a dispersion of one."""
        raise NotImplementedError

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        mean = self.mean(eta, variance)
        return Working(self.curvature(mean), y / mean - 1, mean)


@dataclass(frozen=True)
class Poisson(LogLinear):
    """Counts may vary more than Poisson's do, by a factor that is learned."""

    name, least_dispersion = "poisson", 1.0

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return 2 * (_times_log(y, y / mean) - y + mean)


@dataclass(frozen=True)
class NegativeBinomial(LogLinear):
    """The variance is μ + αμ²."""

    name, least_dispersion, has_dispersion = "negative_binomial", 1.0, False
    alpha: float = 0.3

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        return mean / (1 + self.alpha * mean)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        size = 1 / self.alpha
        return 2 * (_times_log(y, y / mean) - (y + size) * np.log1p((y - mean) / (mean + size)))

    def shape_terms(self, working: Working, variance: Variance) -> list[np.ndarray]:
        """Pearson's squared residuals should average one less the row's leverage."""
        weight, residual, _ = working
        return [weight * residual**2 - 1 / (1 + weight * variance), weight]

    def with_shape(self, sums: np.ndarray) -> Self:
        step = np.clip(sums[0] / sums[1], -0.8 * self.alpha, 2 * self.alpha)
        return replace(self, alpha=max(float(self.alpha + step), 1e-8))


@dataclass(frozen=True)
class Tweedie(LogLinear):
    """Sums of a Poisson number of gamma amounts. The variance grows as μ to the power."""

    name = "tweedie"
    power: float = 1.5

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return np.log(y + 0.3 * typical + 1e-300)

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        return mean ** (2 - self.power)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        low, high = 1 - self.power, 2 - self.power
        return 2 * (y**high / (low * high) + mean**low * (mean / high - y / low))


@dataclass(frozen=True)
class Gamma(LogLinear):
    name, support = "gamma", "above zero"

    def supports(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y) & (y > 0)

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return np.log(y + 0.05 * typical)

    def curvature(self, mean: np.ndarray) -> np.ndarray:
        return np.ones(mean.shape)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return 2 * (y / mean - np.log(y / mean) - 1)


@dataclass(frozen=True)
class Binomial(Family):
    """y is 1 for the class of each output, and else 0."""

    name, link, least_dispersion, has_dispersion = "binomial", "logit", 1.0, False

    def start(self, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """A Newton step from the overall rate, which a rare class would take too far."""
        rate = np.clip(typical, 1e-3, 1 - 1e-3)
        return special.logit(rate) + (y - rate) / np.maximum(rate * (1 - rate), 0.1)

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        return self._mean_and_slope(eta, variance)[0]

    def averaged(self, eta: np.ndarray, variance: Variance) -> np.ndarray:
        return np.log(self.mean(eta, variance) / self.mean(-eta, variance))

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        mean, slope = self._mean_and_slope(eta, variance)
        weight = np.maximum(slope, LEAST_CURVATURE)
        return Working(weight, (y - mean) / weight, mean)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return -2 * np.log(np.maximum(np.abs(1 - y - mean), 1e-300))

    @staticmethod
    def _mean_and_slope(eta: np.ndarray, variance: Variance) -> tuple[np.ndarray, np.ndarray]:
        """Averaged by Gauss-Hermite quadrature on three points."""
        odds = np.exp(np.clip(-eta, -LARGEST_LOG, LARGEST_LOG))
        middle = 1 / (1 + odds)
        if not np.any(variance):
            return middle, middle * (1 - middle)
        reach = np.exp(np.sqrt(3 * np.minimum(variance, 100)))
        low, high = reach / (reach + odds), 1 / (1 + odds * reach)
        mean = (4 * middle + low + high) / 6
        return mean, mean - (4 * middle**2 + low**2 + high**2) / 6


@dataclass(frozen=True)
class Multinomial(Binomial):
    """Each class has a predictor of its own, and is fitted with the others held."""

    name: ClassVar[str] = "multinomial"
    link: ClassVar[str] = "softmax"

    def mean(self, eta: np.ndarray, variance: Variance = 0.0) -> np.ndarray:
        return special.softmax(self.averaged(eta, variance), axis=1)

    def averaged(self, eta: np.ndarray, variance: Variance) -> np.ndarray:
        """Uncertain predictors are flattened as they would be under a probit link."""
        spread = np.mean(variance, axis=1, keepdims=True) if np.ndim(variance) else variance
        return eta / np.sqrt(1 + np.pi / 4 * spread)

    def working(self, y: np.ndarray, eta: np.ndarray, variance: Variance) -> Working:
        # All classes move at once, so each takes its share of the step that it would take alone.
        mean, classes = self.mean(eta, variance), eta.shape[1]
        weight = np.maximum(mean * (1 - mean), LEAST_CURVATURE) * classes / (classes - 1)
        return Working(weight, (y - mean) / weight, mean)

    def deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return -2 * _times_log(y, mean)


def _times_log(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Zero where the factor is."""
    return factor * np.log(np.maximum(values, 1e-300))


FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (Gaussian, Poisson, NegativeBinomial, Tweedie, Gamma, Binomial, Multinomial)
}
