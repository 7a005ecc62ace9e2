"""A 2-D y, each of whose columns is a task on the same rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source


def signed_columns(source: Source) -> tuple[Source, np.ndarray]:
    """Recode a 2-D y of two classes as ±1. Returns the classes too."""
    seen = scan(replace(source, parts=source.parts[:1]), _first_labels, np.concatenate)
    classes = np.array([False, True] if seen.dtype == bool else [-1 if -1 in seen else 0, 1])
    return source.map(partial(_signed, classes)), classes


def columns_as_tasks(source: Source) -> Source:
    """Repeat each block for each column of y, as a task of its own. X is not copied."""
    parts = [replace(part, rows=None) for part in source.parts]
    schema = replace(source.schema, task="task", target=("y",))
    return replace(source.flat_map(_one_block_per_column, schema), parts=parts)


def _first_labels(blocks: Iterator[Block]) -> np.ndarray:
    return next((np.unique(block.y) for block in blocks), np.empty(0))


def _signed(classes: np.ndarray, block: Block) -> Block:
    y = as_numbers(block.y, "a 2-D y")
    positive = y == 1
    problem = f"a 2-D y holds one task per column, labelled {classes[0]} or {classes[1]}; not so"
    block.require((positive | (y == classes[0])).all(axis=1), problem)
    return replace(block, y=np.where(positive, 1.0, -1.0))


def _one_block_per_column(block: Block) -> Iterator[Block]:
    for column in range(block.y.shape[1]):
        yield replace(block, y=block.y[:, column], task=np.full(len(block), column))
