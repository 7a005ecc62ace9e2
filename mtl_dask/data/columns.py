"""Give a source's columns other roles, or match them to a model's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mtl_dask.block import Block, as_numbers
from mtl_dask.data.scan import scan
from mtl_dask.data.source import Source, Step
from mtl_dask.data.tables import require_columns
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.features.settings import FeatureSettings
from mtl_dask.schema import Schema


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
    if name not in schema.numeric:
        categorical, dates = _without(schema.categorical, name), _without(schema.dates, name)
        changed = replace(schema, task=name, categorical=categorical, dates=dates)
        return source.map(partial(_task_from_columns, name), changed)
    changed = replace(schema, task=name, numeric=_without(schema.numeric, name))
    return source.map(partial(_task_from_matrix, schema.numeric.index(name)), changed)


def column_at(names: tuple[str, ...], column: int | str) -> str:
    if isinstance(column, str):
        require_columns([column], names)
        return column
    if not -len(names) <= column < len(names):
        raise DataError(f"task_column={column} is out of range: X has {len(names)} feature(s)")
    return names[column]


def with_roles(source: Source, settings: FeatureSettings) -> Source:
    """Give columns the roles that the settings name. Doing so again changes nothing."""
    given = source.schema
    roles = {role: name for role in ("weight", "offset") if (name := getattr(settings, role))}
    for role, name in roles.items():
        if getattr(given, role) not in (None, name):
            raise SettingsError(f"features.{role} is {name!r}, but the rows have a {role} already")
    roles = {role: name for role, name in roles.items() if getattr(given, role) is None}
    if not given.tabular and (roles or settings.drop or settings.categorical):
        raise SettingsError("features.drop, categorical, weight and offset need a table's columns")
    require_columns([*settings.categorical, *settings.shared_only, *roles.values()], given.features)
    gone = {*settings.drop, *roles.values()}
    named = {*settings.categorical, *given.categorical}
    schema = replace(
        given,
        numeric=tuple(name for name in given.numeric if name not in gone | named),
        categorical=tuple(name for name in given.features if name in named - gone),
        dates=tuple(name for name in given.dates if name not in gone | named),
        **roles,
    )
    return source if schema == given else _rearranged(source, schema)


def conformed(source: Source, schema: Schema) -> Source:
    """The source with a model's features in the model's order: by name where both have names."""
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
    return source if wanted == given else _rearranged(source, wanted)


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


def signed_columns(source: Source) -> tuple[Source, np.ndarray]:
    """Recode a 2-D y of two classes as ±1. Returns the classes too."""
    seen = scan(replace(source, parts=source.parts[:1]), _first_labels, np.concatenate)
    classes = np.array([False, True] if seen.dtype == bool else [-1 if -1 in seen else 0, 1])
    return source.map(partial(_signed, classes)), classes


def columns_as_tasks(source: Source) -> Source:
    """Repeat each block for each column of y, as a task of its own. X is not copied."""
    parts = [replace(part, rows=None) for part in source.parts]
    schema = replace(source.schema, task="task", target=("y",))
    return replace(source.flat_map(_one_block_per_column, schema), parts=parts)


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)


def _task_from_columns(name: str, block: Block) -> Block:
    return replace(block, task=block.columns[name])


def _task_from_matrix(position: int, block: Block) -> Block:
    if sp.issparse(block.X):
        task = block.X[:, [position]].toarray()[:, 0]
        X = block.X[:, np.delete(np.arange(block.X.shape[1]), position)]
    else:
        task, X = block.X[:, position], _other_columns(block.X, position)
    return replace(block, X=X, task=task)


def _rearrange(
    order: list[int] | None, moved: dict[str, int], sides: dict[str, int], block: Block
) -> Block:
    X = block.X
    columns = {name: X[:, position] for name, position in moved.items()} | dict(block.columns)
    for name, position in moved.items():
        rounded = np.abs(X[:, position]) >= 2.0 ** (np.finfo(X.dtype).nmant + 1)
        block.require(~rounded, f"category {name!r} was read as a number, and is too large for one")
    arrays = {role: X[:, position] for role, position in sides.items()}
    return replace(block, X=X if order is None else X[:, order], columns=columns, **arrays)


def _first_labels(blocks: Iterator[Block]) -> np.ndarray:
    return next((np.unique(block.y) for block in blocks), np.empty(0))


def _signed(classes: np.ndarray, block: Block) -> Block:
    y = as_numbers(block.y, "a 2-D y")
    positive = y == 1
    problem = f"a 2-D y holds one task per column, labelled {classes[0]} or {classes[1]}; not so"
    block.require((positive | (y == classes[0])).all(axis=1), problem)
    return replace(block, y=np.where(positive, 1.0, -1.0))


def _one_block_per_column(block: Block) -> Iterator[Block]:
    for column in range(block.y.shape[1]):
        yield replace(block, y=block.y[:, column], task=np.full(len(block), column))


def _other_columns(X: np.ndarray, position: int) -> np.ndarray:
    """Without the first column or the last, they are a view."""
    if position in (0, X.shape[1] - 1):
        return X[:, 1:] if position == 0 else X[:, :-1]
    return np.delete(X, position, axis=1)
