"""A saved model's encoder and basis, as an expression for each feature."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mtl_dask.formula.dates import DATE_COLUMNS, date_features
from mtl_dask.formula.graph import Formula, combined
from mtl_dask.formula.inputs import DAY, Clock, is_named
from mtl_dask.formula.levels import MISSING_MARKERS, value_spelling
from mtl_dask.formula.operations import READERS, Expression, as_tuples, is_text, require_known

Document = dict[str, Any]
#: scikit-learn's sampling intervals for the χ² map, by its number of steps.
_CHI2_INTERVALS = {1: 0.8, 2: 0.5, 3: 0.4}


class Category(NamedTuple):
    name: str
    #: Its features, of which a row's code picks one. The next code stands for their means, which
    #: are the `shares`, and the one after that for none of them.
    columns: range
    code: Expression
    shares: np.ndarray


class Encoding:
    """`features` are in the order of the model's coefficients."""

    def __init__(self, formula: Formula, encoder: Document) -> None:
        self._formula, self._schema = formula, encoder["schema"]
        schema, step = self._schema, formula.step
        zones, formats = dict(schema.get("zones", ())), dict(schema.get("date_formats", ()))
        formula.clocks = {n: Clock(zones.get(n), formats.get(n)) for n in {*zones, *formats}}
        formula.booleans = tuple(schema.get("booleans", ()))
        self.exact = formula.exact_labels = schema.get("exact_labels", True)
        self._derived = {name: as_tuples(each) for name, each in schema.get("derived", ())}
        for expression in self._derived.values():
            require_known(expression)

        means = iter([] if encoder["means"] is None else encoder["means"].tolist())
        raw = {name: self.number(name) for name in schema["numeric"]}
        self.features = [self._filled(name, raw[name], next(means, None)) for name in raw]
        if (time := encoder.get("time")) in raw:
            del self.features[list(raw).index(time)]
        if encoder["map"]:
            self.features = [*map(step, self._mapped(encoder["map"]))]
        for name, parts in zip(schema["dates"], encoder["date_parts"], strict=True):
            raw[name] = step(("/", step(("time", name)), DAY))
            columns = date_features(raw[name], step)
            fills = list(islice(means, len(DATE_COLUMNS)))
            self.features += [step(("coalesce", columns[part], fills[part])) for part in parts]
        #: What levels drift along, in days for a date.
        self.time = raw.get(time)
        self.features += [("indicator", ("is_gap", raw[name])) for name in encoder["flagged"]]
        self.categories = [self._add_category(each) for each in encoder["vocabularies"]]

    def number(self, name: str) -> Expression:
        if name in self._derived:
            return self._formula.step(self._with_steps(self._derived[name]), name)
        return self._formula.step(("number", name))

    def label(self, name: str) -> Expression:
        step = self._formula.step
        if name in self._derived:
            value = self.number(name)
            return value if is_text(self._derived[name]) else step(("number_label", value))
        if is_named(self._formula.clocks.get(name, Clock()).zone):
            return step(("time_label", ("time", name)))
        return step(("verbatim" if self.exact else "label", name))

    def _with_steps(self, expression: Expression) -> Expression:
        """So that each column is read once."""
        if not isinstance(expression, tuple):
            return expression
        if expression[0] in READERS:
            kind, column = expression
            return self.label(column) if kind == "label" else self._formula.step(expression)
        return (expression[0], *map(self._with_steps, expression[1:]))

    def _filled(self, name: str, value: Expression, mean: float | None) -> Expression:
        filled = value if mean is None else self._formula.step(("coalesce", value, mean))
        problem = "NaN or infinity" if mean is None else "infinity"
        self._formula.require(("is_finite", filled), f"column {name!r} holds {problem}")
        return filled

    def _mapped(self, fitted: Document) -> list[Expression]:
        if fitted["matrix"] is None:
            return list(self._chi2(fitted["sample_steps"], fitted["normalize"]))
        formula, centre = self._formula, fitted["centre"].tolist()
        centred = [formula.step(("-", x, c)) for x, c in zip(self.features, centre, strict=True)]
        mapped = [formula.dot("map", row[None], 0.0, centred) for row in fitted["matrix"].T]
        if fitted["phase"] is None:
            return mapped
        scale, phases = math.sqrt(2 / len(mapped)), fitted["phase"].tolist()
        return [("*", scale, ("cos", ("+", x, p))) for x, p in zip(mapped, phases, strict=True)]

    def _chi2(self, steps: int, normalize: bool) -> Iterator[Expression]:
        formula, counts, interval = self._formula, self.features, _CHI2_INTERVALS[steps]
        for name, x in zip(self._schema["numeric"], counts, strict=True):
            problem = f"the χ² map is for counts, but column {name!r} is negative"
            formula.require(("not", ("<", x, 0.0)), problem)
        if normalize:
            total = formula.step(combined("+", counts))
            counts = [formula.step(("case", ("<", 0.0, total), ("/", x, total), x)) for x in counts]
        yield from (("sqrt", ("*", ("abs", x), interval)) for x in counts)
        for j in range(1, steps):
            scale = 2 * interval / math.cosh(math.pi * j * interval)
            for wave, x in ((wave, x) for wave in ("cos", "sin") for x in counts):
                term = ("*", ("sqrt", ("*", x, scale)), (wave, ("*", j * interval, ("ln", x))))
                yield ("case", ("<", 0.0, x), term, 0.0)

    def _add_category(self, vocabulary: Document) -> Category:
        name, shares, levels = vocabulary["name"], vocabulary["shares"], vocabulary["levels"]
        means, key = len(shares), self.label(name)
        unseen = means + 1 if self.exact else means
        other = len(levels) if vocabulary["has_rare"] else unseen
        gap = means - 1 if vocabulary["has_gaps"] else means
        rows = {level: row for row, level in enumerate(levels)}
        if not self.exact:
            rows, key = self._by_value(rows, key)
            rows = dict.fromkeys(MISSING_MARKERS, gap) | rows
        found = self._formula.find(name, rows, other, key)
        code = self._formula.step(("case", ("is_no_text", key), float(gap), found))
        start = len(self.features)
        for row, share in enumerate(shares.tolist()):
            own = ("indicator", ("=", code, float(row)))
            self.features.append(("case", ("=", code, float(means)), share, own))
        return Category(name, range(start, len(self.features)), code, shares)

    def _by_value(self, rows: dict[str, int], label: Expression) -> tuple[Document, Expression]:
        """Levels that stand for one value, such as 1.1 and 1.10, go by their text after a space."""
        values = {level: value_spelling(level) or level for level in rows}
        counts = Counter(values.values())
        synonyms = [level for level in rows if counts[values[level]] > 1]
        by_value = rows | {values[level]: row for level, row in rows.items()}
        key: Expression = ("value_spelling", label)
        if synonyms:
            is_other = combined("and", [("not", ("same_text", label, level)) for level in synonyms])
            key = ("case", is_other, key, ("concat", " ", label))
        return by_value | {f" {level}": rows[level] for level in synonyms}, self._formula.step(key)

    def lattice_label(self, lattice: Document) -> Expression:
        """Negative where either value is new. For the features as they are before `expand`."""
        sizes, positions = [len(values) for values in lattice["values"]], []
        for column, values in zip(lattice["columns"], lattice["values"], strict=True):
            rows = {value: row for row, value in enumerate(values.tolist())}
            find, new = self._formula.find, -math.prod(sizes)
            positions.append(find(lattice["name"], rows, new, self.features[column]))
        return ("+", ("*", positions[0], float(sizes[1])), positions[1])

    def expand(self, basis: Document) -> None:
        """Hold the features within their bounds, and add the columns of curves and surfaces."""
        step, bounds = self._formula.step, (basis["low"].tolist(), basis["high"].tolist())
        self.features = [
            step(("clip", x, low, high)) if math.isfinite(low) else x
            for x, low, high in zip(self.features, *bounds, strict=True)
        ]
        for expansion in basis["expansions"]:
            first, *second = ([*map(step, self._margin(each))] for each in expansion["margins"])
            self.features += [("*", a, b) for a in first for b in second[0]] if second else first

    def _margin(self, margin: Document) -> list[Expression]:
        knots, centre, slope = (margin[key].tolist() for key in ("knots", "centre", "slope"))
        columns = [self._formula.step(self.features[column]) for column in margin["columns"]]
        if not knots:
            return [("-", x, mean) for x, mean in zip(columns, centre, strict=True)]
        if (shift := margin.get("shift")) is not None:
            return [("-", ("ln", ("+", ("clip", columns[0], knots[0], 1e308), shift)), centre[0])]
        held = self._formula.step(("clip", columns[0], knots[0], knots[-1]))
        return [
            ("ramp", held, knots[j], 1 / (knots[j + 1] - knots[j]), centre[j], slope[j])
            for j in range(len(centre))
        ]
