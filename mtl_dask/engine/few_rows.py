"""Rows that are fewer than their features are smaller than their moments, so they are kept."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.limits import require_memory
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Part, Source, chained


def if_wide(source: Source) -> Source | None:
    """The encoded source read into memory, if it is wide and not empty."""
    # Data with fewer rows is wide. Each target column repeats the rows, as a task.
    limit = -(-len(source.schema.numeric) // len(source.schema.target))
    if (source.n_rows or 0) >= limit:
        return None
    if source.n_rows is not None:
        _require_dual_memory(source.n_rows)
    # Without a row count, read more and more parts: most data shows its length in the first.
    blocks: list[Block] = []
    start, size = 0, 1 if source.n_rows is None else len(source.parts)
    while start < len(source.parts):
        some = replace(source, parts=source.parts[start : start + size])
        blocks += scan(some, partial(_at_most, limit), chained)
        if sum(map(len, blocks)) >= limit:
            return None
        start, size = start + size, 4 * size
    rows = sum(map(len, blocks))
    _require_dual_memory(rows)
    held = Source(source.schema, [Part(partial(iter, blocks), rows, rows)], in_memory=True)
    return held if rows else None


def _require_dual_memory(rows: int) -> None:
    require_memory(
        5 * 8 * rows**2,
        f"The dual form of {rows:,} rows",
        "Reduce the features' dimension first, or use the sparse models.",
    )


def _at_most(limit: int, blocks: Iterator[Block]) -> list[Block]:
    kept: list[Block] = []
    for block in blocks:
        kept.append(block.take(np.arange(min(len(block), limit))))
        if (limit := limit - len(block)) <= 0:
            break
    return kept
