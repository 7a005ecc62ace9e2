"""A formula as one Python function of one row, since interpreting it takes five times as long.

Its source is made of the templates in OPERATIONS, numbered names and finite floats alone. Column
names, labels and tables are passed to it as values, so nothing in a model file can become code.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from operator import mul
from typing import Any

from mtl_dask.formula import levels
from mtl_dask.formula.graph import Formula
from mtl_dask.formula.inputs import Clock
from mtl_dask.formula.operations import OPERATIONS, Expression

RowFunction = Callable[[Mapping[str, Any]], tuple[Any, ...] | None]


def row_function(formula: Formula, outputs: Sequence[Expression]) -> RowFunction:
    """For a row that cannot be scored it raises or gives None, and an `Evaluation` says why."""
    source = _Source(formula)
    lines = [f"s{n} = {source.of(formula.steps[n])}" for n in formula.steps_for(outputs)]
    lines += [f"if {source.of(each.condition)} != 1: return" for each in formula.requirements]
    lines.append(f"return {source.several(outputs)}")
    exec("\n ".join(["def score(row):", *lines]), source.values)
    return source.values["score"]


class _Source:
    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        builtins = {"float": float, "int": int, "sum": sum, "map": map}
        self.values: dict[str, Any] = {"__builtins__": builtins, "mul": mul, "nan": math.nan}

    def _name(self, value: Any) -> str:
        self.values[name := f"v{len(self.values)}"] = value
        return name

    def several(self, expressions: Sequence[Expression]) -> str:
        return f"({''.join(f'{self.of(each)}, ' for each in expressions)})"

    def of(self, expression: Expression) -> str:
        if isinstance(expression, float) and math.isfinite(expression):
            return f"({float(expression)!r})"
        if not isinstance(expression, tuple):
            return self._name(expression)
        match expression:
            case ("step", number):
                return f"s{int(number)}"
            case ("number", column):
                return f"(nan if (t := row[{self._name(column)}]) is None else float(t))"
            case ("time", column):
                read = self._formula.clocks.get(column, Clock()).read
                return f"{self._name(read)}(row[{self._name(column)}])"
            case ("label" | "verbatim" as kind, column):
                return f"{self._name(getattr(levels, kind))}(row[{self._name(column)}])"
            case ("find", index, key):
                _, rows, other = self._formula.indexes[index]
                return f"{self._name(rows.get)}({self.of(key)}, {int(other)})"
            case ("rank", table, value):
                numbers = self._name(self._formula.tables[table].values.tolist())
                return f"{self._name(bisect_right)}({numbers}, {self.of(value)})"
            case ("dot", table, row, *terms):
                return self._dot(self._formula.tables[table].values, row, terms)
        row, arguments = OPERATIONS[expression[0]].row, [self.of(each) for each in expression[1:]]
        if isinstance(row, str):
            return row.format(*arguments)
        return f"{self._name(row)}({', '.join(arguments)})"

    def _dot(self, values: Any, row: Expression, terms: list[Expression]) -> str:
        if len(terms) == 1:
            return f"({self.of(terms[0])} * {self._name(values.item)}(int({self.of(row)})))"
        if isinstance(row, float):
            coefficients = self._name(values[0].tolist())
        else:
            coefficients = f"{self._name(values)}[int({self.of(row)})].tolist()"
        return f"sum(map(mul, {coefficients}, {self.several(terms)}))"
