"""The statistics of several sets of rows as one, on a cluster if they are too large for here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.engine.executor import current_client, parallelism
from mtl_dask.engine.partitions import Partitions
from mtl_dask.moments.labelled import Moments
from mtl_dask.moments.scanning import whole_budget
from mtl_dask.moments.shuffle import SHARDS_PER_THREAD
from mtl_dask.moments.statistics import Statistics


def merge_statistics(parts: Sequence[Statistics], may_shard: bool = True) -> Statistics:
    client = current_client() if may_shard else None
    if len(parts) == 1 and (client or not parts[0].is_sharded):
        return parts[0]
    budget = whole_budget(client) if client else np.inf
    if client is None or all(_is_small(part, budget) for part in parts):
        merged = Statistics.whole(Moments.merge([part.gathered() for part in parts]))
        if client is None or _is_small(merged, budget):
            return merged
        parts = [merged]
    futures = [future for part in parts for future in _on_workers(client, part.partitions)]
    count = SHARDS_PER_THREAD * parallelism(client)
    # The shards of a scan hash tasks alike, so each has tasks of only a few of the new ones.
    found = Partitions[Moments](futures, client).map(partial(_shards_in, count))
    inputs: dict[int, list[Any]] = {}
    for future, shards in zip(futures, found, strict=True):
        for shard in shards:
            inputs.setdefault(shard, []).append(future)
    merge = partial(client.submit, _merged_shard, count, pure=False)
    return Statistics.sharded(client, [merge(shard, inputs[shard]) for shard in sorted(inputs)])


def _is_small(statistics: Statistics, budget: float) -> bool:
    return not statistics.is_sharded and statistics.gathered().cells.nbytes <= budget


def _on_workers(client: Any, partitions: Partitions[Moments]) -> list[Any]:
    parts = partitions.parts if partitions.client else client.scatter(partitions.parts, hash=False)
    for step in partitions.steps:
        parts = client.map(step, parts, pure=False)
    return list(parts)


def _shard_of_cells(count: int, moments: Moments) -> np.ndarray:
    return (pd.util.hash_array(moments.tasks) % count)[moments.task]


def _shards_in(count: int, moments: Moments) -> list[int]:
    return list(map(int, np.unique(_shard_of_cells(count, moments))))


def _merged_shard(count: int, shard: int, parts: Sequence[Moments]) -> Moments:
    pieces = []
    for part in parts:
        shards = _shard_of_cells(count, part)
        # The products that were summed over all of a part's tasks must count once.
        shared = part.shared if shard == shards.min() else None
        pieces.append(replace(part.select(shards == shard), shared=shared).without_unused_labels())
    return Moments.merge(pieces)
