"""The pass that turns a source into moments."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.errors import LimitError
from mtl_dask.moments import Accumulator, Moments
from mtl_dask.moments.shuffle import shard_moments

Accumulate = Callable[..., Moments]

#: Moments on a cluster are sharded past this size, or past this share of a thread's memory.
WHOLE_BYTES, WHOLE_SHARE = 2**29, 1 / 8


def scan_moments(source: Source, *, classes: bool = False, folds: int = 1) -> Moments:
    """The moments of a source whose features are all numeric; with `classes`, y holds labels."""
    accumulate = accumulation(source, classes, folds)
    return scan(source.in_any_order(), accumulate, Moments.merge, "Accumulating")


def scan_or_shard(
    source: Source,
    client: Any,
    accumulate: Accumulate,
    shard_of: Callable[[Block, int], np.ndarray],
) -> Moments | list[Any]:
    """The moments here if they are small, else on the workers.

    Nothing tells the number of tasks beforehand, so a plain scan goes first and gives up as soon
    as it passes its budget. Rows in mixed order show that within their first blocks.
    """
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    shares = [w["memory_limit"] / w["nthreads"] * WHOLE_SHARE for w in workers if w["memory_limit"]]
    budget = min([WHOLE_BYTES, *shares])
    source, within = source.in_any_order(), partial(_within, budget, accumulate)
    if moments := scan(source, within, partial(_merged_within, budget), "Accumulating"):
        return moments
    return shard_moments(source, client, accumulate, shard_of)


def accumulation(source: Source, classes: bool, folds: int = 1) -> Accumulate:
    """The function from blocks of this source to their moments."""
    targets = () if classes else source.schema.target
    return partial(_accumulate, partial(Accumulator, source.schema.numeric, targets, folds))


def _accumulate(
    start: Callable[..., Accumulator], blocks: Iterator[Block], **options: Any
) -> Moments:
    accumulator = start(**options)
    for block in blocks:
        accumulator.add(block)
    return accumulator.result()


def _within(budget: float, accumulate: Accumulate, blocks: Iterator[Block]) -> Moments | None:
    try:
        return accumulate(blocks, budget=budget)
    except LimitError:
        return None


def _merged_within(budget: float, parts: Sequence[Moments | None]) -> Moments | None:
    with suppress(LimitError):
        if (
            all(parts)
            and (merged := Moments.merge(list(filter(None, parts)))).cells.nbytes <= budget
        ):
            return merged
    return None
