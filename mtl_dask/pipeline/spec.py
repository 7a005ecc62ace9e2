"""What a pipeline file may say. Importing this brings in no numerical library."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mtl_dask.features.settings import FeatureSettings
from mtl_dask.pipeline.model_types import MODEL_TYPES


def _absolute(location: str, info: ValidationInfo) -> str:
    """So that the pipeline means the same in any process, whatever its working directory."""
    if "://" in location:
        return location
    base = Path((info.context or {}).get("base", ""))
    return os.path.abspath(base / Path(location).expanduser())  # noqa: PTH100


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Place = Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
Places = Annotated[tuple[Place, ...], BeforeValidator(_listed), Field(min_length=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
#: They may hold secrets, so they are never shown or recorded.
StorageOptions = Annotated[dict[str, Any], Field(default_factory=dict, repr=False, exclude=True)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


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
    task: str | None = None
    target: Names = ()
    #: By default, all the columns that have no other part.
    features: Names | None = None
    #: The column of dates that windows go by.
    time: str | None = None
    storage_options: StorageOptions


class ModelSection(Section):
    """The other keys are the estimator's parameters."""

    model_config = ConfigDict(extra="allow")

    #: By default psvc for a target of text or booleans, else psvr.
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


class Pipeline(Section):
    name: str = Field(pattern=r"^\w[\w .-]*$")
    data: Data
    features: FeatureSettings = FeatureSettings()
    model: ModelSection = ModelSection()
    #: The share of rows that models are scored on. The saved model is fitted on them too.
    holdout: float = Field(0.2, ge=0, le=0.5)
    #: Holds the store, caches, registry and run records.
    workdir: Place | None = None
    #: Where the model is saved.
    out: Place | None = None
    storage_options: StorageOptions

    @model_validator(mode="after")
    def _has_somewhere_to_write(self) -> Self:
        if self.workdir is None and self.out is None:
            raise ValueError("give workdir, to keep a store and versions, or out, for one model")
        return self
