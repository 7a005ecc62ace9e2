"""The public handle on rows that may not fit in memory."""

from collections.abc import Mapping
from typing import Any, Self

from mtl_dask.data.arrays import array_source
from mtl_dask.data.frames import frame_source, is_frame
from mtl_dask.data.source import Source
from mtl_dask.data.zarr_groups import zarr_source
from mtl_dask.schema import Roles
from mtl_dask.storage import Folder, Location


class Dataset(Source):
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
    def open(cls, location: Location, storage_options: Mapping[str, Any] | None = None) -> Self:
        """Read a zarr group in place, from a path or a URL."""
        return cls._of(zarr_source(Folder.at(location, storage_options)))

    @classmethod
    def _of(cls, source: Source) -> Self:
        return cls(**vars(source))
