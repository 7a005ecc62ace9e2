"""The weighted least-squares problem of one pass: its hierarchies, and what couples them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mtl_dask.errors import require_rows
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.block_solver import BlockSolver
from mtl_dask.solvers.mixed.coded_rows import CodedRows
from mtl_dask.solvers.mixed.crossed import CrossedSystem, Crossing, Estimate, WarmStart
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.elimination import Prior
from mtl_dask.solvers.mixed.evidence import Evidence, gather_evidence
from mtl_dask.solvers.mixed.factorization import Deviations, Factorization
from mtl_dask.solvers.mixed.hierarchy import Grouping, Hierarchy
from mtl_dask.solvers.mixed.series import Series
from mtl_dask.solvers.mixed.shared import SharedRegression
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.terms import FILTERED, SHARED, Terms
from mtl_dask.solvers.mixed.walks import Walks


@dataclass(frozen=True)
class Priors:
    #: By grouping, and for SHARED: the variance of each feature's coefficient and the intercept's.
    #: For FILTERED: those of a step and of a transient effect.
    variances: Mapping[str, np.ndarray]
    #: These concern the innermost levels of the task's hierarchy.
    precision: np.ndarray | None = None
    spread: np.ndarray | None = None
    rotation: np.ndarray | None = None
    #: By grouping, and for SHARED: (levels, features) total slopes that are held at zero.
    pinned: Mapping[str, np.ndarray] = field(default_factory=dict)


class Factorized(NamedTuple):
    factorization: Factorization
    shared: SharedRegression
    walks: Walks | None


@dataclass(frozen=True)
class System:
    terms: Terms
    #: The task's first.
    hierarchies: Sequence[Hierarchy]
    crossing: Crossing | None
    standardization: Standardization
    #: Where the innermost levels' drift is filtered.
    series: Series | None = None

    @classmethod
    def of(
        cls,
        terms: Terms,
        design: Design,
        statistics: Statistics,
        standardization: Standardization | None,
    ) -> "System":
        """Given the task's chain's statistics. Any other chain costs a pass, as does coupling."""
        require_rows(len(statistics.counts.cells))
        standardization = standardization or Standardization.of(statistics.pooled)
        build = partial(
            Hierarchy.of,
            standardization=standardization,
            centred=terms.centred,
            free_intercept=terms.free_intercept or terms.centres_freely,
        )
        hierarchies = [build(statistics, design.chains[0])]
        width = hierarchies[0].total.width
        for chain in design.chains[1:]:
            own = design.scan(terms, chain)
            hierarchies.append(build(own.view(partial(Moments.leading, width=width)), chain))
        crossing = None
        if len(hierarchies) > 1:
            crossing = Crossing(hierarchies, CodedRows.of(design, hierarchies))
        series = None
        if terms.is_filtered and terms.periods:
            series = Series.of(design, hierarchies[0], terms.periods)
        return cls(terms, hierarchies, crossing, standardization, series)

    @property
    def main(self) -> Hierarchy:
        return self.hierarchies[0]

    @property
    def groupings(self) -> dict[str, tuple[Grouping, Hierarchy]]:
        return {
            g.name: (g, hierarchy) for hierarchy in self.hierarchies for g in hierarchy.groupings
        }

    @property
    def is_reweightable(self) -> bool:
        """Whether a task's rows can be given other weights without reading them again."""
        return self.crossing is None and not len(self.main.omitted_scatter)

    def factorize(self, priors: Priors, chain: int = 0) -> Factorized:
        hierarchy, levels = self.hierarchies[chain], []
        for grouping in hierarchy.groupings:
            pinned = priors.pinned.get(grouping.name)
            held = None if pinned is None else pinned[:, hierarchy.random_columns[:-1]]
            levels.append(
                Prior(priors.variances[grouping.name][hierarchy.random_columns], pinned=held)
            )
        if chain == 0:
            levels[0] = replace(
                levels[0],
                precision=priors.precision,
                spread=priors.spread,
                rotation=priors.rotation,
            )
        walks = None
        if self.series:
            walks = Walks(self.series, priors.variances[FILTERED], levels[0])
            hierarchy = walks.hierarchy
        factorization = Factorization(hierarchy, levels, keep=self.crossing is not None)
        factorization.log_determinant += walks.log_determinant if walks else 0.0
        pinned = priors.pinned.get(SHARED)
        shared = priors.variances[SHARED][:-1], self.terms.free_intercept
        regression = factorization.shared(*shared, None if pinned is None else pinned[0])
        return Factorized(factorization, regression, walks)

    def factorized(self, priors: Priors) -> list[Factorized]:
        return [self.factorize(priors, chain) for chain in range(len(self.hierarchies))]

    def evidence(
        self, chains: Sequence[Factorized], warm: WarmStart, tolerance: float, errors: bool
    ) -> tuple[np.ndarray, dict[str, Evidence]]:
        """Each output's penalised squared error, and the evidence on all variances."""
        evidence: dict[str, Evidence] = {}
        # The task's comes last, so that its evidence on the shared variances stands.
        for each in chains[::-1]:
            evidence |= gather_evidence(*each, self.terms.restricted, errors and each is chains[0])
        if self.crossing is None:
            return chains[0].shared.squares, evidence
        estimate, evidence = self._crossed(chains).solve(warm, tolerance, evidence)
        return estimate.squares, evidence

    def solve(self, chains: Sequence[Factorized], warm: WarmStart, tolerance: float) -> Estimate:
        if self.crossing is not None:
            return self._crossed(chains).solve(warm, tolerance)[0]
        factorization, shared, walks = chains[0]
        names = [grouping.name for grouping in self.main.groupings]
        deviations = dict(zip(names, factorization.deviations(shared.coefficients), strict=True))
        if walks:
            found = factorization.descend(_nothing, shared.coefficients, innermost=walks.values)
            deviations[FILTERED] = np.concatenate(found[0])
        coefficients = shared.coefficients[np.argsort(self.main.columns)]
        return Estimate(coefficients, deviations, shared.squares)

    def shared_root(self, priors: Priors, chains: Sequence[Factorized]) -> np.ndarray:
        """A root of the shared coefficients' covariance, in the order of the task's hierarchy.

        Each crossed chain adds what it would add to a plain regression, as it does if balanced.
        """
        if self.crossing is None:
            return chains[0].shared.root
        total: Cells = self.main.total
        cell = float(total.weight[0]), total.mean[0], total.matrices()[0]
        variances = priors.variances[SHARED][self.main.order]
        plain = SharedRegression(*cell, variances, self.terms.free_intercept).root
        covariance = -(len(chains) - 1) * plain @ plain.T
        for hierarchy, each in zip(self.hierarchies, chains, strict=True):
            root = each.shared.root[np.argsort(hierarchy.columns)][self.main.columns]
            covariance += root @ root.T
        scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
        values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
        return scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))

    def _crossed(self, chains: Sequence[Factorized]) -> CrossedSystem:
        assert self.crossing is not None
        solvers = [BlockSolver(each.factorization, each.shared) for each in chains]
        return CrossedSystem(self.crossing, solvers, self.terms.restricted)


def _nothing(_: Deviations) -> np.ndarray:
    return np.empty(0)
