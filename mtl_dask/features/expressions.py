"""The SQL of `features.derive`, as expressions of the operations that a model may hold."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import sqlglot
from sqlglot import exp

from mtl_dask.errors import SettingsError, first_line
from mtl_dask.formula.dates import weekday
from mtl_dask.formula.inputs import DAY, Clock
from mtl_dask.formula.levels import normal_form, spelling
from mtl_dask.formula.operations import Expression, modulo, nodes

#: In characters, and in operations once the derived columns that it names are written out.
LONGEST, LARGEST = 10_000, 5_000
#: Of operations within operations, which keeps well within Python's and the databases' limits.
DEEPEST = 60
NUMBER, TRUTH, TEXT, TIME = "a number", "true or false", "text", "a date"


class Value(NamedTuple):
    kind: str
    expression: Expression


class Column(NamedTuple):
    """It is read as whatever its place calls for, and otherwise as its own kind."""

    kind: str
    name: str


Term = Value | Column | None

_ARITHMETIC = {exp.Add: "+", exp.Mul: "*", exp.Div: "/", exp.Pow: "power"}
_FUNCTIONS: dict[type, Callable[[Expression], Expression]] = {
    exp.Neg: lambda x: -x if isinstance(x, float) else ("-", 0.0, x),
    exp.Ln: lambda x: ("ln", x),
    exp.Exp: lambda x: ("exp", x),
    exp.Sqrt: lambda x: ("sqrt", x),
    exp.Abs: lambda x: ("abs", x),
    exp.Sign: lambda x: ("sign", x),
    exp.Sin: lambda x: ("sin", x),
    exp.Cos: lambda x: ("cos", x),
    exp.Floor: lambda x: ("floor", x),
    exp.Ceil: lambda x: ("-", 0.0, ("floor", ("-", 0.0, x))),
}
_ORDERINGS: dict[type, Callable[[Expression, Expression], Expression]] = {
    exp.LT: lambda a, b: ("<", a, b),
    exp.GT: lambda a, b: ("<", b, a),
    exp.LTE: lambda a, b: ("not", ("<", b, a)),
    exp.GTE: lambda a, b: ("not", ("<", a, b)),
}
_DATE_FUNCTIONS = {
    exp.Year: "year",
    exp.Quarter: "quarter",
    exp.Month: "month",
    exp.Week: "week",
    exp.WeekOfYear: "week",
    exp.Day: "day",
    exp.DayOfMonth: "day",
    exp.DayOfYear: "doy",
    exp.DayOfWeek: "dow",
    exp.DayOfWeekIso: "isodow",
    exp.Hour: "hour",
    exp.Minute: "minute",
}


def columns_in(derive: Mapping[str, str]) -> list[str]:
    """The raw columns that some expressions name."""
    found = (c.name for name in derive for c in _parsed(name, derive[name]).find_all(exp.Column))
    return [name for name in dict.fromkeys(found) if name not in derive]


def translate(derive: Mapping[str, str], kinds: Mapping[str, str]) -> dict[str, Expression]:
    """`kinds` says what each raw column holds. An expression may name those before it."""
    known: dict[str, Term] = {name: Column(kind, name) for name, kind in kinds.items()}
    expressions = {}
    for name, text in derive.items():
        tree = _parsed(name, text)
        try:
            term = _Translator(known).term(tree)
            if term is None or term.kind == TIME:
                raise ValueError("it must give a number, text, or true and false")
            known[name] = term
            expressions[name] = _as(TEXT if term.kind == TEXT else NUMBER, term)
            _require_small(expressions[name])
        except (ValueError, RecursionError) as error:
            problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise SettingsError(f"features.derive.{name}: {problem}") from None
    return expressions


def _parsed(name: str, text: str) -> Any:
    try:
        if len(text) > LONGEST:
            raise ValueError(f"the limit is {LONGEST:,} characters")
        (tree,) = sqlglot.parse(f"SELECT {text}", "duckdb")
        parts = [key for key, part in tree.args.items() if part] if tree else []
        if tree is None or parts != ["expressions"] or len(tree.expressions) > 1:
            raise ValueError("it is a query or a list")
    except (sqlglot.errors.SqlglotError, ValueError, RecursionError) as error:
        details = getattr(error, "errors", None)
        problem = f"see {details[0]['highlight']!r}" if details else first_line(error)
        raise SettingsError(
            f"features.derive.{name}: {text[:200]!r} is not one SQL expression: {problem}"
        ) from None
    return tree.expressions[0]


def _require_small(expression: Expression) -> None:
    if any(count >= LARGEST for count, _ in enumerate(nodes(expression))):
        raise ValueError(f"it has more than {LARGEST:,} operations, the limit")
    level = [expression]
    for _ in range(DEEPEST):
        level = [part for each in level if isinstance(each, tuple) for part in each[1:]]
    if level:
        raise ValueError(f"it is nested more than {DEEPEST} deep, the limit")


def _as(kind: str, term: Term) -> Expression:
    if term is None:
        return {TEXT: ("no_text",), TRUTH: ("=", ("gap",), 0.0)}.get(kind, ("gap",))
    if isinstance(term, Column):
        if kind == TRUTH:
            return ("not", ("=", ("number", term.name), 0.0))
        if kind == TEXT:
            return ("spelling", ("label", term.name))
        if (term.kind, kind) != (TIME, NUMBER):
            return ("time" if kind == TIME else "number", term.name)
    elif term.kind == kind:
        return term.expression
    elif (term.kind, kind) == (TRUTH, NUMBER):
        return ("indicator", term.expression)
    elif (term.kind, kind) == (NUMBER, TRUTH):
        return ("not", ("=", term.expression, 0.0))
    elif kind == TIME and isinstance(term.expression, str):
        try:
            time = Clock("").read(term.expression)
        except ValueError as error:
            raise ValueError(f"it has {term.expression!r}, {error}") from None
        return time if time == time else ("gap",)
    raise ValueError(f"it has {term.kind} where {kind} is needed")


def _common_kind(terms: list[Term]) -> str:
    """Dates win, then values that are written out, and a column follows those."""
    kinds = {term.kind for term in terms if term}
    written = {term.kind for term in terms if isinstance(term, Value)}
    return TIME if TIME in kinds else TEXT if TEXT in (written or kinds) else NUMBER


def _any(conditions: list[Expression]) -> Expression:
    while len(conditions) > 1:
        pairs = zip(conditions[::2], conditions[1::2], strict=False)
        rest = conditions[len(conditions) // 2 * 2 :]
        conditions = [("not", ("and", ("not", a), ("not", b))) for a, b in pairs] + rest
    return conditions[0]


def _equal(left: Term, right: Term) -> Expression:
    kind = _common_kind([left, right])
    sides = [_as(kind, left), _as(kind, right)]
    if kind == TEXT:
        return ("same_text", *((spelling(s) or s) if isinstance(s, str) else s for s in sides))
    return ("=", *sides)


def _ordered(ordering: type, left: Term, right: Term) -> Expression:
    kind = TIME if _common_kind([left, right]) == TIME else NUMBER
    return _ORDERINGS[ordering](_as(kind, left), _as(kind, right))


def _is_null(term: Term) -> Expression:
    kind = _common_kind([term])
    return ("is_no_text" if kind == TEXT else "is_gap", _as(kind, term))


def _choice(conditions: list[Expression], results: list[Term]) -> Value:
    """The last result is for the rows that meet no condition."""
    kind = _common_kind(results)
    *chosen, expression = (_as(kind, result) for result in results)
    for condition, result in reversed(list(zip(conditions, chosen, strict=True))):
        expression = ("case", condition, result, expression)
    return Value(kind, expression)


def _toward_zero(x: Expression, shift: float = 0.0) -> Expression:
    return ("*", ("sign", x), ("floor", ("+", ("abs", x), shift)))


def _date_part(part: str, time: Expression) -> Expression:
    days = ("floor", ("/", time, DAY))
    parts = {name: (name, days) for name in ("year", "month", "week", "day")} | {
        "quarter": ("floor", ("/", ("+", ("month", days), 2.0), 3.0)),
        "doy": ("dayofyear", days),
        "dow": weekday(("+", days, 1.0)),
        "isodow": ("+", weekday(days), 1.0),
        "hour": modulo(("floor", ("/", time, DAY / 24)), 24.0),
        "minute": modulo(("floor", ("/", time, DAY / 24 / 60)), 60.0),
    }
    part = {"dayofweek": "dow", "dayofyear": "doy", "dayofweekiso": "isodow"}.get(part, part)
    if part not in parts:
        raise ValueError(f"{part!r} is none of the parts of a date, {', '.join(parts)}")
    return parts[part]


class _Translator:
    def __init__(self, known: Mapping[str, Term]) -> None:
        self._known = known

    def term(self, node: Any) -> Term:
        match node:
            case exp.Paren():
                return self.term(node.this)
            case exp.Null():
                return None
            case exp.Column() if not node.table and isinstance(node.this, exp.Identifier):
                if node.name not in self._known:
                    raise ValueError(f"it names {node.name!r}, which is not derived before it")
                return self._known[node.name]
            case exp.Literal() if node.is_string:
                return Value(TEXT, normal_form(node.name))
            case exp.Cast() if node.to.is_type("date", "timestamp", "timestampntz", "datetime"):
                time = self._as(TIME, node.this)
                whole = ("*", ("floor", ("/", time, DAY)), DAY)
                return Value(TIME, whole if node.to.is_type("date") else time)
            case exp.Case():
                branches = node.args["ifs"]
                conditions = [self._condition(node.this, branch.this) for branch in branches]
                results = [*(branch.args["true"] for branch in branches), node.args.get("default")]
                return _choice(conditions, [each and self.term(each) for each in results])
            case exp.Coalesce():
                terms = self._terms(node)
                return _choice([("not", _is_null(term)) for term in terms[:-1]], terms)
            case exp.Nullif():
                value, other = self.term(node.this), self.term(node.expression)
                kind = _common_kind([value, other])
                return _choice([_equal(value, other)], [None, Value(kind, _as(kind, value))])
        if (truth := self._truth(node)) is not None:
            return Value(TRUTH, truth)
        return Value(NUMBER, self._number(node))

    def _as(self, kind: str, node: Any) -> Expression:
        return _as(kind, self.term(node))

    def _terms(self, node: Any) -> list[Term]:
        return [self.term(each) for each in (node.this, *node.expressions)]

    def _condition(self, subject: Any, node: Any) -> Expression:
        return _equal(self.term(subject), self.term(node)) if subject else self._as(TRUTH, node)

    def _truth(self, node: Any) -> Expression | None:
        match node:
            case exp.Boolean():
                return ("=", 1.0, float(node.this))
            case exp.Not():
                return ("not", self._as(TRUTH, node.this))
            case exp.And():
                return ("and", self._as(TRUTH, node.this), self._as(TRUTH, node.expression))
            case exp.Or():
                return _any([self._as(TRUTH, each) for each in node.flatten(unnest=False)])
            case exp.EQ() | exp.NEQ():
                equal = _equal(self.term(node.this), self.term(node.expression))
                return equal if isinstance(node, exp.EQ) else ("not", equal)
            case exp.LT() | exp.LTE() | exp.GT() | exp.GTE():
                return _ordered(type(node), self.term(node.this), self.term(node.expression))
            case exp.Between() if not node.args.get("symmetric"):
                value, low, high = (self.term(node.args[key]) for key in ("this", "low", "high"))
                return ("and", _ordered(exp.GTE, value, low), _ordered(exp.LTE, value, high))
            case exp.In() if node.expressions:
                value, *options = self._terms(node)
                return _any([_equal(value, option) for option in options])
            case exp.Is() if isinstance(node.expression, exp.Null):
                is_null = _is_null(self.term(node.this))
                return ("not", is_null) if node.args.get("negate") else is_null
        return None

    def _number(self, node: Any) -> Expression:
        kind = type(node)
        if kind in _ARITHMETIC:
            sides = self._as(NUMBER, node.this), self._as(NUMBER, node.expression)
            return (_ARITHMETIC[kind], *sides)
        if kind in _FUNCTIONS and not node.args.get("decimals"):
            return _FUNCTIONS[kind](self._as(NUMBER, node.this))
        if kind in _DATE_FUNCTIONS:
            return _date_part(_DATE_FUNCTIONS[kind], self._as(TIME, node.this))
        match node:
            case exp.Literal() if math.isfinite(float(node.name)):
                return float(node.name)
            case exp.Pi():
                return math.pi
            case exp.Cast() if node.to.is_type("double", "float", "decimal"):
                return self._as(NUMBER, node.this)
            case exp.Sub():
                left, right = self.term(node.this), self.term(node.expression)
                if _common_kind([left, right]) == TIME:
                    return ("/", ("-", _as(TIME, left), _as(TIME, right)), DAY)
                return ("-", _as(NUMBER, left), _as(NUMBER, right))
            case exp.Mod():
                value, divisor = self._as(NUMBER, node.this), self._as(NUMBER, node.expression)
                return ("-", value, ("*", divisor, _toward_zero(("/", value, divisor))))
            case exp.Round():
                digits = self._as(NUMBER, node.args.get("decimals") or exp.Literal.number(0))
                scaled = ("*", self._as(NUMBER, node.this), ("power", 10.0, digits))
                return ("/", _toward_zero(scaled, 0.5), ("power", 10.0, digits))
            case exp.Log() if node.expression is None:
                raise ValueError(
                    "log means different things in different databases: use ln or log10"
                )
            case exp.Log():
                base, value = self._as(NUMBER, node.this), self._as(NUMBER, node.expression)
                return ("log10", value) if base == 10 else ("/", ("ln", value), ("ln", base))
            case exp.Least() | exp.Greatest():
                name = "least" if kind is exp.Least else "greatest"
                return reduce(
                    lambda a, b: (name, a, b), [_as(NUMBER, t) for t in self._terms(node)]
                )
            case exp.Extract():
                return _date_part(node.this.name.lower(), self._as(TIME, node.expression))
            case exp.Anonymous() if node.name.lower() == "date_part" and len(node.expressions) == 2:
                part, time = node.expressions
                return _date_part(part.name.lower(), self._as(TIME, time))
        raise ValueError(f"{node.sql('duckdb')[:200]} is not among the functions that it may use")
