"""Groupings that are crossed with the task.

The task's hierarchy, with the shared coefficients, is eliminated exactly. Conjugate gradients solve
what that leaves, S v = b, for the coefficients v of the other chains. The preconditioner solves
each of those as if it were alone with the shared coefficients, so it knows their nesting and the
features that are constant within their levels.

A few ±1 probes ride along as further right-hand sides, and give the traces that variances need.
They estimate only what the crossing adds to each chain's own exact figures.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtl_dask.solvers.mixed.block_solver import BlockSolver
from mtl_dask.solvers.mixed.coded_rows import PANEL, CodedRows
from mtl_dask.solvers.mixed.evidence import Evidence, scaled_squares
from mtl_dask.solvers.mixed.hierarchy import Hierarchy
from mtl_dask.solvers.mixed.terms import SHARED

PROBES = 7
#: Up to this many crossed coefficients, each gets a probe, and the traces are exact.
EXACT_COEFFICIENTS = 63
MOST_ITERATIONS = 1000
PROBE_TOLERANCE = 3e-3
#: However the probes fall, a term keeps this share of its edf.
LEAST_EDF_SHARE = 0.02


class Estimate(NamedTuple):
    """Posterior means, in the model's coordinates."""

    #: (features and intercept, outputs), and by grouping (levels, slopes and intercept, outputs).
    shared: np.ndarray
    deviations: dict[str, np.ndarray]
    #: Each output's penalised squared error.
    squares: np.ndarray
    #: By grouping: what each level's posterior adds to the variance of a typical row's predictor,
    #: for the first output.
    variances: Mapping[str, np.ndarray] = {}

    def halfway_to(self, other: "Estimate") -> "Estimate":
        return Estimate(
            (self.shared + other.shared) / 2,
            {name: (own + other.deviations[name]) / 2 for name, own in self.deviations.items()},
            other.squares,
            {name: (own + other.variances[name]) / 2 for name, own in self.variances.items()},
        )


@dataclass
class WarmStart:
    """The last solution, and what the crossing added to the probes', each over its usual size.

    A variance may fall thirtyfold in a round, and iterations would not notice what it left behind.
    """

    means: np.ndarray | None = None
    probes: np.ndarray | None = None
    converged: bool = True


class Crossing:
    """What stays the same while the variances change. The task's hierarchy comes first."""

    def __init__(self, hierarchies: Sequence[Hierarchy], rows: CodedRows) -> None:
        self.rows = rows
        #: Zᵀ W [X, 1, y] for the innermost coefficients of all the other chains.
        self.products = np.concatenate([_products(each) for each in hierarchies[1:]])


class CrossedSystem:
    def __init__(
        self, crossing: Crossing, solvers: Sequence[BlockSolver], restricted: bool
    ) -> None:
        self._rows, self._restricted = crossing.rows, restricted
        self._main, *self._others = solvers
        n = self._main.hierarchy.n_features
        self._shared_products, self._target_products = np.split(crossing.products, [n + 1], axis=1)
        self._shared_products = np.ascontiguousarray(self._shared_products)
        self._bounds = np.cumsum([solver.bounds[-1] for solver in self._others])
        self._variances = np.concatenate([solver.prior_variances for solver in self._others])[
            :, None
        ]

    def solve(
        self, warm: WarmStart, tolerance: float, evidence: Mapping[str, Evidence] | None = None
    ) -> tuple[Estimate, dict[str, Evidence]]:
        """With each chain's own `evidence`, also that of the whole model."""
        own_y, shared_y = self._main.posterior_means()
        size, k = self._bounds[-1], own_y.shape[1]
        scale = np.sqrt(np.concatenate([s.local_variances for s in self._others]))[:, None]
        edf = np.maximum(1 - scale**2 / self._variances, 1e-14)
        signs = _probes(size, k) if evidence else np.empty((size, 0))
        count = signs.shape[1]
        probes, left = slice(k, k + count), slice(k + count, k + 2 * count)
        sides = np.zeros((size, _padded(k + count)))
        sides[:, probes] = signs / scale
        moves = np.ones(_padded(2 * (k + count)))
        moves[k : left.stop] = self._restricted
        solving = slice(sides.shape[1])

        # One product gives the first residual, b for the targets, and the probes' own images.
        alone = self._precondition(sides, moves[solving]) if count else sides
        block, targets = np.zeros((size, len(moves))), slice(left.stop, left.stop + k)
        block[:, :k] = 0.0 if warm.means is None else warm.means * edf
        block[:, probes] = alone[:, probes]
        if count and warm.probes is not None:
            block[:, probes] += warm.probes * scale * edf
        block[:, left] = signs * scale
        own, shared = self._eliminate(block, moves)
        own[:, targets], shared[:, targets] = own_y, shared_y
        product = self._times(block, own, shared)
        sides[:, :k] = self._sums(self._target_products) - product[:, targets]
        used = np.arange(sides.shape[1]) < k + count
        state = [np.ascontiguousarray(each[:, solving]) * used for each in (block, own, shared)]
        residual = (sides - product[:, solving]) * used

        tolerances = np.where(
            np.arange(len(used)) < k, tolerance, max(PROBE_TOLERANCE, 3 * tolerance)
        )
        if count == size:
            tolerances[:] = tolerance / 10
        norms = np.einsum("ij,ij,i->j", sides, sides, scale[:, 0] ** 2)
        warm.converged = self._iterate(state, residual, moves[solving], tolerances**2 * norms)
        solution, own_x, shared_x = state
        means = solution[:, :k]
        warm.means = means / edf
        squares = self._main.shared.squares - ((sides + residual)[:, :k] * means).sum(axis=0)
        estimate = Estimate(
            shared_y + shared_x[:, :k],
            self._by_grouping(own_y + own_x[:, :k], means),
            np.maximum(squares, 1e-14 * self._main.shared.squares),
        )
        if not evidence:
            return estimate, {}
        warm.probes = (solution[:, probes] - alone[:, probes]) / (scale * edf)
        extra = self._by_grouping(
            _mean_product(own_x[:, probes], own[:, left]) / self._main.prior_variances[:, None],
            _mean_product(solution[:, probes] - alone[:, probes], block[:, left]) / self._variances,
        )
        extra_shared = _mean_product(shared_x[:, probes], shared[:, left])[:, 0]
        return estimate, self._evidence(evidence, estimate, extra, extra_shared)

    def _iterate(
        self, state: list[np.ndarray], residual: np.ndarray, moves: np.ndarray, goal: np.ndarray
    ) -> bool:
        """Conjugate gradients, in place, for each column by itself."""
        direction = self._precondition(residual, moves)
        energy = np.einsum("ij,ij->j", residual, direction)
        for _ in range(MOST_ITERATIONS):
            if (energy <= goal).all():
                return True
            own, shared = self._eliminate(direction, moves)
            product = self._times(direction, own, shared)
            # Columns that are far past their goal stop, before rounding undoes them.
            step = _ratio(energy, np.einsum("ij,ij->j", direction, product)) * (
                energy > 1e-8 * goal
            )
            for values, change in zip(state, (direction, own, shared), strict=True):
                values += change * step
            residual -= product * step
            preconditioned = self._precondition(residual, moves)
            energy, earlier = np.einsum("ij,ij->j", residual, preconditioned), energy
            direction = preconditioned + direction * _ratio(energy, earlier)
        return False

    def _eliminate(self, values: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How the task's hierarchy and the shared coefficients answer crossed coefficients."""
        table, chains = self._table(None, values), len(self._others) + 1
        sums = self._rows.product(table, range(1, chains), range(1))
        shared = self._shared_products.T @ table[self._rows.offsets[1] :]
        return self._main.solve(self._main.sums(-sums), -shared, moves)

    def _times(self, values: np.ndarray, own: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """The crossed rows of the whole system, times all its coefficients."""
        chains = len(self._others) + 1
        sums = self._rows.product(self._table(own, values), range(chains), range(1, chains))
        return self._sums(sums + self._shared_products @ shared) + values / self._variances

    def _table(self, own: np.ndarray | None, values: np.ndarray) -> np.ndarray:
        offsets = self._rows.offsets
        table = np.zeros((offsets[-1], values.shape[1]))
        if own is not None:
            table[: offsets[1]] = self._main.totals(own)
        for number, (solver, piece) in enumerate(self._pieces(values), start=1):
            table[offsets[number] : offsets[number + 1]] = solver.totals(piece)
        return table

    def _sums(self, innermost: np.ndarray) -> np.ndarray:
        pieces = np.split(innermost, self._rows.offsets[2:-1] - self._rows.offsets[1])
        return np.concatenate([s.sums(p) for s, p in zip(self._others, pieces, strict=True)])

    def _precondition(self, residual: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [s.solve(piece, None, moves)[0] for s, piece in self._pieces(residual)]
        )

    def _pieces(self, values: np.ndarray) -> list[tuple[BlockSolver, np.ndarray]]:
        return list(zip(self._others, np.split(values, self._bounds[:-1]), strict=True))

    def _by_grouping(self, own: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
        return {
            grouping.name: array
            for solver, piece in [(self._main, own), *self._pieces(values)]
            for grouping, array in zip(
                solver.hierarchy.groupings, solver.by_grouping(piece), strict=True
            )
        }

    def _evidence(
        self,
        alone: Mapping[str, Evidence],
        estimate: Estimate,
        extra: Mapping[str, np.ndarray],
        extra_shared: np.ndarray,
    ) -> dict[str, Evidence]:
        """`extra` is the posterior variance that the crossing adds, as a share of the prior's."""
        evidence = {}
        for solver in (self._main, *self._others):
            for grouping, prior in zip(
                solver.hierarchy.groupings, solver.factorization.priors, strict=True
            ):
                squares, own = (
                    scaled_squares(estimate.deviations[grouping.name], prior),
                    alone[grouping.name],
                )
                evidence[grouping.name] = replace(
                    own,
                    squares=squares.sum(axis=0),
                    edf=_less(own.edf, extra[grouping.name].sum(axis=(0, 2))),
                )
        own, ridges = alone[SHARED], self._main.shared.ridges
        squares = estimate.shared[own.columns] ** 2 * ridges[:, None]
        edf = _less(own.edf, extra_shared[own.columns] * ridges)
        return evidence | {SHARED: replace(own, squares=squares, edf=edf)}


def _products(hierarchy: Hierarchy) -> np.ndarray:
    (cells,), n = hierarchy.cells.gathered(), hierarchy.n_features
    mean = np.insert(cells.mean, n, 1.0, axis=1)
    products = (
        cells.weight[:, None, None] * mean[:, hierarchy.n_shared_only : n + 1, None] * mean[:, None]
    )
    products[:, :-1] += np.insert(
        cells.scatter.take(cells.positions[hierarchy.random], axis=1), n, 0, axis=2
    )
    place = np.r_[np.argsort(hierarchy.columns), n + 1 : mean.shape[1]]
    return products.reshape(-1, mean.shape[1]).take(place, axis=1)


def _probes(size: int, outputs: int) -> np.ndarray:
    """Levels are sorted by label, so the probes follow the labels and not the order of the rows."""
    if size <= EXACT_COEFFICIENTS:
        return np.sqrt(size) * np.eye(size)
    count = _padded(outputs + PROBES) - outputs
    return 2.0 * np.random.default_rng(0).integers(0, 2, (size, count)) - 1


def _padded(columns: int) -> int:
    return -(-columns // PANEL) * PANEL


def _mean_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)[:, None] / first.shape[1]


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)


def _less(edf: np.ndarray, extra: np.ndarray) -> np.ndarray:
    return np.maximum(edf - extra, LEAST_EDF_SHARE * edf)
