"""A bounded sample of the rows, the same however they are chunked.

Half of it is random levels of each grouping, whose rows together show how levels differ. No level
brings more than a few hundred, so that none can crowd out the others. The rest is random rows,
which show the features' range and shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Part, Source
from mtl_dask.errors import require_rows
from mtl_dask.features.periods import NO_TIMES, TIME, Times
from mtl_dask.moments.hashing import label_hashes
from mtl_dask.selection.folds import row_fraction
from mtl_dask.solvers.mixed.design import group_column
from mtl_dask.solvers.mixed.responses import has_proportions

_SEED = 0x5A3F
LEVEL_ROWS, PIECE_ROWS = 256, 2**18


@dataclass(frozen=True)
class Sample:
    blocks: list[Block]
    #: For each block, (1 + groupings, rows): its rows' keys, and those of their levels. The sample
    #: has the rows and levels whose keys are least.
    keys: list[np.ndarray]
    #: Of all the rows: their number, their classes where y holds those, and their times.
    rows: int
    classes: np.ndarray
    times: Times = NO_TIMES

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def is_whole(self) -> bool:
        return self.rows == self.size

    def as_source(self, like: Source) -> Source:
        parts = [Part(partial(iter, [block]), len(block), len(block)) for block in self.blocks]
        return Source(like.schema, parts, in_memory=True)

    def of_rows(self, kept: np.ndarray) -> Self:
        """Given a mask over all its blocks."""
        masks = np.split(kept, np.cumsum([len(block) for block in self.blocks[:-1]]))
        triples = [
            each for each in zip(self.blocks, self.keys, masks, strict=True) if each[2].any()
        ]
        blocks = [block if mask.all() else block.take(mask) for block, _, mask in triples]
        return replace(self, blocks=blocks, keys=[keys[:, mask] for _, keys, mask in triples])


class _LevelLimits(NamedTuple):
    """The greatest keys that one grouping's part of the sample may still take."""

    level: float
    #: The keys of the levels that have all their rows, and for each the greatest row's; then 1.
    full: pd.Index
    rows: np.ndarray

    @classmethod
    def of(cls, row_keys: np.ndarray, level_keys: np.ndarray, size: int) -> Self:
        codes, levels = pd.factorize(level_keys, sort=True)
        counts = np.bincount(codes)
        last = np.searchsorted(np.minimum(counts, LEVEL_ROWS).cumsum(), size)
        full = np.flatnonzero(counts[: last + 1] >= LEVEL_ROWS)
        is_full = (counts >= LEVEL_ROWS).take(codes) & (codes <= last)
        ordered = row_keys[is_full][np.lexsort((row_keys[is_full], codes[is_full]))]
        greatest = ordered[counts[full].cumsum() - counts[full] + LEVEL_ROWS - 1]
        level = levels[last] if last < len(levels) else 1.0
        return cls(level, pd.Index(levels[full]), np.append(greatest, 1.0))

    def admit(self, row_keys: np.ndarray, level_keys: np.ndarray) -> np.ndarray:
        kept = level_keys <= self.level
        if len(self.full):
            kept[kept] = row_keys[kept] <= self.rows[self.full.get_indexer(level_keys[kept])]
        return kept


class _Limits(NamedTuple):
    row: float
    levels: list[_LevelLimits]

    @classmethod
    def of(cls, keys: np.ndarray, size: int) -> Self:
        """More rows can only lower them. They keep enough random rows to fill the sample."""
        rows, *groupings = keys
        each = size // 2 // len(groupings)
        return cls(_least(rows, size), [_LevelLimits.of(rows, own, each) for own in groupings])

    def by_level(self, keys: np.ndarray) -> np.ndarray:
        pairs = zip(self.levels, keys[1:], strict=True)
        return np.any([limits.admit(keys[0], own) for limits, own in pairs], axis=0)

    def admit(self, keys: np.ndarray) -> np.ndarray:
        return (keys[0] <= self.row) | self.by_level(keys)


def draw_sample(source: Source, groups: Sequence[str], most: int, classes: bool) -> Sample:
    """One pass over rows that have ids. Those of weight zero do not count.

    Up to the `most` rows are all taken. Of more, half as many are, since a fit on all follows.
    """
    found = scan(source, partial(_sample, groups, most, classes), partial(_merge, most), "Sampling")
    require_rows(found.rows)
    if found.rows <= most:
        return found
    keys = np.hstack(found.keys)
    row_keys = np.where(_Limits.of(keys, most // 2).by_level(keys), -1.0, keys[0])
    return found.of_rows(row_keys <= _least(row_keys, most // 2))


def _least(keys: np.ndarray, count: int) -> float:
    """The greatest of so many least keys."""
    return float(np.partition(keys, count - 1)[count - 1]) if len(keys) > count else 1.0


def _sample(groups: Sequence[str], most: int, classes: bool, blocks: Iterator[Block]) -> Sample:
    sample, limits = Sample([], [], 0, np.empty(0, np.int64)), None
    # In pieces, so that the limits which the first ones set spare work on the others.
    pieces = (piece for block in blocks for piece in block.counted().split(PIECE_ROWS))
    for block in pieces:
        hashes = (label_hashes(group_column(groups[0], g, block), block, g) for g in groups)
        keys = np.stack([row_fraction(block, _SEED), *(each * 2.0**-64 for each in hashes)])
        seen = _classes(block) if classes else sample.classes
        times = Times.of(block.columns[TIME]) if TIME in block.columns else NO_TIMES
        own = Sample([block], [keys], len(block), seen, times)
        sample = _joined([sample, own.of_rows(limits.admit(keys)) if limits else own])
        if sample.size > most:
            sample, limits = _thinned(sample, most)
    return sample


def _classes(block: Block) -> np.ndarray:
    return np.arange(2) if has_proportions(block) else labels.distinct(block.y, block, "class")[1]


def _merge(most: int, parts: Sequence[Sample]) -> Sample:
    merged = _joined(parts)
    return _thinned(merged, most)[0] if merged.size > most else merged


def _joined(parts: Sequence[Sample]) -> Sample:
    return Sample(
        [block for part in parts for block in part.blocks],
        [keys for part in parts for keys in part.keys],
        sum(part.rows for part in parts),
        labels.union([part.classes for part in parts], "class")[0],
        Times.merge([part.times for part in parts]),
    )


def _thinned(sample: Sample, most: int) -> tuple[Sample, _Limits]:
    keys = np.hstack(sample.keys)
    limits = _Limits.of(keys, most // 2)
    return sample.of_rows(limits.admit(keys)), limits
