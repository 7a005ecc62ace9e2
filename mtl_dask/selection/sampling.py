"""A bounded sample of the rows, the same however they are chunked.

Half of it is random rows, which show the features' range and shape. The other half is random tasks,
whose rows together show how tasks differ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Part, Source
from mtl_dask.errors import require_rows
from mtl_dask.features.periods import NO_TIMES, TIME, Times
from mtl_dask.moments.hashing import label_hashes
from mtl_dask.selection.folds import row_fraction

_SEED = 0x5A3F


@dataclass(frozen=True)
class Sample:
    blocks: list[Block]
    #: For each block: its rows' keys. The sample has the rows whose keys are least.
    keys: list[np.ndarray]
    #: Of all the rows: their number, their classes where y holds those, and their times.
    rows: int
    classes: np.ndarray
    times: Times = NO_TIMES

    @property
    def is_whole(self) -> bool:
        return self.rows == sum(map(len, self.blocks))

    def as_source(self, like: Source) -> Source:
        parts = [Part(partial(iter, [block]), len(block), len(block)) for block in self.blocks]
        return Source(like.schema, parts, in_memory=True)


def draw_sample(source: Source, size: int, classes: bool) -> Sample:
    """One pass over rows that have ids. Those of weight zero do not count."""
    # Keys are about as dense as uniform ones would be twice over, so most rows need no copy.
    bound = 4 * size / source.n_rows if source.n_rows else np.inf
    found = scan(source, partial(_sample, size, bound, classes), partial(_merge, size), "Sampling")
    require_rows(found.rows)
    # A fit on all rows follows, so the sample's own need not be as precise.
    return found if found.is_whole else _merge(size // 2, [found])


def _sample(size: int, bound: float, classes: bool, blocks: Iterator[Block]) -> Sample:
    sample = Sample([], [], 0, np.empty(0, np.int64))
    for block in filter(len, map(Block.counted, blocks)):
        key = row_fraction(block, _SEED)
        if block.task is not None:
            task = (label_hashes(block.task, block, "task") >> np.uint64(11)) * 2.0**-53
            # A task's rows enter together, but those of a large one no faster than the root allows.
            key = np.minimum(key, np.maximum(task, key**3))
        seen = labels.distinct(block.y, block, "class")[1] if classes else sample.classes
        times = Times.of(block.columns[TIME]) if TIME in block.columns else NO_TIMES
        own = _below(Sample([block], [key], len(block), seen, times), bound)
        sample = _merge(np.inf, [sample, own])
        if sum(map(len, sample.blocks)) > 2 * size:
            sample = _merge(size, [sample])
            bound = max(keys.max() for keys in sample.keys)
    return sample


def _merge(size: float, parts: Sequence[Sample]) -> Sample:
    merged = Sample(
        [block for part in parts for block in part.blocks],
        [keys for part in parts for keys in part.keys],
        sum(part.rows for part in parts),
        labels.union([part.classes for part in parts], "class")[0],
        Times.merge([part.times for part in parts]),
    )
    if sum(map(len, merged.blocks)) <= size:
        return merged
    return _below(merged, np.partition(np.concatenate(merged.keys), int(size))[int(size)])


def _below(sample: Sample, bound: float) -> Sample:
    blocks, keys = [], []
    for block, key in zip(sample.blocks, sample.keys, strict=True):
        if (kept := key <= bound).any():
            blocks.append(block if kept.all() else block.take(kept))
            keys.append(key[kept])
    return replace(sample, blocks=blocks, keys=keys)
