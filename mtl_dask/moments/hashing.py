"""Numbers that look random but follow from a label alone."""

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import distinct


def label_hashes(column: Column, block: Block, role: str) -> np.ndarray:
    """One for each row, as uint64. They keep all of a label's bits, as ids may differ in one."""
    if column.dtype.kind == "i":
        # Integers are quicker to hash than to tell apart.
        return pd.util.hash_array(column.astype(np.int64))
    codes, labels = distinct(column, block, role)
    return pd.util.hash_array(labels)[codes]
