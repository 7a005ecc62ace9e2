"""The losses, as functions of arrays of targets y and scores f. Class targets are ±1."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

#: The intercept of a task that has one class only, whose best intercept is infinite.
CERTAIN = 25.0


class Derivatives(NamedTuple):
    """Row by row, for the smooth loss that Newton's method sees."""

    value: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray


class Loss:
    #: The size of a large change in a score.
    reach = 1.0
    #: Whether the curvature is the same everywhere.
    quadratic = False

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return self.derivatives(y, f).value

    def derivatives(self, y: np.ndarray, f: np.ndarray) -> Derivatives:
        raise NotImplementedError

    def bounds(
        self, y: np.ndarray, f: np.ndarray, derivatives: Derivatives
    ) -> tuple[np.ndarray, np.ndarray]:
        """The true loss, and the height of the highest line below it with the given slope."""
        return derivatives.value, derivatives.value

    def intercept(self, mean: np.ndarray) -> np.ndarray:
        """About the best constant score for targets with this mean."""
        return mean

    def sharper(self) -> Self:
        """A closer stand-in, where the true loss is not smooth."""
        return self


@dataclass(frozen=True)
class Squared(Loss):
    reach: float = 1.0
    quadratic = True

    def derivatives(self, y: np.ndarray, f: np.ndarray) -> Derivatives:
        error = f - y
        return Derivatives(0.5 * error**2, error, np.ones_like(error))


@dataclass(frozen=True)
class Logistic(Loss):
    def derivatives(self, y: np.ndarray, f: np.ndarray) -> Derivatives:
        margin = y * f
        value = np.log1p(np.exp(-np.abs(margin))) - np.minimum(margin, 0)
        wrong = np.exp(-(value + margin))
        # The floor keeps a Newton step finite where every row is far from the boundary.
        return Derivatives(value, -y * wrong, wrong * (1 - wrong) + 1e-12)

    def intercept(self, mean: np.ndarray) -> np.ndarray:
        limit = np.tanh(CERTAIN / 2)
        return 2 * np.arctanh(np.clip(mean, -limit, limit))


@dataclass(frozen=True)
class RoundedHinge(Loss):
    """max(0, r) ≈ (r + √(r² + width²)) / 2, with r = 1 − yf. It has some curvature everywhere."""

    width: float = 0.25

    def derivatives(self, y: np.ndarray, f: np.ndarray) -> Derivatives:
        shortfall = 1 - y * f
        root = np.sqrt(shortfall**2 + self.width**2)
        # This form does not cancel where the shortfall is very negative.
        value = np.maximum(shortfall, 0) + 0.5 * self.width**2 / (root + np.abs(shortfall))
        # The floor keeps rows far from the corner above the rounding error of those at it.
        curvature = 0.5 * (self.width / root) ** 2 / root + 1e-11 / self.width
        return Derivatives(value, -y * value / root, curvature)


@dataclass(frozen=True)
class Hinge(RoundedHinge):
    """The hinge itself, approached through ever narrower roundings."""

    width: float = 1.0

    def bounds(
        self, y: np.ndarray, f: np.ndarray, derivatives: Derivatives
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(1 - y * f, 0), derivatives.slope * (f - y)

    def sharper(self) -> Self:
        return type(self)(self.width / 3)
