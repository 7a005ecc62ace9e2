"""A formula as one SELECT over the table `input`, and the tables that it joins.

The query is a chain of stages. Each computes the steps whose arguments the one before has, and
joins the tables that those need.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Any
from unicodedata import normalize

import numpy as np
from sqlglot import exp

from mtl_dask.errors import SettingsError
from mtl_dask.formula import levels
from mtl_dask.formula.dialects import DIALECTS
from mtl_dask.formula.graph import Formula, combined, steps_in
from mtl_dask.formula.inputs import LOCAL, Clock, is_named
from mtl_dask.formula.operations import OPERATIONS, READERS, Expression, nodes
from mtl_dask.formula.sql_stages import stages_of
from mtl_dask.formula.sql_steps import for_sql

Arrays = dict[str, np.ndarray]
#: Begins the name of every working column, to keep those apart from the input's.
_OWN = "_mtl_"


def require_dialect(name: str) -> None:
    if name not in DIALECTS:
        raise SettingsError(f"there is no SQL dialect {name!r}; they are {', '.join(DIALECTS)}")


def _casts(level: str) -> list[str]:
    """How databases write the float, boolean or date that Python wrote as this text."""
    plain = levels.spelling(level) or level
    if level in ("True", "False"):
        return [level.lower()]
    return [f"{level}.0"] if plain == level else [plain, f"{plain} 00:00:00"]


def _is_whole(value: str) -> str:
    """And within a 64-bit integer."""
    return f"{value} = FLOOR(CASE WHEN ABS({value}) < 9e18 THEN {value} END)"


class Query:
    """`text` is the SELECT, and `tables` has the columns of each table, by its name."""

    def __init__(
        self,
        formula: Formula,
        outputs: Mapping[str, Expression],
        dialect: str,
        prefix: str,
        choices: Mapping[str, np.ndarray],
    ) -> None:
        """An output among the `choices` is a position in those. Tables' names get the `prefix`."""
        require_dialect(dialect)
        formula, final = for_sql(formula, list(outputs.values()))
        self._formula, self._name, self._prefix = formula, dialect, prefix
        self._dialect = DIALECTS[dialect]
        self.tables: dict[str, Arrays] = {}
        self._joins: list[str] = []
        #: The alias and columns of the table that this stage has joined, by its row and length.
        self._joined: dict[Expression, tuple[str, Arrays]] = {}
        conditions = [each.condition for each in formula.requirements] or [("=", 0.0, 0.0)]
        valid = formula.step(combined("and", conditions))
        needed = formula.steps_for([valid, *final])
        self._require_expressible(needed, list(outputs))
        stages = self._stages(needed, steps_in([valid, *final]))
        results = []
        for name, expression in zip(outputs, final, strict=True):
            value = self._sql(expression)
            if name in choices:
                cases = (f"WHEN {n} THEN {self._literal(c)}" for n, c in enumerate(choices[name]))
                value = f"CASE {value} {' '.join(cases)} END"
            results.append(f"CASE WHEN {self._sql(valid)} THEN {value} END AS {self._quoted(name)}")
        self.text = self._assembled(stages, results, needed)

    def _require_expressible(self, needed: list[int], outputs: list[str]) -> None:
        steps = [self._formula.steps[step] for step in needed]
        columns = {node[1] for step in steps for node in nodes(step) if node[0] in READERS}
        for names in (columns, outputs):
            # PostgreSQL cuts names at 63 bytes, and the others ignore their case.
            fold = (lambda n: n.encode()[:63]) if self._name == "postgres" else str.lower
            folded = {name: fold(self._allowed(name)) for name in names}
            counts = Counter(folded.values())
            if clashing := sorted(name for name in names if counts[folded[name]] > 1):
                raise self._refusal(
                    f"the columns {clashing[0]!r} and {clashing[1]!r} as different ones"
                )

    def _refusal(self, what: str) -> SettingsError:
        return SettingsError(f"SQL for {self._name} cannot express {what}")

    def _stages(self, needed: list[int], final: set[int]) -> list[tuple[list[str], list[str]]]:
        """The columns and the joins of each."""
        members = stages_of(self._formula, needed)
        last_use: dict[int, float] = {}
        for number, steps in enumerate(members):
            last_use |= dict.fromkeys(steps_in(self._formula.steps[n] for n in steps), number)
        last_use |= dict.fromkeys(final, math.inf)
        stages, carried = [], list[int]()
        for number in range(len(members)):
            self._joins = []
            self._joined = {}
            carried = [step for step in carried if last_use[step] > number]
            # A star passes every column on, where one can be left out again at the end.
            columns = []
            if carried and not self._dialect.exclude:
                columns.append(", ".join(f"{_OWN}{step}" for step in carried))
            columns += [
                f"{self._sql(self._formula.steps[n])} AS {_OWN}{n}" for n in members[number]
            ]
            carried += members[number]
            self._require_narrow(len(needed if self._dialect.exclude else carried) + 2)
            stages.append((columns, self._joins))
        return stages

    def _require_narrow(self, columns: int) -> None:
        if columns > (most := self._dialect.most_columns):
            raise self._refusal(f"a model of {columns:,} columns: the limit is {most:,}")

    def _assembled(
        self, stages: list[tuple[list[str], list[str]]], results: list[str], needed: list[int]
    ) -> str:
        dialect, source, parts = self._dialect, f"input AS {_OWN}input", []
        order = [f"{_OWN}order"] if dialect.keeps_order else []
        for number, (columns, joins) in enumerate(stages):
            if dialect.exclude:
                passed = [f"{source.split()[-1]}.*"]
            else:
                passed = [f"{_OWN}input", *order] if number else [f"{_OWN}input"]
            if order and not number:
                passed.append(f"ROW_NUMBER() OVER () AS {order[0]}")
            listed, joined = ",\n    ".join(passed + columns), "\n  ".join([source, *joins])
            source = f"{_OWN}stage{number}"
            parts.append(
                f"{source} AS (\n  SELECT\n    {listed}\n  FROM {joined}{dialect.fence}\n)"
            )
        own = ", ".join([*order, *(f"{_OWN}{step}" for step in needed)])
        given = f"* {dialect.exclude} ({own})" if dialect.exclude else f"({_OWN}input).*"
        listed, ordered = ",\n  ".join([given, *results]), "".join(f"\nORDER BY {o}" for o in order)
        return f"WITH {', '.join(parts)}\nSELECT\n  {listed}\nFROM {source}{ordered}\n"

    def _allowed(self, name: str) -> str:
        """With an underscore for each character that the database does not allow."""
        pattern = self._dialect.not_in_names
        return re.sub(pattern, "_", name) if pattern else name

    def _quoted(self, name: str) -> str:
        if not name or "\0" in name or (self._dialect.substitutes_variables and "${" in name):
            raise self._refusal(f"the name {name!r}")
        return exp.to_identifier(self._allowed(name), quoted=True).sql(self._name)

    def _literal(self, value: Any) -> str:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float):
            # With an exponent it is a double, and not a decimal whose products may overflow.
            text = repr(value) if "e" in repr(value) else f"{value!r}e0"
            return self._dialect.constant.format(f"({text})" if text[0] == "-" else text)
        if isinstance(value, date):
            return f"CAST('{value}' AS {self._dialect.timestamp})"
        if isinstance(value, str) and "\0" in value:
            raise self._refusal(f"the text {value!r}")
        text = exp.convert(value).sql(self._name)
        return text.replace("${", r"$\{") if self._dialect.substitutes_variables else text

    def _sql(self, expression: Expression) -> str:
        match expression:
            case str() | float():
                return self._literal(expression)
            case ("step", number):
                return f"{_OWN}{int(number)}"
            case (kind, column) if kind in READERS:
                return self._read(kind, column)
            case ("find", index, key):
                return self._find(index, self._sql(key))
            case ("rank", table, value):
                numbers = self._formula.tables[table].values
                return f"CAST({self._rank(self._sql(value), numbers, 0)} AS {self._dialect.double})"
            case ("dot", table, row, *terms):
                return self._dot(table, row, terms)
            case ("time_label", (_, column)):
                raise self._refusal(f"the labels in {column!r}, which are times in a zone")
        kind, arguments = expression[0], [self._sql(each) for each in expression[1:]]
        if (template := OPERATIONS[kind].sql) is not None:
            return template.format(*arguments, d=self._dialect)
        if kind == "number_label":
            return self._float_text(arguments[0])
        if kind == "combination":
            for old, new in (("\\", "\\\\"), (":", "\\:")):
                pair = f"{self._literal(old)}, {self._literal(new)}"
                arguments = [f"REPLACE({each}, {pair})" for each in arguments]
            return "(" + " || ':' || ".join(arguments) + ")"
        return self._spelling(arguments[0], by_value=kind == "value_spelling")

    def _read(self, kind: str, name: str) -> str:
        dialect, column = self._dialect, f"{_OWN}input.{self._quoted(name)}"
        if kind == "time":
            return self._time(name, column, self._formula.clocks.get(name, Clock()))
        if kind == "number":
            if name in self._formula.booleans:
                column = f"CAST({column} AS {dialect.integer})"
            return dialect.nan_as_null.format(f"CAST({column} AS {dialect.double})", d=dialect)
        value = dialect.nan_as_null.format(dialect.float_value.format(column, d=dialect), d=dialect)
        text = f"CAST({column} AS {dialect.text})"
        if kind == "label":
            text = dialect.composed.format(text) if dialect.composed else text
            text = f"TRIM({self._replaced(text, dialect.spaces, ' ')})"
        is_float = dialect.is_float.format(column)
        return f"CASE WHEN {is_float} THEN {self._float_text(value)} ELSE {text} END"

    def _float_text(self, value: str) -> str:
        """Each database turns to an exponent at a size of its own, so whole ones go as integers."""
        dialect = self._dialect
        whole = f"CAST(CAST({value} AS {dialect.big_integer}) AS {dialect.text})"
        fraction = dialect.fraction_text.format(value, d=dialect)
        return f"CASE WHEN {_is_whole(value)} THEN {whole} ELSE {fraction} END"

    def _time(self, name: str, column: str, clock: Clock) -> str:
        dialect = self._dialect
        if clock.zone == LOCAL:
            raise self._refusal(f"the times in {name!r}, which had offsets but no time zone")
        if not is_named(clock.zone):
            return dialect.microseconds.format(f"CAST({column} AS {dialect.timestamp})")
        # Databases disagree about the sign of a zone such as +02:00.
        is_fixed = str(clock.zone)[0] in "+-"
        time = dialect.in_zone.format(column, self._literal("UTC" if is_fixed else clock.zone))
        shift = clock.read("1970-01-01T00:00Z") if is_fixed else 0.0
        return f"({dialect.microseconds.format(time)} + {self._literal(shift)})"

    def _replaced(self, text: str, pattern: str, replacement: str) -> str:
        replacement = replacement.replace("\\", self._dialect.group_mark)
        return self._dialect.replace_all.format(text, *map(self._literal, (pattern, replacement)))

    def _spelling(self, text: str, by_value: bool = False) -> str:
        respelled = text
        for rule in levels.RESPELLINGS:
            respelled = self._replaced(respelled, *rule)
        if by_value:
            respelled = self._replaced(respelled, *levels.TRAILING_ZEROS)
        cases = " ".join(f"WHEN '{word}' THEN '{n}'" for word, n in levels.BOOLEANS.items())
        return f"CASE LOWER({text}) WHEN '' THEN NULL {cases} ELSE {respelled} END"

    def _own_name(self, name: str) -> str:
        """A name that resolves whether or not it was in quotes when its table was loaded."""
        return name.upper() if self._dialect.upper_case else name

    def _join(self, about: str, key: str, keys: np.ndarray, value: str) -> tuple[str, Arrays]:
        """Join a new table of keys. Gives its alias, and its columns, to add to."""
        number, words = len(self.tables), re.findall("[a-z0-9]+", about.lower()[:32])
        name = self._own_name("_".join([self._prefix, str(number), *words]))
        self.tables[name] = {self._own_name(key): keys}
        self._joins.append(f"LEFT JOIN {name} AS t{number} ON t{number}.{key} = {value}")
        return f"t{number}", self.tables[name]

    def _find(self, index: int, key: str) -> str:
        name, rows, other = self._formula.indexes[index]
        dialect = self._dialect
        if all(isinstance(each, str) for each in rows):
            rows = self._with_other_spellings(name, rows)
            keys = np.array(list(rows), object)
        elif all(abs(each) < 2**53 and each.is_integer() for each in rows):
            keys = np.array(list(rows), np.int64)
            key = f"CAST(CASE WHEN {_is_whole(key)} THEN {key} END AS {dialect.big_integer})"
        else:
            # These are the few values of one feature.
            cases = " ".join(f"WHEN {self._literal(each)} THEN {rows[each]}" for each in rows)
            return f"CAST(CASE {key} {cases} ELSE {other} END AS {dialect.double})"
        alias, columns = self._join(f"{name[:24]} labels", "label", keys, key)
        columns[self._own_name("code")] = np.array(list(rows.values()), np.int64)
        return f"CAST(COALESCE({alias}.code, {other}) AS {dialect.double})"

    def _with_other_spellings(self, name: str, rows: dict[str, int]) -> dict[str, int]:
        if self._name == "postgres" and any("\0" in each for each in rows):
            raise self._refusal(f"the labels of {name!r}, one of which holds a zero byte")
        if self._formula.exact_labels:
            return {cast: row for text, row in rows.items() for cast in _casts(text)} | rows
        if not self._dialect.composed:
            return {normalize("NFD", text): row for text, row in rows.items()} | rows
        return rows

    def _rank(self, value: str, numbers: np.ndarray, below: int) -> str:
        """A binary search."""
        if not len(numbers):
            return str(below)
        half = len(numbers) // 2
        lower = self._rank(value, numbers[:half], below)
        upper = self._rank(value, numbers[half + 1 :], below + half + 1)
        return f"CASE WHEN {value} < {self._literal(numbers[half])} THEN {lower} ELSE {upper} END"

    def _dot(self, table: int, row: Expression, terms: list[Expression]) -> str:
        name, values = self._formula.tables[table]
        if isinstance(row, float):
            factors = [self._literal(value) for value in values[0]]
        else:
            factors = self._looked_up(name, values, row)
        pairs = zip(factors, terms, strict=True)
        parts = [factor if term == 1 else f"{factor} * {self._sql(term)}" for factor, term in pairs]
        # Parsers recurse once for each term of a flat sum.
        while len(parts) > 1:
            parts = [f"({' + '.join(parts[n : n + 8])})" for n in range(0, len(parts), 8)]
        return parts[0]

    def _looked_up(self, name: str, values: np.ndarray, row: Expression) -> list[str]:
        """A table's columns at a row. Tables that are read at the same row are joined as one."""
        rows, width = values.shape
        self._require_narrow(1 + width)
        joined = self._joined.get((row, rows))
        if joined is None or len(joined[1]) + width > self._dialect.most_columns:
            code = f"CAST({self._sql(row)} AS {self._dialect.big_integer})"
            joined = self._joined[row, rows] = self._join(name, "code", np.arange(rows), code)
        alias, columns = joined
        factors = []
        for column in values.T:
            own = f"c{len(columns) - 1}"
            columns[self._own_name(own)] = column
            factors.append(f"{alias}.{own}")
        return factors
