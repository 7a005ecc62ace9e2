"""Moments too large for one process: each row goes to the worker that holds its task's shard."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from operator import getitem
from typing import Any

import numpy as np

from mtl_dask.core import progress
from mtl_dask.core.block import Block
from mtl_dask.core.threads import slices
from mtl_dask.engine.scan import HELD_BYTES, plan_runs, run_graph
from mtl_dask.engine.source import Source
from mtl_dask.engine.waiting import as_done
from mtl_dask.moments import Moments
from mtl_dask.moments.hashing import label_hashes

#: Many small shards, because updating one takes twice its size for a moment.
SHARDS_PER_THREAD = 16
#: The rows on their way at any time, in runs for each thread.
WAVE_RUNS = 2


def shard_moments(
    source: Source,
    client: Any,
    accumulate: Callable[..., Moments],
) -> list[Any]:
    """Futures of moments with no task in common."""
    threads = client.nthreads()
    homes = [worker for worker in sorted(threads) for _ in range(threads[worker])]
    split = partial(_split, len(homes))
    runs, size = plan_runs(source, client, HELD_BYTES), WAVE_RUNS * len(homes)
    shards: list[Any] = [None] * (len(homes) * SHARDS_PER_THREAD)
    with progress.track("Accumulating by shard", len(source.parts)) as advance:
        for first in range(0, len(runs), size):
            wave, parcels = runs[first : first + size], []
            for home, share in zip(homes, slices(len(wave), WAVE_RUNS), strict=False):
                graph, keys = run_graph(source, wave[share], split)
                parcels += client.get(graph, keys, sync=False, **_near(home))
            for group, home in enumerate(homes):
                submit = partial(client.submit, pure=False, **_near(home))
                delivered = [submit(getitem, parcel, group) for parcel in parcels]
                for number in range(SHARDS_PER_THREAD):
                    shard = group * SHARDS_PER_THREAD + number
                    update = accumulate, shards[shard], delivered, number, first + size >= len(runs)
                    shards[shard] = submit(_updated, *update)
            del parcels, delivered
            for _ in as_done(client, shards):
                pass
            advance(sum(map(len, wave)))
    return shards


def _near(worker: str) -> dict[str, Any]:
    """A preference only: if the worker is lost, another one redoes its part."""
    return {"workers": [worker], "allow_other_workers": True}


def _split(groups: int, blocks: Iterator[Block]) -> list[list[list[Block]]]:
    """For each group of shards, for each of its shards, the blocks that go there."""
    count = groups * SHARDS_PER_THREAD
    pieces: list[list[Block]] = [[] for _ in range(count)]
    for block in blocks:
        shard = (label_hashes(block.task, block, "task") % count).astype(np.min_scalar_type(count))
        order, stops = np.argsort(shard, kind="stable"), np.bincount(shard, None, count).cumsum()
        grouped = block.take(order)
        for piece, (start, stop) in zip(pieces, pairwise([0, *stops]), strict=True):
            piece.append(grouped.take(slice(start, stop)))
    return [pieces[at : at + SHARDS_PER_THREAD] for at in range(0, count, SHARDS_PER_THREAD)]


def _updated(
    accumulate: Callable[..., Moments],
    earlier: Moments | None,
    parcels: Sequence[list[list[Block]]],
    number: int,
    last: bool,
) -> Moments:
    blocks = [block for parcel in parcels for block in parcel[number]]
    moments = accumulate(blocks, earlier=earlier if earlier and len(earlier.cells) else None)
    return Moments.merge([moments]) if last else moments
