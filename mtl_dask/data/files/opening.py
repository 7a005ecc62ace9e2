"""From locations to a source, by the reader that they call for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mtl_dask.block import Block
from mtl_dask.data.files.listing import InputFile, list_files
from mtl_dask.data.files.options import ReadOptions
from mtl_dask.data.files.source import FileSource
from mtl_dask.data.files.svmlight import svmlight_source
from mtl_dask.data.files.table_files import table_source
from mtl_dask.data.tables import require_columns
from mtl_dask.data.zarr_groups import zarr_source
from mtl_dask.errors import DataError
from mtl_dask.schema import Roles, Schema
from mtl_dask.storage import Folder, Location

DEFAULTS = ReadOptions()


def open_files(
    locations: Sequence[Location], columns: Roles | Schema, options: ReadOptions = DEFAULTS
) -> FileSource:
    """The rows of files, folders or globs, of a zarr group or of a store.

    Roles define the schema. A schema, such as a model's, demands its columns and their kinds.
    """
    places = [Folder.at(location, options.storage_options) for location in locations]
    if not any(map(is_zarr_group, places)):
        return read_files(list_files(places, options), columns, options)
    if len(places) > 1:
        raise DataError("a zarr group or a store is read alone: ingest several into one store")
    return group_source(places[0], columns)


def read_files(
    files: Sequence[InputFile], columns: Roles | Schema, options: ReadOptions = DEFAULTS
) -> FileSource:
    """The rows of listed files. Reading one that has changed since is a `FileChangedError`."""
    sparse = [file.format == "svmlight" for file in files]
    if not files:
        raise DataError("there are no files to read")
    if any(sparse) != all(sparse):
        raise DataError(
            f"{files[sparse.index(True)]} is svmlight, which cannot be mixed with tables"
        )
    return (svmlight_source if sparse[0] else table_source)(files, columns, options)


def is_zarr_group(place: Folder) -> bool:
    return any(map(place.fingerprint, ("zarr.json", ".zgroup")))


def group_source(folder: Folder, columns: Roles | Schema) -> FileSource:
    """A user's zarr group, whose columns have positions but no names."""
    source = FileSource(**vars(zarr_source(folder)))
    own = source.schema
    if columns.task and not own.task:
        raise DataError(f"{folder} holds no array called task")
    if columns.target and not own.target:
        raise DataError(f"{folder} holds no array called y")
    if columns.offset or columns.categorical or set(columns.keep) - {columns.task}:
        raise DataError(f"{folder} holds arrays, in which no column can be chosen by name")
    if isinstance(columns, Roles):
        if columns.features is None:
            return source
        require_columns(columns.features, own.numeric, str(folder))
        chosen = [own.numeric.index(name) for name in columns.features]
        return source.map(partial(_choose, chosen), replace(own, numeric=columns.features))
    if len(columns.features) != len(own.numeric) or columns.dates:
        raise DataError(
            f"{folder} has {len(own.numeric)} features, but {len(columns.features)} are needed"
        )
    return replace(source, schema=columns)


def _choose(positions: list[int], block: Block) -> Block:
    return replace(block, X=block.X[:, positions])
