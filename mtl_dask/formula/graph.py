"""A formula: expressions that share steps and look rows up in tables.

It adds these operations, whose first argument is a position in one of its lists:

    ("step", n)                   the value of a step
    ("find", index, key)          the row that an index has for a key
    ("rank", table, value)        how many of a table's sorted numbers a value has reached
    ("dot", table, row, *terms)   the sum of a table's row times the terms
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mtl_dask.formula.inputs import Clock
from mtl_dask.formula.operations import Expression, nodes


class Index(NamedTuple):
    name: str
    #: Keys are all text or all floats.
    rows: dict[Any, int]
    #: The row of any other key, and of a gap.
    other: int


class Table(NamedTuple):
    name: str
    values: np.ndarray


class Requirement(NamedTuple):
    """A row is scored only if the condition is true."""

    condition: Expression
    problem: str


@dataclass(eq=False)
class Formula:
    #: Each refers only to those before it.
    steps: list[Expression] = field(default_factory=list)
    indexes: list[Index] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    #: The steps that are derived columns, for messages.
    names: dict[int, str] = field(default_factory=dict)
    clocks: dict[str, Clock] = field(default_factory=dict)
    #: The columns that held true and false, which SQL converts in another way.
    booleans: tuple[str, ...] = ()
    #: Whether labels are matched as written, as in models of format 1.
    exact_labels: bool = False
    _numbers: dict[Expression, int] = field(default_factory=dict)

    def step(self, expression: Expression, name: str | None = None) -> Expression:
        """What stands for an expression that is then computed once."""
        if not isinstance(expression, tuple) or expression[0] == "step":
            return expression
        number = self._numbers.setdefault(expression, len(self.steps))
        if number == len(self.steps):
            self.steps.append(expression)
        if name is not None:
            self.names[number] = name
        return ("step", number)

    def find(self, name: str, rows: dict[Any, int], other: int, key: Expression) -> Expression:
        self.indexes.append(Index(name, rows, other))
        return self.step(("find", len(self.indexes) - 1, self.step(key)))

    def rank(self, name: str, numbers: np.ndarray, value: Expression) -> Expression:
        self.tables.append(Table(name, numbers))
        return self.step(("rank", len(self.tables) - 1, self.step(value)))

    def dot(self, name: str, values: np.ndarray, row: Expression, terms: list[Any]) -> Expression:
        if not terms:
            return 0.0
        if isinstance(row, float):
            values, row = values[int(row)][None], 0.0
        self.tables.append(Table(name, np.ascontiguousarray(values)))
        return self.step(("dot", len(self.tables) - 1, self.step(row), *terms))

    def require(self, condition: Expression, problem: str) -> None:
        self.requirements.append(Requirement(condition, problem))

    def steps_for(self, outputs: Iterable[Expression]) -> list[int]:
        """Those that the outputs and the requirements need, in order."""
        needed = steps_in([*outputs, *(each.condition for each in self.requirements)])
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed |= steps_in([self.steps[number]])
        return sorted(needed)


def steps_in(expressions: Iterable[Expression]) -> set[int]:
    return {node[1] for each in expressions for node in nodes(each) if node[0] == "step"}


def combined(operation: str, terms: list[Expression]) -> Expression:
    """As a balanced tree, so that many terms do not nest deeply."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return (operation, combined(operation, terms[:half]), combined(operation, terms[half:]))
