"""What a proximal problem offers, whichever form its data takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from mtl_dask.features import Encoder
from mtl_dask.model import Coefficients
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


class Problem(Protocol):
    @property
    def structure(self) -> Structure: ...

    @property
    def n_tasks(self) -> int: ...

    @property
    def unit(self) -> float:
        """What a typical row adds to the diagonal: the scale on which to look for ρ and 1/ν."""

    @property
    def observations(self) -> float: ...

    def sample(self) -> Self:
        """A smaller problem with about the same best ρ."""

    def marginal(self, rho: float) -> Marginal: ...

    def solve(self, rho: float, nus: Sequence[float]) -> list[Coefficients]: ...
