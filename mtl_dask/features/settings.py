"""An estimator's `features` parameter, which is also a pipeline file's `features` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
)

from mtl_dask.core.settings import Section

DatePart = Literal["trend", "weekday", "season", "hour"]


class Chi2Settings(Section):
    """The additive χ² map, for counts and histograms."""

    type: Literal["chi2"]
    sample_steps: Literal[1, 2, 3] = 2
    #: Scale each row to sum to one first.
    normalize: bool = True


class GaussianSettings(Section):
    """Random features for the kernel exp(−gamma ‖a − b‖²) on the standardised columns."""

    type: Literal["gaussian"]
    components: PositiveInt = 256
    #: By default, one over the number of columns.
    gamma: PositiveFloat | None = None
    seed: int = Field(0, ge=0)


class ReductionSettings(Section):
    """The leading principal components, or with "svd" the leading uncentred directions."""

    type: Literal["pca", "svd"]
    components: PositiveInt
    seed: int = Field(0, ge=0)


MapSettings = Chi2Settings | GaussianSettings | ReductionSettings


class FeatureSettings(Section):
    #: Further columns, each an SQL expression of the raw ones and of those before it.
    derive: dict[str, str] = Field(default_factory=dict)
    #: Columns that are not features.
    drop: tuple[str, ...] = ()
    #: Columns of numbers that stand for categories. Text always does.
    categorical: tuple[str, ...] = ()
    #: The column of row weights, and a column that is added to each score as it is.
    weight: str | None = None
    offset: str | None = None
    #: Whether a weight says how precise a row is, on any scale, or how many times it occurred.
    weight_type: Literal["precision", "frequency"] = "precision"
    #: Columns whose coefficients are the same for all tasks.
    shared_only: tuple[str, ...] = ()
    #: The most levels of one category that get a column each. The rest share one.
    max_levels: PositiveInt | Literal["auto"] = "auto"
    #: The fewest rows that earn a level its own column.
    min_count: PositiveInt = 1
    #: What each date becomes. "auto" takes the parts that the training dates can support.
    date_parts: tuple[DatePart, ...] | Literal["auto"] = "auto"
    #: Replaces the numeric columns.
    map: Annotated[MapSettings, Field(discriminator="type")] | None = None

    @property
    def group_columns(self) -> tuple[tuple[str, ...], ...]:
        return ()

    @classmethod
    def of(cls, settings: "FeatureSettings | Mapping[str, Any] | None") -> Self:
        return cls.checked(settings or {}, within=["features"])


class GroupedSettings(FeatureSettings):
    """With what an estimator's other parameters add to them."""

    #: Each is one column, or a combination of several.
    groups: tuple[tuple[str, ...], ...] = ()
    #: A category with more levels than this becomes a group, unless `max_levels` is given.
    most_levels: int | None = None
    #: The column of times along which levels drift.
    time: str | None = None

    @property
    def group_columns(self) -> tuple[tuple[str, ...], ...]:
        return self.groups
