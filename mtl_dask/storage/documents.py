"""Nested JSON values and NumPy arrays, stored as JSON text and an .npz file, never a pickle."""

import io
import json
import threading
from typing import Any

import numpy as np

#: NumPy parses a header with `ast`, which fails in Python 3.11 if two threads do so at once.
LOADING_ARRAYS = threading.Lock()


def dump(document: Any) -> tuple[Any, bytes]:
    """The document as plain JSON values that refer to its arrays, and those arrays' bytes."""
    arrays: dict[str, Any] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{value!r} cannot be stored as JSON or as an array")
        if value.dtype == object:
            return {"$text": value.tolist()}
        arrays[name := f"a{len(arrays)}"] = value
        return {"$array": name}

    # JSON has no infinity or NaN.
    values = json.loads(
        json.dumps(document, default=plain), parse_constant=lambda c: {"$number": c}
    )
    np.savez(buffer := io.BytesIO(), **arrays)
    return values, buffer.getvalue()


def restore(values: Any, arrays: io.BytesIO) -> Any:
    """The inverse of `dump`."""
    with LOADING_ARRAYS, np.load(arrays, allow_pickle=False) as archive:

        def rich(fields: dict[str, Any]) -> Any:
            if fields.keys() == {"$array"}:
                return archive[fields["$array"]]
            if fields.keys() == {"$number"}:
                return float(fields["$number"])
            return np.array(fields["$text"], object) if fields.keys() == {"$text"} else fields

        return json.loads(json.dumps(values), object_hook=rich)
