"""A source that knows which files it reads."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Roles, Schema
from mtl_dask.core.zones import conversions, convert_clocks
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, NoRowsError
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.widening import Columns
from mtl_dask.io.tables import table_block

#: Goes before a name in `Block.columns`: the column with its own type, to be written out again.
VERBATIM = "verbatim:"


@dataclass(frozen=True, eq=False, repr=False)
class FileSource(Source):
    files: tuple[InputFile, ...] = ()
    #: What each file holds, by its address, which is the `origin` of its blocks.
    contents: Mapping[str, Columns] = field(default_factory=dict)
    #: How many rows of each file were left out for lack of a task or a target.
    set_aside: Mapping[str, int] = field(default_factory=dict)
    #: Gives the same table files as a model's schema would read them, without another survey.
    reread: "Callable[[Schema], FileSource] | None" = None

    def is_untyped(self, name: str | None) -> bool:
        """Whether a column comes from text, where nothing says whether 1 is a number."""
        return any(name in columns.untyped for columns in self.contents.values())


def in_schema_zones(source: FileSource) -> FileSource:
    """For a store, which holds each file's times on the clock of the day it was ingested."""
    wanted, changes = dict(source.schema.zones), {}
    if not wanted:
        return source
    for address, columns in source.contents.items():
        if change := conversions(dict(columns.zones), wanted):
            changes[address] = change
    return source.map(partial(_convert_clocks, changes)) if changes else source


def _convert_clocks(changes: Mapping[str, Mapping[str, tuple[str, str]]], block: Block) -> Block:
    return convert_clocks(changes.get(block.origin, {}), block)


def file_block(table: pa.Table, schema: Schema, origin: str, start: int) -> Block:
    """Rows without a target are to be scored, so they bring their kept columns verbatim too."""
    block = table_block(table, schema, origin, start)
    if schema.target:
        return block
    verbatim = {VERBATIM + name: pd.arrays.ArrowExtensionArray(table[name]) for name in schema.keep}
    return replace(block, columns={**block.columns, **verbatim})


def complete_rows(block: Block, schema: Schema, options: ReadOptions) -> Block:
    """Refuse or drop the rows that lack a task or a target."""
    complete = np.ones(len(block), bool)
    for names, column in (((schema.task,), block.task), (schema.target, block.y)):
        if column is None or column.dtype.kind in "iub":
            continue
        missing = pd.isna(column).reshape(len(block), -1)
        if options.incomplete == "refuse" and missing.any():
            row, position = np.argwhere(missing)[0]
            raise DataError(
                f"column {names[position]!r} has no value in {block.place(row)}: "
                "set incomplete to 'skip' to leave such rows out"
            )
        complete &= ~missing.any(axis=1)
    return block if complete.all() else block.take(complete)


def no_complete_rows(roles: Roles | Schema, files: Collection[Columns]) -> NoRowsError:
    """For files whose rows have all been set aside."""
    needed = [name for name in (roles.task, *roles.target) if name is not None]
    for name in needed:
        if all(columns.types.get(name) == pa.null() for columns in files):
            return NoRowsError(f"column {name!r} has no values, so no row can be used")
    return NoRowsError(f"every row lacks a value in column {' or '.join(map(repr, needed))}")
