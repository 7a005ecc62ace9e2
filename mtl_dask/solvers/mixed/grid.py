"""The proximal model at many (ν, λ) at once.

The steps are those of `proximal`, but each task's scatter S = V diag(e) Vᵀ is diagonalised once.
Then (S + ρ)⁻¹ = V diag(1 / (e + ρ)) Vᵀ, and every further ρ costs matrix products alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core.threads import slices, thread_map
from mtl_dask.kernels.batched import solve_ridge
from mtl_dask.model import Coefficients
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Problem

#: With fewer values of ρ, factorising for each is quicker.
FEWEST_RHOS = 4
#: Rounding in the largest eigenvalue reaches the smallest, so the scales must be this close.
WIDEST_VARIANCE_RATIO = 1e4
#: Tasks are taken in batches whose arrays have about this many entries, and stay in cache.
BATCH_ENTRIES = 2**17


#: From task codes, -1 for a new task, to their coefficients.
OfTasks = Callable[[np.ndarray], Coefficients]


class Solutions(NamedTuple):
    #: Which candidates these are.
    candidates: np.ndarray
    #: Gives the outputs of each candidate, side by side.
    of_tasks: OfTasks


def solve_grid(problem: Problem, nus: np.ndarray, lams: np.ndarray) -> Iterator[Solutions]:
    """The solutions for the pairs (nus[i], lams[i]), in groups that share their work."""
    pairs = zip(nus, lams, strict=True)
    # Rounded, so that pairs with the same ratio share a ρ.
    every = [float(f"{problem.structure.rho(*pair, problem.n_tasks):.14g}") for pair in pairs]
    rhos, which = np.unique(every, return_inverse=True)
    many = problem.structure.pooling == "partial" and len(rhos) >= FEWEST_RHOS
    if many and isinstance(problem, IsotropicProblem) and _even(problem):
        yield Solutions(np.arange(len(nus)), _Diagonalised.of(problem).solve(rhos, which, nus))
        return
    for number, rho in enumerate(rhos):
        candidates = np.flatnonzero(which == number)
        models = problem.solve(rho, nus[candidates].tolist())
        joined = Coefficients(*(np.concatenate(a, axis=1) for a in zip(*models, strict=True)))
        yield Solutions(candidates, joined.of_tasks)


def _even(problem: IsotropicProblem) -> bool:
    squares = (
        problem.cells.squares().sum(axis=0)[: len(problem.variance)]
        / problem.variance[problem.hierarchy.order]
    )
    varying = squares[squares > 0]
    return bool(len(varying) and varying.max() <= WIDEST_VARIANCE_RATIO * varying.min())


@dataclass(frozen=True)
class _Diagonalised:
    """Columns are scaled to equal penalties and ordered: own features, the others, targets."""

    problem: IsotropicProblem
    order: np.ndarray
    scale: np.ndarray
    #: For each task: e, Vᵀ, Vᵀ S[own, rest], and the mean row with its own part rotated by Vᵀ.
    values: np.ndarray
    vectors: np.ndarray
    cross: np.ndarray
    mean: np.ndarray
    #: S[rest, rest], summed over the tasks.
    rest: np.ndarray

    @classmethod
    def of(cls, problem: IsotropicProblem) -> Self:
        cells, n = problem.cells, len(problem.variance)
        varying = np.delete(np.arange(n), list(problem.structure.shared_only))
        order, own = np.r_[varying, np.delete(np.arange(cells.width), varying)], len(varying)
        scale = np.append(problem.variance, np.ones(cells.width - n))[order] ** -0.5
        mean = cells.mean[:, order] * scale
        values, vectors = np.empty((len(cells), own)), np.empty((len(cells), own, own))
        cross = np.empty((len(cells), own, cells.width - own))

        def diagonalise(tasks: slice) -> np.ndarray:
            scatter = cells[tasks].matrices(order) * np.outer(scale, scale)
            found, basis = np.linalg.eigh(scatter[:, :own, :own])
            # Collinear columns leave eigenvalues of mere rounding, which a small ρ would magnify.
            real = found > own * np.finfo(float).eps * found[:, -1:]
            values[tasks], vectors[tasks] = found * real, basis.mT
            cross[tasks] = vectors[tasks] @ scatter[:, :own, own:] * real[:, :, None]
            mean[tasks, :own] = np.einsum("tij,tj->ti", vectors[tasks], mean[tasks, :own])
            return scatter[:, own:, own:].sum(axis=0)

        rest = sum(thread_map(diagonalise, slices(len(cells), BATCH_ENTRIES // cells.width**2)))
        return cls(problem, order, scale, values, vectors, cross, mean, np.asarray(rest))

    def solve(self, rhos: np.ndarray, which: np.ndarray, nus: np.ndarray) -> OfTasks:
        """Find the shared model of each candidate i, whose ρ is rhos[which[i]]."""
        n, free = len(self.problem.variance), self.problem.structure.free_intercept
        outputs = len(self.order) - n
        batches = slices(len(self.values), BATCH_ENTRIES // len(self.order) // max(n, len(rhos)))
        parts = thread_map(partial(self._absorb, rhos), batches)
        weights, means, scatters = (np.array(arrays) for arrays in zip(*parts, strict=True))
        mean = np.einsum("br,brj->rj", weights, means) / weights.sum(axis=0)[:, None] * free
        gaps = (means - mean) * np.sqrt(weights)[:, :, None]
        scatter = scatters.sum(axis=0) + np.einsum("bri,brj->rij", gaps, gaps)
        own = self.values.shape[1]
        scatter[:, own:, own:] += self.rest

        # Multiplied through by ν, every system has the same ridge.
        systems = scatter[which, :n] * nus[:, None, None]
        shared = solve_ridge(systems, np.ones(n), systems[..., n:])
        targets = np.broadcast_to(np.eye(outputs), (len(nus), outputs, outputs))
        residual = np.concatenate([-shared, targets], axis=1).mT.reshape(-1, len(self.order))
        intercept = np.einsum("kj,kj->k", residual, mean[which.repeat(outputs)])
        return partial(self._coefficients, rhos, which.repeat(outputs), residual, intercept)

    def _inverted(self, rhos: np.ndarray, tasks: slice | np.ndarray) -> tuple[np.ndarray, ...]:
        """By task and ρ: 1 / (e + ρ), the mean row times that, and 1 + ρ × the row's variance."""
        mean = self.mean[tasks, : self.values.shape[1]]
        inverse = 1 / (self.values[tasks][:, None] + rhos[:, None])
        pull = inverse * mean[:, None]
        doubt = 1 / self.problem.cells.weight[tasks][:, None] + (pull @ mean[:, :, None])[..., 0]
        return inverse, pull, 1 + rhos * doubt

    def _absorb(self, rhos: np.ndarray, tasks: slice) -> tuple[np.ndarray, ...]:
        """For each ρ, the weight, mean and scatter that some tasks leave to the shared model."""
        values, vectors, cross = self.values[tasks], self.vectors[tasks], self.cross[tasks]
        own, width = values.shape[1], len(self.order)
        inverse, pull, damping = self._inverted(rhos, tasks)
        weight = rhos / damping
        rows = [rhos[:, None] * pull @ vectors, self.mean[tasks, None, own:] - pull @ cross]
        observed = np.concatenate(rows, axis=2)
        mean = np.einsum("tr,trj->rj", weight, observed) / weight.sum(axis=0)[:, None]
        observed = ((observed - mean) * np.sqrt(weight)[:, :, None]).swapaxes(0, 1)
        scatter = observed.mT @ observed

        vectors, cross = vectors.reshape(-1, own), cross.reshape(-1, width - own)
        for rho, each, total in zip(rhos, inverse.swapaxes(0, 1), scatter, strict=True):
            root = vectors * np.sqrt(rho * values * each).reshape(-1, 1)
            solved = cross * each.reshape(-1, 1)
            mixed = rho * (vectors.T @ solved)
            total[:own, :own] += root.T @ root
            total[:own, own:] += mixed
            total[own:, :own] += mixed.T
            total[own:, own:] -= cross.T @ solved
        return weight.sum(axis=0), mean, scatter

    def _coefficients(
        self,
        rhos: np.ndarray,
        which: np.ndarray,
        residual: np.ndarray,
        intercept: np.ndarray,
        codes: np.ndarray,
    ) -> Coefficients:
        """A row times residual[k] is its error under the shared slopes of output k."""
        own, n, centre = (
            self.values.shape[1],
            len(self.problem.variance),
            self.problem.hierarchy.centre,
        )
        values, vectors, mean = self.values[codes], self.vectors[codes], self.mean[codes]
        inverse, pull, damping = self._inverted(rhos, codes)

        rotated = np.concatenate([vectors * values[:, :, None], self.cross[codes]], axis=2)
        slopes = residual @ rotated.mT
        slopes *= inverse[:, which]
        plain = np.hstack([np.einsum("ti,tij->tj", mean[:, :own], vectors), mean[:, own:]])
        error = plain @ residual.T - intercept - (slopes @ mean[:, :own, None])[..., 0]
        intercepts = error / damping[:, which]
        slopes += pull[:, which] * (rhos[which] * intercepts)[:, :, None]

        # One product rotates the deviations back and restores the features' order and units.
        restore = np.zeros((len(codes), own, n))
        restore[:, :, self.order[:own]] = vectors * self.scale[:own]
        restore[codes < 0], intercepts[codes < 0] = 0, 0
        slopes = slopes @ restore
        slopes -= (residual * self.scale)[:, np.argsort(self.order[:n])]
        intercepts += intercept + residual[:, n:] @ centre[n:] - slopes @ centre[:n]
        return Coefficients(slopes, intercepts)
