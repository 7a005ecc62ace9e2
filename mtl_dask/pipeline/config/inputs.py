"""A pipeline's settings in the forms that the readers and estimators take."""

import inspect
from dataclasses import replace
from operator import attrgetter
from typing import Any

import pandas as pd

import mtl_dask
from mtl_dask.core.schema import Roles
from mtl_dask.core.settings import unknown_key
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.inputs import require_trainable
from mtl_dask.features.roles import with_roles
from mtl_dask.io.files import ReadOptions
from mtl_dask.pipeline.config.model_types import MODEL_TYPES
from mtl_dask.pipeline.config.spec import Pipeline, Reading
from mtl_dask.storage.folder import Folder

#: The estimators' parameters that other sections set.
_ELSEWHERE = ("task_column", "features")


def folder(pipeline: Pipeline, location: str) -> Folder:
    return Folder.at(location, pipeline.storage_options)


def read_options(pipeline: Pipeline, changes: Reading | None = None) -> ReadOptions:
    given: dict[str, Any] = {}
    for section in filter(None, (pipeline.data, changes)):
        given |= section.model_dump(include=set(Reading.model_fields), exclude_none=True)
    storage = pipeline.data.storage_options or pipeline.storage_options
    return ReadOptions(**given, storage_options=storage)


def roles(pipeline: Pipeline) -> Roles:
    data, settings = pipeline.data, pipeline.features
    # A kept column is no feature, and may hold anything.
    kept = (data.time, *settings.drop, *(pipeline.search.columns if pipeline.search else ()))
    keep = tuple(dict.fromkeys(name for name in kept if name and name != data.task))
    features = data.features and tuple(n for n in data.features if n not in settings.drop)
    sides = settings.categorical, settings.weight, settings.offset
    return Roles(data.task, data.target, features, *sides, keep)


def training_rows(pipeline: Pipeline, source: Source) -> Source:
    schema = source.schema
    if not schema.target:
        raise SettingsError("name the column to predict, with --target or data.target")
    if schema.tabular and schema.task is None and len(schema.target) == 1:
        raise SettingsError("name the column of each row's task, with --task or data.task")
    require_trainable(source, pipeline.name)
    return with_roles(source.in_any_order(), pipeline.features)


def estimator_for(pipeline: Pipeline, source: Source) -> Any:
    name = pipeline.model.type or ("psvc" if _has_labels(source) else "psvr")
    estimator = build_estimator(pipeline, name)
    return estimator.set_params(task_column=source.schema.task if source.schema.tabular else None)


def build_estimator(pipeline: Pipeline, name: str) -> Any:
    """An estimator of a type, with parameters that have been checked."""
    kind, parameters = getattr(mtl_dask, MODEL_TYPES[name]), pipeline.model.parameters
    known = [key for key in inspect.signature(kind).parameters if key not in _ELSEWHERE]
    for key in parameters:
        if key not in known:
            raise SettingsError(f"model.{key} of {name}: {unknown_key(key, known)}")
    features = pipeline.features.model_dump(mode="json", exclude_defaults=True)
    estimator = kind(**parameters, features=features or None)
    try:
        estimator._validate_params()
    except ValueError as error:
        raise SettingsError(f"model: {error}") from None
    return estimator


def _has_labels(source: Source) -> bool:
    """Whether the target is text or booleans."""
    for block in replace(source, parts=sorted(source.parts, key=attrgetter("nbytes"))).blocks():
        values = block.y.categories if isinstance(block.y, pd.Categorical) else block.y
        return values.dtype.kind not in "iuf"
    raise DataError("the data has no rows")
