"""Types for columns of text. A tally of the whole column decides, never its first rows."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtl_dask.core.schema import Schema
from mtl_dask.core.zones import UTC
from mtl_dask.errors import DataError
from mtl_dask.formula.inputs import is_named
from mtl_dask.formula.levels import MISSING_MARKERS
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.text_dates import (
    best_forms,
    choose_form,
    parse_dates,
    tally_dates,
    zone_in,
)

#: What a column is for. Ids and levels are never numbers, since 01 and 1 differ.
Use = Literal["feature", "number", "date", "target", "id", "level", "kept"]

#: So few whole numbers may be grades or sizes, if there are words among them.
FEW_NUMBERS = 20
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


@dataclass(frozen=True)
class TextType:
    """How the cells of a column are to be read."""

    type: pa.DataType
    date_format: str | None = None
    #: Ids such as NA, which is North America, are not missing unless `null_values` says so.
    literal: bool = False
    zone: str | None = None
    #: Why it cannot be read. That is an error only on reading, since a model may yet settle it.
    ambiguity: str | None = None


def tally(cells: pa.ChunkedArray, use: Use, options: ReadOptions) -> Counter[str]:
    """How many cells read as each type. The tallies of a column's pieces add up."""
    filled = len(cells) - cells.null_count
    if use == "number" or _are_measurements(_leading_numbers(cells[:64], use), use):
        return numbers_tally(filled)
    counted = cells.drop_null().value_counts()
    values, rows = _cleaned(counted.field(0), options), counted.field(1)

    def count(mask: pa.Array) -> int:
        return int(pc.sum(rows.filter(mask), min_count=0).as_py())

    def matching(pattern: str) -> pa.Array:
        return pc.match_substring_regex(values, pattern)

    found = Counter(cells=filled, filled=count(values.is_valid()))
    if use in ("id", "level"):
        found["whole"] = count(matching(_WHOLE))
    integers = matching(_INTEGER)
    is_integer = pc.all(integers, min_count=0).as_py() and _fit_int64(values)
    if use in ("feature", "kept", "date") and (options.date_format or not is_integer):
        found += tally_dates(values, count, options.date_format)
    if use in ("feature", "target"):
        found += _few_integers(values.filter(integers))
    if is_integer:
        return found + Counter(dict.fromkeys(("integer", "exact", "number"), found["filled"]))
    if use in ("id", "level"):
        return found
    numbers, booleans = matching(_NUMBER_LIKE), matching(_BOOLEAN)
    # Unlike a placeholder such as ? or -.
    words = pc.utf8_is_alnum(pc.utf8_slice_codeunits(values, 0, 1))
    found.update(
        number=count(numbers),
        exact=count(matching(_EXACT_NUMBER)),
        boolean=count(booleans),
        word=count(pc.and_not(words, pc.or_(numbers, booleans))),
        distinct=len(values) - values.null_count,
        distinct_number=numbers.true_count,
        measured=numbers.true_count - integers.true_count,
    )
    return found


def _fit_int64(integers: pa.Array) -> bool:
    try:
        integers.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True


def _few_integers(integers: pa.Array) -> Counter[str]:
    if len(integers) > FEW_NUMBERS:
        return Counter(measured=1)
    return Counter(f"value {integer}" for integer in integers.to_pylist())


def numbers_tally(count: int) -> Counter[str]:
    return Counter(filled=count, number=count, measured=count)


def is_numeric(cells: pa.ChunkedArray, use: Use) -> bool:
    """Whether a large file's first cells settle it. A later word is an error when it is read."""
    numbers = _leading_numbers(cells, use)
    return use == "number" or bool(len(numbers) if use == "feature" else (numbers % 1).any())


def _leading_numbers(cells: pa.ChunkedArray, use: Use) -> np.ndarray:
    """None of them, unless all the cells are numbers."""
    if use in ("feature", "target"):
        with suppress(pa.ArrowInvalid):
            numbers = cells.cast(pa.float64()).drop_null().to_numpy()
            return numbers[np.isfinite(numbers)]
    return np.empty(0)


def _are_measurements(numbers: np.ndarray, use: Use) -> bool:
    # A target of integers may be classes, which have to stay integers.
    return bool((numbers % 1).any()) or (use == "feature" and len(set(numbers)) > FEW_NUMBERS)


def decide(
    name: str, use: Use, found: Counter[str], options: ReadOptions, known: Schema, scoring: bool
) -> TextType:
    """The type that a column's tally calls for. Most cells decide, and the others are errors.

    `known` is the schema of the model that is `scoring`, or else that of the files read before.
    """
    filled = found["filled"]
    # A model knows which of its levels are called NA, and that 1.0 is its level 1.
    as_written = use == "level" and scoring and not known.exact_labels
    literal = (use in ("id", "kept") or as_written) and options.null_values is None
    text = TextType(pa.string(), literal=literal)
    if not filled:
        return text if use != "kept" and literal and found["cells"] else TextType(pa.null())
    if use == "number":
        return TextType(pa.float64())
    if use == "date" or (2 * best_forms(found)[1] >= filled and use in ("feature", "kept")):
        return _date_type(name, found, options, known)
    if as_written:
        return TextType(pa.int64()) if found["integer"] == found["cells"] > 0 else text
    if use == "feature" and name in known.categorical:
        return TextType(pa.int64()) if found["integer"] == filled else text
    if found["integer"] == filled and use != "feature":
        return TextType(pa.int64())
    if use in ("id", "level"):
        return (
            TextType(pa.float64()) if found["whole"] == filled and options.decimal == "." else text
        )
    if found["boolean"] == filled:
        return TextType(pa.bool_())
    if use == "kept":
        exact = found["exact"] == filled and options.decimal == "."
        return TextType(pa.float64()) if exact else text
    mostly = 2 * (found["number"] + found["boolean"]) >= filled
    varied = 2 * found["distinct_number"] > found["distinct"]
    is_numbers = (mostly or varied) and (name in known.numeric or not _are_grades(found))
    return TextType(pa.float64()) if is_numbers else text


def _are_grades(found: Counter[str]) -> bool:
    """Whether it holds a few whole numbers, and words that are too frequent to be slips."""
    words, filled = found["word"], found["filled"]
    is_few = not found["measured"] and sum(k.startswith("value ") for k in found) <= FEW_NUMBERS
    is_frequent = 5 * words >= filled or (words > 1 and 100 * words >= filled)
    return is_few and is_frequent and found["number"] + words == filled


def _date_type(name: str, found: Counter[str], options: ReadOptions, known: Schema) -> TextType:
    earlier = dict(known.date_formats).get(name)
    form, ambiguity = choose_form(best_forms(found)[0], options.date_format, earlier)
    if not (found["timed"] or "%H" in form or "%I" in form):
        return TextType(pa.date32(), form, ambiguity=ambiguity)
    zone = zone_in(found)
    if 0 < found["zoned"] < found["timed"] and not known.exact_labels:
        ambiguity = "have a time zone in some rows, and none in others: write them all alike"
    in_utc = zone == UTC or (found["zoned"] and is_named(dict(known.zones).get(name)))
    if in_utc:
        return TextType(pa.timestamp("us", UTC), form, zone=UTC, ambiguity=ambiguity)
    return TextType(pa.timestamp("us"), form, zone=zone, ambiguity=ambiguity)


def convert(
    cells: pa.ChunkedArray, kind: TextType, options: ReadOptions, name: str, origin: str, start: int
) -> pa.ChunkedArray | pa.Array:
    """Cells as their column's type, or an error naming the first that is not of it."""
    if kind.type == pa.null():
        return pa.nulls(len(cells))
    if kind.ambiguity:
        raise DataError(f"the dates in column {name!r} of {origin} {kind.ambiguity}")
    plain = options.decimal == "." and not options.thousands and not options.null_values
    if plain and kind.type in (pa.float64(), pa.int64()):
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind.type)
    encoded = cells.dictionary_encode().combine_chunks()
    values = _cleaned(encoded.dictionary, options, kind.literal)
    if kind.date_format:
        parsed = parse_dates(values, kind.date_format, kind.zone == UTC).cast(kind.type, safe=False)
    elif kind.type == pa.float64():
        parsed = _numbers(values, options)
    else:
        parsed = values.cast(kind.type)
    if parsed.null_count > values.null_count:
        bad = pc.and_(parsed.is_null(), values.is_valid()).take(encoded.indices)
        row = pc.index(bad, True).as_py()
        cell = cells[row].as_py()
        raise DataError(
            f"column {name!r} holds {cell[:60]!r} in row {start + row} of {origin}, "
            + _remedy(cell, kind, options)
        )
    return parsed.take(encoded.indices)


def _remedy(cell: str, kind: TextType, options: ReadOptions) -> str:
    others = "add it to null_values, or list the column as categorical"
    if kind.date_format:
        return f"which is not a date in the form {kind.date_format}: set date_format, {others}"
    if ("," if options.decimal == "." else ".") in cell or cell.strip().replace(" ", "").isdigit():
        return f"which is not a number with decimal {options.decimal!r}: set decimal or thousands"
    return f"which is not a number: correct it, {others}"


def _cleaned(values: pa.Array, options: ReadOptions, literal: bool = False) -> pa.Array:
    """Without the spaces around them, and null where they mean missing."""
    markers = MISSING_MARKERS if options.null_values is None else options.null_values
    values = pc.utf8_trim_whitespace(values)
    return pc.if_else(pc.is_in(values, pa.array([""] if literal else ["", *markers])), None, values)


def numbers_or_nulls(cells: pa.ChunkedArray, options: ReadOptions) -> pa.ChunkedArray:
    return _numbers(_cleaned(cells, options), options)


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
