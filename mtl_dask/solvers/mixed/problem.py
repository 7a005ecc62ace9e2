"""What a proximal problem offers, whichever form its data takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from mtl_dask.features import Encoder
from mtl_dask.model import Coefficients
from mtl_dask.moments import Moments
from mtl_dask.solvers.mixed.marginal import Marginal


@dataclass(frozen=True)
class Structure:
    """Everything about the objective but the sizes of its penalties."""

    pooling: Literal["partial", "none", "full"] = "partial"
    free_intercept: bool = True
    standardize: bool = True
    #: The features that have no per-task part.
    shared_only: tuple[int, ...] = ()

    @classmethod
    def of(cls, parameters: Mapping[str, Any], encoder: Encoder) -> Self:
        """That of a proximal estimator with these parameters."""
        free, shared_only = parameters["intercept"] == "shared", encoder.shared_only
        return cls(parameters["pooling"], free, parameters["standardize"], shared_only)

    def rho(self, nu: float, lam: float, n_tasks: int) -> float:
        """The ridge on each task's own coefficients."""
        return lam / (n_tasks * nu) if self.pooling == "partial" else 1 / nu


class Scaling(NamedTuple):
    """Each feature's mean, relative to the moments' origin, and its variance (1 if constant)."""

    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, moments: Moments) -> "Scaling":
        n = moments.n_features
        mean, deviation = (values[:n] for values in moments.mean_and_deviation())
        return cls.from_deviation(mean, deviation, moments.origin[:n])

    @classmethod
    def from_deviation(
        cls, mean: np.ndarray, deviation: np.ndarray, origin: np.ndarray
    ) -> "Scaling":
        rounding = 4 * np.finfo(float).eps * (np.abs(mean) + np.abs(origin))
        return cls(mean, np.where(deviation > rounding, deviation**2, 1.0))


class Problem(Protocol):
    @property
    def structure(self) -> Structure: ...

    @property
    def n_tasks(self) -> int: ...

    @property
    def unit(self) -> float:
        """What a typical row adds to the diagonal: the scale on which to look for ρ and 1/ν."""

    def sample(self) -> Self:
        """A smaller problem with about the same best ρ."""

    def marginal(self, rho: float) -> Marginal: ...

    def solve(self, rho: float, nus: Sequence[float]) -> list[Coefficients]: ...
