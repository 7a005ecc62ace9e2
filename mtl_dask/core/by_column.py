"""A table's columns in the place of a matrix, turned into rows only if and when those are needed.

Turning a large block at once costs more than scoring it. So scoring reads the columns as they are,
and accumulating turns a piece at a time, which stays in cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mtl_dask.kernels.compilation import inlined, intrinsic, kernel

#: The columns that a kernel takes at once: few enough streams to prefetch, and whole cache lines.
GROUP = 8
#: The rows that it takes through all groups before it goes on.
STRIP = 256
#: Below this many rows, handling each column costs more than copying the values.
SHORT_ROWS = 4096


class ByColumn(NDArrayOperatorsMixin):
    """Acts as the row-major array of some columns: float32 if they all are, else float64."""

    def __init__(self, columns: Sequence[np.ndarray]) -> None:
        self.columns, self.shape = columns, (len(columns[0]), len(columns))
        self.dtype = np.dtype("f4" if all(c.dtype == np.float32 for c in columns) else "f8")
        self.nbytes = self.shape[0] * self.shape[1] * self.dtype.itemsize
        self._rows: np.ndarray | None = None

    def through(self, run: Callable[..., None], *arguments: Any) -> None:
        """Call a kernel with the columns' addresses, which `column_group` reads, and their type.

        A tuple of the arrays would be compiled anew for each length.
        """
        with self._addresses() as addresses:
            run(addresses, self.dtype, *arguments)

    def in_pieces(self, cuts: Sequence[slice]) -> Iterator[np.ndarray]:
        """The rows of each cut. A piece is overwritten by the next, and so stays in cache."""
        if self._rows is not None:
            yield from (self._rows[cut] for cut in cuts)
            return
        rows = np.empty((max(cut.stop - cut.start for cut in cuts), self.shape[1]), self.dtype)
        with self._addresses() as addresses:
            for cut in cuts:
                piece = rows[: cut.stop - cut.start]
                _interleave(addresses + cut.start * self.dtype.itemsize, self.dtype, piece)
                yield piece

    @contextmanager
    def _addresses(self) -> Iterator[np.ndarray]:
        """Columns that had to be converted last as long as the context."""
        columns = [np.ascontiguousarray(column, self.dtype) for column in self.columns]
        yield np.array([column.ctypes.data for column in columns + columns[-1:] * GROUP], np.uintp)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._rows is None:
            self.through(_interleave, matrix := np.empty(self.shape, self.dtype))
            self._rows = matrix
        return np.array(self._rows, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, /, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(each) if isinstance(each, ByColumn) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and self._rows is None:
            return ByColumn([column[index] for column in self.columns])
        return np.asarray(self)[index]

    def __sizeof__(self) -> int:
        return self.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        # NumPy asks for its private protocols before `__array__`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)


@intrinsic
def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(dtype.dtype)(address, dtype), generate


@inlined
def column_group(addresses: np.ndarray, dtype: np.dtype, first: int) -> Any:
    """Pointers to the GROUP columns from `first` on. Past the last column, that one repeats."""
    a, b, c, d, e, f, g, h = addresses[first : first + GROUP]
    front = _pointer(a, dtype), _pointer(b, dtype), _pointer(c, dtype), _pointer(d, dtype)
    return (*front, _pointer(e, dtype), _pointer(f, dtype), _pointer(g, dtype), _pointer(h, dtype))


@kernel
def _interleave(addresses: np.ndarray, dtype: np.dtype, out: np.ndarray) -> None:
    rows, n = out.shape
    for top in range(0, rows, STRIP):
        for first in range(0, n, GROUP):
            group, count = column_group(addresses, dtype, first), n - first
            # Unsigned, or numba would test each index for being negative.
            for row in range(np.uintp(top), np.uintp(min(top + STRIP, rows))):
                for k in range(GROUP):
                    if k < count:
                        out[row, np.uintp(first + k)] = group[k][row]
