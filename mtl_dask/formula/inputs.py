"""One value of a raw column as a number or a time. A ValueError says what it is not."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from math import nan
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mtl_dask.formula.levels import MISSING_MARKERS, is_gap

#: Beside the names and offsets of time zones: no zone, and text such as 09:00+02:00, which gives
#: each time's offset but not the rule behind the offsets.
NAIVE, LOCAL = "", "local"
#: Times are microseconds since 1970, which floats hold exactly for three centuries either way.
DAY = 86_400e6
EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


def is_named(zone: str | None) -> bool:
    """Whether times can be converted to it."""
    return zone not in (None, NAIVE, LOCAL)


def _is_blank(value: Any) -> bool:
    return value.strip() in MISSING_MARKERS if isinstance(value, str) else is_gap(value)


def number(value: Any) -> float:
    try:
        return nan if _is_blank(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("not a number") from None


def digits_of(form: str | None) -> int | None:
    """How many a form such as %Y%m%d has. None for one with anything else in it."""
    if form is None or not re.fullmatch("(%[YGymVWUdjHMS])+", form):
        return None
    return len(EPOCH.strftime(form))


def weekday_suffixes(form: str) -> tuple[str, str]:
    """What a text and its form need after them, if they name only a week, to mean its first day."""
    if not re.search("%[VWU]", form) or re.search("%[aAuw]", form):
        return "", ""
    return " 0" if "%U" in form else " 1", " %w"


def parse_time(text: str, form: str) -> datetime:
    """As `strptime`, which would take 2024111 for a date, and pass over a week without a day."""
    if digits_of(form) not in (None, len(text)):
        raise ValueError(f"not of the form {form}")
    day, day_form = weekday_suffixes(form)
    return datetime.strptime(text + day, form + day_form)


class Clock(NamedTuple):
    """How a column of times was read in training."""

    #: None takes times as they stand.
    zone: str | None = None
    #: For text that is not ISO 8601.
    date_format: str | None = None

    def tzinfo(self) -> tzinfo | None:
        from zoneinfo import ZoneInfo

        zone = "+00:00" if self.zone == "UTC" else str(self.zone)
        return datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)

    def read(self, value: Any) -> float:
        """Microseconds since 1970, as the training zone's clock shows them."""
        if _is_blank(value):
            return nan
        if isinstance(value, str):
            value = self._parse(value.strip())
        elif isinstance(value, Real) and digits_of(self.date_format):
            value = self._parse(str(value).removesuffix(".0"))
        elif isinstance(value, np.datetime64):
            value = (value if value.dtype == "M8[D]" else value.astype("M8[us]")).item()
        if not isinstance(value, datetime):
            if not isinstance(value, date):
                raise ValueError("not a date")
            return (value.toordinal() - EPOCH.toordinal()) * DAY
        if value.tzinfo is None and self.zone:
            raise ValueError("which has no time zone, though training had one")
        if value.tzinfo is not None:
            if self.zone == NAIVE:
                raise ValueError("which has a time zone, though training had none")
            if self.zone == LOCAL and not value.utcoffset():
                raise ValueError("which is in UTC, though training had local offsets")
            value = value.astimezone(self.tzinfo()) if is_named(self.zone) else value
            value = value.replace(tzinfo=None)
        return float((value - EPOCH) // _MICROSECOND)

    def _parse(self, text: str) -> date:
        if "%" in (self.date_format or ""):
            with suppress(ValueError):
                parsed = parse_time(text, str(self.date_format))
                return parsed if ":" in text or parsed.time() != time.min else parsed.date()
        try:
            return datetime.fromisoformat(text) if len(text) > 10 else date.fromisoformat(text)
        except ValueError:
            raise ValueError("not a date such as 2024-03-01") from None
