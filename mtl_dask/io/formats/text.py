"""Types for columns of text. A tally of the whole column decides, never its first rows."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mtl_dask.errors import DataError
from mtl_dask.io.formats.options import ReadOptions

#: What a column is for. Ids and levels are never numbers, since 01 and 1 differ.
Use = Literal["feature", "number", "date", "target", "id", "level", "kept"]

_MARKERS = (*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>", "NaT", "\\N")
_INTEGER = r"^(0|-?[1-9]\d*)$"
#: How pandas saves integers on a day when one is missing.
_WHOLE = r"^(0|-?[1-9]\d{0,14})(\.0)?$"
_EXACT_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d+([eE][-+]?\d+)?)?$"
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
#: Also what was meant as a number, such as 1,5 or $12 or 7%: an error, rather than a category.
_NUMBER_LIKE = (
    r"^[-+−(]?\p{Sc}?\pZ?[-−]?(\d{1,3}([.,'’\pZ]\d{2,3})*[.,'’\pZ]\d{3}|\d*)[.,]?\d+\.?"
    r"([eE][-+]?\d+)?\pZ?[%\p{Sc})-]?$"
)
_BOOLEAN = r"(?i)^(true|false)$"
_ISO = "ISO8601"
_ISO_DATE = r"^\d{4}-\d\d?-\d\d?([T ]\d|$)"
_ZONE = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
_DATE_LIKE = r"^(\d{1,4}[-/. ]\w{1,9}[-/. ]|\pL{3,9} \d\d?, )\d{1,4}( \d.*)?$"
_DAYS = (
    *(f"%{dm[0]}{s}%{dm[1]}{s}%{y}" for dm, s, y in product(("dm", "md"), "/-.", "Yy")),
    *("%Y/%m/%d", "%Y.%m.%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


@dataclass(frozen=True)
class Kind:
    type: pa.DataType
    date_format: str | None = None
    #: Ids such as NA, which is North America, are not missing unless `null_values` says so.
    literal: bool = False


def tally(cells: pa.ChunkedArray, use: Use, options: ReadOptions) -> Counter[str]:
    """How many cells read as each type. The tallies of a column's pieces add up."""
    filled = len(cells) - cells.null_count
    if is_numeric(cells, use):
        return numbers_tally(filled)
    counted = cells.drop_null().value_counts()
    values, rows = _cleaned(counted.field(0), options), counted.field(1)

    def count(mask: pa.Array) -> int:
        return int(pc.sum(rows.filter(mask), min_count=0).as_py())

    def matching(pattern: str) -> pa.Array:
        return pc.match_substring_regex(values, pattern)

    found = Counter(cells=filled, filled=count(values.is_valid()))
    if use in ("feature", "kept", "date"):
        for form in _date_formats(values, options):
            found[f"date {form}"] = count(_dates(values, form).is_valid())
        found["timed"] = count(matching(":"))
    if use in ("id", "level"):
        found["whole"] = count(matching(_WHOLE))
    with suppress(pa.ArrowInvalid):
        if pc.all(matching(_INTEGER), min_count=0).as_py():
            values.cast(pa.int64())
            return found + Counter(dict.fromkeys(("integer", "exact", "number"), found["filled"]))
    if use in ("id", "level"):
        return found
    numbers = matching(_NUMBER_LIKE)
    found.update(
        number=count(numbers),
        exact=count(matching(_EXACT_NUMBER)),
        boolean=count(matching(_BOOLEAN)),
        distinct=len(values) - values.null_count,
        distinct_number=numbers.true_count,
    )
    return found


def numbers_tally(count: int) -> Counter[str]:
    return Counter(filled=count, number=count)


def is_numeric(cells: pa.ChunkedArray, use: Use) -> bool:
    """Whether the first cells settle it. A later one that is no number is an error when read."""
    if use in ("feature", "target"):
        with suppress(pa.ArrowInvalid):
            first = cells[:64].cast(pa.float64()).drop_null().to_numpy()
            first = first[np.isfinite(first)]
            # A target of integers may be classes, which have to stay integers.
            return bool(len(first) if use == "feature" else (first % 1).any())
    return use == "number"


def _date_formats(values: pa.Array, options: ReadOptions) -> set[str]:
    forms = {options.date_format} if options.date_format else set()
    if pc.any(pc.match_substring_regex(values, _ISO_DATE)).as_py():
        forms.add(_ISO)
    elif not forms:
        examples = values.filter(pc.match_substring_regex(values, _DATE_LIKE))[:2].to_pylist()
        for example, day, time in product(examples, _DAYS, _TIMES):
            with suppress(ValueError):
                datetime.strptime(example, day + time)
                forms.add(day + time)
    return forms


def decide(name: str, use: Use, found: Counter[str], options: ReadOptions, origin: str) -> Kind:
    """The type that a column's tally calls for. Most cells decide, and the others are errors."""
    filled, is_id = found["filled"], use in ("id", "kept") and options.null_values is None
    text = Kind(pa.string(), literal=is_id)
    if not filled:
        return text if use == "id" and is_id and found["cells"] else Kind(pa.null())
    forms = {key[5:]: count for key, count in found.items() if key.startswith("date ")}
    dates = max(forms.values(), default=0)
    if use == "date" or (2 * dates >= filled and use in ("feature", "kept")):
        best = sorted(form for form in forms if forms[form] == dates) or [_ISO]
        # May is its own abbreviation.
        if len({form.replace("%B", "%b") for form in best}) > 1 and not options.date_format:
            raise DataError(
                f"the dates in column {name!r} of {origin} could have the day or the month first: "
                f"set date_format to {best[0]!r} or {best[1]!r}"
            )
        return Kind(pa.timestamp("us") if found["timed"] else pa.date32(), best[0])
    if found["integer"] == filled and use != "feature":
        return Kind(pa.int64())
    if use in ("id", "level"):
        return Kind(pa.float64()) if found["whole"] == filled and options.decimal == "." else text
    if found["boolean"] == filled:
        return Kind(pa.bool_())
    if use == "kept":
        exact = found["exact"] == filled and options.decimal == "."
        return Kind(pa.float64()) if exact else text
    mostly = 2 * (found["number"] + found["boolean"]) >= filled
    varied = 2 * found["distinct_number"] > found["distinct"]
    return Kind(pa.float64()) if mostly or varied else text


def convert(
    cells: pa.ChunkedArray, kind: Kind, options: ReadOptions, name: str, origin: str, start: int
) -> pa.ChunkedArray | pa.Array:
    """Cells as their column's type, or an error naming the first that is not of it."""
    if kind.type == pa.null():
        return pa.nulls(len(cells))
    plain = options.decimal == "." and not options.thousands and not options.null_values
    if plain and kind.type in (pa.float64(), pa.int64()):
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind.type)
    encoded = cells.dictionary_encode().combine_chunks()
    values = _cleaned(encoded.dictionary, options, kind.literal)
    if kind.date_format:
        parsed = _dates(values, kind.date_format).cast(kind.type, safe=False)
    elif kind.type == pa.float64():
        parsed = _numbers(values, options)
    else:
        parsed = values.cast(kind.type)
    if parsed.null_count > values.null_count:
        bad = pc.and_(parsed.is_null(), values.is_valid()).take(encoded.indices)
        row = pc.index(bad, True).as_py()
        cell = cells[row].as_py()
        raise DataError(
            f"column {name!r} holds {cell!r} in row {start + row} of {origin}, "
            + _remedy(cell, kind, options)
        )
    return parsed.take(encoded.indices)


def _remedy(cell: str, kind: Kind, options: ReadOptions) -> str:
    others = "add it to null_values, or list the column as categorical"
    if kind.date_format:
        return f"which is not a date in the form {kind.date_format}: set date_format, {others}"
    if ("," if options.decimal == "." else ".") in cell or cell.strip().replace(" ", "").isdigit():
        return f"which is not a number with decimal {options.decimal!r}: set decimal or thousands"
    return f"which is not a number: correct it, {others}"


def _cleaned(values: pa.Array, options: ReadOptions, literal: bool = False) -> pa.Array:
    """Without the spaces around them, and null where they mean missing."""
    markers = _MARKERS if options.null_values is None else options.null_values
    values = pc.utf8_trim_whitespace(values)
    return pc.if_else(pc.is_in(values, pa.array([""] if literal else ["", *markers])), None, values)


def _numbers(values: pa.Array, options: ReadOptions) -> pa.Array:
    """Null where a value is not a number."""
    if options.thousands:
        # Only between groups of three, or a decimal comma would be dropped as one.
        mark = r"\pZ" if options.thousands.isspace() else rf"\Q{options.thousands}\E"
        grouped = pc.match_substring_regex(values, rf"^\D?\d{{1,3}}({mark}\d{{3}})+(\D\d*)?$")
        values = pc.if_else(grouped, pc.replace_substring_regex(values, mark, ""), values)
    if options.decimal == ",":
        values = pc.if_else(pc.match_substring(values, "."), None, values)
    for old, new in {options.decimal: ".", "−": "-", "true": "1", "false": "0"}.items():
        values = pc.replace_substring(pc.ascii_lower(values), old, new)
    return pc.if_else(pc.match_substring_regex(values, _NUMBER), values, None).cast(pa.float64())


def _dates(values: pa.Array, form: str) -> pa.Array:
    """As the clock showed them, whatever the zone. Null where a value is not such a date."""
    if form == _ISO:
        values = pc.if_else(pc.match_substring_regex(values, _ISO_DATE), values, None)
    local = pc.replace_substring_regex(values, _ZONE, r"\1").to_pandas()
    parsed = pd.to_datetime(local, format=form.replace("%z", "").strip(), errors="coerce", utc=True)
    return pa.array(parsed.dt.tz_localize(None)).cast(pa.timestamp("us"), safe=False)
