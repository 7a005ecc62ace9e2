"""A zarr array whose chunks pass a check before zarr decodes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import zarr
from zarr.storage import StorePath, WrapperStore

from mtl_dask.errors import StorageError

#: Raises a ValueError about a chunk's stored bytes.
Check = Callable[[np.ndarray], None]


def with_checked_chunks(array: Any, check: Check) -> Any:
    place = StorePath(_CheckedStore(array.store, check), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, place))


class _CheckedStore(WrapperStore[Any]):
    def __init__(self, store: Any, check: Check) -> None:
        super().__init__(store)
        self._check = check

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if (chunk := await super().get(key, prototype, byte_range)) is not None:
            try:
                self._check(chunk.as_numpy_array())
            except ValueError as error:
                raise StorageError(f"chunk {key} of {self._store} is damaged: {error}") from error
        return chunk
