"""What a pipeline file may say. Importing this brings in no numerical library."""

import json
import os
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from mtl_dask.cluster.settings import ClusterSettings
from mtl_dask.core.settings import Section
from mtl_dask.features.settings import FeatureSettings
from mtl_dask.formula.dialects import DIALECTS
from mtl_dask.pipeline.config.model_types import MODEL_TYPES
from mtl_dask.selection.settings import SearchSettings


def _absolute(location: str, info: ValidationInfo) -> str:
    """So that the pipeline means the same in any process, whatever its working directory."""
    if "://" in location:
        return location
    base = Path((info.context or {}).get("base", ""))
    return os.path.abspath(base / Path(location).expanduser())  # noqa: PTH100


def is_page(location: str) -> bool:
    return location.lower().endswith((".html", ".htm"))


def _listed(value: object) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def _as_labels(value: object) -> object:
    """YAML reads a store's number as a number."""
    return [str(each) if isinstance(each, int | float | date) else each for each in _listed(value)]


Place = Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
Places = Annotated[tuple[Place, ...], BeforeValidator(_listed), Field(min_length=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
#: They may hold secrets, so they are never shown or recorded.
StorageOptions = Annotated[dict[str, Any], Field(default_factory=dict, repr=False, exclude=True)]


class Reading(Section):
    """The fields of `ReadOptions`, which holds their defaults."""

    format: Literal["parquet", "csv", "svmlight"] | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    thousands: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    null_values: Names | None = None
    incomplete: Literal["refuse", "skip"] | None = None


class Data(Reading):
    source: Places
    #: A list means the combination of its columns.
    task: str | tuple[str, ...] | None = None
    target: Names = ()
    #: By default, all the columns that have no other part.
    features: Names | None = None
    #: The column of dates that windows go by.
    time: str | None = None
    #: A local file is read once it has gone this long without changing.
    settle_seconds: float = Field(default=2, ge=0, le=3600)
    storage_options: StorageOptions

    @property
    def task_columns(self) -> tuple[str, ...]:
        return (self.task,) if isinstance(self.task, str) else self.task or ()


class ModelSection(Section):
    """The other keys are the estimator's parameters."""

    model_config = ConfigDict(extra="allow")

    #: By default it follows from the target, and from the other keys.
    type: str | None = None

    @field_validator("type")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name not in (None, *MODEL_TYPES):
            raise ValueError(f"there is no type {name!r}; the types are {', '.join(MODEL_TYPES)}")
        return name

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Search(SearchSettings):
    validation: Place | None = None


class Window(Section):
    #: The days up to and including the run's date. By default, all of them.
    days: int | None = Field(default=None, ge=1, le=10**5)
    #: A row's weight halves with each so many days of age.
    half_life_days: float | None = Field(default=None, gt=0, le=10**4)
    exclude: Annotated[tuple[date, ...], BeforeValidator(_listed)] = ()


class Checks(Section):
    """A run fails, before it fits anything, unless these hold."""

    max_age_days: NonNegativeInt | None = None
    min_rows: PositiveInt = 1
    min_newest_day_rows: PositiveInt | None = None


class Gate(Section):
    enabled: bool = True
    #: How much more loss than the champion's is let through, as a share of it.
    tolerance: NonNegativeFloat = 0.05
    #: The fewest held-out rows that a comparison, overall or of one task, can rest on.
    min_rows: int = Field(default=30, ge=2)
    task_tolerance: NonNegativeFloat = 0.25
    #: The share of the tasks compared that may be clearly worse.
    max_worse_tasks: float = Field(default=0.05, ge=0, le=1)
    #: The shares of the champion's rows and tasks that may go missing.
    max_missing_rows: float = Field(default=0.25, ge=0, le=1)
    max_missing_tasks: float = Field(default=0.1, ge=0, le=1)
    #: A version keeps the held-out share of at most so many rows. 0 compares on new rows only.
    known_rows: NonNegativeInt = 200_000
    #: So many rejections in a row make the champion stale.
    stale_after: PositiveInt = 3


class Decay(Section):
    """When realised accuracy counts as lost."""

    #: For so many days with rows in a row, or without dates so many runs.
    periods: int = Field(default=5, ge=1, le=28)
    #: How much more loss than usual is let through, as a share of it.
    tolerance: NonNegativeFloat = 0.2


class Scoring(Reading):
    """Files are read as the training data is, unless this says otherwise."""

    source: Places
    out: Place
    #: Columns to copy beside the scores.
    keys: Names = ()
    #: Whether rows far outside those that the model knows stop the scores from being published.
    check: bool = True


Command = Annotated[str, Field(min_length=1)] | None


class Hooks(Section):
    """A shell command for each outcome, one for a stale champion, and one for decay."""

    promoted: Command = None
    unchanged: Command = None
    pinned: Command = None
    rejected: Command = None
    locked: Command = None
    failed: Command = None
    stale: Command = None
    decayed: Command = None
    directory: Place = Field(".", validate_default=True)
    timeout_seconds: PositiveFloat = 300


class Schedule(Section):
    cron: str
    timezone: str = "UTC"

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, expression: str) -> str:
        try:
            next(CronSim(expression, datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            problem = str(error).lower() or "it never fires"
            raise ValueError(f"{expression!r} is no cron expression: {problem}") from None
        return expression

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{name!r} is no time zone, such as Europe/Paris") from None
        return name


class Export(Section):
    """SQL for the champion, as `mtl-dask export` writes it."""

    sql: Literal[tuple(DIALECTS)]  # type: ignore[valid-type]
    out: Place


class Pipeline(Section):
    name: str = Field(min_length=1)
    data: Data
    features: FeatureSettings = FeatureSettings()
    model: ModelSection = ModelSection()
    search: Search | None = None
    #: The share of rows that models are scored on. The saved model is fitted on them too.
    holdout: float = Field(default=0.2, ge=0, le=0.5)
    #: Holds the store, caches, registry and run records.
    workdir: Place | None = None
    #: Where the model is saved; with a work directory, a copy of the champion.
    out: Place | None = None
    #: True puts an HTML report among the run's records. A path gets a copy; false makes none.
    report: StrictBool | Place = True
    #: The tasks whose forecasts are plotted. By default, the largest.
    report_tasks: Annotated[tuple[str, ...], BeforeValidator(_as_labels), Field(max_length=12)] = ()
    scoring: Scoring | None = None
    export: Export | None = None
    window: Window = Window()
    checks: Checks = Checks()
    gate: Gate = Gate()
    decay: Decay = Decay()
    hooks: Hooks | None = None
    schedule: Schedule | None = None
    #: By default, this machine's threads.
    cluster: ClusterSettings | None = None
    storage_options: StorageOptions

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.schedule.timezone if self.schedule else "UTC")

    def cluster_at(self, scheduler: str | None) -> ClusterSettings | None:
        """The scheduler's, else its own, else None for this machine's threads."""
        if scheduler is None:
            return self.cluster
        return (self.cluster or ClusterSettings()).at(scheduler)

    @property
    def report_copy(self) -> str | None:
        return self.report if isinstance(self.report, str) else None

    @property
    def goes_by_dates(self) -> bool:
        dated = (self.checks.max_age_days, self.checks.min_newest_day_rows)
        return dated != (None, None) or self.window != Window()

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that a model and its verdict follow from. They hold no secrets."""
        sections = {"data", "features", "model", "search", "holdout", "window", "gate"}
        fields = self.model_dump(include=sections, exclude_defaults=True)
        # A penalty may be infinite, which JSON has no number for.
        return dict(json.loads(to_json(fields, inf_nan_mode="strings")))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.workdir is None and self.out is None:
            raise ValueError("give workdir, to keep a store and versions, or out, for one model")
        for name in ("window", "checks", "gate", "decay", "hooks", "schedule", "export"):
            if name in self.model_fields_set and self.workdir is None:
                raise ValueError(f"{name} needs a workdir")
        if self.report_copy and not is_page(self.report_copy):
            raise ValueError("report must be true, false or a path that ends in .html")
        if self.data.time and self.data.time in self.data.task_columns:
            raise ValueError("data.time cannot be the task column")
        if self.goes_by_dates and self.data.time is None:
            raise ValueError("a window or a check of dates needs data.time")
        if self.workdir and self.gate.enabled and not self.holdout:
            raise ValueError("the gate needs held-out rows: raise holdout, or disable the gate")
        return self
