"""What the compiled kernels share: their decorators, and the forms in which they take arrays."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba.extending
import numpy as np

from mtl_dask.kernels.cache import enable_cache, file_digest

Function = TypeVar("Function", bound=Callable[..., Any])

intrinsic: Any = numba.extending.intrinsic
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
    "no_cfunc_wrapper": True,
}
#: Rows with gaps between them are copied up to this size, which spares compiling for that layout.
_COPIED_BYTES = 2**22


def kernel(function: Function) -> Function:
    """Compile on first use and cache on disk. Arithmetic keeps the order it is written in."""
    return _cached(function, _OPTIONS)


def summing_kernel(function: Function) -> Function:
    """A `kernel` that may reorder arithmetic, which lets dot products use vector registers."""
    return _cached(function, _OPTIONS | {"fastmath": {"contract", "reassoc"}})


def _cached(function: Function, options: dict[str, Any]) -> Function:
    dispatcher = numba.njit(**options)(function)
    if numba.extending.is_jitted(dispatcher):
        enable_cache(dispatcher)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """A piece of a kernel that costs no call, counts no references, and so may not allocate."""
    file_digest(function.__code__.co_filename)
    return numba.extending.register_jitable(forceinline=True, _nrt=False, **_OPTIONS)(function)


def frozen(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A contiguous read-only view: numba would compile writable arrays a second time."""
    return _read_only(np.ascontiguousarray(array, dtype))


def frozen_floats(array: np.ndarray) -> np.ndarray:
    """`frozen`, as one of the two element types that the kernels are compiled for."""
    return frozen(array, np.float32 if array.dtype == np.float32 else np.float64)


def frozen_rows(X: np.ndarray) -> np.ndarray:
    """`frozen_floats` for kernels that take a row at a time: adjacent columns need no copy."""
    adjacent = X.dtype in (np.float32, np.float64) and X.strides[1] == X.itemsize
    return _read_only(X) if adjacent and X.nbytes > _COPIED_BYTES else frozen_floats(X)


def frozen_csr(X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, the bounds of each row among them, and their columns."""
    return frozen_floats(X.data), frozen(X.indptr, np.int64), frozen(X.indices, np.int32)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
