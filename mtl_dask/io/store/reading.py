"""Any choice of a store's segments as one source, with one schema."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp

from mtl_dask.core.block import Block, Column, as_numbers
from mtl_dask.core.matrices import Matrix
from mtl_dask.core.schema import Roles, Schema
from mtl_dask.engine.source import Part, in_file_order
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.io.formats.readers import as_positional
from mtl_dask.io.formats.source import FileSource, file_block, in_schema_zones, no_complete_rows
from mtl_dask.io.formats.svmlight import feature_names, first_index
from mtl_dask.io.formats.widening import Types, conform, unify
from mtl_dask.io.store.manifest import Layout, Manifest, StoredFile
from mtl_dask.io.store.segment import Segment, read_array, read_matrix
from mtl_dask.storage.folder import Folder


@dataclass(frozen=True)
class _Plan:
    """How the segments of one layout become blocks."""

    store: Folder
    schema: Schema
    #: Of the columns that are not in X. Arrays have none, and are read as they are.
    types: Types | None
    numeric: Mapping[str, int]
    #: The stored position of each column of X, or -1. None where X is right as it is stored.
    positions: np.ndarray | None


def no_stored_rows(store: Folder, manifest: Manifest) -> DataError:
    files = manifest.files.values()
    if manifest.rows or not any(file.set_aside for file in files):
        return DataError(f"there are no rows to read in {store}")
    return no_complete_rows(manifest.roles, [file.layout.columns(file.address) for file in files])


def store_source(
    store: Folder,
    manifest: Manifest,
    segments: Sequence[Segment] | None = None,
    columns: Roles | Schema | None = None,
    *,
    grouped: bool = False,
) -> FileSource:
    """One part for each segment, in the schema that reading only their files would give.

    Rows come in their files' order. Left `grouped` by task, they are read faster.
    """
    segments = manifest.segments if segments is None else segments
    files = [manifest.files[address] for address in dict.fromkeys(s.file for s in segments)]
    if not files:
        raise no_stored_rows(store, manifest)
    columns = _with_stored_roles(columns or Roles(), manifest.roles)
    types, contents = None, {}
    if files[0].layout.kind == "table":
        contents = {file.address: file.layout.columns(file.address) for file in files}
        schema, types = unify(contents.values(), columns)
    else:
        schema = _array_schema(files, manifest.roles)
    plan = cache(partial(_plan, store, schema, types))
    parts = [
        Part(partial(_read, plan(manifest.files[s.file].layout), s), s.nbytes, s.rows)
        for s in segments
    ]
    source = FileSource(
        schema,
        parts,
        steps=() if grouped else (in_file_order,),
        contents=contents,
        set_aside={file.address: file.set_aside for file in files if file.set_aside},
    )
    if files[0].layout.kind == "svmlight" and isinstance(columns, Schema):
        shift = first_index(columns) - first_index(schema)
        positions = np.arange(len(columns.numeric)) + shift
        positions[positions >= len(schema.numeric)] = -1
        return source.map(partial(_with_columns_at, positions), columns)
    return in_schema_zones(source) if schema.tabular else as_positional(source, columns, str(store))


def _with_stored_roles(columns: Roles | Schema, stored: Roles) -> Roles | Schema:
    """What is not said now is as it was said at ingest."""
    if isinstance(columns, Schema):
        return columns
    given = {name: value for name, value in vars(columns).items() if value}
    # A column that had another part at ingest does not become a feature by being left unnamed.
    roles = replace(stored, **given)
    before = (stored.task, *stored.target, stored.weight, stored.offset, *stored.keep)
    taken = {roles.task, *roles.target, roles.weight, roles.offset, None}
    keep = dict.fromkeys([*roles.keep, *(name for name in before if name and name not in taken)])
    if columns.features is None and stored.features is not None:
        roles = replace(roles, features=tuple(n for n in stored.features if n not in taken))
    return replace(roles, keep=tuple(keep))


def _array_schema(files: Sequence[StoredFile], roles: Roles) -> Schema:
    layouts = {file.layout: file.address for file in files}
    numeric = files[0].layout.numeric
    if files[0].layout.kind == "svmlight":
        firsts = [first_index(Schema(layout.numeric)) for layout in layouts]
        stops = [first + len(each.numeric) for first, each in zip(firsts, layouts, strict=True)]
        numeric = feature_names(min(firsts), max(stops))
    elif len(layouts) > 1:
        raise SettingsError(" and ".join(list(layouts.values())[:2]) + " hold different columns")
    return Schema(numeric, task=roles.task, target=roles.target, weight=roles.weight)


def _plan(store: Folder, schema: Schema, types: Types | None, layout: Layout) -> _Plan:
    numeric = {name: position for position, name in enumerate(layout.numeric)}
    if types is not None:
        types = {name: types[name] for name in replace(schema, numeric=()).columns}
    positions = np.array([numeric.get(name, -1) for name in schema.numeric], np.intp)
    same = layout.numeric == schema.numeric
    return _Plan(store, schema, types, numeric, None if same else positions)


def _read(plan: _Plan, segment: Segment) -> Iterator[Block]:
    schema, stored = plan.schema, read_matrix(plan.store, segment, len(plan.numeric))

    def column(name: str | None) -> Column | None:
        if name is None:
            return None
        if name in segment.columns:
            return read_array(plan.store, segment, segment.columns[name])
        return stored[:, plan.numeric[name]] if name in plan.numeric else None

    X = stored if plan.positions is None else _select(stored, plan.positions)
    if plan.types is None:
        if len(schema.target) > 1:
            y: Column = np.column_stack([np.asarray(column(name)) for name in schema.target])
        else:
            y = column(schema.target[0]) if schema.target else None
        block = Block(X, y, column(schema.task), column(schema.weight), origin=segment.file)
    else:
        if plan.positions is not None:
            # Features now, but stored beside X since they had another part at ingest.
            for name in (segment.columns.keys() - plan.numeric.keys()).intersection(schema.numeric):
                X = X.astype(np.float64)
                X[:, schema.numeric.index(name)] = as_numbers(column(name), repr(name))
        arrow = {
            name: _as_arrow(values, kind)
            for name, kind in plan.types.items()
            if (values := column(name)) is not None
        }
        table = pa.table(conform(arrow, segment.rows, plan.types, segment.file))
        block = file_block(table, replace(schema, numeric=()), segment.file, 0)
    yield replace(block, X=X, positions=read_array(plan.store, segment, "position"))


def _as_arrow(values: Column, kind: pa.DataType) -> pa.Array:
    if isinstance(values, pd.Categorical):
        codes = pa.array(values.codes.astype(np.int32), mask=values.codes < 0)
        return pa.DictionaryArray.from_arrays(codes, values.categories.to_numpy(), safe=False)
    if values.dtype.kind == "M":
        return pa.array(values).cast(kind)
    array = pa.array(values, from_pandas=not pa.types.is_floating(kind))
    return array.dictionary_encode() if pa.types.is_dictionary(kind) else array


def _select(X: Matrix, positions: np.ndarray) -> Matrix:
    """Columns by position. At -1, a dense column is missing and a sparse one is zero."""
    if sp.issparse(X):
        with_zeros = sp.csr_array((X.data, X.indices, X.indptr), (X.shape[0], X.shape[1] + 1))
        return with_zeros[:, positions]
    chosen = X.take(positions, axis=1) if X.shape[1] else np.empty((len(X), len(positions)))
    chosen[:, positions < 0] = np.nan
    return chosen


def _with_columns_at(positions: np.ndarray, block: Block) -> Block:
    return replace(block, X=_select(block.X, positions))
