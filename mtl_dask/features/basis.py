"""Curves, logarithms and pair surfaces, as further columns behind the encoded features.

A curve is a linear spline. Its columns are ramps, each rising from 0 to 1 between two knots, so
independent priors on their coefficients penalise the spline's first differences. Beyond its knots
it stays as it is at the nearest one, while the feature's own straight line goes on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.engine.source import Source
from mtl_dask.kernels.compilation import frozen, kernel

#: Expanded rows are made in pieces of about this many entries.
PIECE_ENTRIES = 2**21


@dataclass(frozen=True, eq=False)
class Margin:
    """One feature's ramps or logarithm, or with no knots some features as they are."""

    columns: list[int]
    knots: np.ndarray
    #: What is taken from each column: centre + slope × the feature.
    centre: np.ndarray
    slope: np.ndarray
    #: What is added to the feature for its logarithm, which is flat below the first knot. The
    #: other knots only say where to show it.
    shift: float | None = None

    @classmethod
    def spline(cls, column: int, x: np.ndarray, intervals: int, detrended: bool) -> Self:
        """With knots at quantiles. If `detrended`, the feature's own slope is its best line's."""
        knots = _knots(x, intervals)
        zeros = np.zeros(len(knots) - 1)
        ramps, gap = cls([0], knots, zeros, zeros).values(x[:, None]), x - x.mean()
        slope = gap @ ramps / (gap @ gap) * detrended
        return cls([column], knots, ramps.mean(axis=0) - slope * x.mean(), slope)

    @classmethod
    def logarithm(cls, column: int, x: np.ndarray, intervals: int) -> Self:
        """Unless all values are positive, the least is moved up by the others' first decile."""
        least = x.min()
        shift = 0.0 if least > 0 else float(np.quantile(x[x > least] - least, 0.1) - least)
        centre = np.log(x + shift).mean(keepdims=True)
        return cls([column], _knots(x, intervals), centre, np.zeros(1), shift)

    @property
    def is_spline(self) -> bool:
        return len(self.knots) > 0 and self.shift is None

    @classmethod
    def plain(cls, columns: Sequence[int], X: np.ndarray) -> Self:
        return cls(list(columns), np.empty(0), X[:, columns].mean(axis=0), np.zeros(len(columns)))

    def values(self, X: np.ndarray) -> np.ndarray:
        if not len(self.knots):
            return X[:, self.columns] - self.centre
        if self.shift is not None:
            x = np.maximum(X[:, self.columns], self.knots[0], dtype=float)
            return np.log(x + self.shift) - self.centre
        ramps = np.empty((len(X), len(self.centre)))
        _ramps(
            frozen(X[:, self.columns[0]], float),
            frozen(self.knots),
            frozen(self.centre),
            frozen(self.slope),
            ramps,
        )
        return ramps


def _knots(x: np.ndarray, intervals: int) -> np.ndarray:
    if len(knots := np.unique(x)) <= intervals + 1:
        return knots
    return np.unique(np.quantile(x, np.linspace(0, 1, intervals + 1), method="nearest"))


@dataclass(frozen=True, eq=False)
class Expansion:
    """A curve has one margin. A surface has two, and a column for each pair of theirs."""

    name: str
    margins: tuple[Margin, ...]

    @property
    def width(self) -> int:
        return int(np.prod([len(margin.centre) for margin in self.margins]))

    def values(self, X: np.ndarray) -> np.ndarray:
        first, *second = (margin.values(X) for margin in self.margins)
        return (first[:, :, None] * second[0][:, None]).reshape(len(X), -1) if second else first


@dataclass(frozen=True, eq=False)
class Lattice:
    """Each pair of values of two discrete features, such as month and day, as a group's level."""

    name: str
    columns: list[int]
    #: The sorted values of each feature.
    values: tuple[np.ndarray, np.ndarray]

    def labels(self, X: np.ndarray) -> np.ndarray:
        """Integers; -1 where either value is new."""
        labels, known = np.zeros(len(X), np.int64), np.ones(len(X), bool)
        for column, values in zip(self.columns, self.values, strict=True):
            position = np.searchsorted(values, X[:, column]).clip(max=len(values) - 1)
            labels, known = (
                labels * len(values) + position,
                known & (values[position] == X[:, column]),
            )
        return np.where(known, labels, -1)


@dataclass(frozen=True, eq=False)
class Basis:
    #: The range within which each encoded feature is held: no bounds, but in a model of format 2.
    low: np.ndarray
    high: np.ndarray
    expansions: tuple[Expansion, ...] = ()
    lattices: tuple[Lattice, ...] = ()

    @classmethod
    def of(
        cls, features: int, expansions: Sequence[Expansion], lattices: Sequence[Lattice]
    ) -> Self:
        low, high = np.full(features, -np.inf), np.full(features, np.inf)
        return cls(low, high, tuple(expansions), tuple(lattices))

    @cached_property
    def columns(self) -> list[range]:
        """Those of each expansion."""
        bounds = np.cumsum([len(self.low), *(each.width for each in self.expansions)])
        return [range(start, stop) for start, stop in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007

    @property
    def splines(self) -> list[Margin]:
        return [margin for each in self.expansions for margin in each.margins if margin.is_spline]

    @property
    def width(self) -> int:
        return len(self.low) + sum(each.width for each in self.expansions)

    def expanded(self, rows: Source) -> Source:
        """Encoded rows with the further columns, which their schema names."""
        added = (f"{each.name} {k + 1}" for each in self.expansions for k in range(each.width))
        schema = replace(rows.schema, numeric=(*rows.schema.numeric, *added))
        return rows.flat_map(self.expand, schema)

    def expand(self, block: Block) -> Iterator[Block]:
        """The same encoded rows in order, with the further columns and the lattices' labels."""
        for piece in block.split(PIECE_ENTRIES // self.width) if self.expansions else [block]:
            X = dense(piece.X) if self.expansions or self.lattices else piece.X
            labels = {lattice.name: lattice.labels(X) for lattice in self.lattices}
            if self.expansions:
                if not np.isfinite(X.sum()):
                    piece.require_finite(X, [f"number {j + 1}" for j in range(X.shape[1])])
                X = self._with_columns(X)
            yield replace(piece, X=X, columns={**piece.columns, **labels})

    def _with_columns(self, given: np.ndarray) -> np.ndarray:
        X, features = np.empty((len(given), self.width)), len(self.low)
        X[:, :features] = given
        for j in np.flatnonzero(np.isfinite(self.low)):
            X[:, j] = X[:, j].clip(self.low[j], self.high[j])
        for each, columns in zip(self.expansions, self.columns, strict=True):
            X[:, columns.start : columns.stop] = each.values(X)
        return X

    def to_document(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        expansions = tuple(
            Expansion(each["name"], tuple(Margin(**margin) for margin in each["margins"]))
            for each in document["expansions"]
        )
        lattices = tuple(
            Lattice(e["name"], e["columns"], tuple(e["values"])) for e in document["lattices"]
        )
        return cls(document["low"], document["high"], expansions, lattices)


@kernel
def _ramps(
    x: np.ndarray, knots: np.ndarray, centre: np.ndarray, slope: np.ndarray, out: np.ndarray
) -> None:
    steepness = 1 / (knots[1:] - knots[:-1])
    for row in range(len(x)):
        held = min(max(x[row], knots[0]), knots[-1])
        for j in range(len(steepness)):
            ramp = min(max((x[row] - knots[j]) * steepness[j], 0.0), 1.0)
            out[row, j] = ramp - centre[j] - slope[j] * held
