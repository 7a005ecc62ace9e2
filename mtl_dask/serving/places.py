"""Where a model is, and its formula."""

import io
import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from mtl_dask.errors import StorageError
from mtl_dask.formula.model import ModelFormula
from mtl_dask.storage import documents
from mtl_dask.storage.model_files import (
    HEADER,
    Header,
    ReadableFolder,
    blaming,
    read_files,
    upgraded,
)


class LocalFolder(NamedTuple):
    """The little of a `Folder` that reading needs, without its libraries."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def children(self) -> list[str]:
        return [child.name for child in self.path.iterdir()] if self.path.is_dir() else []


def folder_at(
    location: str | os.PathLike[str], options: Mapping[str, Any] | None
) -> ReadableFolder:
    address = os.fspath(location).removeprefix("file://")
    if "://" not in address:
        return LocalFolder(Path(address).expanduser().absolute())
    try:
        return import_module("mtl_dask.storage.folder").Folder.at(address, options)
    except ImportError as error:
        raise StorageError(
            "reading a model from a URL needs the full install: or copy the model to a disk"
        ) from error


def read_formula(folder: ReadableFolder) -> tuple[ModelFormula, Header]:
    with blaming(folder / HEADER):
        header, arrays = read_files(folder)
        return ModelFormula(documents.restore(upgraded(header), io.BytesIO(arrays))), header
