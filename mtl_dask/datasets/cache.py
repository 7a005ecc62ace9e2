"""The original files of the public data sets, by pinned address and checksum."""

import os
from pathlib import Path
from typing import TypeAlias

import pooch

from mtl_dask.errors import StorageError

Cache: TypeAlias = str | os.PathLike[str] | None

REGISTRY = Path(__file__).with_name("registry.txt")


def original(name: str, cache: Cache, download: bool) -> Path:
    """The path of an intact copy of a file, which is downloaded if need be and allowed."""
    folder = Path(cache or os.environ.get("MTL_DASK_DATA") or pooch.os_cache("mtl-dask"))
    files = pooch.create(folder.expanduser(), base_url="")
    files.load_registry(REGISTRY)
    path = Path(files.abspath, name)
    if not download:
        if not path.is_file():
            raise StorageError(f"{name} is not in {files.abspath}, and downloading is off")
        if f"sha256:{pooch.file_hash(path)}" != files.registry[name]:
            raise StorageError(f"{path} does not match its checksum, and downloading is off")
        return path
    try:
        return Path(files.fetch(name))
    except (OSError, ValueError) as error:
        raise StorageError(
            f"cannot fetch {files.get_url(name)} into {files.abspath}: {error}"
        ) from error
