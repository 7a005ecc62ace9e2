"""One of a model's results, for rows in any of the forms that a `Scorer` takes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.errors import DataError
from mtl_dask.formula.arrays import Evaluation
from mtl_dask.formula.graph import Formula
from mtl_dask.formula.operations import Expression, columns_of
from mtl_dask.formula.single_row import row_function

Rows = Mapping[str, Any] | Sequence[Mapping[str, Any]]
#: Up to this many rows, one at a time is quicker than arrays.
FEW_ROWS = 100
#: Arrays are scored in pieces whose steps have about this many entries in all.
PIECE_ENTRIES = 2**22
#: What one row raises where it has no score.
_FAILURES = (ArithmeticError, LookupError, TypeError, ValueError)
_SCALARS = frozenset({str, int, float})


class Output:
    def __init__(
        self, formula: Formula, expressions: list[Expression], classes: np.ndarray | None = None
    ) -> None:
        """With `classes`, the expressions give positions among those."""
        self._formula, self._expressions, self._classes = formula, expressions, classes
        self._steps = formula.steps_for(expressions)
        used = (name for step in self._steps for name in columns_of(formula.steps[step]))
        self.columns = tuple(dict.fromkeys(used))
        self._of_row = row_function(formula, expressions)

    def __call__(self, rows: Rows) -> Any:
        if type(rows) is not dict and not hasattr(rows, "keys"):
            return self._shaped(self._of_rows(list(rows)))
        given: Any = rows
        first: Any = (
            given.get(self.columns[0]) if self.columns else next(iter(given.values()), None)
        )
        if type(first) not in _SCALARS and _is_array(first):
            return self._shaped(self._of_arrays(given, len(first)))
        values = self._quickly(given) or self._of_rows([given])[0].tolist()
        if len(values) > 1:
            return self._shaped(np.array([values]))[0]
        return values[0] if self._classes is None else self._classes.item(int(values[0]))

    def _quickly(self, row: Mapping[str, Any]) -> tuple[Any, ...] | None:
        try:
            return self._of_row(row)
        except _FAILURES:
            return None

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        values = values[:, 0] if values.shape[1] == 1 else values
        return values if self._classes is None else self._classes[values.astype(np.intp)]

    def _of_rows(self, rows: list[Any]) -> np.ndarray:
        if 0 < len(rows) <= FEW_ROWS and all(values := [*map(self._quickly, rows)]):
            return np.array(values, np.float64)
        for number, row in enumerate(rows):
            if not hasattr(row, "keys"):
                raise DataError(f"row {number} is of type {type(row).__name__}, not a dict")
            if absent := [name for name in self.columns if name not in row]:
                raise DataError(f"row {number} has no column {absent[0]!r}: give None for a gap")
        columns = {name: [row[name] for row in rows] for name in self.columns}
        return self._of_arrays(columns, len(rows))

    def _of_arrays(self, given: Mapping[str, Any], rows: int) -> np.ndarray:
        columns = {name: _column(given, name, rows) for name in self.columns}
        values = np.empty((rows, len(self._expressions)))
        length = max(256, PIECE_ENTRIES // max(len(self._steps), 1))
        for start in range(0, rows, length):
            piece = {name: column[start : start + length] for name, column in columns.items()}
            place, count = partial(_place, start), min(length, rows - start)
            evaluate = Evaluation(piece.__getitem__, count, place, self._formula)
            # In order, so that no step has to wait on a long chain of others.
            for step in self._steps:
                evaluate(("step", step))
            for condition, problem in self._formula.requirements:
                evaluate.require(evaluate(condition) == 1, problem)
            values[start : start + length].T[:] = [*map(evaluate, self._expressions)]
        return values


def _is_array(value: Any) -> bool:
    return (
        hasattr(value, "__len__")
        and not isinstance(value, str | bytes)
        and getattr(value, "ndim", 1) > 0
    )


def _column(given: Mapping[str, Any], name: str, rows: int) -> np.ndarray:
    if name not in given:
        raise DataError(f"the data has no column {name!r}")
    values = given[name]
    if not _is_array(values) or len(values) != rows or getattr(values, "ndim", 1) != 1:
        raise DataError(f"column {name!r} is not a list of {rows:,} value(s), as others are")
    if not isinstance(values, list | tuple):
        # NumPy would round integers that have gaps, and drop a time zone or a mask.
        is_plain = isinstance(getattr(values, "dtype", None), np.dtype)
        if is_plain and not hasattr(values, "fill_value"):
            return np.asarray(values)
        methods = (getattr(values, each, None) for each in ("to_pylist", "to_list", "tolist"))
        values = next(filter(None, methods), partial(list, values))()
    if {*map(type, values)} == {float}:
        return np.array(values)
    return np.fromiter(values, object, rows)


def _place(start: int, row: int) -> str:
    return f"row {start + row}"
