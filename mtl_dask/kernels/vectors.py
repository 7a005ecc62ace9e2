"""Vectors of float64 for the compiled kernels, with arithmetic between them and numbers.

numba vectorises only long loops, and a row is short. Kernels that work across a row therefore say
so with these, and LLVM maps them onto whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import models, overload, register_model

from mtl_dask.kernels.compilation import inlined, intrinsic, kernel

# numba compiles for this machine, unless its environment variables name another.
_CHOSEN = vars(numba.config)["CPU_FEATURES"]
_FEATURES = llvmlite.binding.get_host_cpu_features().flatten() if _CHOSEN is None else _CHOSEN
LANES = 8 if "+avx512f" in _FEATURES else 4
#: Lanes are chosen by the bits of an integer. Memory is not touched for the others.
ALL = 2**LANES - 1
#: For annotations, as vectors exist only inside kernels.
Vector: TypeAlias = Any

_WORD, _DOUBLES = ir.IntType(32), ir.VectorType(ir.DoubleType(), LANES)


class _VectorType(types.Type):
    pass


_vector = _VectorType(f"float64x{LANES}")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _DOUBLES))


@kernel
def aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """It starts on a cache line, so that no vector straddles two."""
    memory = np.zeros(rows * columns + 8)
    skip = (64 - np.int64(memory.ctypes.data % np.uintp(64))) // 8
    return memory[skip : skip + rows * columns].reshape((rows, columns))


@inlined
def first_lanes(count: int) -> int:
    return (1 << min(max(count, 0), LANES)) - 1


@intrinsic
def repeated(_: Any, number: Any) -> Any:
    """A number in every lane."""
    return _vector(types.float64), lambda _, builder, __, values: _as_vector(builder, *values)


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """matrix[row, column:] in the chosen lanes, and zero in the others. Columns are adjacent."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.VectorType(context.get_data_type(matrix.dtype), LANES)
        name = f"masked.load.v{LANES}f{matrix.dtype.bitwidth}.p0"
        loaded = _call(
            builder, name, kind, [*_masked(context, builder, matrix, *values), kind(None)]
        )
        return loaded if kind == _DOUBLES else builder.fpext(loaded, _DOUBLES)

    return _vector(matrix, *[types.intp] * 3), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, lanes: Any, vector: Any) -> Any:
    """The inverse of `load`, for a matrix of float64."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        place = _masked(context, builder, matrix, *values[:-1])
        _call(builder, f"masked.store.v{LANES}f64.p0", ir.VoidType(), [values[-1], *place])

    return types.void(matrix, *[types.intp] * 3, _vector), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        name, double = f"vector.reduce.fadd.v{LANES}f64", ir.DoubleType()
        return _call(builder, name, double, [double(-0.0), *values], fastmath=["reassoc"])

    return types.float64(_vector), generate


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, offset: Any) -> Any:
    """Start to fetch a row, from so many bytes on, into the second cache. It need not exist."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = builder.gep(_row_start(context, builder, matrix, *values[:2]), values[2:])
        _call(builder, "prefetch.p0", ir.VoidType(), [address, _WORD(0), _WORD(2), _WORD(1)])

    return types.void(matrix, types.intp, types.intp), generate


@inlined
def prefetch_row(matrix: Any, row: int) -> None:
    """The processor cannot foresee a gather, but does follow a long row once it has begun."""
    for offset in range(0, min(matrix.shape[1] * matrix.itemsize, 512) + 56, 64):
        prefetch(matrix, row, offset)


def _as_vector(builder: Any, value: Any) -> Any:
    if value.type == _DOUBLES:
        return value
    first = builder.insert_element(_DOUBLES(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, LANES)(None))


def _row_start(context: Any, builder: Any, matrix: Any, value: Any, row: Any) -> Any:
    array = context.make_array(matrix)(context, builder, value)
    start = builder.bitcast(array.data, ir.IntType(8).as_pointer())
    return builder.gep(start, [builder.mul(row, builder.extract_value(array.strides, 0))])


def _masked(context: Any, builder: Any, matrix: Any, *values: Any) -> list[Any]:
    """LLVM's address, alignment and mask."""
    (value, row, column, lanes), entry = values, context.get_data_type(matrix.dtype)
    start = builder.bitcast(_row_start(context, builder, matrix, value, row), entry.as_pointer())
    address = builder.bitcast(
        builder.gep(start, [column]), ir.VectorType(entry, LANES).as_pointer()
    )
    bits = builder.trunc(lanes, ir.IntType(LANES))
    return [address, _WORD(1), builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES))]


def _call(builder: Any, name: str, result: Any, values: list[Any], **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, values, **options)


def _define(instruction: str, *operators: Callable[..., Any]) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            vectors = [_as_vector(builder, value) for value in values]
            return getattr(builder, instruction)(*vectors, flags=["contract"])

        kinds = [kind if kind == _vector else types.float64 for kind in (left, right)]
        return _vector(*kinds), generate

    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: apply(a, b)) if _vector in (a, b) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)
