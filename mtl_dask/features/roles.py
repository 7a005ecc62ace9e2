"""Give a source's columns other roles, or match them to a model's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import column_of, dense, select_columns
from mtl_dask.core.schema import Schema, require_columns
from mtl_dask.core.zones import conversions, convert_clocks, require_comparable
from mtl_dask.engine.source import Source, Step
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.features.derived import (
    derived_as,
    is_derived_task,
    require_exact_labels,
    with_derived,
)
from mtl_dask.features.settings import FeatureSettings, GroupedSettings


def with_task_column(source: Source, column: int | str) -> Source:
    """Take the task labels out of the features, by name or by position."""
    schema = source.schema
    if column == schema.task:
        return source
    if schema.task is not None:
        raise DataError(f"the data has its tasks already, so task_column={column!r} cannot apply")
    if isinstance(column, str) and not schema.tabular:
        raise DataError(f"task_column={column!r} is a name, but X is an array: give its position")
    name = column_at(schema.features, column)
    source = _out_of_features(source, name)
    return source.map(partial(_as_task, name), replace(source.schema, task=name))


def with_column_kept(source: Source, name: str) -> Source:
    """Carry a table's column beside the features, if it is one of them."""
    if not source.schema.tabular or name not in source.schema.features:
        return source
    source = _out_of_features(source, name)
    return replace(source, schema=replace(source.schema, keep=(*source.schema.keep, name)))


def _out_of_features(source: Source, name: str) -> Source:
    """Blocks then have it among their `columns`."""
    given = source.schema
    kinds: dict[str, Any] = {
        kind: tuple(other for other in getattr(given, kind) if other != name)
        for kind in ("numeric", "categorical", "dates")
    }
    if name in given.numeric:
        source = source.map(partial(_out_of_matrix, name, given.numeric.index(name)))
    return replace(source, schema=replace(given, **kinds))


def column_at(names: tuple[str, ...], column: int | str) -> str:
    if isinstance(column, str):
        require_columns([column], names)
        return column
    if not -len(names) <= column < len(names):
        raise DataError(f"task_column={column} is out of range: X has {len(names)} feature(s)")
    return names[column]


def with_label_columns(source: Source, names: Sequence[str]) -> Source:
    """Make categories of an array's columns, before the others have to be numbers."""
    for name in names:
        if name in source.schema.numeric:
            source = _out_of_features(source, name).map(partial(_as_labels, name))
            categorical = (*source.schema.categorical, name)
            source = replace(
                source, schema=replace(source.schema, categorical=categorical, tabular=True)
            )
    return source


def with_roles(source: Source, settings: FeatureSettings, task: Sequence[str] = ()) -> Source:
    """Give columns the roles that the settings name. Doing so again changes nothing.

    `task` has the task's columns, where there may be several or a derived one.
    """
    source = with_derived(source, settings.derive, task)
    if is_derived_task(task, settings) and source.schema.task != (name := ":".join(task)):
        source = with_task_column(source, name)
        # Like any task's column, these are no features unless they are named as such.
        parts = set(task).difference(settings.categorical, *settings.group_columns)
        settings = settings.model_copy(update={"drop": (*settings.drop, *parts)})
    if settings.weight_type == "frequency":
        source = replace(source, schema=replace(source.schema, frequency_weights=True))
    if isinstance(settings, GroupedSettings) and settings.groups:
        source, settings = _with_groups(source, settings)
    if isinstance(settings, GroupedSettings) and settings.time:
        source = _with_time(source, settings.time, settings)
    given = source.schema
    roles = {role: name for role in ("weight", "offset") if (name := getattr(settings, role))}
    for role, name in roles.items():
        if getattr(given, role) not in (None, name):
            raise SettingsError(f"features.{role} is {name!r}, but the rows have a {role} already")
    roles = {role: name for role, name in roles.items() if getattr(given, role) is None}
    if not given.tabular and (roles or settings.drop or settings.categorical):
        raise SettingsError("features.drop, categorical, weight and offset need a table's columns")
    if mentioned := [*settings.categorical, *settings.shared_only, *roles.values()]:
        require_columns(mentioned, given.features)
    gone = {*settings.drop, *roles.values()}
    if not gone and not settings.categorical:
        return source
    given = replace(given, dropped=tuple(sorted({*given.dropped, *settings.drop})))
    source = replace(source, schema=given)
    named = {*settings.categorical, *given.categorical}
    schema = replace(
        given,
        numeric=tuple(name for name in given.numeric if name not in gone | named),
        categorical=tuple(name for name in given.features if name in named - gone),
        dates=tuple(name for name in given.dates if name not in gone | named),
        **roles,
    )
    return source if schema == given else _rearranged(source, schema)


def _with_groups(source: Source, settings: GroupedSettings) -> tuple[Source, FeatureSettings]:
    """Their columns are read as categories are. An array's columns then go by their names."""
    given = source.schema
    if (given.task,) in settings.groups:
        raise SettingsError(f"{given.task!r} is the task, so it cannot be in groups too")
    columns = tuple(dict.fromkeys(n for group in settings.groups for n in group if n != given.task))
    require_columns(columns, given.features)
    source = replace(source, schema=replace(given, groups=columns, tabular=True))
    return source, settings.model_copy(update={"categorical": (*settings.categorical, *columns)})


def _with_time(source: Source, name: str, settings: FeatureSettings) -> Source:
    """It is read as a feature is, so that scoring finds it as it finds those."""
    given = source.schema
    if name in (given.task, *given.target, *settings.categorical, *settings.drop):
        raise SettingsError(f"{name!r} is the time, so it can have no other part")
    require_columns([name], tuple(dict.fromkeys(given.features + given.keep)))
    if name in given.numeric + given.dates:
        return replace(source, schema=replace(given, tabular=True))
    block = next(filter(len, source.blocks()), None)
    kind = "M" if block is None else block.columns[name].dtype.kind
    if name in given.categorical or kind not in "Miuf":
        raise DataError(f"the time column {name!r} holds text: convert it to dates or numbers")
    if kind == "M":
        return replace(source, schema=replace(given, dates=(*given.dates, name)))
    return source.map(partial(_into_matrix, name), replace(given, numeric=(*given.numeric, name)))


def conformed(source: Source, schema: Schema) -> Source:
    """The source with a model's features in the model's order: by name where both have names."""
    if schema.derived:
        source = derived_as(_in_zones(source, schema.underived()), schema)
        if schema.task in dict(schema.derived) and schema.task in source.schema.features:
            source = replace(source, schema=replace(source.schema, task=None))
            source = with_task_column(source, schema.task)
    given = source.schema
    if schema.task is not None and given.task is None:
        raise DataError(
            "the model needs each row's task: pass a Dataset that has tasks, or set task_column"
        )
    roles = {
        role: name
        for role in ("weight", "offset")
        if getattr(given, role) is None and (name := getattr(schema, role)) in given.numeric
    }
    if schema.offset is not None and given.offset is None and "offset" not in roles:
        raise DataError(f"the model needs the offset column {schema.offset!r}")
    if schema.groups and not given.tabular and set(given.features) == set(schema.features):
        source = replace(source, schema=(given := replace(given, tabular=True)))
    if not (schema.tabular and given.tabular):
        if others := schema.categorical + schema.dates:
            raise DataError(f"the model needs a table, since column {others[0]!r} is not numeric")
        if len(given.features) != len(schema.features) or len(given.numeric) != len(schema.numeric):
            raise DataError(
                f"the data has {len(given.numeric)} numeric features, "
                f"but the model is expecting {len(schema.features)} features as input"
            )
        return source
    kinds = {kind: getattr(schema, kind) for kind in ("numeric", "categorical", "dates")}
    wanted = replace(given, **kinds, **roles)
    return _in_zones(source if wanted == given else _rearranged(source, wanted), schema)


def _in_zones(source: Source, schema: Schema) -> Source:
    """With its features' times on the clocks of the schema."""
    given = dict(source.schema.zones)
    wanted = {name: zone for name, zone in schema.zones if name in schema.features}
    for name, zone in wanted.items():
        require_comparable(name, given.get(name), zone)
    if not (changes := conversions(given, wanted)):
        return source
    zones = given | {name: wanted[name] for name in changes}
    converted = replace(source.schema, zones=tuple(zones.items()))
    return source.map(partial(convert_clocks, changes), converted)


def conformer(source: Source, schema: Schema) -> Callable[[Block], Block]:
    """What `conformed` does to each of the source's blocks."""
    return partial(_through, conformed(replace(source, steps=()), schema).steps)


def _through(steps: Sequence[Step], block: Block) -> Block:
    for step in steps:
        (block,) = step(block)
    return block


def _rearranged(source: Source, schema: Schema) -> Source:
    """Move columns out of X, or reorder them, as a schema of the same names has them."""
    given = source.schema
    require_columns(schema.features, tuple(dict.fromkeys(given.features + given.keep)))
    roles = {
        role: name
        for role in ("weight", "offset")
        if (name := getattr(schema, role)) != getattr(given, role)
    }
    position = {name: number for number, name in enumerate(given.numeric)}
    if others := [name for name in (*schema.numeric, *roles.values()) if name not in position]:
        raise DataError(f"column {others[0]!r} does not hold numbers")
    order = None if schema.numeric == given.numeric else [position[n] for n in schema.numeric]
    moved = {name: position[name] for name in schema.categorical + schema.dates if name in position}
    sides = {role: position[name] for role, name in roles.items()}
    return source.map(partial(_rearrange, order, moved, sides), schema)


def _as_task(name: str, block: Block) -> Block:
    columns = dict(block.columns)
    return replace(block, task=columns.pop(name), columns=columns)


def _as_labels(name: str, block: Block) -> Block:
    column = block.columns[name]
    column = pd.Series(column).infer_objects().to_numpy() if column.dtype == object else column
    require_exact_labels(name, column, block)
    return replace(block, columns={**block.columns, name: column})


def _out_of_matrix(name: str, position: int, block: Block) -> Block:
    width = block.X.shape[1]
    # Without the first column or the last, the others need no copy.
    ends = {0: slice(1, None), width - 1: slice(-1)}
    others = ends.get(position) or np.delete(np.arange(width), position)
    columns = {**block.columns, name: column_of(block.X, position)}
    return replace(block, X=select_columns(block.X, others), columns=columns)


def _into_matrix(name: str, block: Block) -> Block:
    return replace(block, X=np.column_stack([dense(block.X), block.columns[name].astype(float)]))


def _rearrange(
    order: list[int] | None, moved: dict[str, int], sides: dict[str, int], block: Block
) -> Block:
    X = block.X
    columns = {name: column_of(X, position) for name, position in moved.items()}
    for name, column in columns.items():
        require_exact_labels(name, column, block)
    columns.update(block.columns)
    arrays: dict[str, Any] = {role: column_of(X, position) for role, position in sides.items()}
    if "weight" in arrays and block.weight is not None:
        # A window weighs rows by their age as it reads them, before any weight is derived.
        arrays["weight"] = arrays["weight"] * block.weight
    return replace(
        block, X=X if order is None else select_columns(X, order), columns=columns, **arrays
    )
