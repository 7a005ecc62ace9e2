"""Moments too large for one process: each row goes to the worker that holds its task's shard."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from operator import getitem
from typing import Any, Self

import numpy as np

from mtl_dask.core import progress
from mtl_dask.core.block import Block
from mtl_dask.core.threads import even_slices
from mtl_dask.engine.scan import plan_runs, run_graph
from mtl_dask.engine.source import Source, chained
from mtl_dask.engine.waiting import wait
from mtl_dask.errors import ClusterError
from mtl_dask.moments import Accumulator, Moments
from mtl_dask.moments.hashing import label_hashes

#: Many small shards, because sorting one, or a view of it, takes its size again for a moment.
SHARDS_PER_THREAD = 16
#: But each costs a task in every step of a fit, so it gets at least this many bytes of rows.
LEAST_BYTES = 2**20
#: The rows on their way at any time, in runs for each thread.
WAVE_RUNS = 2


def shard_moments(
    source: Source, client: Any, start: Callable[[], Accumulator], budget: float
) -> list[Any]:
    """Futures of moments with no task in common. A thread has `budget` bytes for passing rows."""
    threads = client.nthreads()
    # For each thread, its worker's address.
    homes = [worker for worker in sorted(threads) for _ in range(threads[worker])]
    per_home = int(np.clip(source.nbytes // (LEAST_BYTES * len(homes)), 1, SHARDS_PER_THREAD))
    split = partial(_split, len(homes), per_home)
    # A wave is held as it is read, as it is sent and as it arrives, and freed memory lingers.
    runs = plan_runs(source, client, max(LEAST_BYTES, int(budget) // (3 * WAVE_RUNS)))

    def submit(home: str, *call: Any) -> Any:
        return client.submit(*call, pure=False, **_near(home))

    shards = [[submit(home, _Shard, start) for _ in range(per_home)] for home in homes]
    with progress.track("Accumulating by shard", len(source.parts)) as advance:
        for number, first in enumerate(range(0, len(runs), WAVE_RUNS * len(homes))):
            wave, pieces = runs[first : first + WAVE_RUNS * len(homes)], []
            for home, share in zip(homes, even_slices(len(wave), len(homes)), strict=True):
                graph, keys = run_graph(source, wave[share], split)
                # Taken apart where they were read, so that each piece travels to one worker.
                pieces += [
                    [submit(home, getitem, run, group) for group in range(len(homes))]
                    for run in (client.get(graph, keys, sync=False, **_near(home)) if keys else [])
                ]
            shards = [
                [
                    submit(home, _Shard.add, shard, number, list(rows), k)
                    for k, shard in enumerate(own)
                ]
                for home, own, rows in zip(homes, shards, zip(*pieces, strict=True), strict=True)
            ]
            del pieces
            wait(client, chained(shards))
            advance(sum(map(len, wave)))
    return [
        submit(home, _Shard.moments, shard)
        for home, own in zip(homes, shards, strict=True)
        for shard in own
    ]


class _Shard:
    """Grows in place, since a copy in every wave would cost more than the wave's rows.

    Dask may run a task twice on the same input, so a shard knows which waves it has. If its worker
    is lost, Dask makes it anew from the first.
    """

    def __init__(self, start: Callable[[], Accumulator]) -> None:
        self._accumulator, self._begun, self._added = start(), 0, 0
        self._moments: Moments | None = None

    def add(self, wave: int, runs: Sequence[list[list[Block]]], number: int) -> Self:
        if wave < self._added:
            return self
        if wave < self._begun:
            raise ClusterError("a shard of the moments was left with part of its rows: fit again")
        self._begun += 1
        for run in runs:
            for block in run[number]:
                self._accumulator.add(block)
        # Rows that waited would keep the whole wave in memory.
        self._accumulator.flush()
        self._added += 1
        return self

    def moments(self) -> Moments:
        self._moments = self._moments or self._accumulator.result()
        return Moments.merge([self._moments])

    def __sizeof__(self) -> int:
        """Dask places and spills results by this."""
        return self._accumulator.nbytes


def _near(worker: str) -> dict[str, Any]:
    """A preference only: if the worker is lost, another one redoes its part."""
    return {"workers": [worker], "allow_other_workers": True}


def _split(homes: int, per_home: int, blocks: Iterator[Block]) -> list[list[list[Block]]]:
    """For each thread, for each of its shards, the blocks that go there."""
    count = homes * per_home
    pieces: list[list[Block]] = [[] for _ in range(count)]
    for block in blocks:
        shard = (label_hashes(block.task, block, "task") % count).astype(np.min_scalar_type(count))
        order = np.argsort(shard, kind="stable")
        stops = np.bincount(shard, minlength=count).cumsum()
        for piece, (start, stop) in zip(pieces, pairwise([0, *stops]), strict=True):
            piece.append(block.take(order[start:stop]))
    return [pieces[at : at + per_home] for at in range(0, count, per_home)]
