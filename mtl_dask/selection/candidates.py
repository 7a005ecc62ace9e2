"""The terms that a model could have, how each is built, and what each would gain."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

from mtl_dask.features.basis import Basis, Expansion, Lattice, Margin
from mtl_dask.features.constant import varies
from mtl_dask.model.terms import INTERCEPT, term_label
from mtl_dask.selection.screening import Gain, Residuals, cosine_prior, cosines
from mtl_dask.solvers.mixed.terms import SHARED, Term

#: Intervals between knots. A shared curve gets more, the more it gains.
CURVE_INTERVALS, MOST_INTERVALS, GROUP_INTERVALS, SURFACE_INTERVALS = 12, 32, 6, 5
#: A feature with no more different values than this is discrete.
LATTICE_VALUES = 64
#: A number with more skewness than this may act through its logarithm.
SKEWED = 1.0
#: The kinds of term that add columns.
EXPANDED = ("log", "curve", "surface")


class Candidate(NamedTuple):
    kind: Literal["slope", "log", "curve", "surface", "lattice", "drift"]
    group: str
    #: One source column, or two.
    sources: tuple[str, ...]

    @property
    def name(self) -> str:
        """As in a model's tables, within its group."""
        if self.kind == "lattice":
            return INTERCEPT
        if self.kind in ("log", "curve", "drift"):
            return f"{self.kind}({self.sources[0]})"
        return " × ".join(self.sources)

    @property
    def own_group(self) -> str:
        return f"each({', '.join(self.sources)})" if self.kind == "lattice" else self.group

    @property
    def label(self) -> str:
        return term_label(self.own_group, self.name)

    @property
    def transient_name(self) -> str:
        """A drift brings this second term, so that one unusual period is not taken to last."""
        return f"transient({self.sources[0]})"


@dataclass(eq=False)
class Candidates:
    """Those for a sample's encoded features."""

    X: np.ndarray
    #: The features of each source column.
    sources: Mapping[str, tuple[int, ...]]
    #: The feature that a source column's curve is in: a number itself, or a date's trend.
    numbers: Mapping[str, int]
    #: By grouping, each row's level.
    codes: Mapping[str, np.ndarray]
    #: Each row's period, where levels may drift.
    periods: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._curve_gains: dict[str, float] = {}
        self.levels = {name: int(codes.max()) + 1 for name, codes in self.codes.items()}
        #: Those with rows enough to show more than an intercept.
        self.full_levels = {name: int((np.bincount(c) > 2).sum()) for name, c in self.codes.items()}
        self.distinct: Callable[[str], np.ndarray] = cache(lambda name: np.unique(self._x(name)))
        self._cosines: Callable[[str], np.ndarray] = cache(lambda name: cosines(self._x(name), 8))
        self.expansion: Callable[[Candidate], Expansion] = cache(self._expansion)

    def _x(self, name: str) -> np.ndarray:
        return np.ascontiguousarray(self.X[:, self.numbers[name]])

    @cached_property
    def _time_cosines(self) -> np.ndarray:
        assert self.periods is not None
        return cosines(self.periods, 8)

    @cached_property
    def _is_residue(self) -> np.ndarray:
        some = self.X[:: max(1, len(self.X) // 5000)]
        return ~varies(some.mean(axis=0), some.std(axis=0), some[0]) & (np.ptp(some, axis=0) > 0)

    @cached_property
    def _is_constant(self) -> np.ndarray:
        return np.equal(self.X, self.X[:1]).all(axis=0)

    def is_informative(self, name: str) -> bool:
        """False for a column that is constant, or holds nothing but rounding error."""
        return not (self._is_residue | self._is_constant)[list(self.sources[name])].all()

    def can_bend(self, name: str) -> bool:
        if name not in self.numbers or not self.is_informative(name):
            return False
        return len(np.unique(self._x(name)[:500])) > 2 or len(self.distinct(name)) > 2

    def is_skewed(self, name: str) -> bool:
        if not self.can_bend(name):
            return False
        gaps = self._x(name) - self._x(name).mean()
        return bool(np.mean(gaps * gaps * gaps) > SKEWED * np.mean(gaps * gaps) ** 1.5)

    def describes_levels(self, name: str) -> bool:
        """Whether a number is nearly constant within some grouping's levels."""
        x = self._x(name) - self._x(name).mean()
        between = (np.bincount(c, x) ** 2 @ (1 / np.bincount(c)) for c in self.codes.values())
        return any(each > 0.9 * (x @ x) for each in between)

    def is_discrete(self, name: str) -> bool:
        few = self.can_bend(name) and len(np.unique(self._x(name)[:500])) <= LATTICE_VALUES
        return few and len(self.distinct(name)) <= LATTICE_VALUES

    def width(self, candidate: Candidate) -> int:
        if candidate.kind in EXPANDED:
            return self.expansion(candidate).width
        return len(self.sources[candidate.sources[0]]) if candidate.kind == "slope" else 1

    def gain(self, candidate: Candidate, residuals: Residuals) -> Gain:
        kind, group, (first, *second) = candidate
        codes = self.codes.get(group)
        if kind == "slope":
            return residuals.gain(self.X[:, self.sources[first]], codes=codes)
        if kind == "log":
            return residuals.gain(self.expansion(candidate).values(self.X), codes=codes)
        if kind == "drift":
            assert self.periods is not None
            shapes = self._time_cosines, cosine_prior(self._time_cosines.shape[1])
            if self.levels.get(group, 1) == 1:
                return max(residuals.gain(*shapes), residuals.gain_of_levels(self.periods))
            # What all rows have in common would speak for every grouping's drift.
            return residuals.less_means(self.periods).gain(*shapes, codes)
        if kind == "lattice":
            cells = np.unique(self.lattice(candidate).labels(self.X), return_inverse=True)[1]
            return residuals.gain_of_levels(cells)
        if kind == "curve":
            # The slope is a term of its own.
            bends, x = self._cosines(first)[:, : 4 if group else None], self._x(first)
            x = x - x.mean()
            bends = bends - np.outer(x, x @ bends / (x @ x))
            gain = residuals.gain(bends, cosine_prior(bends.shape[1]), codes)
            if not group:
                self._curve_gains[first] = max(gain.deviance, 0.0)
            return gain
        (left, left_prior), (right, right_prior) = map(self._shapes, (first, *second))
        products = (left[:, :, None] * right[:, None]).reshape(len(left), -1)
        gain = residuals.gain(products, np.outer(left_prior, right_prior).ravel())
        if gain.deviance <= 0:
            return gain
        # Groupings that differ in their slopes can make it seem that two features interact.
        effects = (residuals.design_effect(products, codes) for codes in self.codes.values())
        return gain._replace(deviance=gain.deviance / max(effects, default=1))

    def _shapes(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if self.can_bend(name):
            shapes = self._cosines(name)[:, :3]
            return shapes - shapes.mean(axis=0), cosine_prior(shapes.shape[1])
        shapes = self.X[:, self.sources[name]]
        return shapes - shapes.mean(axis=0), np.ones(shapes.shape[1])

    def lattice(self, candidate: Candidate) -> Lattice:
        first, second = candidate.sources
        columns = [self.numbers[first], self.numbers[second]]
        return Lattice(candidate.own_group, columns, (self.distinct(first), self.distinct(second)))

    def _expansion(self, candidate: Candidate) -> Expansion:
        intervals = GROUP_INTERVALS if candidate.group else SURFACE_INTERVALS
        if candidate.kind == "curve" and not candidate.group:
            intervals = int(
                np.clip(
                    4 * self._curve_gains.get(candidate.sources[0], 0) ** 0.25,
                    CURVE_INTERVALS,
                    MOST_INTERVALS,
                )
            )

        def margin(name: str) -> Margin:
            if candidate.kind == "log":
                return Margin.logarithm(self.numbers[name], self._x(name), CURVE_INTERVALS)
            if not self.can_bend(name):
                return Margin.plain(self.sources[name], self.X)
            return Margin.spline(
                self.numbers[name], self._x(name), intervals, candidate.kind == "curve"
            )

        return Expansion(candidate.label, tuple(map(margin, candidate.sources)))

    def build(self, chosen: Iterable[Candidate]) -> tuple[Basis, dict[Candidate, list[Term]]]:
        """The columns that some candidates need, and each one's terms in those."""
        chosen = sorted(chosen, key=lambda each: (each.group != SHARED, each))
        # Groupings whose curves are in one feature have the same columns.
        keys = {
            each: (each.name, each.kind == "curve" and each.group != SHARED)
            for each in chosen
            if each.kind in EXPANDED
        }
        expanded = {key: each for each, key in keys.items()}
        lattices = [self.lattice(each) for each in chosen if each.kind == "lattice"]
        basis = Basis.of(self.X.shape[1], [*map(self.expansion, expanded.values())], lattices)
        columns = dict(zip(expanded, basis.columns, strict=True))
        terms = {}
        for each in chosen:
            if each.kind == "drift":
                names = {"walk": each.name, "transient": each.transient_name}
                terms[each] = [Term(each.group, names[kind], (), drift=kind) for kind in names]
            elif each.kind == "slope":
                own = self.sources[each.sources[0]]
                terms[each] = [Term(each.group, each.name, own, pool="slopes")]
            else:
                own = tuple(columns[keys[each]] if each in keys else [basis.width])
                terms[each] = [Term(each.own_group, each.name, own)]
        return basis, terms
