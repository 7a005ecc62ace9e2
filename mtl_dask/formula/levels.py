"""The text of a level, and the other ways in which files and databases write the same value."""

import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np

#: What files write in the place of a value.
MISSING_MARKERS = frozenset(
    {"", "NA", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "<NA>", "NULL", "null", "None", "\\N"}
    | {"NaN", "nan", "-NaN", "-nan", "NaT", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
#: The level of the rows that have none, in a category that became a group.
MISSING = "(missing)"

#: Without leading zeros, since 01 and 1 are different codes.
_WHOLE, _DAY = "-?(0|[1-9][0-9]*)", "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_NUMBER = re.compile(_WHOLE + r"(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_ISO_DATE = re.compile(_DAY)
BOOLEANS = {"true": "1", "false": "0"}
#: Patterns and their replacements, in a syntax that Python and the databases share.
RESPELLINGS = (
    (f"^({_WHOLE})[.]0+$", r"\1"),
    (f"^({_DAY})[T ]([0-9:]{{8}})([.]0+|([.][0-9]*[1-9])0*)?$", r"\1 \2\4"),
    (f"^({_DAY}) 00:00:00$", r"\1"),
)
TRAILING_ZEROS = (f"^({_WHOLE}[.][0-9]*[1-9])0+$", r"\1")


def normal_form(text: str) -> str:
    """The one form of all text that looks alike: composed, with single plain spaces within."""
    return " ".join(normalize("NFC", text).split())


def float_text(value: float, exact: bool = False) -> str:
    if value.is_integer():
        return str(int(value))
    # 0.1 stays 0.1 after it has been a float32.
    single = np.float32(value)
    return str(single if not exact and float(single) == value else value)


def is_gap(value: Any) -> bool:
    """None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def verbatim(value: Any, exact: bool = True) -> str | None:
    """One value as text, or None for a gap."""
    if is_gap(value):
        return None
    if isinstance(value, Decimal) and value == value.to_integral_value():
        return str(int(value))
    if isinstance(value, float | np.floating | Decimal):
        return float_text(float(value), exact)
    if isinstance(value, date | np.datetime64):
        clock: Any = value.replace(tzinfo=None) if isinstance(value, datetime) else value
        return str(np.datetime64(clock, "us"))
    if isinstance(value, list | tuple | dict | set):
        raise ValueError("not one label")
    return value.hex() if isinstance(value, bytes) else str(value)


def label(value: Any) -> str | None:
    """As `verbatim`, in normal form."""
    if type(value) is int:
        return str(value)
    text = value if type(value) is str else verbatim(value, exact=False)
    return text and normal_form(text)


def spelling(text: str | None) -> str | None:
    """An id in the one way to write it, whatever its type was. Empty text is a gap."""
    if not text:
        return None
    if text.isalnum() or text[0] > "9":
        return BOOLEANS.get(text.lower(), text)
    for pattern, replacement in RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def level_value(text: str) -> Hashable | None:
    """The number or time that a level stands for, if any: 1, 1.0 and TRUE stand for the same."""
    if _NUMBER.fullmatch(text := BOOLEANS.get(text.lower(), text)):
        return Decimal(text)
    if _ISO_DATE.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text).replace(tzinfo=None)
    return None


def value_spelling(text: str | None) -> str | None:
    """As `spelling`, and the same for any two levels that stand for one value."""
    if not text or text.isdigit() or text[0] > "9" or (value := level_value(text)) is None:
        return spelling(text)
    if isinstance(value, Decimal):
        return spelling(re.sub(*TRAILING_ZEROS, f"{value:f}"))
    return spelling(str(value))


def combination(*texts: Any) -> str | None:
    """Labels are joined by colons, and their own colons and backslashes get a backslash."""
    if None in texts:
        return None
    if (joined := ":".join(texts)).count(":") < len(texts) and "\\" not in joined:
        return joined
    return ":".join([text.replace("\\", "\\\\").replace(":", "\\:") for text in texts])
