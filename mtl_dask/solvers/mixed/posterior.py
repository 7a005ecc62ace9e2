"""The posterior covariance of every task's coefficients, given the deviations' covariance.

A task's coefficients are uncertain in two independent ways: given θ₀, and through θ₀, which
moves them linearly.
"""

from dataclasses import replace

import numpy as np

from mtl_dask.core.threads import serial_blas, thread_map
from mtl_dask.model import Uncertainty
from mtl_dask.moments import Cells
from mtl_dask.moments.cells import pack
from mtl_dask.solvers.mixed.mixed import FLAT, Conditioned, MixedProblem, Shared

_PER_TASK = ("noise", "centres", "covariances", "variances", "deviation_variances")


def posterior(problem: MixedProblem, factor: np.ndarray, pooling: str) -> Uncertainty:
    with serial_blas():
        if pooling == "partial":
            return _with_new_task(problem, factor)
        pooled = _of_tasks(replace(problem, cells=problem.cells.pooled()), factor)[0]
        if pooling == "full":
            return replace(pooled, deviation_variances=np.zeros_like(pooled.variances))
        both = _joined(_of_tasks(problem, factor)[0], pooled)
        return replace(both, deviation_variances=np.full_like(both.variances, np.nan))


def _with_new_task(problem: MixedProblem, factor: np.ndarray) -> Uncertainty:
    known, shared = _of_tasks(problem, factor)
    no_rows = Cells.zeros(1, problem.cells.width)
    no_rows.mean[0] = np.average(problem.cells.mean, 0, problem.cells.weight)
    new = _of_cells(problem, factor, shared, known.noise[0], no_rows)
    shared_variances = (_shared_root(problem, shared) ** 2).sum(axis=1)
    return _joined(known, replace(new, variances=shared_variances[None]))


def _of_tasks(problem: MixedProblem, factor: np.ndarray) -> tuple[Uncertainty, Shared]:
    batches = [problem.cells[batch] for batch in problem.batches()]
    normals = thread_map(lambda cells: _conditioned(problem, factor, cells).normal, batches)
    shared = problem.shared(np.sum(normals, axis=0))
    free_intercepts = len(problem.cells) * (factor[-1, -1] == FLAT)
    noise = shared.squares / max(problem.freedom - free_intercepts, 1)
    pieces = thread_map(lambda cells: _of_cells(problem, factor, shared, noise, cells), batches)
    return _joined(*pieces), shared


def _conditioned(problem: MixedProblem, factor: np.ndarray, cells: Cells) -> Conditioned:
    return Conditioned(problem.tasks(cells), problem.own, factor)


def _shared_root(problem: MixedProblem, shared: Shared) -> np.ndarray:
    """A root of the covariance of θ₀ in the features' own units."""
    n = problem.n_features
    return np.vstack([shared.root[:n], shared.root[n] - problem.centre[:n] @ shared.root[:n]])


def _of_cells(
    problem: MixedProblem, factor: np.ndarray, shared: Shared, noise: np.ndarray, cells: Cells
) -> Uncertainty:
    part, n, own = _conditioned(problem, factor, cells), problem.n_features, problem.own
    lean, gain, keep, spread = problem.lean(factor), part.gain, part.keep, part.intercept_variance

    # Given θ₀: the slopes with the fitted value at the task's mean, and then the intercept.
    sides = np.vstack([part.root, lean])
    within = sides @ part.solve(np.broadcast_to(sides.T, (len(cells), *sides.T.shape)))[0]
    pull, intercept_pull = part.pull @ part.root.T, part.pull @ lean
    covariances = np.zeros((len(cells), n + 1, n + 1))
    slopes = within[:, :-1, :-1] - gain[:, None, None] * pull[:, :, None] * pull[:, None, :]
    covariances[:, own[:, None], own] = slopes
    covariances[:, n, own] = keep[:, None] * pull
    covariances[:, n, n] = keep * (part.doubt + spread)
    given = np.einsum("tii->ti", covariances).copy()
    given[:, n] = within[:, -1, -1] + spread * (keep + gain * part.doubt)
    given[:, n] -= gain * intercept_pull * (intercept_pull + 2 * spread)

    # Through θ₀: raising it lowers the rows' errors, and the deviations with them.
    moved = np.zeros((len(cells), n + 1, shared.root.shape[1]))
    moved[:, own], moved[:, n] = part.deviations(-shared.root, lean)
    deviation_variances = given + np.einsum("tik,tik->ti", moved, moved)
    moved += _shared_root(problem, shared)
    variances = given + np.einsum("tik,tik->ti", moved, moved)
    moved[:, n] = keep[:, None] * (part.rows @ shared.root)
    covariances += moved @ moved.swapaxes(1, 2)
    return Uncertainty(
        np.tile(noise, (len(cells), 1)),
        problem.row_weight,
        (cells.mean + problem.shift + problem.centre)[:, :n],
        pack(covariances),
        variances,
        deviation_variances,
    )


def _joined(*pieces: Uncertainty) -> Uncertainty:
    arrays = {name: np.concatenate([vars(piece)[name] for piece in pieces]) for name in _PER_TASK}
    return Uncertainty(row_weight=pieces[0].row_weight, **arrays)
