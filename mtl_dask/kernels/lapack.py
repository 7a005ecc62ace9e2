"""LAPACK's Cholesky routines, called without the GIL, which SciPy's Python wrappers hold."""

from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba import types
from numba.extending import get_cython_function_address

from mtl_dask.kernels.compilation import intrinsic, kernel


def _routine(name: str, arguments: int) -> Any:
    """Linked by name, because numba cannot cache a function that holds a ctypes pointer."""
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    llvmlite.binding.add_symbol(f"mtl_dask_{name}", address)
    return types.ExternalFunction(f"mtl_dask_{name}", types.void(*[types.uintp] * arguments))


_dposv, _dpotri = _routine("dposv", 8), _routine("dpotri", 5)


@intrinsic
def _reference(_: Any, value: Any) -> Any:
    """The address of a stack copy of `value`: Fortran takes every argument by reference."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot = numba.core.cgutils.alloca_once_value(builder, arguments[0])
        return builder.ptrtoint(slot, context.get_value_type(types.uintp))

    return types.uintp(value), generate


@kernel
def cholesky_solve(matrix: np.ndarray, sides: np.ndarray, pivots: np.ndarray, invert: bool) -> None:
    """Replace each row of `sides` by its solution, and `matrix` by its inverse if asked to."""
    size, lower, failed = _reference(np.int32(len(matrix))), np.uint8(76), np.zeros(1, np.int32)
    count, at = _reference(np.int32(len(sides))), matrix.ctypes.data
    _dposv(_reference(lower), size, count, at, size, sides.ctypes.data, size, failed.ctypes.data)
    if failed[0]:
        raise np.linalg.LinAlgError("a ridge system is not positive definite")
    for i in range(len(matrix)):
        pivots[i] = matrix[i, i] ** 2
    if invert:
        _dpotri(_reference(lower), size, at, size, failed.ctypes.data)
        for i in range(len(matrix) * (failed[0] == 0)):
            for j in range(i):
                matrix[i, j] = matrix[j, i]
