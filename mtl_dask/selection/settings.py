"""The `search` section of a pipeline file. Importing it brings in no numerical library."""

from datetime import date, datetime
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    field_validator,
    model_validator,
)

from mtl_dask.core.settings import Section

Scoring = Literal[
    "mse",
    "rmse",
    "r2",
    "explained_variance",
    "mae",
    "accuracy",
    "balanced_accuracy",
    "auc",
    "average_precision",
    "mean_task_auc",
    "mean_task_average_precision",
]
Axis = Annotated[list[PositiveFloat], Field(min_length=1)]

MOST_FOLDS = 100


class SearchSettings(Section):
    #: The values to try. Without them: the model's own, or if that is "auto", a wide range.
    nu: Axis | None = None
    lam: Axis | None = None
    scoring: Scoring = "mse"
    folds: int = Field(5, ge=2, le=MOST_FOLDS)
    #: A column of row or group ids. Rows with the same id share a fold.
    group: str | None = None
    #: A column of times. Each period is scored by a model of the periods before it.
    time: str | None = None
    #: The first time of each period that is scored. Giving them saves a pass.
    cuts: list[int | float | datetime | date] | None = Field(
        None, min_length=1, max_length=MOST_FOLDS
    )
    #: Files of rows to score on, in place of folds.
    validation: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the source must keep beside its rows."""
        return tuple(name for name in (self.group, self.time) if name is not None)

    @field_validator("nu", "lam", mode="before")
    @classmethod
    def _as_list(cls, values: object) -> object:
        return [values] if isinstance(values, int | float | str) else values

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        given = [key for key in ("group", "time", "validation") if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} each say how to split the rows: keep one")
        if self.cuts is not None and self.time is None:
            raise ValueError("cuts are times, so they need a time column")
        return self
