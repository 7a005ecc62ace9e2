"""Evaluate expressions on columns of many rows."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtl_dask.errors import DataError
from mtl_dask.formula import inputs, levels
from mtl_dask.formula.graph import Formula
from mtl_dask.formula.operations import OPERATIONS, READERS, Expression

#: Gives each row's code, which is -1 for a gap, and the distinct values.
Factorize = Callable[[Any], tuple[np.ndarray, Any]]


class Texts(NamedTuple):
    """A column of text, whose operations then cost no more than its distinct values."""

    codes: np.ndarray
    values: Sequence[Any]


def factorize(column: np.ndarray) -> tuple[np.ndarray, Any]:
    if column.dtype != object:
        values, codes = np.unique(column, return_inverse=True)
        return codes, values
    # 1 and True are equal keys, but different labels. What is not text is taken row by row.
    first: dict[Any, int] = {}
    rows = [first.setdefault(v, n) if type(v) in (str, int) else n for n, v in enumerate(column)]
    distinct, codes = np.unique(np.array(rows, np.intp), return_inverse=True)
    return codes, column[distinct]


class Evaluation:
    """Numbers come out as arrays of float64, and text as `Texts`."""

    def __init__(
        self,
        column: Callable[[str], Any],
        rows: int,
        place: Callable[[int], str] = "row {}".format,
        formula: Formula | None = None,
        factorize: Factorize = factorize,
    ) -> None:
        self._column, self._rows, self._place, self._factorize = column, rows, place, factorize
        self._formula = formula or Formula()
        self._known: dict[Expression, Any] = {}

    def __call__(self, expression: Expression, name: str | None = None) -> Any:
        """`name` is that of the derived column, for messages."""
        with np.errstate(all="ignore"):
            return self._full(self._value(expression, name, np.True_))

    def require(self, valid: np.ndarray, problem: str) -> None:
        if not valid.all():
            raise DataError(f"{problem} in {self._place(int(valid.argmin()))}")

    def _full(self, value: Any) -> Any:
        if isinstance(value, str):
            return Texts(np.zeros(self._rows, np.intp), [value])
        is_full = isinstance(value, Texts) or np.ndim(value)
        return value if is_full else np.full(self._rows, value, np.float64)

    def _value(self, expression: Expression, name: str | None, wanted: Any) -> Any:
        """Only the `wanted` rows can be in error."""
        if not isinstance(expression, tuple):
            return expression
        kind, *arguments = expression
        if kind == "step" or kind in READERS:
            if expression not in self._known:
                self._known[expression] = self._step_or_column(*expression)
            return self._known[expression]
        if kind in ("case", "coalesce"):
            first = self._full(self._value(arguments[0], name, wanted))
            taken = first == 1 if kind == "case" else ~np.isnan(first)
            then = self._value(arguments[1], name, wanted & taken) if kind == "case" else first
            return self._chosen(taken, then, self._value(arguments[-1], name, wanted & ~taken))
        values = [self._value(argument, name, wanted) for argument in arguments]
        if kind == "find":
            _, rows, other = self._formula.indexes[values[0]]
            return self._by_distinct(lambda key: rows.get(key, other), values[1:], False)
        if kind == "rank":
            return 1.0 * np.searchsorted(self._formula.tables[values[0]].values, values[1], "right")
        if kind == "dot":
            return self._dot(*values)
        operation = OPERATIONS[kind]
        if operation.arrays is None:
            assert callable(operation.row)
            return self._by_distinct(operation.row, values, operation.gives_text)
        result = operation.arrays(*values)
        if operation.is_partial and name is not None and not np.isfinite(result).all():
            self._require_defined(name, kind, values, np.isfinite(result) | ~wanted)
        return result

    def _require_defined(self, name: str, kind: str, values: list[Any], valid: Any) -> None:
        arguments = np.column_stack([self._full(value) for value in values])
        valid = valid | np.isnan(arguments).any(axis=1)
        shown = [f"{value:g}" for value in arguments[valid.argmin()]]
        call = " / ".join(shown) if kind == "/" else f"{kind}({', '.join(shown)})"
        self.require(valid, f"the derived column {name!r} needs {call}, which is not finite,")

    def _step_or_column(self, kind: str, key: Any) -> Any:
        if kind == "step":
            return self._value(self._formula.steps[key], self._formula.names.get(key), np.True_)
        column, clock = self._column(key), self._formula.clocks.get(key, inputs.Clock())
        if kind == "number" and column.dtype.kind in "fiub":
            return column.astype(np.float64, copy=False)
        if kind == "time" and column.dtype.kind == "M" and not clock.zone:
            times = column.astype("datetime64[us]", copy=False)
            return np.where(np.isnat(times), np.nan, times.view(np.int64))
        numeric = {"number": inputs.number, "time": clock.read}
        read: Any = numeric.get(kind) or (levels.label if kind == "label" else levels.verbatim)
        codes, values = self._distinct(column)
        results = []
        for code, value in enumerate(values):
            try:
                results.append(read(value))
            except ValueError as error:
                self.require(codes != code, f"column {key!r} holds {reprlib.repr(value)}, {error},")
                raise
        return np.array(results, np.float64)[codes] if kind in numeric else Texts(codes, results)

    def _distinct(self, column: Any) -> Texts:
        codes, found = self._factorize(column)
        found = np.asarray(found)
        values = list(found) if found.dtype.kind in "Mm" else found.tolist()
        if codes.min(initial=0) < 0:
            values.append(None if found.dtype.kind != "f" else np.nan)
            codes = codes % len(values)
        return Texts(codes, values)

    def _by_distinct(self, function: Callable[..., Any], values: list[Any], is_text: bool) -> Any:
        codes, arguments = np.zeros(self._rows, np.intp), list[np.ndarray]()
        for value in map(self._full, values):
            own, found = value if isinstance(value, Texts) else self._distinct(value)
            distinct = np.array(found, object)
            if arguments:
                codes, pairs = self._factorize(codes * len(distinct) + own)
                earlier, new = np.divmod(pairs, len(distinct))
                arguments = [*(each[earlier] for each in arguments), distinct[new]]
            else:
                codes, arguments = own, [distinct]
        results = [*map(function, *arguments)] if arguments else [function()]
        return Texts(codes, results) if is_text else np.array(results, np.float64)[codes]

    def _chosen(self, taken: np.ndarray, then: Any, otherwise: Any) -> Any:
        if not isinstance(then, str | Texts):
            return np.where(taken, then, otherwise)
        then, otherwise = self._full(then), self._full(otherwise)
        codes = np.where(taken, then.codes, len(then.values) + otherwise.codes)
        return Texts(codes, [*then.values, *otherwise.values])

    def _dot(self, table: int, row: Any, *terms: Any) -> np.ndarray:
        values, stacked = self._formula.tables[table].values, np.array([*map(self._full, terms)])
        if not np.ndim(row):
            return values[int(row)] @ stacked
        return np.einsum("ij,ji->i", values.take(row.astype(np.intp), axis=0), stacked)
