"""A row's identity, which splits go by. It never follows from the row's values.

Rows are numbered through the whole source, so the same rows get the same ids in any container,
chunking or file layout. Where files come and go, a row is known by its file and its row number.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine import executor
from mtl_dask.engine.scan import run_graph
from mtl_dask.engine.source import Part, Source

#: The key of the ids in `Block.columns`.
ROW_ID = "row:id"


def row_ids(block: Block) -> np.ndarray:
    """As uint64. A block that no source has numbered goes by its positions."""
    return block.columns[ROW_ID] if ROW_ID in block.columns else _positions(block)


def with_row_ids(source: Source) -> Source:
    """Number the rows, unless they have ids. Parts of unknown length cost a pass to count."""
    if all(isinstance(part.read, _WithIds) for part in source.parts):
        return source
    starts = accumulate(_lengths(source), initial=0)
    parts = [
        replace(part, read=_WithIds(part.read, start, in_file=False))
        for part, start in zip(source.parts, starts, strict=False)
    ]
    return replace(source, parts=parts)


def with_file_row_ids(part: Part, file_name: str) -> Part:
    """Ids that a file's rows keep, whatever other files are read with it."""
    first = int.from_bytes(hashlib.sha256(file_name.encode(errors="replace")).digest()[:7])
    return replace(part, read=_WithIds(part.read, first, in_file=True))


@dataclass(frozen=True)
class _WithIds:
    read: Callable[..., Iterable[Block]]
    first: int
    in_file: bool

    def __call__(self, *inputs: Any) -> Iterator[Block]:
        first = self.first
        for block in self.read(*inputs):
            if ROW_ID in block.columns:
                yield block
                continue
            ids = (_positions(block) if self.in_file else _ranks(block)) + np.uint64(first)
            yield replace(block, columns={**block.columns, ROW_ID: ids})
            first += 0 if self.in_file else len(block)


def _positions(block: Block) -> np.ndarray:
    positions = range(len(block)) if block.positions is None else block.positions
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.uint64)
    return positions.astype(np.uint64)


def _ranks(block: Block) -> np.ndarray:
    """Each row's place in the block as its file had it: a store groups rows by task."""
    if not isinstance(block.positions, np.ndarray) or not len(block):
        return np.arange(len(block), dtype=np.uint64)
    offsets = block.positions - block.positions.min()
    present = np.zeros(offsets.max() + 1, bool)
    present[offsets] = True
    return (offsets if present.all() else present.cumsum()[offsets] - 1).astype(np.uint64)


def _lengths(source: Source) -> list[int]:
    if source.n_rows is not None or len(source.parts) == 1:
        return [part.rows or 0 for part in source.parts]
    graph, keys = run_graph(replace(source, steps=()), [[part] for part in source.parts], _count)
    client = None if source.in_memory else executor.current_client()
    return executor.compute(graph, keys, client, {}, lambda steps: None)


def _count(blocks: Iterator[Block]) -> int:
    return sum(map(len, blocks))
