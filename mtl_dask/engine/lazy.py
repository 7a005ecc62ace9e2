"""A function of each row, as a lazy Dask array."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import Alias

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import run_graph
from mtl_dask.engine.source import Source


def map_rows(source: Source, function: Callable[[Block], np.ndarray], empty: np.ndarray) -> Any:
    """One chunk per part. `empty` is what the function would give for no rows."""
    import dask.array as da

    runs: Sequence[Any] = [[part] for part in source.parts] or [[]]
    graph, keys = run_graph(source, runs, partial(_concatenate, function, empty))
    name = f"rows-{keys[0][0]}"
    for number, key in enumerate(keys):
        chunk: Any = (name, number, *[0] * (empty.ndim - 1))
        graph[chunk] = Alias(chunk, key)
    heights = tuple(np.nan if part.rows is None else part.rows for part in source.parts) or (0,)
    return da.Array(graph, name, (heights, *((size,) for size in empty.shape[1:])), meta=empty)


def _concatenate(
    function: Callable[[Block], np.ndarray], empty: np.ndarray, blocks: Iterator[Block]
) -> np.ndarray:
    return np.concatenate([empty, *map(function, blocks)])
