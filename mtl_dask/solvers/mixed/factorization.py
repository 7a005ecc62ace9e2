"""A hierarchy under given priors: eliminate each grouping from the inside out, then go back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.linalg import block_diag

from mtl_dask.core.threads import even_slices, slices, thread_count, thread_map
from mtl_dask.engine.partitions import Partitions
from mtl_dask.engine.source import chained
from mtl_dask.kernels.products import add_products
from mtl_dask.moments import Cells
from mtl_dask.solvers.mixed.elimination import Elimination, Prior
from mtl_dask.solvers.mixed.hierarchy import Hierarchy, gather_cells
from mtl_dask.solvers.mixed.shared import SharedRegression
from mtl_dask.solvers.mixed.terms import ABSENT

Result = TypeVar("Result")
#: Each batch of levels, with their parents' codes.
Batches = Iterator[tuple[Elimination, np.ndarray]]

#: Levels are eliminated in batches of about this many matrix entries, which stay in cache.
BATCH_ENTRIES = 2**17
#: Up to this many entries, the way back reuses the eliminations of the way out.
KEPT_ENTRIES = 2**22


class Deviations(NamedTuple):
    """What some directions of the shared coefficients make of a batch of levels' own."""

    elimination: Elimination
    #: (levels, slopes and intercept, directions), before any rotation.
    own: np.ndarray
    #: The same with those of the levels' parents added.
    total: np.ndarray
    #: (columns, directions): the shared coefficients, negated, above each target's weight.
    directions: np.ndarray

    def with_own_root(self) -> np.ndarray:
        """`total`, and the levels' own uncertainty as more directions."""
        covariances = self.elimination.covariances()
        scale = np.sqrt(np.abs(np.einsum("tii->ti", covariances)))[:, :, None]
        correlations = covariances / scale / scale.mT + 1e-9 * np.eye(scale.shape[1])
        # A coefficient that the grouping lacks has no uncertainty to hand down.
        present = self.elimination.prior.variances > ABSENT
        return np.dstack([self.total, (scale * np.linalg.cholesky(correlations))[..., present]])


@dataclass(frozen=True)
class _Level:
    cells: Partitions[Cells]
    bounds: np.ndarray
    parent: np.ndarray
    random: slice
    prior: Prior
    kept: dict[int, Elimination] | None

    def map_runs(self, work: Callable[[Batches], Result]) -> list[Result]:
        """Each thread takes one run of consecutive batches."""
        parts = [slice(*pair) for pair in pairwise(self.bounds)]
        own = [self.prior.of_levels(part) for part in parts], [self.parent[part] for part in parts]
        return chained(self.cells.map(partial(_map_runs, work, self.random, self.kept), *own))


class Factorization:
    def __init__(self, hierarchy: Hierarchy, priors: Sequence[Prior], keep: bool = False) -> None:
        """With `keep`, the eliminations stay in memory whatever their size."""
        self.hierarchy, self.priors, self.log_determinant = hierarchy, priors, 0.0
        self.levels: list[_Level] = []
        cells, bounds, random = hierarchy.cells, hierarchy.bounds, hierarchy.random
        first, omitted = random.start, len(hierarchy.omitted_scatter)
        shared_only = np.pad(hierarchy.omitted_scatter, (0, first - omitted))
        for grouping, prior in zip(hierarchy.groupings, priors, strict=True):
            entries = bounds[-1] * len(prior.variances) * hierarchy.total.width
            kept = cells.client is None and (keep or entries <= KEPT_ENTRIES)
            level = _Level(cells, bounds, grouping.parent, random, prior, {} if kept else None)
            count = int(grouping.parent.max()) + 1
            parts, products, determinants = zip(
                *level.map_runs(partial(_add_up, count)), strict=True
            )
            parents = Cells.merge(parts)
            mean = parents.mean[:, :first]
            shared_only = shared_only + sum(products) - (mean.T * parents.weight) @ mean
            self.levels.append(level)
            self.log_determinant += sum(determinants)
            cells, bounds = Partitions([parents]), np.array([0, count])

        #: The cell that is left for the shared coefficients.
        self.weight, self.mean = float(parents.weight[0]), parents.mean[0]
        self.scatter = parents.matrices()[0]
        self.scatter[:first, :first] = shared_only
        if (rotation := priors[0].rotation) is not None:
            back = np.linalg.inv(_rotating(rotation, random, len(self.mean)))
            self.mean[random] -= rotation[-1, :-1]
            self.mean, self.scatter = self.mean @ back, back.T @ self.scatter @ back

    def shared(
        self, variances: np.ndarray, free_intercept: bool, pinned: np.ndarray | None = None
    ) -> SharedRegression:
        """Given each feature's prior variance. Its rows are in the order of the cells' columns."""
        order = self.hierarchy.order
        held = None if pinned is None else pinned[order]
        cell = self.weight, self.mean, self.scatter
        return SharedRegression(*cell, variances[order], free_intercept, held)

    def descend(
        self,
        visit: Callable[[Deviations], Result],
        coefficients: np.ndarray,
        root: np.ndarray | None = None,
        innermost: Callable[[Deviations], Result] | None = None,
    ) -> list[list[Result]]:
        """Visit each batch of each grouping, whose results are listed from the innermost out.

        The first directions are the shared `coefficients`, output by output, and give posterior
        means. With a `root` of their covariance, the others give a root of the covariance that
        each level's coefficients take from those above. `innermost` visits those levels instead.
        """
        outputs = len(self.mean) - self.hierarchy.n_features
        targets = np.tile(np.eye(outputs), coefficients.shape[1] // outputs)
        directions = np.vstack([-coefficients, targets])
        if root is not None:
            directions = np.hstack([directions, np.pad(root, ((0, outputs), (0, 0)))])
        if (rotation := self.priors[0].rotation) is not None:
            own = slice(self.hierarchy.n_shared_only, self.hierarchy.n_features + 1)
            directions[own] = np.linalg.solve(rotation, directions[own])
        results, above = [], None
        for level in self.levels[:0:-1]:
            keep = partial(_with_total, visit, root is not None)
            pairs = chained(level.map_runs(partial(_deviate, keep, directions, above)))
            visited, totals = zip(*pairs, strict=True)
            above = np.concatenate(totals)
            directions = np.pad(directions, ((0, 0), (0, above.shape[2] - directions.shape[1])))
            results.append(list(visited))
        last = partial(_deviate, innermost or visit, directions, above)
        results.append(chained(self.levels[0].map_runs(last)))
        return results[::-1]

    def of_innermost(self, chosen: np.ndarray) -> "Factorization":
        """One that descends to only these sorted innermost levels, which it brings here."""
        level, some = self.levels[0], copy(self)
        cells = Partitions[Cells]([gather_cells(level.cells, level.bounds, chosen)])
        own = level.parent[chosen], level.random, level.prior.of_levels(chosen)
        some.levels = [_Level(cells, np.array([0, len(chosen)]), *own, None), *self.levels[1:]]
        return some

    def deviations(self, coefficients: np.ndarray) -> list[np.ndarray]:
        """For each grouping: (levels, slopes and intercept, outputs)."""
        found = [np.concatenate(batches) for batches in self.descend(_own, coefficients)]
        if (rotation := self.priors[0].rotation) is not None:
            found[0] = rotation @ found[0]
        return found


def _map_runs(
    work: Callable[[Batches], Result],
    random: slice,
    kept: dict[int, Elimination] | None,
    cells: Cells,
    prior: Prior,
    parent: np.ndarray,
) -> list[Result]:
    def eliminated(batch: slice) -> Elimination:
        if kept is not None and batch.start in kept:
            return kept[batch.start]
        some = cells[batch]
        if prior.rotation is not None:
            some = some.transformed(_rotating(prior.rotation, random, cells.width), cells.omitted)
            some.mean[:, random] += prior.rotation[-1, :-1]
        elimination = Elimination(some, random, prior.of_levels(batch), batch.start)
        if kept is not None:
            kept[batch.start] = elimination
        return elimination

    def run(batches: Iterable[slice]) -> Result:
        return work((eliminated(batch), parent[batch]) for batch in batches)

    batches = slices(len(cells), BATCH_ENTRIES // (len(prior.variances) * cells.width))
    runs = even_slices(len(batches), min(thread_count(), len(batches)))
    return thread_map(run, [batches[each] for each in runs])


def _rotating(rotation: np.ndarray, random: slice, width: int) -> np.ndarray:
    return block_diag(np.eye(random.start), rotation[:-1, :-1], np.eye(width - random.stop))


def _add_up(count: int, batches: Batches) -> tuple[Cells, np.ndarray, float]:
    parents, products, log_determinant = None, np.zeros(()), 0.0
    for elimination, parent in batches:
        first = elimination.random.start
        parents = parents or Cells.zeros(count, elimination.cells.width, first)
        complement = elimination.complement()
        if count == 1:
            complement, parent = complement.pooled(), parent[:1]
        parents.add(complement, parent)
        if first:
            products = products + elimination.shared_only_products()
        log_determinant += elimination.log_determinant
    assert parents is not None
    return parents, products, log_determinant


def _deviate(
    visit: Callable[[Deviations], Result],
    directions: np.ndarray,
    above: np.ndarray | None,
    batches: Batches,
) -> list[Result]:
    results = []
    for elimination, parent in batches:
        loadings = elimination.loadings
        total = own = (loadings.reshape(-1, len(directions)) @ directions).reshape(
            *loadings.shape[:2], -1
        )
        if above is not None:
            total = above[parent]
            add_products(loadings, elimination.random.start, total, -1.0, own)
            total += own
        results.append(visit(Deviations(elimination, own, total, directions)))
    return results


def _with_total(
    visit: Callable[[Deviations], Result], with_root: bool, found: Deviations
) -> tuple[Result, np.ndarray]:
    """And what the levels hand down."""
    return visit(found), found.with_own_root() if with_root else found.total


def _own(found: Deviations) -> np.ndarray:
    return found.own
