"""Solve a factorised hierarchy for any right-hand sides, held as one array with a row for each
coefficient: grouping after grouping from the innermost out, and level after level."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from mtl_dask.engine.source import chained
from mtl_dask.kernels.products import add_products
from mtl_dask.solvers.mixed.factorization import Batches, Factorization
from mtl_dask.solvers.mixed.shared import SharedRegression


class BlockSolver:
    """Shared coefficients come and go in the order of the features, the intercept last."""

    def __init__(self, factorization: Factorization, shared: SharedRegression) -> None:
        self.factorization, self.shared = factorization, shared
        self.hierarchy = hierarchy = factorization.hierarchy
        self._size, self._first = len(hierarchy.random_columns), hierarchy.n_shared_only
        self._place, self._root = np.argsort(hierarchy.columns), shared.root
        self._loadings, self._covariances = [], []
        for level in factorization.levels:
            loadings, covariances = zip(*chained(level.map_runs(_factors)), strict=True)
            self._loadings.append(np.concatenate(loadings))
            self._covariances.append(np.concatenate(covariances))
        self._transposed = [each[..., self._first :].mT.copy() for each in self._loadings[:-1]]
        self._parents = [grouping.parent for grouping in hierarchy.groupings[:-1]]
        self._by_parent = [
            sp.csr_array((np.ones(len(parent)), (parent, np.arange(len(parent)))))
            for parent in self._parents
        ]
        self.bounds = np.cumsum([0, *(len(each) * self._size for each in self._loadings)])

    @property
    def prior_variances(self) -> np.ndarray:
        """One for each coefficient."""
        variances = []
        for prior, loadings in zip(self.factorization.priors, self._loadings, strict=True):
            spread = np.ones(len(loadings)) if prior.spread is None else prior.spread
            variances.append(np.outer(spread, prior.variances).ravel())
        return np.concatenate(variances)

    @property
    def local_variances(self) -> np.ndarray:
        """Each coefficient's posterior variance, given those above it."""
        return np.concatenate([np.einsum("tii->ti", each).ravel() for each in self._covariances])

    def row_variances(
        self, rows: np.ndarray, levels: Sequence[np.ndarray], with_shared: bool
    ) -> np.ndarray:
        """The posterior variance of each row's predictor, given its level in each grouping.

        The rows have the columns of the hierarchy's cells, and then a one.
        """
        variance = np.zeros(len(rows))
        for own, loadings, covariances in zip(
            levels, self._loadings, self._covariances, strict=True
        ):
            random = rows[:, None, self._first :]
            variance += (random @ covariances[own] @ random.mT)[:, 0, 0]
            rows = rows - (random @ loadings[own])[:, 0]
        return variance + np.square(rows @ self._root).sum(axis=1) if with_shared else variance

    def by_grouping(self, values: np.ndarray) -> list[np.ndarray]:
        """Views, each of (levels, slopes and intercept, columns)."""
        pieces = np.split(values, self.bounds[1:-1])
        return [piece.reshape(-1, self._size, values.shape[1]) for piece in pieces]

    def totals(self, values: np.ndarray) -> np.ndarray:
        """For each innermost level: its coefficients plus those of its parents."""
        *inner, total = self.by_grouping(values)
        for own, parent in zip(inner[::-1], self._parents[::-1], strict=True):
            total = own + total[parent]
        return total.reshape(-1, values.shape[1])

    def sums(self, innermost: np.ndarray) -> np.ndarray:
        """The transpose of `totals`."""
        sums = [innermost]
        for by_parent in self._by_parent:
            sums.append(_add_by_parent(by_parent, sums[-1]).reshape(-1, innermost.shape[1]))
        return np.concatenate(sums) if len(sums) > 1 else innermost

    def posterior_means(self) -> tuple[np.ndarray, np.ndarray]:
        """The solution for the targets."""
        coefficients = self.shared.coefficients
        found = self.factorization.deviations(coefficients)
        own = np.concatenate([each.reshape(-1, each.shape[2]) for each in found])
        return own, coefficients[self._place]

    def solve(
        self, sides: np.ndarray, shared_sides: np.ndarray | None, moves_shared: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """In the columns where `moves_shared` is 0, the shared coefficients are held at zero."""
        width, solution = sides.shape[1], np.zeros(sides.shape)
        top = np.zeros((len(self._root), width))
        if shared_sides is not None:
            top += shared_sides[self.hierarchy.columns]
        own, carried = self.by_grouping(solution), None
        for number, side in enumerate(self.by_grouping(sides)):
            side = side if carried is None else side - carried
            add_products(self._covariances[number], 0, side, 1.0, own[number])
            top -= self._loadings[number].reshape(-1, len(top)).T @ side.reshape(-1, width)
            if number < len(self._parents):
                passed = np.zeros(side.shape) if carried is None else carried
                add_products(self._transposed[number], 0, side, 1.0, passed)
                carried = _add_by_parent(self._by_parent[number], passed).reshape(
                    -1, *side.shape[1:]
                )
        top = self._root @ (self._root.T @ top) * moves_shared
        total = None
        for number in reversed(range(len(own))):
            loadings = self._loadings[number]
            own[number] -= (loadings.reshape(-1, len(top)) @ top).reshape(own[number].shape)
            if total is not None:
                above = total[self._parents[number]]
                add_products(loadings, self._first, above, -1.0, own[number])
            total = own[number] if total is None or not number else own[number] + above
        return solution, top[self._place]


def _factors(batches: Batches) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(e.loadings[..., : e.random.stop + 1], e.covariances()) for e, _ in batches]


def _add_by_parent(by_parent: sp.csr_array, values: np.ndarray) -> np.ndarray:
    return np.asarray(by_parent @ values.reshape(by_parent.shape[1], -1))
