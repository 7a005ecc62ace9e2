"""Refuse a table's row whose task, weight or offset cannot be used, and name the column."""

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema


def checked_sides(schema: Schema, block: Block) -> Block:
    """Later steps would refuse the same rows, but no longer know the columns' names."""
    if not schema.tabular:
        return block
    block.checked_weight(schema.weight)
    if block.task is not None and block.task.dtype.kind not in "iub":
        problem = f"column {schema.task!r}: the task label is missing (NaN)"
        _refuse(block, pd.isna(block.task), problem)
    if block.offset is not None:
        problem = f"column {schema.offset!r}: the offset is missing (NaN)"
        _refuse(block, np.isnan(block.offset), problem)
    return block


def _refuse(block: Block, missing: np.ndarray, problem: str) -> None:
    if missing.any():
        block.require(~missing | (block.weights == 0), problem)
