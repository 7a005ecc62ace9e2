"""The posterior covariance of every task's coefficients, given the variances.

A task's coefficients are uncertain in two independent ways: given the coefficients above it, and
through those, which move them linearly.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mtl_dask.core.threads import serial_blas
from mtl_dask.model import Uncertainty
from mtl_dask.moments.cells import pack
from mtl_dask.solvers.mixed.factorization import Deviations, Factorization
from mtl_dask.solvers.mixed.hierarchy import Hierarchy
from mtl_dask.solvers.mixed.shared import SharedRegression

_PER_TASK = ("noise", "centres", "covariances", "variances", "deviation_variances")


@dataclass(frozen=True)
class _Coordinates:
    """From the columns of a hierarchy's cells to the first features, in their own units."""

    #: The position in the cells of each of those features, and then of the intercept.
    place: np.ndarray
    #: What the cells leave out of each feature.
    centre: np.ndarray

    @classmethod
    def of(cls, hierarchy: Hierarchy, features: int) -> "_Coordinates":
        place = np.argsort(hierarchy.columns)
        return cls(np.append(place[:features], place[-1]), hierarchy.centre[hierarchy.order])

    def at_zero(self, root: np.ndarray) -> np.ndarray:
        """The rows of a root, with the intercept taken at the features' own zero."""
        chosen = root[..., self.place, :]
        chosen[..., -1, :] -= self.centre[self.place[:-1]] @ chosen[..., :-1, :]
        return chosen


def posterior(
    factorization: Factorization,
    shared: SharedRegression,
    root: np.ndarray,
    task: str,
    features: int,
    noise: np.ndarray,
    tasks: np.ndarray | None = None,
) -> Uncertainty:
    """Of the first `features`, for the sorted tasks and then a new one. `noise` is a typical σ².

    `root` is that of the shared coefficients' covariance. `tasks` are the codes of those wanted.
    """
    hierarchy = factorization.hierarchy
    number = [grouping.name for grouping in hierarchy.groupings].index(task)
    coordinates = _Coordinates.of(hierarchy, features)
    visit = partial(_of_levels, coordinates, noise, hierarchy.row_weight)
    order = np.argsort(hierarchy.groupings[number].labels)[slice(None) if tasks is None else tasks]
    if tasks is not None and number == 0:
        factorization, order = (
            factorization.of_innermost(np.sort(order)),
            np.argsort(np.argsort(order)),
        )
    with serial_blas():
        known = joined(*factorization.descend(visit, shared.coefficients, root)[number])
    known = known.of_rows(order)
    return joined(known, _of_new_task(factorization, number, root, coordinates, noise))


def joined(*pieces: Uncertainty) -> Uncertainty:
    arrays = {name: np.concatenate([vars(piece)[name] for piece in pieces]) for name in _PER_TASK}
    return Uncertainty(row_weight=pieces[0].row_weight, **arrays)


def _of_levels(
    coordinates: _Coordinates, noise: np.ndarray, row_weight: float, found: Deviations
) -> Uncertainty:
    level, outputs = found.elimination, len(noise)
    random, count, n = level.random, len(level.cells), level.random.stop
    own, rotation = slice(random.start, n + 1), level.prior.rotation
    directions, given = found.directions[: n + 1, outputs:], level.covariances()
    # The share of an error in its mean row that a level leaves unexplained.
    shrinkage = level.effective_weight / level.cells.weight
    with_mean = (shrinkage / level.precision)[:, None] * level.mean_solution
    of_mean = shrinkage / level.precision * (level.slope_variance + level.intercept_variance)

    # Through the coefficients above: raising them lowers the errors, and the level's own with them.
    deviations, moved = np.zeros((2, count, n + 1, directions.shape[1]))
    deviations[:, own] = found.own[..., outputs:]
    moved[:] = -directions
    moved[:, own] += found.total[..., outputs:] - deviations[:, own]
    mean_row = np.column_stack([level.mean[:, :n], np.ones(count)])
    moved_mean = shrinkage[:, None] * np.einsum("tj,tjk->tk", mean_row, moved)
    moved += deviations
    mean = level.cells.mean[:, :n].copy()
    if rotation is not None:
        moved[:, own], deviations[:, own] = rotation @ moved[:, own], rotation @ deviations[:, own]
        given, with_mean = rotation @ given @ rotation.T, with_mean @ rotation[:-1, :-1].T
        mean[:, random] = (mean[:, random] - rotation[-1, :-1]) @ np.linalg.inv(rotation[:-1, :-1])

    # Row i says how the level's own coefficients make up the model's coefficient i.
    made_of = coordinates.at_zero(np.eye(n + 1)[:, own])
    local = np.einsum("ij,tjk->tik", made_of, given, optimize=True)
    local_variances = np.einsum("tik,ik->ti", local, made_of)
    deviations, at_zero = coordinates.at_zero(deviations), coordinates.at_zero(moved)
    variances = local_variances + np.einsum("tik,tik->ti", at_zero, at_zero)

    at_zero[:, -1] = moved_mean
    covariances = at_zero @ at_zero.mT
    covariances[:, :-1, :-1] += local[:, :-1] @ made_of[:-1].T
    covariances[:, -1, :-1] += with_mean @ made_of[:-1, :-1].T
    covariances[:, -1, -1] += of_mean
    # Each level's figures are in units of its own noise.
    scale = level.precision[:, None]
    return Uncertainty(
        noise / scale,
        row_weight,
        (mean + coordinates.centre)[:, coordinates.place[:-1]],
        pack(covariances) * scale,
        variances * scale,
        (local_variances + np.einsum("tik,tik->ti", deviations, deviations)) * scale,
    )


def _of_new_task(
    factorization: Factorization,
    number: int,
    root: np.ndarray,
    coordinates: _Coordinates,
    noise: np.ndarray,
) -> Uncertainty:
    hierarchy = factorization.hierarchy
    n, first = hierarchy.n_features, hierarchy.n_shared_only
    priors = []
    for prior in factorization.priors[number:]:
        factor = np.diag(np.sqrt(prior.variances))
        priors.append(factor if prior.rotation is None else prior.rotation @ factor)
    deviations = np.pad(np.hstack(priors), ((first, 0), (0, 0)))
    both, mean = np.hstack([root, deviations]), hierarchy.total.mean[0, :n]
    at_mean = both[coordinates.place]
    at_mean[-1] += mean @ both[:-1]
    return Uncertainty(
        noise[None],
        hierarchy.row_weight,
        (mean + coordinates.centre)[None, coordinates.place[:-1]],
        pack(at_mean @ at_mean.T)[None],
        np.square(coordinates.at_zero(root)).sum(axis=1)[None],
        np.square(coordinates.at_zero(deviations)).sum(axis=1)[None],
    )
