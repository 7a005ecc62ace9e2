"""What the compiled kernels share: the decorator, and BLAS and LAPACK calls that need no GIL."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "error_model": "numpy"}
_intrinsic: Any = intrinsic


def kernel(function: Function) -> Function:
    """Compile on first use and cache on disk. Arithmetic keeps the order it is written in."""
    return cast(Function, numba.njit(fastmath={"contract"}, **_OPTIONS)(function))


def summing_kernel(function: Function) -> Function:
    """A `kernel` that may reorder arithmetic, which lets dot products use vector registers."""
    return cast(Function, numba.njit(fastmath={"contract", "reassoc"}, **_OPTIONS)(function))


def frozen(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A contiguous read-only view: numba would compile writable arrays a second time."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def frozen_floats(array: np.ndarray) -> np.ndarray:
    """`frozen`, as one of the two element types that the kernels are compiled for."""
    return frozen(array, np.float32 if array.dtype == np.float32 else np.float64)


def _routine(library: str, name: str, arguments: int) -> Any:
    """Linked by name, because numba cannot cache a function that holds a ctypes pointer."""
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    llvmlite.binding.add_symbol(f"mtl_dask_{name}", address)
    return types.ExternalFunction(f"mtl_dask_{name}", types.void(*[types.uintp] * arguments))


# SciPy's Python wrappers of these hold the GIL.
_dgemm = _routine("blas", "dgemm", 13)
_dposv, _dpotri = _routine("lapack", "dposv", 8), _routine("lapack", "dpotri", 5)


@_intrinsic
def _reference(_: Any, value: Any) -> Any:
    """The address of a stack copy of `value`: Fortran takes every argument by reference."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot = numba.core.cgutils.alloca_once_value(builder, arguments[0])
        return builder.ptrtoint(slot, context.get_value_type(types.uintp))

    return types.uintp(value), generate


@kernel
def add_cross_products(
    tile: np.ndarray, rows: int, first: int, stop: int, keep: float, out: np.ndarray
) -> None:
    """out[first:stop, :stop] = keep * itself + tile[:rows, first:stop].T @ tile[:rows, :stop]"""
    tile_step, out_step = _reference(np.int32(tile.shape[1])), _reference(np.int32(out.shape[1]))
    _dgemm(
        _reference(np.uint8(78)),  # "N"
        _reference(np.uint8(84)),  # "T"
        _reference(np.int32(stop)),
        _reference(np.int32(stop - first)),
        _reference(np.int32(rows)),
        _reference(np.float64(1)),
        tile.ctypes.data,
        tile_step,
        tile.ctypes.data + np.uintp(8 * first),
        tile_step,
        _reference(np.float64(keep)),
        out.ctypes.data + np.uintp(8 * first * out.shape[1]),
        out_step,
    )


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


@_intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.uintp), generate


@numba.njit(inline="always")
def prefetch_row(matrix: np.ndarray, row: int) -> None:
    """Start loading a row that is needed soon: the processor cannot foresee a gather."""
    size = matrix.strides[0]
    address = matrix.ctypes.data + np.uintp(row * size)
    for line in range(0, min(size, 512) + 56, 64):
        _prefetch(address + np.uintp(line))
