"""Rows that exceed memory come from the disk on every pass, so they are read during the work."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mtl_dask.core.block import Block
from mtl_dask.core.limits import machine_memory
from mtl_dask.engine.source import Source
from mtl_dask.storage.reading import bypass_page_cache

#: Anything this small fits, and asking would import distributed.
SMALL_BYTES = 2**30


def exceeds_memory(source: Source, client: Any) -> bool:
    """That of all the machines that read it, which are taken to be like this one."""
    if source.in_memory or source.graph or source.nbytes <= SMALL_BYTES:
        return False
    workers = client.scheduler_info(n_workers=-1)["workers"].values() if client else ()
    return source.nbytes > machine_memory() * max(1, len({worker["host"] for worker in workers}))


def read_ahead(blocks: Iterator[Block]) -> Iterator[Block]:
    """The same blocks, each read by another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, initializer=bypass_page_cache) as reader:
        coming = reader.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = reader.submit(next, blocks, None)
            yield block
