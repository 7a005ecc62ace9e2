"""The pass that turns a source into moments."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from mtl_dask.block import Block
from mtl_dask.data.scan import scan
from mtl_dask.data.source import Source
from mtl_dask.moments import Accumulator, Moments


def scan_moments(
    source: Source,
    *,
    classes: bool = False,
    folds: int = 1,
    fold_of: Callable[[Block], np.ndarray] | None = None,
) -> Moments:
    """The moments of a source whose features are all numeric; with `classes`, y holds labels."""
    targets = () if classes else source.schema.target
    start = partial(Accumulator, source.schema.numeric, targets, folds)
    return scan(source, partial(_accumulate, start, fold_of), Moments.merge, "Accumulating")


def _accumulate(
    start: Callable[[], Accumulator],
    fold_of: Callable[[Block], np.ndarray] | None,
    blocks: Iterator[Block],
) -> Moments:
    accumulator = start()
    for block in blocks:
        accumulator.add(block, fold_of(block) if fold_of else None)
    return accumulator.result()
