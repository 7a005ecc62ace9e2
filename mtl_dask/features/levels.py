"""The levels of a column as text."""

from typing import Any

import numpy as np

from mtl_dask.core.labels import normalized
from mtl_dask.formula.levels import float_text


def level_texts(values: Any, exact: bool = False) -> np.ndarray:
    """Levels are text, so that 7, 7.0 and "7" are one level whatever type a file gave them.

    Different values may have the same text, unless it is to be `exact`.
    """
    array = np.asarray(values)
    items = list(array.astype("datetime64[us]")) if array.dtype.kind == "M" else array.tolist()
    texts = [float_text(v, exact) if isinstance(v, float) else str(v) for v in items]
    return np.array(texts, object) if exact else normalized(np.array(texts, object))
