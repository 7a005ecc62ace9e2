"""Times such as 20241231 or 202452, which are numbers in type but not in their spacing."""

import numpy as np

from mtl_dask.errors import DataError
from mtl_dask.formula.inputs import parse_time

#: The forms that have so many digits, of which the first four are the year.
_FORMS = {
    6: ("%Y%m", "%G%V"),
    8: ("%Y%m%d",),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
_FIRST_YEAR, _LAST_YEAR = 1900, 2099


def possible_forms(number: float) -> tuple[str, ...]:
    """Those whose times are of about this size."""
    for digits, forms in _FORMS.items():
        if _FIRST_YEAR <= number // 10 ** (digits - 4) <= _LAST_YEAR:
            return forms
    return ()


def require_no_time_codes(name: str, times: np.ndarray) -> None:
    """Refuse a column whose distinct numbers all read as dates."""
    if not len(times) or (times % 1).any():
        return
    forms = set(possible_forms(times.min())) & set(possible_forms(times.max()))
    fitting = [form for form in sorted(forms) if all(_fits(time, form) for time in times)]
    if fitting:
        raise DataError(
            f"the time column {name!r} holds dates written as numbers, such as {times.max():.0f}, "
            "whose differences are no lengths of time: convert it to dates, which a pipeline or "
            f"command does with date_format {' or '.join(map(repr, fitting))}. "
            "If it only counts periods, count from 0"
        )


def _fits(time: float, form: str) -> bool:
    try:
        parse_time(f"{time:.0f}", form)
    except ValueError:
        return False
    return True
