"""A pipeline's settings in the forms that the readers and estimators take."""

import inspect
from dataclasses import replace
from operator import attrgetter
from typing import Any

import pandas as pd

import mtl_dask
from mtl_dask.core.schema import Roles, Schema
from mtl_dask.core.settings import unknown_key
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.inference import InferentialEstimator
from mtl_dask.estimators.inputs import require_trainable
from mtl_dask.estimators.mixed import MixedEstimator, MultiTaskRegressor
from mtl_dask.features.derived import input_columns, reading_roles
from mtl_dask.features.roles import with_roles
from mtl_dask.features.settings import FeatureSettings, GroupedSettings
from mtl_dask.io.files import ReadOptions
from mtl_dask.pipeline.config.model_types import MODEL_TYPES
from mtl_dask.pipeline.config.spec import Pipeline, Reading
from mtl_dask.storage.folder import Folder

#: The estimators' parameters that other sections set.
_ELSEWHERE = ("task_column", "time_column", "features")
_FAMILIES_OF_CLASSES = ("binomial", "multinomial")
#: Terms are chosen on dense rows, so by default wider data gets a linear, proximal model.
WIDEST_MIXED = 256


def folder(pipeline: Pipeline, location: str) -> Folder:
    return Folder.at(location, pipeline.storage_options)


def read_options(pipeline: Pipeline, changes: Reading | None = None) -> ReadOptions:
    given: dict[str, Any] = {}
    for section in filter(None, (pipeline.data, changes)):
        given |= section.model_dump(include=set(Reading.model_fields), exclude_none=True)
    storage = pipeline.data.storage_options or pipeline.storage_options
    return ReadOptions(**given, storage_options=storage)


def feature_settings(pipeline: Pipeline) -> FeatureSettings:
    """The `features` section with the model's groups, which no type of target changes."""
    kind = _kind(pipeline.model.type or "regressor")
    groups = pipeline.model.parameters.get("groups")
    if not issubclass(kind, InferentialEstimator) or groups is None:
        return pipeline.features
    if not isinstance(groups, list | tuple):
        raise SettingsError(f"model.groups is a list of columns, such as [{groups}]")
    features = pipeline.features.model_dump(mode="json", exclude_defaults=True)
    return MultiTaskRegressor(groups=list(groups), features=features).feature_settings()


def roles(pipeline: Pipeline) -> Roles:
    data, settings = pipeline.data, feature_settings(pipeline)
    # A kept column is no feature, and may hold anything.
    kept = (data.time, *settings.drop, *(pipeline.search.columns if pipeline.search else ()))
    keep = tuple(dict.fromkeys(name for name in kept if name and name not in data.task_columns))
    groups, features = _group_columns(pipeline, settings), data.features
    if features is not None:
        features = tuple(n for n in dict.fromkeys((*features, *groups)) if n not in settings.drop)
    sides = tuple(dict.fromkeys((*settings.categorical, *groups))), settings.weight, settings.offset
    given = Roles(None, data.target, features, *sides, keep)
    return reading_roles(given, settings, data.task_columns)


def _group_columns(pipeline: Pipeline, settings: FeatureSettings) -> list[str]:
    data, groups = pipeline.data, settings.groups if isinstance(settings, GroupedSettings) else ()
    parts = dict.fromkeys(data.target, "the target") | dict.fromkeys(settings.drop, "dropped")
    parts |= {settings.weight or "": "the weight", settings.offset or "": "the offset"}
    columns = [name for group in groups for name in group if name != data.task]
    for name in columns:
        if name and name in parts:
            raise SettingsError(f"{name!r} is {parts[name]}, so it cannot be a group too")
        if name == data.time:
            raise SettingsError(f"{name!r} is the time, so it cannot be a group too")
    return columns


def training_rows(pipeline: Pipeline, source: Source) -> Source:
    schema = source.schema
    if not schema.target:
        raise SettingsError("name the column to predict, with --target or data.target")
    if schema.tabular and not (pipeline.data.task or schema.task) and len(schema.target) == 1:
        raise SettingsError("name the column of each row's task, with --task or data.task")
    settings = feature_settings(pipeline)
    # Where the features are listed, other columns are read only for the expressions.
    named = {*(pipeline.data.features or schema.features), *_group_columns(pipeline, settings)}
    unlisted = [name for name in input_columns(settings) if name not in named]
    settings = settings.model_copy(update={"drop": (*settings.drop, *unlisted)})
    source = with_roles(source.in_any_order(), settings, pipeline.data.task_columns)
    kind = _kind(_type_name(pipeline, source.schema, has_labels=False))
    if time := _drift_time(pipeline, kind, source.schema):
        source = with_roles(source, GroupedSettings(time=time))
    require_trainable(source, pipeline.name, kind.needs_features)
    return source


def estimator_for(pipeline: Pipeline, source: Source) -> Any:
    has_labels = not pipeline.model.type and _has_labels(source)
    estimator = build_estimator(pipeline, _type_name(pipeline, source.schema, has_labels))
    if time := _drift_time(pipeline, type(estimator), source.schema):
        estimator.set_params(time_column=time)
    return estimator.set_params(task_column=source.schema.task if source.schema.tabular else None)


def _drift_time(pipeline: Pipeline, kind: type, schema: Schema) -> str | None:
    """The time column, where the model is to follow it."""
    follows = issubclass(kind, MixedEstimator) and pipeline.model.parameters.get("drift", True)
    return pipeline.data.time if follows and schema.tabular else None


def _type_name(pipeline: Pipeline, schema: Schema, has_labels: bool) -> str:
    """A mixed model, unless only a proximal one has these settings or takes this data."""
    if pipeline.model.type:
        return pipeline.model.type
    given = pipeline.model.parameters
    proximal, mixed = ({*_parameters(name)} for name in ("psvc", "regressor"))
    classifies = has_labels or given.get("family") in _FAMILIES_OF_CLASSES
    is_proximal = (
        pipeline.search
        or given.keys() & (proximal - mixed)
        or given.get("shrinkage") == "auto"
        or len(schema.target) > 1
        or (len(schema.numeric) > WIDEST_MIXED and not given.keys() & (mixed - proximal))
    )
    if is_proximal:
        return "psvc" if classifies else "psvr"
    return "classifier" if classifies else "regressor"


def build_estimator(pipeline: Pipeline, name: str) -> Any:
    """An estimator of a type, with parameters that have been checked."""
    parameters, known = pipeline.model.parameters, _parameters(name)
    # The number of classes settles a classifier's family.
    family = parameters.pop("family", None) if name == "classifier" else None
    if family not in (None, *_FAMILIES_OF_CLASSES):
        raise SettingsError(f"the target holds classes, so its family cannot be {family!r}")
    for key in parameters:
        if key not in known:
            raise SettingsError(f"model.{key} of {name}: {unknown_key(key, known)}")
    features = pipeline.features.model_dump(mode="json", exclude_defaults=True)
    estimator = _kind(name)(**parameters, features=features or None)
    try:
        estimator._validate_params()
    except ValueError as error:
        raise SettingsError(f"model: {error}") from None
    return estimator


def _kind(name: str) -> Any:
    return getattr(mtl_dask, MODEL_TYPES[name])


def _parameters(name: str) -> list[str]:
    return [key for key in inspect.signature(_kind(name)).parameters if key not in _ELSEWHERE]


def _has_labels(source: Source) -> bool:
    """Whether the target is text or booleans."""
    for block in replace(source, parts=sorted(source.parts, key=attrgetter("nbytes"))).blocks():
        values = block.y.categories if isinstance(block.y, pd.Categorical) else block.y
        return values.dtype.kind not in "iuf"
    raise DataError("the data has no rows")
