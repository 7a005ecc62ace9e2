"""The pass that turns a source into moments."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from mtl_dask.core.block import Block
from mtl_dask.engine.executor import current_client
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.errors import LimitError
from mtl_dask.moments import Accumulator, Moments
from mtl_dask.moments.shuffle import shard_moments
from mtl_dask.moments.statistics import Statistics

Start = Callable[..., Accumulator]

#: Moments on a cluster are sharded past this size, or past this share of a thread's memory.
WHOLE_BYTES, WHOLE_SHARE = 2**29, 1 / 8


def scan_moments(source: Source, *, classes: bool = False, **layout: Any) -> Moments:
    """The moments of a source whose features are all numeric; with `classes`, y holds labels.

    The `layout` of the cells is as for an `Accumulator`.
    """
    accumulate = partial(_accumulate, _accumulator(source, classes, layout))
    return scan(source.in_any_order(), accumulate, Moments.merge, "Accumulating")


def scan_statistics(
    source: Source, *, classes: bool = False, shard: bool = True, **layout: Any
) -> Statistics:
    """The same moments: here if they are small or there is no cluster, else on its workers.

    Nothing tells the number of tasks beforehand, so a plain scan goes first and gives up as soon
    as it passes its budget. Rows in mixed order show that within their first blocks.
    """
    may_shard = shard and not source.in_memory and source.schema.task is not None
    if not (client := current_client() if may_shard else None):
        return Statistics.whole(scan_moments(source, classes=classes, **layout))
    budget, start = whole_budget(client), _accumulator(source, classes, layout)
    source, within = source.in_any_order(), partial(_within, budget, start)
    if moments := scan(source, within, partial(_merged_within, budget), "Accumulating"):
        return Statistics.whole(moments)
    return Statistics.sharded(client, shard_moments(source, client, start, budget))


def whole_budget(client: Any) -> float:
    """The most bytes of moments that a cluster keeps in one piece."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    shares = [w["memory_limit"] / w["nthreads"] * WHOLE_SHARE for w in workers if w["memory_limit"]]
    return float(min([WHOLE_BYTES, *shares]))


def _accumulator(source: Source, classes: bool, layout: dict[str, Any]) -> Start:
    schema = source.schema
    targets = () if classes else schema.target
    layout = layout | {"frequency_weights": schema.frequency_weights}
    return partial(Accumulator, schema.numeric, targets, **layout)


def _accumulate(start: Start, blocks: Iterator[Block], budget: float = math.inf) -> Moments:
    accumulator = start(budget=budget)
    for block in blocks:
        accumulator.add(block)
    return accumulator.result()


def _within(budget: float, start: Start, blocks: Iterator[Block]) -> Moments | None:
    try:
        return _accumulate(start, blocks, budget)
    except LimitError:
        return None


def _merged_within(budget: float, parts: Sequence[Moments | None]) -> Moments | None:
    if None in parts:
        return None
    try:
        merged = Moments.merge(list(filter(None, parts)))
    except LimitError:
        return None
    return merged if merged.cells.nbytes <= budget else None
