"""The coefficients that all rows share: one ridge regression on what the groupings leave."""

from functools import cached_property

import numpy as np
from scipy.linalg import cholesky, lapack, solve_triangular

from mtl_dask.solvers.mixed.elimination import PINNING
from mtl_dask.solvers.mixed.terms import ABSENT


class SharedRegression:
    """Its matrices have a row for each feature, then one for the intercept."""

    def __init__(
        self,
        weight: float,
        mean: np.ndarray,
        scatter: np.ndarray,
        variances: np.ndarray,
        free_intercept: bool,
        pinned: np.ndarray | None = None,
    ) -> None:
        """From one cell of features and targets, and the slopes' prior variances."""
        n, self.variances, self._free = len(variances), variances, free_intercept
        if not free_intercept:
            scatter, mean = scatter + weight * np.outer(mean, mean), 0 * mean
        self._weight, self._mean = weight, mean[:n]
        self.used = used = np.flatnonzero(variances > ABSENT)
        self.system = scatter[np.ix_(used, used)]
        diagonal, self.totals = np.abs(self.system.diagonal()), scatter.diagonal()[n:]
        # Collinear columns under a tiny penalty leave rounding error, which may be negative.
        self.ridges = np.maximum(1 / variances[used], diagonal * 8 * n * np.finfo(float).eps)
        held = 0.0 if pinned is None else pinned[used] * PINNING * (diagonal + self.ridges)
        self._factor = _factor(self.system, self.ridges + held)
        whitened = self._whiten(scatter[used, n:])
        slopes = np.zeros((n, len(self.totals)))
        slopes[used] = self._whiten(whitened, transposed=True)
        self.coefficients = np.vstack([slopes, mean[n:] - self._mean @ slopes])
        #: Each output's penalised squared error. A perfect fit leaves only rounding error.
        self.squares = np.maximum(
            self.totals - (whitened**2).sum(axis=0), 1e-14 * np.abs(self.totals) + 1e-200
        )
        self.log_determinant = np.log(self._factor.diagonal() ** 2 / self.ridges).sum()
        self.log_determinant += np.log(weight) if free_intercept else 0.0

    @cached_property
    def root(self) -> np.ndarray:
        """Times its transpose, the coefficients' covariance over σ²."""
        root = np.zeros((len(self.variances) + 1, len(self.used) + self._free))
        if len(self.used):
            root[self.used, : len(self.used)] = lapack.dtrtri(self._factor, lower=True)[0].T
        if self._free:
            root[-1] = -self._mean @ root[:-1]
            root[-1, -1] = self._weight**-0.5
        return root

    def _whiten(self, sides: np.ndarray, transposed: bool = False) -> np.ndarray:
        return solve_triangular(self._factor, sides, int(transposed), True, check_finite=False)


def _factor(system: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    """Eliminating a grouping that explains a column leaves it less than its rounding error."""
    for floor in (0.0, 1e-13, 1e-10, 1e-7, 1e-4, 0.1, len(system)):
        matrix = system.copy()
        matrix.flat[:: len(matrix) + 1] += ridges + floor * np.abs(system).max(initial=0)
        try:
            return cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError as error:
            failure = error
    raise failure
