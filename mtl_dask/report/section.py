"""A part of the report, and how values are written in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

#: Limits that keep the page small, whatever it is given.
MOST_ROWS, MOST_COLUMNS, MOST_CHARACTERS = 100, 20, 200

METRIC_NAMES = {
    "deviance": "Deviance",
    "mse": "Mean squared error",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "explained_variance": "R² within tasks",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "log_loss": "Log-loss",
    "auc": "AUC",
    "average_precision": "Average precision",
    "mean_task_auc": "Mean task AUC",
    "mean_task_average_precision": "Mean task average precision",
}


class Best(float):
    """The best number of its row."""


class Bar(NamedTuple):
    """A span of a cell's width, with a dot and a line for zero if given; all from 0 to 1."""

    start: float
    end: float
    dot: float | None = None
    zero: float | None = None


class Figure(NamedTuple):
    description: str
    svg: bytes


@dataclass(frozen=True)
class Section:
    """All its text is shown as text, never as markup."""

    title: str
    text: str = ""
    #: A frame (its index is left out), a list of rows as dicts, or a dict of names and values.
    table: pd.DataFrame | Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None
    #: A section with a tone stands at the top of the page, in its colour.
    tone: Literal["good", "warning", "bad"] | None = None
    figure: Figure | None = None

    @property
    def frame(self) -> pd.DataFrame:
        if isinstance(self.table, Mapping):
            return pd.DataFrame(list(self.table.items()), columns=["", ""], dtype=object)
        # As objects, integers stay whole beside floats and gaps.
        return pd.DataFrame(self.table, dtype=object)


def numeric_columns(frame: pd.DataFrame) -> list[bool]:
    return [all(map(_is_number, values.dropna())) for _, values in frame.items()]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def written(value: Any) -> str:
    if value is None or value is pd.NA or value is pd.NaT:
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if _is_number(value):
        if np.isnan(float(value)):
            return "–"
        if isinstance(value, Integral):
            return f"{value:,}".replace("-", "−")
        text = f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value:#.4g}" if value else "0"
        return text.replace("-", "−")
    text = str(value)
    return text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"
