"""Data as users keep it: Parquet, CSV, svmlight and zarr, on disk or in an object store."""

from mtl_dask.data.files.listing import FileChangedError, InputFile, list_files
from mtl_dask.data.files.opening import open_files, read_files
from mtl_dask.data.files.options import ReadOptions
from mtl_dask.data.files.source import FileSource

__all__ = [
    "FileChangedError",
    "FileSource",
    "InputFile",
    "ReadOptions",
    "list_files",
    "open_files",
    "read_files",
]
