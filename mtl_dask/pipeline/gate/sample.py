"""Raw rows in memory, which models with different columns can all be scored on."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mtl_dask.core.block import Block, Column
from mtl_dask.core.matrices import column_of, stacked
from mtl_dask.core.schema import Schema
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.errors import DataError
from mtl_dask.features.derived import derived_otherwise
from mtl_dask.metrics.tally import row_losses
from mtl_dask.model import Model
from mtl_dask.selection.folds import row_fraction
from mtl_dask.selection.row_ids import with_row_ids

_SIDES = ("y", "task", "weight", "offset")


@dataclass(frozen=True, eq=False)
class Sample:
    schema: Schema
    rows: Block

    @classmethod
    def of(cls, schema: Schema, blocks: Iterable[Block]) -> Self:
        blocks = list(filter(len, blocks))
        if not blocks:
            return cls(schema, Block(np.empty((0, len(schema.numeric)))))
        first = blocks[0]
        sides = {
            side: _joined([getattr(block, side) for block in blocks])
            for side in _SIDES
            if getattr(first, side) is not None
        }
        common = [name for name in first.columns if all(name in b.columns for b in blocks)]
        columns = {name: _joined([b.columns[name] for b in blocks]) for name in common}
        return cls(schema, Block(stacked([b.X for b in blocks]), **sides, columns=columns))

    @classmethod
    def read(cls, source: Source) -> Self:
        """All the rows of a source, which must be few."""
        blocks = scan(source, list, chained, "Sampling") if source.parts else []
        return cls.of(source.schema, blocks)

    @classmethod
    def draw(cls, source: Source, share: float) -> Self:
        return cls.read(with_row_ids(source).filter(_Below(share)))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, rows=self.rows.take(rows))

    def column(self, name: str) -> Column:
        """By name, whatever its role. None if the rows lack it."""
        schema, rows = self.schema, self.rows
        if name in schema.numeric:
            return column_of(rows.X, schema.numeric.index(name))
        if name in schema.target:
            return rows.y if rows.y.ndim == 1 else rows.y[:, schema.target.index(name)]
        roles = {schema.task: rows.task, schema.weight: rows.weight, schema.offset: rows.offset}
        return roles.get(name, rows.columns.get(name))

    def with_column(self, name: str, values: Column) -> Self:
        """With other values for one feature of a table, or for its only target."""
        rows = self.rows
        if name in self.schema.numeric:
            X = np.array(rows.X, np.float64)
            X[:, self.schema.numeric.index(name)] = values
            rows = replace(rows, X=X)
        elif name in self.schema.target:
            rows = replace(rows, y=values)
        else:
            rows = replace(rows, columns={**rows.columns, name: values})
        return replace(self, rows=rows)

    def conformed(self, schema: Schema) -> Self:
        """The rows as a model of that schema takes them. A column that they lack is all gaps."""
        sample, derived = self, derived_otherwise(self.column, len(self), self.schema, schema)
        for name, values in derived.items():
            sample = sample.with_column(name, values)
        roles = {"task": schema.task, "offset": schema.offset}
        sides = {role: derived[name] for role, name in roles.items() if name in derived}
        return replace(sample, rows=replace(sample.rows, **sides))._arranged(schema)

    def _arranged(self, schema: Schema) -> Self:
        rows, columns = self.rows, dict(self.rows.columns)
        roles = {schema.task, schema.weight, schema.offset, *schema.target, *schema.numeric}
        for name in set(schema.columns) - roles - columns.keys():
            gap = np.datetime64("NaT", "us") if name in schema.dates else np.nan
            found = self.column(name)
            columns[name] = np.full(len(rows), gap) if found is None else found
        offset = None if schema.offset is None else self.column(schema.offset)
        if schema.offset is not None and offset is None:
            raise DataError(f"the rows lack the offset column {schema.offset!r}")
        X = rows.X if schema.numeric == self.schema.numeric else self._matrix(schema.numeric)
        return type(self)(schema, replace(rows, X=X, offset=offset, columns=columns))

    def _matrix(self, names: Sequence[str]) -> Any:
        X, positions = self.rows.X, pd.Index(self.schema.numeric).get_indexer(names)
        if sp.issparse(X):
            # Position -1 finds the column of zeros.
            return sp.hstack([X, sp.csr_array((len(self), 1))], "csr")[:, positions]
        matrix = np.full((len(self), len(names)), np.nan)
        matrix[:, positions >= 0] = np.asarray(X)[:, positions[positions >= 0]]
        for j in np.flatnonzero(positions < 0).tolist():
            if (found := self.column(names[j])) is not None:
                matrix[:, j] = pd.to_numeric(np.asarray(found, object), errors="coerce")
        return matrix

    def losses(self, model: Model, loss: str) -> np.ndarray:
        """Of each row, with a column for each target. A new task gets the shared model."""
        model = replace(model, parameters={})
        return row_losses(model, self.conformed(model.schema).rows)[loss]

    def scores(self, model: Model) -> np.ndarray:
        """With a column for each output."""
        return replace(model, parameters={}).score(self.conformed(model.schema).rows)[0]

    def to_document(self) -> dict[str, Any]:
        rows, X = self.rows, self.rows.X
        return {
            "schema": asdict(self.schema),
            "X": [X.data, X.indices, X.indptr] if sp.issparse(X) else X,
            "sides": {side: _dumped(getattr(rows, side)) for side in _SIDES},
            "columns": [[name, _dumped(column)] for name, column in rows.columns.items()],
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        schema, X = Schema.from_json(document["schema"]), document["X"]
        if isinstance(X, list):
            X = sp.csr_array(tuple(X), (len(X[2]) - 1, len(schema.numeric)))
        sides = {side: _restored(column) for side, column in document["sides"].items()}
        columns = {name: _restored(column) for name, column in document["columns"]}
        return cls(schema, Block(X, **sides, columns=columns))


@dataclass(frozen=True)
class _Below:
    share: float

    def __call__(self, block: Block) -> np.ndarray:
        return row_fraction(block) < self.share


def _joined(columns: Sequence[Column]) -> Column:
    """Numbers and dates as an array, and labels of any other type as a Categorical."""
    if all(column.dtype.kind in "biufM" for column in columns):
        return np.concatenate(columns)
    codes, levels = pd.factorize(np.concatenate([column.astype(object) for column in columns]))
    return _restored([codes, levels])


def _dumped(column: Column) -> Any:
    if isinstance(column, pd.Categorical):
        return [column.codes, np.asarray(column.categories)]
    return column


def _restored(column: Any) -> Column:
    if not isinstance(column, list):
        return column
    codes, levels = column
    is_text = pd.api.types.infer_dtype(levels) in ("string", "empty")
    index = pd.Index(levels, object) if is_text else pd.Index(levels).infer_objects()
    return pd.Categorical.from_codes(codes, index)
