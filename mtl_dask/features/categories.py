"""Categories as indicator columns, matched by value."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.labels import factorize
from mtl_dask.errors import DataError
from mtl_dask.features.levels import level_texts
from mtl_dask.formula.levels import MISSING_MARKERS, level_value

#: Counting stops here, which bounds the memory that it takes to find an identifier.
LEVEL_LIMIT = 100_000
#: What a row is coded as when no column stands for its value, or for its having none.
NEW, GAP = -1, -2


@dataclass(frozen=True, eq=False)
class Counts:
    """How many rows have each level of one column, and how many have none."""

    name: str
    levels: np.ndarray
    rows: np.ndarray
    gaps: int

    @classmethod
    def of(cls, name: str, block: Block) -> Self:
        codes, values = factorize(block.columns[name])
        _require_few(name, len(values))
        rows = np.bincount(codes + 1)
        texts = level_texts(values)
        # A CSV file cannot tell empty text from a gap.
        filled = texts != ""
        gaps = int(rows[0] + rows[1:][~filled].sum())
        return cls.merge([cls(name, texts[filled], rows[1:][filled], gaps)])

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        codes, levels = pd.factorize(np.concatenate([part.levels for part in parts]))
        _require_few(parts[0].name, len(levels))
        rows = np.bincount(codes, np.concatenate([part.rows for part in parts])).astype(np.int64)
        return cls(parts[0].name, levels, rows, sum(part.gaps for part in parts))

    def require_repeats(self) -> None:
        distinct, filled = len(self.levels), int(self.rows.sum())
        if distinct >= 100 and distinct > 0.95 * filled:
            raise _identifier(self.name, f"{distinct:,} different values in {filled:,} rows")


def _require_few(name: str, levels: int) -> None:
    if levels > LEVEL_LIMIT:
        raise _identifier(name, f"more than {LEVEL_LIMIT:,} different values, the limit")


def _identifier(name: str, evidence: str) -> DataError:
    return DataError(
        f"column {name!r} looks like an identifier, not a category: it has {evidence}. "
        f"List the features without it, or set features={{'drop': [{name!r}]}}"
    )


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A column for each common level, one for all rare levels, and one for gaps."""

    name: str
    levels: np.ndarray
    has_rare: bool
    has_gaps: bool
    #: The mean of each column, for a gap or a level that has no column.
    shares: np.ndarray
    #: As `Schema.exact_labels`.
    exact: bool = False

    @classmethod
    def from_counts(cls, counts: Counts, max_levels: int, min_count: int) -> Self:
        counts.require_repeats()
        filled = int(counts.rows.sum())
        # Ties go by name, so that the order of the rows does not matter.
        by_name = np.argsort(counts.levels)
        levels, rows = counts.levels[by_name], counts.rows[by_name]
        common = np.argsort(-rows, kind="stable")[:max_levels]
        kept = np.sort(common[rows[common] >= min_count])
        rare = filled - int(rows[kept].sum())
        sizes = np.array([*rows[kept], *filter(None, (rare, counts.gaps))], float)
        return cls(counts.name, levels[kept], rare > 0, counts.gaps > 0, sizes / sizes.sum())

    @property
    def names(self) -> list[str]:
        names = [f"{self.name}={level}" for level in self.levels]
        rare, missing = [f"{self.name} (rare)"], [f"{self.name} (missing)"]
        return names + rare * self.has_rare + missing * self.has_gaps

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {level: position for position, level in enumerate(self.levels)}

    @cached_property
    def _positions_by_value(self) -> dict[Hashable, int]:
        values = ((level_value(level), position) for position, level in enumerate(self.levels))
        return {value: position for value, position in values if value is not None}

    def columns_of(self, levels: Sequence[str] | np.ndarray) -> np.ndarray:
        """The column of each level and, last, that of a gap. New levels count as rare."""
        other = len(self.levels) if self.has_rare else NEW
        gap = len(self.shares) - 1 if self.has_gaps else GAP

        def column(level: str) -> int:
            if level in self._positions or self.exact:
                return self._positions.get(level, other)
            if level in MISSING_MARKERS:
                return gap
            by_value = self._positions_by_value
            return by_value.get(level_value(level), other) if by_value else other

        return np.array([*map(column, levels), gap], np.int32)

    def codes(self, block: Block) -> np.ndarray:
        """The column of each row; GAP for the columns' means, or NEW for none of them."""
        codes, columns = self._look_up(block)
        return (columns if self.exact else np.where(columns == NEW, GAP, columns))[codes]

    def unseen(self, block: Block) -> np.ndarray | None:
        """Which rows get the columns' means for a level that training did not have, if any do."""
        if self.has_rare or self.exact:
            return None
        codes, columns = self._look_up(block)
        return (columns == NEW)[codes] if NEW in columns else None

    def _look_up(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        codes, values = factorize(block.columns[self.name])
        return codes, self.columns_of(level_texts(values, self.exact))
