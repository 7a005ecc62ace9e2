"""A folder on disk or in an object store, with writes that are atomic and durable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias
from urllib.parse import urlsplit

import obstore
import obstore.store
from obstore.exceptions import AlreadyExistsError

from mtl_dask.errors import SettingsError

Location: TypeAlias = "str | os.PathLike[str] | Folder"


@dataclass(frozen=True)
class Folder:
    """`address` is an absolute path or a URL. `options` may hold secrets, so are never shown."""

    address: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def at(cls, location: Location, options: Mapping[str, Any] | None = None) -> "Folder":
        if isinstance(location, Folder):
            return location
        address = os.fspath(location).removeprefix("file://")
        if "://" not in address:
            return cls(str(Path(address).expanduser().resolve()))
        if "@" in urlsplit(address).netloc:
            raise SettingsError("give credentials in the environment or as storage options")
        return cls(address.rstrip("/"), options or {})

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> Self:
        return replace(self, address=f"{self.address}/{name}")

    def __reduce__(self) -> tuple[type, tuple[str, Mapping[str, Any]]]:
        return type(self), (self.address, self.options)

    @property
    def is_local(self) -> bool:
        return "://" not in self.address

    @cached_property
    def store(self) -> Any:
        if self.is_local:
            return obstore.store.LocalStore(self.address, automatic_cleanup=True)
        return obstore.store.from_url(self.address, **self.options)

    def read(self, name: str) -> bytes:
        """An object's bytes, or FileNotFoundError."""
        if self.is_local:
            return Path(self.address, name).read_bytes()
        return bytes(obstore.get(self.store, name).bytes())

    def write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        """Write an object whole or not at all. Unless replacing, FileExistsError if it exists."""
        if self.is_local:
            Path(self.address).mkdir(parents=True, exist_ok=True)
        try:
            obstore.put(self.store, name, data, mode="overwrite" if replace else "create")
        except AlreadyExistsError as error:
            raise FileExistsError(f"{self}/{name}") from error
        if self.is_local:
            path = Path(self.address, name)
            _flush(path)
            _flush(path.parent)

    def names(self) -> list[str]:
        """The objects below this folder, at any depth, sorted. Never cached."""
        if self.is_local and not Path(self.address).exists():
            return []
        return sorted(entry["path"] for entry in obstore.list(self.store).collect())

    def delete(self, *names: str) -> None:
        obstore.delete(self.store, list(names))

    def zarr_store(self, *, read_only: bool = True) -> Any:
        import zarr.storage

        if self.is_local:
            return zarr.storage.LocalStore(self.address, read_only=read_only)
        return zarr.storage.ObjectStore(self.store, read_only=read_only)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
