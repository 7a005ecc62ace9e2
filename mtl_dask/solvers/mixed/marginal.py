"""The marginal likelihood at one ρ, in a form that makes any ν cheap.

With the shared slopes integrated out, it takes log det(I + νA) and bᵀ(I + νA)⁻¹b. Once A is
tridiagonal both cost one sweep, and getting there takes a third as long as diagonalising.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mtl_dask.kernels.compilation import frozen, kernel


class Marginal(NamedTuple):
    #: Each output's penalised squared error when the shared slopes are zero.
    totals: np.ndarray
    #: Of the rows' covariance when the shared slopes are zero, up to a constant.
    log_determinant: float
    #: Observations, less unpenalised coefficients.
    residual_dof: float
    #: By row of the tridiagonal A: the entry left of the diagonal, that on it, and b.
    bands: np.ndarray = np.empty((0, 3))
    #: Whether A is the rows' Gram matrix and b their errors, not the slopes' normal equations.
    dual: bool = False

    def with_shared(self, matrix: np.ndarray, sides: np.ndarray, dual: bool = False) -> "Marginal":
        """Given A, which is used up, and b for each output."""
        work = 64 * max(sides.shape)
        reflectors, diagonal, beside, scales, _ = lapack.dsytrd(matrix.T, 1, work, overwrite_a=1)
        bands = np.column_stack([np.append(0, beside)[: len(diagonal)], diagonal, sides])
        if len(diagonal) > 1:
            bands[1:, 2:] = lapack.dormqr("L", "T", reflectors[1:, :-1], scales, sides[1:], work)[0]
        return self._replace(bands=bands, dual=dual)

    def deviance(self, nu: float | np.ndarray) -> np.ndarray:
        """−2 log marginal likelihood, up to a constant, for each ν."""
        nus = frozen(np.atleast_1d(nu), np.float64)
        log_determinants, forms = np.zeros(len(nus)), np.zeros((len(nus), len(self.totals)))
        _sweep(frozen(self.bands), nus, log_determinants, forms)
        squares = forms if self.dual else self.totals - nus[:, None] * forms
        # A perfect fit leaves only rounding error, which may be negative.
        squares = np.maximum(squares, 1e-14 * np.abs(self.totals) + np.finfo(float).tiny)
        deviances = self.residual_dof * np.log(squares).sum(axis=1)
        deviances += len(self.totals) * (self.log_determinant + log_determinants)
        return deviances.reshape(np.shape(nu))


@kernel
def _sweep(
    bands: np.ndarray, nus: np.ndarray, log_determinants: np.ndarray, forms: np.ndarray
) -> None:
    """Factorise each I + νA as LDLᵀ, and solve with L on the way."""
    for number, nu in enumerate(nus):
        pivot, solved = 1.0, np.zeros(forms.shape[1])
        for row in bands:
            factor = nu * row[0] / pivot
            # A is positive semi-definite, so only rounding could take a pivot below one.
            pivot = max(1 + nu * (row[1] - factor * row[0]), 1.0)
            log_determinants[number] += np.log(pivot)
            for output in range(len(solved)):
                solved[output] = row[2 + output] - factor * solved[output]
                forms[number, output] += solved[output] ** 2 / pivot
