"""The public handle on rows that may not fit in memory."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from mtl_dask.core.schema import Roles
from mtl_dask.engine.source import Source
from mtl_dask.errors import StorageError
from mtl_dask.io.files import FileSource, ReadOptions, list_files, open_files
from mtl_dask.io.formats.input_file import is_zarr_group
from mtl_dask.io.memory.arrays import array_source
from mtl_dask.io.memory.frames import frame_source, is_frame
from mtl_dask.io.output import require_apart
from mtl_dask.io.store import update_store
from mtl_dask.storage.folder import Folder, Location

Names = str | Sequence[str]


class Dataset(FileSource):
    """Features, targets, tasks and weights, read in blocks and only when needed."""

    @classmethod
    def from_arrays(
        cls, X: Any, y: Any = None, task: Any = None, sample_weight: Any = None
    ) -> Self:
        """Wrap NumPy, SciPy sparse, zarr or Dask arrays, chunked in any way. X may be a frame."""
        if is_frame(X):
            return cls._of(frame_source(X, Roles(), y=y, task=task, weight=sample_weight))
        return cls._of(array_source(X, y, task, sample_weight))

    @classmethod
    def from_files(
        cls,
        files: "Location | Sequence[Location]",
        *,
        task: str | None = None,
        target: Names = (),
        features: Names | None = None,
        categorical: Names = (),
        weight: str | None = None,
        offset: str | None = None,
        keep: Names = (),
        **options: Any,
    ) -> Self:
        """Read Parquet, CSV or svmlight files, folders or globs in place.

        Features default to all the columns that have no other part. `options` are those of
        `ReadOptions`, such as `decimal`, `date_format` and `storage_options`.
        """
        roles = _roles(task, target, features, categorical, weight, offset, keep)
        return cls._of(open_files(_several(files), roles, ReadOptions(**options)))

    @classmethod
    def open(cls, location: Location, storage_options: Mapping[str, Any] | None = None) -> Self:
        """Read a store or a zarr group in place, from a path or a URL."""
        folder = Folder.at(location, storage_options)
        if not is_zarr_group(folder):
            raise StorageError(f"{folder} is not a zarr group: read tables with from_files")
        return cls._of(open_files([folder], Roles()))

    @classmethod
    def _of(cls, source: Source) -> Self:
        return cls(**vars(source))


def ingest(
    files: "Location | Sequence[Location]",
    store: Location,
    *,
    task: str | None = None,
    target: Names = (),
    features: Names | None = None,
    categorical: Names = (),
    weight: str | None = None,
    offset: str | None = None,
    keep: Names = (),
    time: str | None = None,
    mirror: bool = False,
    **options: Any,
) -> Dataset:
    """Add new files to a store and replace changed ones, in one commit. Returns all its rows.

    With `mirror`, files that are no longer listed are dropped. Otherwise as `Dataset.from_files`.
    """
    reading = ReadOptions(**options)
    folder = Folder.at(store, reading.storage_options)
    require_apart(folder, _several(files))
    roles = _roles(task, target, features, categorical, weight, offset, keep)
    listed = list_files(_several(files), reading)
    update_store(folder, listed, roles, reading, time=time, mirror=mirror)
    return Dataset.open(folder)


def _several(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, str | os.PathLike | Folder) else tuple(given)


def _roles(
    task: str | None,
    target: Names,
    features: Names | None,
    categorical: Names,
    weight: str | None,
    offset: str | None,
    keep: Names,
) -> Roles:
    chosen = None if features is None else _several(features)
    return Roles(
        task, _several(target), chosen, _several(categorical), weight, offset, _several(keep)
    )
