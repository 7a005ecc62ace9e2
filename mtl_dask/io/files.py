"""Data as users keep it, on disk or in an object store, as a source of rows."""

from collections.abc import Sequence
from typing import cast

from mtl_dask.core.schema import Roles, Schema
from mtl_dask.errors import DataError
from mtl_dask.features.roles import conformed
from mtl_dask.io.formats.input_file import FileChangedError, InputFile, is_zarr_group
from mtl_dask.io.formats.listing import list_files
from mtl_dask.io.formats.options import DEFAULTS, ReadOptions
from mtl_dask.io.formats.readers import group_source, read_files
from mtl_dask.io.formats.source import FileSource, no_complete_rows
from mtl_dask.io.store import is_store, read_manifest, store_source
from mtl_dask.storage.folder import Folder, Location

__all__ = [
    "FileChangedError",
    "FileSource",
    "InputFile",
    "ReadOptions",
    "list_files",
    "open_files",
    "read_files",
]


def open_files(
    locations: Sequence[Location], columns: Roles | Schema, options: ReadOptions = DEFAULTS
) -> FileSource:
    """The rows of files, folders or globs, of a zarr group or of a store, in order.

    Roles define the schema. A schema, such as a model's, demands its columns and their kinds.
    """
    if isinstance(columns, Schema) and columns.derived:
        return cast(
            FileSource, conformed(open_files(locations, columns.underived(), options), columns)
        )
    places = [Folder.at(location, options.storage_options) for location in locations]
    if not any(map(is_zarr_group, places)):
        source = read_files(list_files(places, options), columns, options)
        if source.set_aside and not source.n_rows:
            raise no_complete_rows(columns, source.contents.values())
        return source
    if len(places) > 1:
        raise DataError("a zarr group or a store is read alone: ingest several into one store")
    if is_store(places[0]):
        return store_source(places[0], read_manifest(places[0]), columns=columns)
    return group_source(places[0], columns)
