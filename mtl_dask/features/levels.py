"""The text of a level, and the other ways in which files write the same value."""

import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any

import numpy as np

from mtl_dask.core.labels import normalized

#: Without leading zeros, since 01 and 1 are different codes.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_BOOLEANS = {"true": Decimal(1), "false": Decimal(0)}


def level_texts(values: Any, exact: bool = False) -> np.ndarray:
    """Levels are text, so that 7, 7.0 and "7" are one level whatever type a file gave them.

    Different values may have the same text, unless it is to be `exact`.
    """
    array = np.asarray(values)
    items = list(array.astype("datetime64[us]")) if array.dtype.kind == "M" else array.tolist()
    texts = [_float_text(v, exact) if isinstance(v, float) else str(v) for v in items]
    return np.array(texts, object) if exact else normalized(np.array(texts, object))


def _float_text(value: float, exact: bool) -> str:
    if value.is_integer():
        return str(int(value))
    # 0.1 stays 0.1 after it has been a float32.
    single = np.float32(value)
    return str(single if not exact and float(single) == value else value)


def level_value(text: str) -> Hashable | None:
    """The number or time that a level stands for, if any: 1, 1.0 and TRUE stand for the same."""
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    if _ISO_DATE.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text).replace(tzinfo=None)
    return _BOOLEANS.get(text.lower())
