"""Dates in text: which forms a column's cells fit, which one it has, and in which time zone."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import product

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtl_dask.core.zones import LOCAL, NAIVE, UTC
from mtl_dask.formula.inputs import digits_of, weekday_suffixes

ISO = "ISO8601"
_ISO_DATE = r"^\d{4}-\d\d?-\d\d?([T ]\d|$)"
_SECONDS = r"(:\d\d(?:\.\d+)?) ?"
_ZONE = _SECONDS + r"(Z|UTC|[-+]\d\d(?::?\d\d)?)$"
_UTC_ZONE = _SECONDS + r"(Z|UTC|[-+]00(:?00)?)$"
_DATE_LIKE = r"^(\d{1,4}[-/. ]\w{1,9}[-/. ]|\pL{3,9} \d\d?, )\d{1,4}( \d.*)?$"
_DAYS = (
    *(
        mark.join(f"%{part}" for part in order)
        for order, mark in product(("dmY", "mdY", "dmy", "mdy", "ymd"), "/-.")
    ),
    *("%Y/%m/%d", "%Y.%m.%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def tally_dates(
    values: pa.Array, count: Callable[[pa.Array], int], date_format: str | None
) -> Counter[str]:
    """`count` gives the rows that a mask over the distinct values stands for."""
    found = Counter[str]()
    for form in _candidates(values, date_format):
        found[f"date {form}"] = count(parse_dates(values, form).is_valid())
    if found and (timed := count(pc.match_substring(values, ":"))):
        found.update(timed=timed, zoned=count(pc.match_substring_regex(values, _ZONE)))
        found["utc"] = found["zoned"] and count(pc.match_substring_regex(values, _UTC_ZONE))
    return found


def _candidates(values: pa.Array, date_format: str | None) -> set[str]:
    forms = {date_format} if date_format else set()
    if pc.any(pc.match_substring_regex(values, _ISO_DATE)).as_py():
        forms.add(ISO)
    # The full pattern takes milliseconds to compile, for each column of each file.
    elif not forms and pc.any(pc.match_substring_regex(values, r"\d[-/., ].*\d")).as_py():
        examples = values.filter(pc.match_substring_regex(values, _DATE_LIKE))[:2].to_pylist()
        for example, day, time in product(examples, _DAYS, _TIMES):
            with suppress(ValueError):
                datetime.strptime(example, day + time)
                forms.add(day + time)
    return forms


def best_forms(found: Counter[str]) -> tuple[list[str], int]:
    """The forms that fit the most cells, and how many those are."""
    forms = {
        key.removeprefix("date "): count for key, count in found.items() if key.startswith("date ")
    }
    most = max(forms.values(), default=0)
    return sorted(form for form in forms if forms[form] == most), most


def choose_form(forms: list[str], given: str | None, earlier: str | None) -> tuple[str, str | None]:
    """One of forms that fit equally well, and why that is only a guess, if it is one."""
    if given and (given in forms or not forms):
        return given, None
    for form in forms:
        if earlier and form.partition(" %H")[0].partition(" %I")[0] in earlier:
            return form, None
    # May is its own abbreviation.
    forms = sorted({form.replace("%B", "%b"): form for form in forms}.values()) or [ISO]
    choices = " or ".join(map(repr, forms))
    if "%y" in forms[0]:
        return forms[0], f"have two-digit years: set date_format, such as to {choices}"
    if len(forms) > 1:
        return forms[0], f"could have the day or the month first: set date_format to {choices}"
    return forms[0], None


def zone_in(found: Counter[str]) -> str | None:
    """That of a column of times. Offsets of zero beside others are winter in London, not UTC."""
    if not found["zoned"]:
        return NAIVE
    if not found["utc"]:
        return LOCAL
    return UTC if found["utc"] == found["zoned"] else None


def parse_dates(values: pa.Array, form: str, in_utc: bool = False) -> pa.Array:
    """As the clock showed them, unless `in_utc`. Null where a value is not such a date."""
    form = form.replace("%z", "").strip()
    if form == ISO:
        values = pc.if_else(pc.match_substring_regex(values, _ISO_DATE), values, None)
    if digits := digits_of(form):
        # pandas would read a price of 12345 as May 1234, and it writes 20241231.0 beside a gap.
        values = pc.replace_substring_regex(values, r"\.0$", "")
        values = pc.if_else(pc.equal(pc.utf8_length(values), digits), values, None)
    day, day_form = weekday_suffixes(form)
    if day:
        values = pc.replace_substring_regex(values, "^(.+)$", rf"\1{day}")
        form += day_form
    if in_utc:
        values = pc.replace_substring_regex(values, _SECONDS + "(Z|UTC)$", r"\1+00")
        values = pc.replace_substring_regex(values, _SECONDS + r"([-+]\d\d)$", r"\1\2:00")
        form = ISO if form == ISO else f"{form}%z"
    text = pc.replace_substring_regex(values, _ZONE, r"\1\2" if in_utc else r"\1").to_pandas()
    parsed = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    return pa.array(parsed.dt.tz_localize(None)).cast(pa.timestamp("us"), safe=False)
