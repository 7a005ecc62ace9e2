"""What a model consists of:  link(E y) = offset + Σₖ Zₖ uₖ,  uₖ ~ N(0, σ² θₖ Dₖ).

A term k is some columns, with coefficients that all rows share or that each level of a grouping has
for itself. Dₖ is diagonal, and puts the columns on one scale.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mtl_dask.features.periods import Periods
from mtl_dask.solvers.mixed.time_columns import TimeColumns

#: In place of a grouping: the coefficients that all rows have in common.
SHARED = ""
#: And the innermost levels' drift, where it is filtered and so has no columns.
FILTERED = "(filtered)"
#: The kinds of term that move a level over time.
DRIFTS = ("walk", "transient")
#: As a variance: no prior at all, and no coefficient at all. Both stay finite when multiplied.
FLAT, ABSENT = 1e100, 1e-100


@dataclass(frozen=True)
class Term:
    group: str
    name: str
    #: Positions among the features. The one after the last is the intercept.
    columns: tuple[int, ...]
    #: θ, or the coefficients' standard deviation in their own units. With neither, θ is learned.
    variance: float | None = None
    sd: float | None = None
    #: What D scales to unit variance: the sum of the columns, each column, or nothing.
    scaling: Literal["term", "column", "none"] = "term"
    #: The learned variances of one group and pool are shrunk toward each other.
    pool: str = ""
    #: Where to start learning θ: for each output, or for all.
    starts: tuple[float, ...] = ()
    #: One of DRIFTS. Such a term is given with no columns.
    drift: str = ""

    @property
    def is_learned(self) -> bool:
        return self.variance is None and self.sd is None

    @property
    def group_or_filter(self) -> str:
        return FILTERED if self.drift and not self.columns else self.group


@dataclass(frozen=True)
class Terms:
    n_features: int
    #: The task first.
    groups: tuple[str, ...]
    terms: tuple[Term, ...]
    #: Whether intercepts are those at the features' mean, not at zero.
    centred: bool = True
    #: Otherwise the shared intercept is held at zero.
    free_intercept: bool = True
    #: The weight of a pool's common variance, as a number of levels.
    shrinkage: float = 3.0
    #: Whether the likelihood integrates the shared coefficients out (REML).
    restricted: bool = True
    #: Whether each task has a noise variance of its own, and whether its effects are correlated.
    task_noise: bool = False
    correlated: bool = False
    #: Toward which a learned task covariance is shrunk: a variance for each column and the
    #: intercept. By default the data's own.
    target: np.ndarray | None = None
    #: σ², where it is known.
    dispersion: float | None = None
    #: Whether the levels' own intercepts are free, and so make up for any centring.
    centres_freely: bool = False
    #: Up to this many shared-only features keep their products for each task, so that tasks can be
    #: reweighted without a further pass.
    unpooled: int = 8
    #: Whether, with a noise of their own, wild tasks are weighed down.
    weighs_tasks: bool = True
    #: Those of any drift; and within a fit, the last features, which stand for some groups' drift.
    periods: Periods | None = None
    time_columns: Mapping[str, TimeColumns] = field(default_factory=dict)

    @property
    def n_given(self) -> int:
        """The features before any time columns."""
        firsts = (each.columns.start for each in self.time_columns.values())
        return min(firsts, default=self.n_features)

    @property
    def is_filtered(self) -> bool:
        return any(term.group_or_filter == FILTERED for term in self.terms)

    def shared_only(self, groups: Collection[str]) -> tuple[int, ...]:
        """The features on which none of these groups has coefficients."""
        if not (self.centred or self.free_intercept):
            # Their products are summed about zero, where only a centred feature keeps its digits.
            return ()
        used = {j for term in self.terms if term.group in groups for j in term.columns}
        return tuple(j for j in range(self.n_features) if j not in used)

    def layout(self, chain: Sequence[str]) -> dict[str, Any]:
        """That of the moments of a chain of nested groupings."""
        shared_only = self.shared_only(chain)
        return {
            "shared_only": shared_only,
            "pooled": len(shared_only) > self.unpooled,
            "parents": chain[1:],
        }


def source_columns(origins: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The features that come from each raw column, given the one behind each feature."""
    sources: dict[str, list[int]] = {}
    for position, origin in enumerate(origins):
        sources.setdefault(origin or "(mapped)", []).append(position)
    return {name: tuple(columns) for name, columns in sources.items()}
