"""Feature maps, which replace the numeric columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import Matrix


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The χ² map, or (X − centre) @ matrix, of which the Gaussian map then takes cosines."""

    kind: Literal["chi2", "gaussian", "pca", "svd"]
    sample_steps: int = 2
    normalize: bool = False
    centre: np.ndarray | None = None
    matrix: np.ndarray | None = None
    phase: np.ndarray | None = None

    @property
    def keeps_zeros(self) -> bool:
        return self.kind == "chi2"

    def columns(self, names: Sequence[str]) -> list[tuple[str, str]]:
        """The name of each output, and of its input if it has just one."""
        if self.matrix is not None:
            return [(f"{self.kind}{number}", "") for number in range(self.matrix.shape[1])]
        terms = range(2 * self.sample_steps - 1)
        return [(f"{name} (chi2 {term})", name) for term in terms for name in names]

    def apply(self, block: Block, names: Sequence[str]) -> Matrix:
        X = block.X.astype(np.float64, copy=False)
        if not np.isfinite(X.sum()):
            block.require_finite(X, names)
        if self.matrix is None:
            return self._chi2(X, block, names)
        if sp.issparse(X):
            mapped = X @ self.matrix - self.centre @ self.matrix
        else:
            mapped = (X - self.centre) @ self.matrix
        if self.phase is not None:
            mapped += self.phase
            np.cos(mapped, out=mapped)
            mapped *= np.sqrt(2 / len(self.phase))
        return mapped

    def _chi2(self, X: Matrix, block: Block, names: Sequence[str]) -> Matrix:
        from sklearn.kernel_approximation import AdditiveChi2Sampler
        from sklearn.preprocessing import normalize

        if X.min() < 0:
            rows, columns = (X < 0).nonzero()
            problem = f"the χ² map is for counts, but column {names[columns[0]]!r} is negative"
            block.require(np.arange(len(block)) != rows[0], problem)
        if sp.issparse(X):
            # The sampler takes the logarithm of every stored entry.
            X = X.copy()
            X.eliminate_zeros()
        X = normalize(X, "l1") if self.normalize else X
        sampler = AdditiveChi2Sampler(sample_steps=self.sample_steps)
        mapped = sampler.set_output(transform="default").transform(X)
        return sp.csr_array(mapped) if sp.issparse(mapped) else mapped
