"""A formula's steps as SQL needs them.

Databases disagree about the log of zero and its like: some raise an error, and some give NULL. So
each operation's SQL gives NULL there, and a requirement stops that from passing for a gap.
"""

from collections.abc import Sequence
from dataclasses import replace

from mtl_dask.formula.graph import Formula, Requirement, combined
from mtl_dask.formula.operations import OPERATIONS, Expression


def for_sql(formula: Formula, outputs: Sequence[Expression]) -> tuple[Formula, list[Expression]]:
    """The same formula and outputs, with only the steps that they need."""
    rewriting = _Rewriting(formula)
    for number in formula.steps_for(outputs):
        rewriting.add_step(number)
    for condition, problem in formula.requirements:
        rewriting.result.requirements.append(Requirement(rewriting.of(condition), problem))
    return rewriting.result, [rewriting.of(output) for output in outputs]


class _Rewriting:
    def __init__(self, formula: Formula) -> None:
        self._given = formula
        self.result = replace(formula, steps=[], requirements=[], names={}, _numbers={})
        self._steps: dict[int, Expression] = {}

    def add_step(self, number: int) -> None:
        expression = self._given.steps[number]
        self._steps[number] = self.result.step(self.of(expression))
        name = self._given.names.get(number)
        if name is not None and (defined := self._is_defined(expression)) is not None:
            self.result.require(defined, f"the derived column {name!r} is not finite")

    def of(self, expression: Expression) -> Expression:
        """An argument that SQL would write out twice becomes a step, or nesting would double it."""
        if not isinstance(expression, tuple):
            return expression
        kind, *arguments = expression
        if kind == "step":
            return self._steps[arguments[0]]
        arguments = [self.of(argument) for argument in arguments]
        for position, argument in enumerate(arguments):
            if _is_repeated(kind, position):
                arguments[position] = self.result.step(argument)
        return (kind, *arguments)

    def _is_defined(self, expression: Expression) -> Expression | None:
        """Whether each operation that a row reaches has a result. None if all rows do."""
        if not isinstance(expression, tuple) or expression[0] not in OPERATIONS:
            return None
        kind, *arguments = expression
        parts = [self._is_defined(argument) for argument in arguments]
        if kind == "case" and any(parts[1:]):
            branches = [part or _TRUE for part in parts[1:]]
            parts = [parts[0], ("case", self.of(arguments[0]), *branches)]
        elif kind == "coalesce" and parts[1]:
            parts = [parts[0], ("case", self._is_gap(arguments[0]), parts[1], _TRUE)]
        elif _may_fail(kind, arguments):
            given = [("not", self._is_gap(each)) for each in arguments]
            parts.append(("not", combined("and", [self._is_gap(expression), *given])))
        conditions = [part for part in parts if part is not None]
        return combined("and", conditions) if conditions else None

    def _is_gap(self, expression: Expression) -> Expression:
        return ("is_gap", self.result.step(self.of(expression)))


_TRUE = ("=", 0.0, 0.0)


def _is_repeated(kind: str, position: int) -> bool:
    if kind == "number_label":
        return True
    template = OPERATIONS[kind].sql if kind in OPERATIONS else None
    return template is not None and template.count(f"{{{position}}}") > 1


def _may_fail(kind: str, arguments: Sequence[Expression]) -> bool:
    if kind == "/" and isinstance(arguments[1], float):
        return arguments[1] == 0
    return OPERATIONS[kind].is_partial
