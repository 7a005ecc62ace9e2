"""From listed files to a source, by the reader that they call for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import select_columns
from mtl_dask.core.schema import Roles, Schema, require_columns
from mtl_dask.errors import DataError
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.options import DEFAULTS, ReadOptions
from mtl_dask.io.formats.source import FileSource
from mtl_dask.io.formats.svmlight import svmlight_source
from mtl_dask.io.formats.table_files import NO_COLUMNS, table_source
from mtl_dask.io.formats.zarr_groups import zarr_source
from mtl_dask.storage.folder import Folder


def read_files(
    files: Sequence[InputFile],
    columns: Roles | Schema,
    options: ReadOptions = DEFAULTS,
    earlier: Schema = NO_COLUMNS,
) -> FileSource:
    """The rows of listed files. Reading one that has changed since is a `FileChangedError`."""
    sparse = [file.format == "svmlight" for file in files]
    if not files:
        raise DataError("there are no files to read")
    if any(sparse) != all(sparse):
        raise DataError(
            f"{files[sparse.index(True)]} is svmlight, which cannot be mixed with tables"
        )
    if sparse[0]:
        return svmlight_source(files, columns, options)
    return table_source(files, columns, options, earlier)


def group_source(folder: Folder, columns: Roles | Schema) -> FileSource:
    """A user's zarr group."""
    return as_positional(FileSource(**vars(zarr_source(folder))), columns, str(folder))


def as_positional(source: FileSource, columns: Roles | Schema, origin: str) -> FileSource:
    """Arrays, whose columns have positions but no names, in the parts that are asked for."""
    own = source.schema
    if columns.task and not own.task:
        raise DataError(f"{origin} holds no array called task")
    if columns.target and not own.target:
        raise DataError(f"{origin} holds no array called y")
    if (
        columns.offset
        or columns.categorical
        or set(columns.keep) - {columns.task, own.task, *own.target}
    ):
        raise DataError(f"{origin} holds arrays, in which no column can be chosen by name")
    if isinstance(columns, Roles):
        if columns.features is None:
            return source
        require_columns(columns.features, own.numeric, origin)
        chosen = [own.numeric.index(name) for name in columns.features]
        return source.map(partial(_choose, chosen), replace(own, numeric=columns.features))
    if len(columns.features) != len(own.numeric) or columns.dates:
        raise DataError(
            f"{origin} has {len(own.numeric)} features, but {len(columns.features)} are needed"
        )
    return replace(source, schema=columns)


def _choose(positions: list[int], block: Block) -> Block:
    return replace(block, X=select_columns(block.X, positions))
