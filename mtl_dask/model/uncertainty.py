"""How far a model's coefficients and predictions may be from the truth."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mtl_dask.core.matrices import dense
from mtl_dask.core.threads import slices
from mtl_dask.kernels.compilation import frozen, frozen_floats, summing_kernel
from mtl_dask.moments.cells import packed_size


@dataclass(frozen=True)
class Uncertainty:
    """Posterior variances in the features' own units, as multiples of the noise variance.

    Arrays have a row per task and a last one for a new task, or one row that serves all.
    """

    #: (rows, outputs): the noise variance of a row of weight one.
    noise: np.ndarray
    #: The weight of a typical row.
    row_weight: float
    #: (rows, features): each task's mean row. Measuring from there, offsets cost no accuracy.
    centres: np.ndarray
    #: Packed covariances of the slopes and, last, the fitted value at the centre.
    covariances: np.ndarray
    #: (rows, features + 1): of the slopes and the intercept. The last row is the shared model's.
    variances: np.ndarray
    #: The same of each task's deviation from the shared model; NaN where nothing is shared.
    deviation_variances: np.ndarray

    @staticmethod
    def projected_bytes(tasks: int, features: int) -> int:
        return 8 * (tasks + 1) * (packed_size(features + 1) + 3 * features + 3)

    def of_rows(self, rows: slice | np.ndarray) -> Self:
        arrays = {name: value[rows] for name, value in vars(self).items() if np.ndim(value)}
        return replace(self, **arrays)

    def standard_errors(self, codes: np.ndarray, *, of_deviations: bool = False) -> np.ndarray:
        """(codes, outputs, features + 1), the intercept last."""
        rows = codes % len(self.noise)
        variances = (self.deviation_variances if of_deviations else self.variances)[rows]
        return np.sqrt(self.noise[rows, :, None] * np.maximum(variances, 0)[:, None])

    def predictor_variance(self, X: Any, codes: np.ndarray) -> np.ndarray:
        """(rows, outputs): that of each row's task's linear function, at the row."""
        rows, variance = codes % len(self.noise), np.empty(len(codes))
        arrays = frozen(self.centres), frozen(self.covariances)
        for piece in slices(len(rows), 2**20 // (X.shape[1] + 1)):
            values = frozen_floats(dense(X[piece]))
            _quadratic_forms(values, frozen(rows[piece], np.intp), *arrays, variance[piece])
        return self.noise[rows] * np.maximum(variance, 0)[:, None]


@summing_kernel
def _quadratic_forms(
    X: np.ndarray, rows: np.ndarray, centres: np.ndarray, covariances: np.ndarray, out: np.ndarray
) -> None:
    z = np.ones(X.shape[1] + 1)
    for row in range(len(X)):
        for j in range(X.shape[1]):
            z[j] = X[row, j] - centres[rows[row], j]
        total, start, packed = 0.0, np.uint64(0), covariances[rows[row]]
        for i in range(len(z)):
            below = 0.0
            for j in range(np.uint64(i)):
                below += packed[start + j] * z[j]
            total += z[i] * (2 * below + packed[start + np.uint64(i)] * z[i])
            start += np.uint64(i + 1)
        out[row] = total
