"""The operations of an expression: each for one row, for arrays and in SQL.

An expression is a number, a text, or a tuple of an operation's name and its arguments. Truth is 1
or 0. A gap is NaN, or None for text, and passes through operations as NULL does in SQL.

Beside OPERATIONS there are the READERS of raw columns, and what a `Formula` adds.
"""

import math
import operator
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mtl_dask.formula import levels
from mtl_dask.formula.inputs import EPOCH

Expression: TypeAlias = Any
#: Each takes a column's name.
READERS = ("number", "time", "label", "verbatim")


class Operation(NamedTuple):
    #: For one row: a function, or Python with a field for each argument.
    row: Callable[..., Any] | str
    #: None applies `row` to each distinct value.
    arrays: Callable[..., Any] | None
    #: With the fields of a `Dialect` under `d`. None is left to `formula.sql`. It gives NULL where
    #: there is no finite result, and passes no function a value on which databases disagree.
    sql: str | None
    gives_text: bool = False
    #: Whether some finite arguments have no finite result.
    is_partial: bool = False


def _arithmetic(sign: str, arrays: Callable[..., Any]) -> Operation:
    template = f"({{0}} {sign} {{1}})"
    return Operation(template, arrays, template)


def _within(domain: str) -> str:
    """The first argument, or NULL outside a domain."""
    return f"CASE WHEN {domain} THEN {{0}} END"


def _extreme(function: str) -> str:
    """Of a gap and a number, some databases give NULL and some the number."""
    return f"COALESCE({function}({{0}}, {{1}}), {{0}}, {{1}})"


def _strict(row: Callable[..., Any], arrays: Any, sql: str, partial: bool = False) -> Operation:
    """For a function of two numbers that would not give a gap for a gap."""
    return Operation(
        lambda a, b: row(a, b) if a == a and b == b else math.nan,
        lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, arrays(a, b)),
        sql,
        is_partial=partial,
    )


def _calendar(part: Callable[[date], int], sql: str) -> Operation:
    """Of whole days since 1970."""
    day = "DATE '1970-01-01' + CAST({0} AS {d.integer})"
    return Operation(
        lambda days: float(part(EPOCH + timedelta(days))) if days == days else days,
        None,
        f"CAST(EXTRACT({sql} FROM {day}) AS {{d.double}})",
    )


def _ramp(x: Any, start: float, steepness: float, centre: float, slope: float) -> Any:
    return np.clip((x - start) * steepness, 0, 1) - centre - slope * x


def _time_label(time: float) -> str | None:
    return levels.label(np.datetime64(int(time), "us")) if time == time else None


_POSITIVE = _within("{0} > 0")
_FINITE = _within("ABS({0}) <= 1.7e308")
# Spark's FLOOR gives a 64-bit integer. A double of this size is whole already.
_FLOOR = "CASE WHEN ABS({0}) < 5e15 THEN CAST(FLOOR({0}) AS {d.double}) ELSE {0} END"
# PostgreSQL refuses a result that rounds to zero, here or in a later product.
_EXP = "CASE WHEN {0} < -500 THEN 0 ELSE EXP(" + _within("{0} BETWEEN -500 AND 709.78") + ") END"
_LOG_OF_POWER = "{1} * LN(NULLIF(ABS({0}), 0))"
_IS_REAL_POWER = "({0} > 0 OR {1} = " + _FLOOR.replace("{0}", "{1}") + ")"
_POWER = (
    f"CASE WHEN {_IS_REAL_POWER} AND {_LOG_OF_POWER} < -500 THEN 0 ELSE POWER("
    + _within(
        f"{{0}} = 0 AND {{1}} >= 0 OR {_IS_REAL_POWER} AND {_LOG_OF_POWER} BETWEEN -500 AND 709.78"
    )
    + ", {1}) END"
)

OPERATIONS = {
    "+": _arithmetic("+", np.add),
    "-": _arithmetic("-", np.subtract),
    "*": _arithmetic("*", np.multiply),
    "/": Operation("({0} / {1})", np.divide, "({0} / NULLIF({1}, 0))", is_partial=True),
    "power": _strict(math.pow, np.power, _POWER, partial=True),
    "ln": Operation(math.log, np.log, f"LN({_POSITIVE})", is_partial=True),
    "log10": Operation(math.log10, np.log10, f"{{d.log10}}{_POSITIVE})", is_partial=True),
    "exp": Operation(math.exp, np.exp, _EXP, is_partial=True),
    "sqrt": Operation(math.sqrt, np.sqrt, f"SQRT({_within('{0} >= 0')})", is_partial=True),
    "sin": Operation(math.sin, np.sin, f"SIN({_FINITE})"),
    "cos": Operation(math.cos, np.cos, f"COS({_FINITE})"),
    "abs": Operation(abs, np.abs, "ABS({0})"),
    "sign": Operation(lambda x: x / abs(x) if x else 0.0, np.sign, "CAST(SIGN({0}) AS {d.double})"),
    "floor": Operation("({0} // 1.0)", np.floor, _FLOOR),
    "fraction": Operation("({0} % 1.0)", lambda x: x % 1, f"({{0}} - {_FLOOR})"),
    # Adding 1.5 × 2⁵² leaves no bits for a fraction, and is quicker than calling `round`.
    "nearest": Operation("({0} + 6755399441055744.0 - 6755399441055744.0)", np.rint, "ROUND({0})"),
    "least": Operation(lambda a, b: b if b < a or a != a else a, np.fmin, _extreme("LEAST")),
    "greatest": Operation(lambda a, b: b if b > a or a != a else a, np.fmax, _extreme("GREATEST")),
    "clip": Operation(
        "({1} if (t := {0}) < {1} else {2} if t > {2} else t)",
        np.clip,
        "CASE WHEN {0} < {1} THEN {1} WHEN {0} > {2} THEN {2} ELSE {0} END",
    ),
    "ramp": Operation(
        "((0.0 if {0} <= {1} else t if (t := ({0} - {1}) * {2}) < 1.0 else 1.0) - {3} - {4} * {0})",
        _ramp,
        "(LEAST(GREATEST(({0} - {1}) * {2}, 0), 1) - {3} - {4} * {0})",
    ),
    "=": _strict(operator.eq, np.equal, "({0} = {1})"),
    "<": _strict(operator.lt, np.less, "({0} < {1})"),
    "not": Operation("(1.0 - {0})", lambda a: 1.0 - a, "(NOT {0})"),
    "and": Operation(
        lambda a, b: a * b if a and b else 0.0,
        lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
        "({0} AND {1})",
    ),
    "indicator": Operation(
        "(1.0 * {0})", lambda a: a, "CAST(CAST({0} AS {d.integer}) AS {d.double})"
    ),
    "gap": Operation(lambda: math.nan, lambda: np.nan, "CAST(NULL AS {d.double})"),
    "is_gap": Operation(math.isnan, lambda x: 1.0 * np.isnan(x), "({0} IS NULL)"),
    "is_finite": Operation(math.isfinite, lambda x: 1.0 * np.isfinite(x), "(ABS({0}) <= 1.7e308)"),
    # These two evaluate an argument only for the rows that take it.
    "case": Operation("({1} if {0} == 1 else {2})", None, "CASE WHEN {0} THEN {1} ELSE {2} END"),
    "coalesce": Operation("(t if (t := {0}) == t else {1})", None, "COALESCE({0}, {1})"),
    "year": _calendar(lambda day: day.year, "YEAR"),
    "month": _calendar(lambda day: day.month, "MONTH"),
    "day": _calendar(lambda day: day.day, "DAY"),
    "week": _calendar(lambda day: day.isocalendar().week, "{d.iso_week}"),
    "dayofyear": _calendar(lambda day: day.timetuple().tm_yday, "{d.day_of_year}"),
    "no_text": Operation(lambda: None, None, "CAST(NULL AS {d.text})", gives_text=True),
    "is_no_text": Operation(lambda text: text is None, None, "({0} IS NULL)"),
    "same_text": Operation(
        lambda a, b: math.nan if a is None or b is None else a == b, None, "({0} = {1})"
    ),
    "concat": Operation(
        lambda a, b: None if a is None or b is None else a + b, None, "({0} || {1})", True
    ),
    "combination": Operation(levels.combination, None, None, gives_text=True),
    "spelling": Operation(levels.spelling, None, None, gives_text=True),
    "value_spelling": Operation(levels.value_spelling, None, None, gives_text=True),
    "number_label": Operation(levels.label, None, None, gives_text=True),
    "time_label": Operation(_time_label, None, None, gives_text=True),
}


def as_tuples(value: Any) -> Any:
    """A value from JSON, such as an expression, with tuples in the place of its lists."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def nodes(expression: Expression) -> Iterator[tuple[Any, ...]]:
    """All its operations, itself included."""
    if isinstance(expression, tuple):
        yield expression
        for argument in expression[1:]:
            yield from nodes(argument)


def columns_of(expression: Expression) -> list[str]:
    """The raw columns that it reads."""
    return list(dict.fromkeys(node[1] for node in nodes(expression) if node[0] in READERS))


def is_text(expression: Expression) -> bool:
    if not isinstance(expression, tuple):
        return isinstance(expression, str)
    if expression[0] in READERS:
        return expression[0] in ("label", "verbatim")
    if expression[0] == "case":
        return is_text(expression[2])
    return OPERATIONS[expression[0]].gives_text


def modulo(value: Expression, period: float) -> Expression:
    """Never negative."""
    return ("-", value, ("*", period, ("floor", ("/", value, period))))


def group_label(labels: list[Expression], is_category: bool = False) -> Expression:
    """A row's level in a group, from the labels of its columns. Only a category may have gaps."""
    ids = [("spelling", each) for each in labels]
    if is_category:
        return ("case", ("is_no_text", ids[0]), levels.MISSING, ids[0])
    return ("combination", *ids) if len(ids) > 1 else ids[0]


def require_known(expression: Expression) -> None:
    """For one that comes from a file."""
    for name, *arguments in nodes(expression):
        if name not in (*OPERATIONS, *READERS):
            raise ValueError(f"there is no operation {name!r}")
        if not all(isinstance(each, tuple | str | float) for each in arguments):
            raise ValueError(f"the operation {name!r} has an argument of no known kind")
