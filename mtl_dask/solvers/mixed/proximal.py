"""The multi-task proximal SVM and SVR in closed form, from each task's moments.

    minimise  ½‖w₀‖²/ν + ½ Σₜ Σᵢ cᵢ (yᵢ − zᵢ·θₜ)² + (ρ/2) Σₜ ‖θₜ − θ₀‖²,    ρ = λ/(Tν)

Minimising over a task's own deviation θₜ − θ₀ leaves a quadratic in θ₀ that again has the form
of one cell of moments. Those cells add up to a single ridge regression for θ₀, from which the
deviations follow. Means never enter a matrix that is factorised, so offsets cost no accuracy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self, TypeVar

import numpy as np

from mtl_dask.core.threads import slices, thread_map
from mtl_dask.kernels.batched import Solved, solve_packed, solve_ridge
from mtl_dask.model import Coefficients
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.cells import pack, packed_positions
from mtl_dask.solvers.mixed.marginal import Marginal
from mtl_dask.solvers.mixed.problem import Scaling, Structure

Result = TypeVar("Result")

#: Tasks are solved in batches of about this many matrix entries, which stay in cache.
BATCH_ENTRIES = 2**18


class Absorbed(NamedTuple):
    """What is left of some tasks once their deviations are minimised away."""

    cell: Cells
    log_determinant: float

    @classmethod
    def merge(cls, parts: Sequence["Absorbed"]) -> "Absorbed":
        cell = Cells.merge([part.cell for part in parts])
        return cls(cell, sum(part.log_determinant for part in parts))


@dataclass(frozen=True)
class TaskBatch:
    """Some tasks, their columns ordered: features with a per-task part, the others, targets."""

    weight: np.ndarray
    mean: np.ndarray
    #: Packed, with each pair of the ordered columns at `positions`.
    scatter: np.ndarray
    positions: np.ndarray
    #: The penalty on each per-task slope, and on the per-task intercept.
    ridge: np.ndarray
    intercept_ridge: float

    def absorb(self) -> Absorbed:
        own, cross = len(self.ridge), self._cross()
        slopes, pull, doubt, solved = self._solve(cross, with_kept=True)
        # Each task's mean row becomes a row that observes θ₀ with this weight.
        weight = self.intercept_ridge / (1 + self.intercept_ridge * doubt)
        rest = self.mean[:, own:] - np.einsum("ti,tij->tj", self.mean[:, :own], slopes)
        rows = np.hstack([self.ridge * pull, rest])
        # Free intercepts leave these rows no weight, but a cell without weight would be dropped.
        total = weight.sum() or 1.0
        mean = weight @ rows / total
        rows = (rows - mean) * np.sqrt(weight)[:, None]

        scatter = rows.T @ rows
        scatter[:own, :own] += self.ridge[:, None] * solved.kept
        scatter[own:, :own] += self.ridge * slopes.sum(axis=0).T
        scatter[own:, own:] += self.scatter.take(self.positions[own:, own:], axis=1).sum(axis=0)
        scatter[own:, own:] -= np.tensordot(cross, slopes, ((0, 1), (0, 1)))

        log_determinant = (solved.log_determinants - np.log(self.ridge).sum()).sum()
        if self.intercept_ridge:
            log_determinant += np.log(self.weight / weight).sum()
        return Absorbed(Cells(np.array([total]), mean[None], pack(scatter)[None]), log_determinant)

    def solutions(self, residual: np.ndarray, shared_intercept: np.ndarray) -> Coefficients:
        """The per-task slopes, and the intercepts' deviations.

        A row times `residual` is its error under the shared slopes.
        """
        own = len(self.ridge)
        sides = self._cross() @ residual[own:] - self.ridge[:, None] * residual[:own]
        slopes, pull, doubt, _ = self._solve(sides)
        error = self.mean[:, own:] @ residual[own:] - shared_intercept
        error -= np.einsum("ti,tik->tk", self.mean[:, :own], slopes)
        intercepts = error / (1 + self.intercept_ridge * doubt)[:, None]
        slopes += self.intercept_ridge * pull[:, :, None] * intercepts[:, None, :]
        return Coefficients(slopes.transpose(0, 2, 1), intercepts)

    def _cross(self) -> np.ndarray:
        """The scatter of the per-task features with the other columns."""
        return self.scatter.take(self.positions[: len(self.ridge), len(self.ridge) :], axis=1)

    def _solve(
        self, sides: np.ndarray, with_kept: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Solved]:
        """Within-task ridge of `sides`, the same of the mean row, and that row's variance."""
        own = len(self.ridge)
        mean = self.mean[:, :own]
        sides = np.concatenate([sides, mean[:, :, None]], axis=2)
        solved = solve_packed(
            self.scatter, self.positions[:own, :own], self.ridge, sides, with_kept
        )
        pull = solved.solutions[..., -1]
        doubt = 1 / self.weight + np.einsum("ti,ti->t", mean, pull)
        return solved.solutions[..., :-1], pull, doubt, solved


@dataclass(frozen=True)
class MomentProblem:
    """The objective over one cell of moments per task."""

    cells: Cells
    #: Added to the cells' means, it gives the coordinates in which intercepts are penalised.
    shift: np.ndarray
    #: What those coordinates leave out of each column.
    centre: np.ndarray
    #: The factor on each slope's penalty: the feature's variance, when standardising.
    variance: np.ndarray
    structure: Structure
    observations: float
    unit: float

    @classmethod
    def of(cls, moments: Moments, scaling: Scaling, structure: Structure) -> Self:
        """From moments with targets, with the features' scaling as found before any balancing."""
        moments, n = moments.collapsed(), moments.n_features
        shift = moments.origin.copy()
        if structure.standardize:
            shift[:n] = -scaling.mean
        if structure.free_intercept:
            shift[n:] = -moments.cells.overall_mean()[n:]
        variance = scaling.variance if structure.standardize else np.ones(n)
        row_weight = moments.cells.weight.sum() / moments.observations
        unit = row_weight * np.exp(np.mean(np.log(scaling.variance / variance)))
        centre = moments.origin - shift
        return cls(moments.cells, shift, centre, variance, structure, moments.observations, unit)

    @property
    def n_tasks(self) -> int:
        return len(self.cells)

    def sample(self) -> Self:
        """Evenly spaced tasks, few enough that a solve is quick."""
        step = self.n_tasks // max(16, BATCH_ENTRIES // self.cells.width**2)
        if step < 2 or self.structure.pooling == "full":
            return self
        cells = self.cells[np.arange(0, self.n_tasks, step)]
        share = cells.weight.sum() / self.cells.weight.sum()
        return replace(self, cells=cells, observations=self.observations * share)

    def marginal(self, rho: float) -> Marginal:
        if self.structure.pooling == "full":
            return self.pooled().marginal(rho)
        absorbed, n = self.absorb(rho), len(self.variance)
        scatter, log_determinant = self._shared_scatter(absorbed.cell), absorbed.log_determinant
        totals = np.diag(scatter)[n:]
        if self.structure.pooling == "none":
            free = self.n_tasks * self.structure.free_intercept
            return Marginal(totals, log_determinant, self.observations - free)
        if self.structure.free_intercept:
            log_determinant += np.log(absorbed.cell.weight[0])
        scale = 1 / np.sqrt(self.variance[self.order[:n]])
        scaled = scale[:, None] * scatter[:n]
        unshared = Marginal(
            totals, log_determinant, self.observations - self.structure.free_intercept
        )
        return unshared.with_shared(scaled[:, :n] * scale, scaled[:, n:])

    def solve(self, rho: float, nus: Sequence[float]) -> list[Coefficients]:
        """The solution for each ν. They share the per-task factorisations."""
        n, outputs = len(self.variance), self.cells.width - len(self.variance)
        if self.structure.pooling == "full":
            pooled = self.pooled()._separate(rho)
            return [Coefficients(*(a.repeat(self.n_tasks + 1, axis=0) for a in pooled))] * len(nus)
        if self.structure.pooling == "none":
            both = zip(self._separate(rho), self.pooled()._separate(rho), strict=True)
            return [Coefficients(*map(np.concatenate, both))] * len(nus)

        cell = self.absorb(rho).cell
        scatter, variance = self._shared_scatter(cell)[None, :n], self.variance[self.order[:n]]
        shared = np.hstack(
            [solve_ridge(scatter, variance / nu, scatter[..., n:])[0][0] for nu in nus]
        )
        residual = np.vstack([-shared, np.tile(np.eye(outputs), len(nus))])
        slopes, intercepts = self._coefficients(
            rho, residual, cell.mean[0] @ residual * self.structure.free_intercept
        )
        pieces = slices(outputs * len(nus), outputs)
        return [Coefficients(slopes[:, piece], intercepts[:, piece]) for piece in pieces]

    def absorb(self, rho: float) -> Absorbed:
        return Absorbed.merge(self.map_batches(rho, TaskBatch.absorb))

    def map_batches(self, rho: float, work: Callable[[TaskBatch], Result]) -> list[Result]:
        order = self.order
        positions = packed_positions(len(order))[np.ix_(order, order)]
        ridge = rho * self.variance[self.own]
        separate = self.structure.pooling == "none"
        intercept_ridge = 0.0 if separate and self.structure.free_intercept else rho

        def run(tasks: slice) -> Result:
            cells = self.cells[tasks]
            mean = (cells.mean + self.shift).take(order, axis=1)
            return work(
                TaskBatch(cells.weight, mean, cells.scatter, positions, ridge, intercept_ridge)
            )

        return thread_map(run, slices(self.n_tasks, 2 * BATCH_ENTRIES // positions.size))

    @property
    def own(self) -> np.ndarray:
        """The features with a per-task part."""
        shared = self.structure.shared_only if self.structure.pooling == "partial" else ()
        return np.delete(np.arange(len(self.variance)), list(shared))

    @property
    def order(self) -> np.ndarray:
        """The columns: those features, the others, targets."""
        return np.concatenate([self.own, np.delete(np.arange(self.cells.width), self.own)])

    def pooled(self) -> Self:
        structure = replace(self.structure, pooling="none")
        return replace(self, cells=self.cells.pooled(), structure=structure)

    def _separate(self, rho: float) -> Coefficients:
        residual = np.eye(self.cells.width)[:, len(self.variance) :]
        return self._coefficients(rho, residual, 0 * residual[0]).of_tasks(slice(-1))

    def _shared_scatter(self, cell: Cells) -> np.ndarray:
        """The normal equations of θ₀, about the mean unless its intercept is held at zero."""
        scatter = cell.matrices()[0]
        if self.structure.free_intercept:
            return scatter
        return scatter + cell.weight[0] * np.outer(cell.mean[0], cell.mean[0])

    def _coefficients(
        self, rho: float, residual: np.ndarray, intercept: np.ndarray
    ) -> Coefficients:
        """Shared parts plus deviations, in the features' own order and units."""
        n = len(self.variance)
        solutions = partial(TaskBatch.solutions, residual=residual, shared_intercept=intercept)
        batches = self.map_batches(rho, solutions)
        slopes, own = np.empty((self.n_tasks + 1, residual.shape[1], n)), len(self.own)
        slopes[-1], slopes[:, :, own:] = -residual[:n].T, -residual[own:n].T
        np.concatenate([batch.slopes for batch in batches], out=slopes[:-1, :, :own])
        if own < n:
            slopes = slopes.take(np.argsort(self.order[:n]), axis=2)
        intercepts = np.vstack([*(batch.intercepts for batch in batches), 0 * intercept])
        intercepts += (
            intercept
            + self.centre[n:] @ residual[n:]
            - np.einsum("tkj,j->tk", slopes, self.centre[:n])
        )
        return Coefficients(slopes, intercepts)
