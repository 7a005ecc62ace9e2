"""Columns that are computed from each row's others: those of `features.derive`, and a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mtl_dask.core.block import Block, Column
from mtl_dask.core.by_column import ByColumn
from mtl_dask.core.labels import exact_limit, factorize
from mtl_dask.core.matrices import column_of
from mtl_dask.core.schema import Roles, Schema, require_columns
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError
from mtl_dask.features.settings import FeatureSettings
from mtl_dask.formula.arrays import Evaluation, Texts
from mtl_dask.formula.operations import Expression, columns_of, group_label, is_text, nodes


def input_columns(settings: FeatureSettings) -> list[str]:
    """The raw columns that `features.derive` names."""
    if not settings.derive:
        return []
    from mtl_dask.features.expressions import columns_in

    return columns_in(settings.derive)


def is_derived_task(task: Sequence[str], settings: FeatureSettings) -> bool:
    return len(task) > 1 or any(name in settings.derive for name in task)


def label_columns(settings: FeatureSettings, task: Sequence[str] = ()) -> tuple[str, ...]:
    """The raw columns of the groups and of a combined task, which are read as categories are."""
    groups = settings.group_columns
    others = {*settings.derive, ":".join(task)}
    return tuple(dict.fromkeys(n for names in (task, *groups) for n in names if n not in others))


def reading_roles(roles: Roles, settings: FeatureSettings, task: Sequence[str] = ()) -> Roles:
    """What to read for some roles, of which derived columns may have any. `task` has its columns.

    Those that expressions need are read as features, even if `with_roles` then drops them.
    """

    def raw(name: str | None) -> str | None:
        return None if name in settings.derive else name

    own = None if not task or is_derived_task(task, settings) else task[0]
    taken = {own, roles.weight, roles.offset, *roles.target}
    labels = [name for name in label_columns(settings, task) if name not in taken]
    needed = [name for name in input_columns(settings) if name not in taken]
    keep = tuple(
        name for name in roles.keep if raw(name) and name not in {*needed} & {*settings.drop}
    )
    features = roles.features
    if features is not None:
        more = [name for name in needed if name not in keep]
        features = tuple(dict.fromkeys(filter(raw, (*features, *more, *labels))))
    categorical = tuple(dict.fromkeys(filter(raw, (*roles.categorical, *labels))))
    return Roles(
        own, roles.target, features, categorical, raw(roles.weight), raw(roles.offset), keep
    )


def with_derived(source: Source, derive: Mapping[str, str], task: Sequence[str] = ()) -> Source:
    """Add the derived columns to the features, and the combination of a `task` of several."""
    given = source.schema
    if given.derived or not (derive or len(task) > 1):
        return source
    expressions = _translated(derive, given) if derive else {}
    if len(task) > 1:
        require_columns(task, (*given.features, *given.keep, *expressions))
        labels = [_as_label(expressions.get(name, ("label", name))) for name in task]
        expressions[":".join(task)] = group_label(labels)
    if taken := expressions.keys() & {*given.columns}:
        raise SettingsError(f"features.derive.{min(taken)}: the data has a column of that name")
    inputs = {name: _kind_of(name, given, expressions) for name in _inputs(expressions)}
    schema = replace(given, derived=tuple(expressions.items()), inputs=tuple(inputs.items()))
    return _extended(source, expressions, replace(schema, tabular=True))


def derived_as(source: Source, trained: Schema) -> Source:
    """With the derived columns that a model needs, unless it has just those."""
    given, at_hand = source.schema, set(source.schema.columns)
    expressions = {
        name: expression
        for name, expression in trained.derived
        if name in trained.columns and not (name in at_hand and (name, expression) in given.derived)
    }
    # Only training needs the weight.
    weight = expressions.get(trained.weight or "")
    if weight is not None and not at_hand.issuperset(columns_of(weight)):
        del expressions[trained.weight or ""]
    if not expressions:
        return source
    require_columns(_inputs(expressions), given.columns)
    schema = replace(given, derived=trained.derived, inputs=trained.inputs, tabular=True)
    return _extended(source, expressions, schema)


def derived_otherwise(
    column: Callable[[str], Column], rows: int, given: Schema, wanted: Schema
) -> dict[str, Column]:
    """The derived columns of `wanted` that rows of the `given` schema lack, or derived differently.

    `column` is None for one that they lack. A value that cannot be computed is a gap.
    """

    def or_gaps(name: str) -> Column:
        return np.full(rows, np.nan) if (found := column(name)) is None else found

    evaluate, columns = Evaluation(or_gaps, rows, factorize=factorize), dict[str, Column]()
    for name, expression in wanted.derived:
        if name in wanted.columns and (name, expression) not in given.derived:
            values = evaluate(expression)
            if isinstance(values, Texts):
                columns[name] = as_categorical(values)
            else:
                columns[name] = np.where(np.isfinite(values), values, np.nan)
    return columns


def as_categorical(texts: Texts) -> pd.Categorical:
    """Different values may have had the same text."""
    same, distinct = pd.factorize(np.array(texts.values, object))
    return pd.Categorical.from_codes(same[texts.codes], pd.Index(distinct, object), validate=False)


def _inputs(expressions: Mapping[str, Expression]) -> list[str]:
    return list(dict.fromkeys(name for each in expressions.values() for name in columns_of(each)))


def _as_label(expression: Expression) -> Expression:
    return expression if is_text(expression) else ("number_label", expression)


def _translated(derive: Mapping[str, str], schema: Schema) -> dict[str, Expression]:
    from mtl_dask.features.expressions import NUMBER, TEXT, TIME, columns_in, translate

    for name, text in derive.items():
        for column in set(columns_in({name: text})) - derive.keys():
            if column in schema.target:
                raise SettingsError(f"features.derive.{name}: it cannot use the target {column!r}")
            require_columns([column], schema.columns, f"features.derive.{name}: the data")
    kinds = dict.fromkeys(schema.columns, NUMBER) | dict.fromkeys(schema.dates, TIME)
    kinds |= dict.fromkeys(filter(None, (schema.task, *schema.categorical)), TEXT)
    return translate(derive, kinds)


def _kind_of(name: str, schema: Schema, expressions: Mapping[str, Expression]) -> str:
    """The field of a schema under which to read an input again."""
    for kind in ("numeric", "categorical", "dates"):
        if name in getattr(schema, kind):
            return kind
    uses = {node for each in expressions.values() for node in nodes(each) if node[1:] == (name,)}
    if ("time", name) in uses:
        return "dates"
    return "categorical" if ("label", name) in uses or name == schema.task else "numeric"


def _extended(source: Source, expressions: Mapping[str, Expression], schema: Schema) -> Source:
    """A feature that has a derived column's name gives way to it."""
    texts = tuple(name for name in expressions if is_text(expressions[name]))
    numbers = tuple(name for name in expressions if name not in texts)
    others: dict[str, Any] = {
        kind: tuple(name for name in getattr(schema, kind) if name not in expressions)
        for kind in ("numeric", "categorical", "dates")
    }
    extended = replace(
        schema,
        numeric=others["numeric"] + numbers,
        categorical=others["categorical"] + texts,
        dates=others["dates"],
    )
    return source.map(partial(_extend, expressions, source.schema), extended)


def _extend(expressions: Mapping[str, Expression], given: Schema, block: Block) -> Block:
    labels = {
        node[1] for each in expressions.values() for node in nodes(each) if node[0] == "label"
    }
    column = partial(_column, given, labels, block)
    evaluate = Evaluation(column, len(block), block.place, factorize=factorize)
    values = {name: evaluate(expression, name) for name, expression in expressions.items()}
    texts = {name: as_categorical(v) for name, v in values.items() if isinstance(v, Texts)}
    X, numbers = block.X, [value for name, value in values.items() if name not in texts]
    kept = [position for position, name in enumerate(given.numeric) if name not in expressions]
    if sp.issparse(X):
        X = sp.hstack([X[:, kept], *(sp.csr_array(each[:, None]) for each in numbers)], "csr")
    elif numbers or len(kept) < X.shape[1]:
        columns = [column_of(X, position) for position in kept] + numbers
        X = ByColumn(columns) if columns else np.empty((len(block), 0))
    # Even if they are dropped, a sample of these rows can then serve a model that derives others.
    inputs = {name: column(name) for name in _inputs(expressions) if name in given.numeric}
    return replace(block, X=X, columns={**inputs, **block.columns, **texts})


def _column(schema: Schema, labels: set[str], block: Block, name: str) -> Column:
    if name not in schema.numeric:
        roles = {schema.task: block.task, schema.weight: block.weight, schema.offset: block.offset}
        return roles[name] if name in roles else block.columns[name]
    column = column_of(block.X, schema.numeric.index(name))
    if name in labels:
        require_exact_labels(name, column, block)
    return column


def require_exact_labels(name: str, column: np.ndarray, block: Block) -> None:
    if column.dtype.kind == "f":
        rounded = np.abs(column) >= exact_limit(column)
        block.require(~rounded, f"category {name!r} was read as a number, and is too large for one")
