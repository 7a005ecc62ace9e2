"""A date as a trend and as positions in the week, the year and the day."""

from collections.abc import Callable
from math import pi

from mtl_dask.formula.operations import Expression, modulo

_WAVES = ("sin", "cos", "sin2", "cos2")
DATE_PARTS = {
    "trend": ["days"],
    "weekday": ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
    "season": [f"season {wave}" for wave in _WAVES],
    "hour": [f"hour {wave}" for wave in _WAVES],
}
#: Every column that a date can become.
DATE_COLUMNS = [column for columns in DATE_PARTS.values() for column in columns]


def weekday(whole_days: Expression) -> Expression:
    """From 0 for Monday. 1 January 1970 was a Thursday."""
    return modulo(("+", whole_days, 3.0), 7.0)


def date_features(days: Expression, step: Callable[[Expression], Expression]) -> list[Expression]:
    """All of DATE_COLUMNS, from days since 1970. `step` names a value that is used again."""
    day = step(weekday(step(("floor", days))))
    cycles = step(("fraction", step(("/", days, 365.2425)))), step(("fraction", days))
    waves = [
        (wave, ("*", 2 * pi * harmonic, turns))
        for turns in cycles
        for harmonic in (1, 2)
        for wave in ("sin", "cos")
    ]
    # Rounded, or a wave that should be constant would be standardised into noise.
    rounded = [("/", ("nearest", ("*", wave, 1e9)), 1e9) for wave in waves]
    return [days, *(("indicator", ("=", day, float(number))) for number in range(7)), *rounded]
