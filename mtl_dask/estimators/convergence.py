"""What estimators that step toward a minimum report of how close they came."""

import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval

from mtl_dask.errors import SettingsError
from mtl_dask.estimators.base import MultiTaskEstimator
from mtl_dask.features import Encoder
from mtl_dask.model.details import Details


class Convergence(NamedTuple):
    objective: float
    gap: float
    iterations: int


class ConvergingEstimator(MultiTaskEstimator):
    tol: Any
    max_iter: int

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MultiTaskEstimator._parameter_constraints,
        "tol": [Interval(Real, 0, 1, closed="neither")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
    }

    @property
    def converged_(self) -> bool:
        return bool(self.model_.details["converged"])

    @property
    def gap_(self) -> float:
        """The objective is within this share of its minimum."""
        return float(self.model_.details["gap"])

    @property
    def objective_(self) -> float:
        return float(self.model_.details["objective"])

    @property
    def n_iter_(self) -> int:
        return int(self.model_.details["iterations"])

    @property
    def _tol(self) -> float:
        return float(self.tol)

    def _convergence(self, solutions: Sequence[Any]) -> Details:
        """The details of separate problems' solutions, with a warning if one stopped early."""
        gap = max(float(solution.gap) for solution in solutions)
        iterations = max(solution.iterations for solution in solutions)
        if gap > self._tol:
            message = (
                f"{type(self).__name__} stopped after {iterations} iterations with a relative "
                f"gap of {gap:.2g}, above tol={self._tol:g}: raise max_iter, tol or the penalty"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return {
            "converged": gap <= self._tol,
            "gap": gap,
            "iterations": iterations,
            "objective": sum(float(solution.objective) for solution in solutions),
        }

    def _require_own_weights(self, encoder: Encoder) -> None:
        if encoder.shared_only:
            name = encoder.names[encoder.shared_only[0]]
            raise SettingsError(
                f"{type(self).__name__} cannot give all tasks one weight for {name!r}"
            )


class IterativeEstimator(ConvergingEstimator):
    """One whose steps each read the rows, so that it pays to start from an earlier model."""

    warm_start: bool

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ConvergingEstimator._parameter_constraints,
        "warm_start": ["boolean"],
    }

    @property
    def n_passes_(self) -> int:
        """How often the fit went through the rows, the choice of penalties included."""
        return int(self.model_.details["passes"])
