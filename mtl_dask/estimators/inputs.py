"""Whatever is passed to `fit` or `predict`, as a source of rows."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from sklearn.exceptions import DataConversionWarning

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.schema import Roles, Schema, is_row_number, require_columns
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, MissingValueError, SettingsError
from mtl_dask.features import Encoder, FeatureSettings
from mtl_dask.features.derived import input_columns, is_derived_task, label_columns, reading_roles
from mtl_dask.features.fitting import fit_encoder, summarise
from mtl_dask.features.roles import (
    column_at,
    with_column_kept,
    with_label_columns,
    with_roles,
    with_task_column,
)
from mtl_dask.io.memory.arrays import array_source, as_array
from mtl_dask.io.memory.frames import frame_source, is_frame
from mtl_dask.io.memory.held_frame import column_names
from mtl_dask.model import Model
from mtl_dask.model.details import Details

#: A name or a position, or several, which mean their combination.
TaskColumn = int | str | Sequence[int | str] | None


def as_source(
    X: Any,
    y: Any,
    weight: Any,
    task_column: TaskColumn,
    settings: FeatureSettings | None = None,
    keep: str | None = None,
) -> Source:
    """With `settings`, columns take the roles that those give them. One to `keep` is no feature."""
    if settings and weight is not None and settings.weight is not None:
        raise SettingsError("pass sample_weight or set features.weight, not both")
    if isinstance(X, Source):
        if y is not None or weight is not None:
            raise DataError("a Dataset brings its own y and sample weights: pass it alone")
        source = X
    elif is_frame(X):
        names, settings = tuple(column_names(X)), settings or FeatureSettings()
        task = task_names(task_column, names)
        roles = _frame_roles(names, task, settings, keep)
        source = frame_source(X, roles, y=_target(y), weight=weight)
        return with_roles(source, settings, task)
    else:
        source = array_source(X, _target(y), weight=weight)
    given = settings or FeatureSettings()
    task = task_names(task_column, source.schema.features)
    if task and not is_derived_task(task, given):
        source = with_task_column(source, _listed(task_column)[0])
    source = with_label_columns(source, label_columns(given, task)).map(_numeric)
    source = source if keep is None else with_column_kept(source, keep)
    require_columns({*given.drop} - {*given.derive, *source.schema.dropped}, source.schema.columns)
    return with_roles(source, given, task)


def _listed(task_column: TaskColumn) -> list[int | str]:
    if task_column is None:
        return []
    return list(task_column) if isinstance(task_column, list | tuple) else [task_column]  # type: ignore[list-item]


def task_names(task_column: TaskColumn, names: tuple[str, ...]) -> tuple[str, ...]:
    columns = _listed(task_column)
    if not all(isinstance(column, str | Integral) for column in columns):
        raise SettingsError(f"task_column={task_column!r} must list names or positions")
    task = tuple(c if isinstance(c, str) else column_at(names, c) for c in columns)
    if task_column is not None and (not task or len(set(task)) < len(task)):
        raise SettingsError(f"task_column={task_column!r} is no combination of different columns")
    return task


def array_as_trained(
    X: Any, y: Any, weight: Any, trained: Schema, names: Sequence[str] | None
) -> Source:
    """For a model with groups or derived columns, which finds an array's columns by their names."""
    source, raw = array_source(X, _target(y), weight=weight), trained.underived()
    source = replace(
        source,
        schema=replace(source.schema, numeric=tuple(names or source.schema.numeric), tabular=True),
    )
    if raw.task is not None:
        source = with_task_column(source, raw.task)
    return with_label_columns(source, raw.categorical).map(_numeric)


def _frame_roles(
    names: tuple[str, ...], task: tuple[str, ...], settings: FeatureSettings, keep: str | None
) -> Roles:
    """Said before the frame is read, so that dropped columns are not, and integers stay exact."""
    require_columns(
        (*settings.drop, *task), (*names, *(n for n in settings.derive if n not in names))
    )
    require_columns(input_columns(settings), names, "features.derive: the data")
    if taken := settings.derive.keys() & {*names}:
        raise SettingsError(f"features.derive.{min(taken)}: the data has a column of that name")
    others = {*task, keep, settings.weight, settings.offset, *settings.drop}
    others |= set(filter(is_row_number, names)) - {*settings.categorical, *settings.shared_only}
    features = tuple(name for name in names if name not in others)
    roles = Roles(None, (), features, settings.categorical, settings.weight, settings.offset)
    return reading_roles(replace(roles, keep=(keep,) if keep else ()), settings, task)


def column_details(X: Any) -> Details:
    """What scikit-learn records of a frame, which may have columns that the model does not use."""
    if not is_frame(X):
        shape: Any = getattr(X, "shape", ())
        return {"n_features_in": shape[1]} if len(shape) == 2 else {}
    return {"n_features_in": len(names := column_names(X)), "feature_names_in": names}


def fit_encoded(
    fit: Callable[[Source, Encoder], Model], source: Source, settings: FeatureSettings
) -> Model:
    """Fit the feature steps, and then the model."""
    schema = source.schema
    needs_summary = schema.categories or schema.dates or getattr(settings, "time", None)
    if not schema.tabular or needs_summary or settings.map is not None:
        return fit(source, fit_encoder(source, settings))
    # A table of numbers is taken to have no gaps, which saves a pass, until the fit meets one.
    try:
        model = fit(source, Encoder.of_numbers(schema, settings))
    except MissingValueError:
        if not (encoder := fit_encoder(source, settings)).flagged:
            raise
        return fit(source, encoder)
    if model.encoder.means is not None:
        return model
    # Rows that are scored later may have gaps all the same.
    return replace(model, encoder=replace(model.encoder, means=summarise(source).means))


def require_trainable(source: Source, estimator: str, needs_features: bool = True) -> None:
    schema = source.schema
    if not schema.target:
        raise DataError(f"{estimator} requires y to be passed, but the target y is None")
    if not schema.features and (needs_features or schema.task is None):
        raise DataError(
            f"found 0 feature(s) (shape=({source.n_rows}, 0)) while a minimum of 1 is required."
        )
    if len(schema.target) > 1 and schema.task is not None:
        raise DataError("the columns of a 2-D y are the tasks, so there can be no task column too")


def _target(y: Any) -> Any:
    if y is None or (is_frame(y) and len(y.columns) > 1):
        return y
    y = y if hasattr(y, "npartitions") and y.ndim == 1 else as_array(y)
    if y.ndim == 2 and y.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected"
        warnings.warn(message, DataConversionWarning, stacklevel=5)
        return y[:, 0]
    return y


def _numeric(block: Block) -> Block:
    """Arrays of objects can be converted once text labels are out of them."""
    return replace(block, X=as_numbers(block.X, "X")) if block.X.dtype == object else block
