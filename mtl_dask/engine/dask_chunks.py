"""The chunks of Dask collections, lined up and keyed for `scan`."""

import sys
from typing import Any

import numpy as np
import scipy.sparse as sp
from dask.base import is_dask_collection


def is_zarr(array: Any) -> bool:
    return "zarr" in sys.modules and isinstance(array, sys.modules["zarr"].Array)


def as_dask_array(array: Any) -> Any:
    import dask.array as da

    if is_dask_collection(array):
        return array
    if is_zarr(array):
        return da.from_zarr(array)
    return da.from_array(array if sp.issparse(array) else np.asarray(array), -1, name=False)


def with_known_chunks(array: Any) -> Any:
    """Unknown chunk sizes cost a pass, but nothing else shows that two arrays line up."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape[0]) else array


def chunk_graph(collections: list[Any]) -> tuple[dict[Any, Any], list[tuple[Any, ...]]]:
    """The graph of collections with equal partitions, and their keys for each partition."""
    graph, keys = {}, []
    for collection in collections:
        chunks = collection.to_delayed()
        chunks = chunks.ravel() if isinstance(chunks, np.ndarray) else chunks
        graph.update(chunks[0].dask)
        keys.append([chunk.key for chunk in chunks])
    return graph, list(zip(*keys, strict=True))
