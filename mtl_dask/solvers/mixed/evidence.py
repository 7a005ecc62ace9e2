"""What the rows say of each coefficient's prior variance, under the present ones.

For a coefficient u with prior variance σ²τ, twice the log likelihood's slope in log τ is
u²/σ²τ − edf. Its effective degrees of freedom, edf, are the share of τ that the data removes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mtl_dask.solvers.mixed.elimination import Prior
from mtl_dask.solvers.mixed.factorization import Deviations, Factorization
from mtl_dask.solvers.mixed.shared import SharedRegression
from mtl_dask.solvers.mixed.terms import FILTERED, SHARED
from mtl_dask.solvers.mixed.walks import Walks, WalkSums


@dataclass(frozen=True)
class Evidence:
    """That of one grouping, or of the shared coefficients."""

    #: The feature of each row below. The one after the last is the intercept.
    columns: np.ndarray
    #: Summed over the levels: u²/τ for each output, and edf.
    squares: np.ndarray
    edf: np.ndarray
    #: The same given the coefficients above, and twice the Fisher information for log τ.
    local_edf: np.ndarray
    information: np.ndarray
    #: For each level: the edf of all its coefficients, and its filtered drift's u²/τ and edf.
    level_edf: np.ndarray
    drift_squares: np.ndarray
    drift_edf: np.ndarray
    #: For each level: its coefficients' mean edf, each counting by its own.
    informed: np.ndarray
    #: For each level, where they were asked for: its squared errors, and those of its drift.
    level_errors: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        sums = ("squares", "edf", "local_edf", "information")
        by_level = ("level_edf", "drift_squares", "drift_edf", "informed", "level_errors")
        return cls(
            parts[0].columns,
            *(np.sum([getattr(part, name) for part in parts], axis=0) for name in sums),
            *(np.concatenate([getattr(part, name) for part in parts]) for name in by_level),
        )


def gather_evidence(
    factorization: Factorization,
    shared: SharedRegression,
    walks: Walks | None,
    restricted: bool,
    errors: bool,
) -> dict[str, Evidence]:
    """By grouping. Unless it is `restricted`, the shared coefficients count as known."""
    hierarchy, outputs = factorization.hierarchy, len(shared.squares)
    visit = partial(_of_levels, hierarchy.random_columns, outputs, errors)
    innermost: Any = walks and partial(_with_walks, visit, walks)
    root = shared.root[:, : None if restricted else 0]
    found: list[Any] = factorization.descend(visit, shared.coefficients, root, innermost)
    evidence = {SHARED: _of_shared(hierarchy.order, shared)}
    if walks:
        found[0], sums = zip(*found[0], strict=True)
        evidence[FILTERED] = _of_walks(sums, shared.squares[0] / hierarchy.observations)
    names = [grouping.name for grouping in hierarchy.groupings]
    return evidence | dict(zip(names, map(Evidence.merge, found), strict=True))


def scaled_squares(deviations: np.ndarray, prior: Prior) -> np.ndarray:
    """u²/τ for (levels, coefficients, directions)."""
    squares = np.square(deviations) / prior.variances[:, None]
    return squares if prior.spread is None else squares / prior.spread[:, None, None]


def _of_levels(columns: np.ndarray, outputs: int, with_errors: bool, found: Deviations) -> Evidence:
    elimination, prior = found.elimination, found.elimination.prior
    random = elimination.random
    square = elimination.loadings[:, :, random.start : random.stop + 1]
    edf = np.einsum("tii->ti", square)
    squares = scaled_squares(found.own[..., :outputs], prior)
    root = found.own[..., outputs:]
    inherited = (1 / elimination.spread) @ np.einsum("tik,tik->ti", root, root) / prior.variances
    errors = np.empty(0)
    if with_errors:
        residual = np.tile(np.delete(found.directions[:, 0], random.stop), (len(edf), 1))
        residual[:, random] -= found.total[:, :-1, 0]
        residual[:, : random.start] *= not elimination.cells.omitted
        errors = elimination.cells.quadratic_forms(residual)
        # The intercept's prior balances the sum of the level's errors.
        total = found.own[:, -1, 0] / elimination.intercept_variance
        errors += total**2 / elimination.cells.weight
    local = edf.sum(axis=0)
    return Evidence(
        columns,
        squares.sum(axis=0),
        local - inherited,
        local,
        np.einsum("tij,tji->ij", square, square),
        edf.sum(axis=1),
        np.zeros(len(edf)),
        np.zeros(len(edf)),
        np.einsum("ti,ti->t", edf, edf) / (edf.sum(axis=1) + 1e-300),
        errors,
    )


def _with_walks(
    visit: Callable[[Deviations], Evidence], walks: Walks, found: Deviations
) -> tuple[Evidence, WalkSums]:
    own, sums = visit(found), walks.sums(found)
    squares, edf = sums.squares.sum(axis=1), sums.edf.clip(min=0).sum(axis=1)
    squares = squares / found.elimination.precision
    return replace(own, level_edf=own.level_edf + edf, drift_squares=squares, drift_edf=edf), sums


def _of_walks(parts: Sequence[WalkSums], dispersion: float) -> Evidence:
    *by_level, each = zip(*parts, strict=True)
    squares, local, edf = (np.concatenate(arrays).sum(axis=0) for arrays in by_level)
    information, none = np.sum(each, axis=0) / dispersion, np.empty(0)
    return Evidence(np.arange(2), squares[:, None], edf, local, information, *[none] * 5)


def _of_shared(order: np.ndarray, shared: SharedRegression) -> Evidence:
    used, none = shared.used, np.empty(0)
    root = shared.root[used]
    # A⁻¹S, which unlike I − A⁻¹R keeps its digits where the prior outweighs the data.
    hat = root @ (root.T @ shared.system)
    squares, edf = shared.coefficients[used] ** 2 * shared.ridges[:, None], hat.diagonal()
    return Evidence(order[used], squares, edf, edf, hat * hat.T, *[none] * 5)
