"""A folder on disk or in an object store, with writes that are atomic and durable."""

import io
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

from mtl_dask.storage.addresses import as_url, require_no_credentials
from mtl_dask.storage.backend import Backend, Bytes, Fill, Fingerprint
from mtl_dask.storage.local import LocalBackend
from mtl_dask.storage.object_store import ObjectStoreBackend, RemoteFile

Location: TypeAlias = "str | os.PathLike[str] | Folder"


@dataclass(frozen=True)
class Folder:
    """`address` is an absolute path or scheme://bucket/key. `options` may hold secrets."""

    address: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def at(cls, location: Location, options: Mapping[str, Any] | None = None) -> "Folder":
        if isinstance(location, Folder):
            return location
        address = os.fspath(location).removeprefix("file://")
        if "://" not in address:
            return cls(str(Path(address).expanduser().resolve()))
        require_no_credentials(address)
        return cls(address.rstrip("/"), options or {})

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> Self:
        return replace(self, address=f"{self.address.rstrip('/')}/{name}")

    def __reduce__(self) -> tuple[type, tuple[str, Mapping[str, Any]]]:
        return type(self), (self.address, self.options)

    @property
    def is_local(self) -> bool:
        return "://" not in self.address

    def split(self) -> tuple[Self, str]:
        """The folder above, and the name in it. A bucket has an empty name."""
        above, _, name = self.address.rpartition("/")
        if above.endswith(":/"):
            return self, ""
        return replace(self, address=above or "/"), name

    @property
    def url(self) -> str:
        """The address, percent-encoded, for a library that parses it."""
        return Path(self.address).as_uri() if self.is_local else as_url(self.address)

    @property
    def store(self) -> Any:
        """The obstore client of a folder that is not local."""
        return self._remote.client

    @cached_property
    def _remote(self) -> ObjectStoreBackend:
        return ObjectStoreBackend(self.address, self.options)

    @cached_property
    def _backend(self) -> Backend:
        return LocalBackend(Path(self.address)) if self.is_local else self._remote

    def read(self, name: str) -> bytes:
        """An object's bytes, or FileNotFoundError."""
        return bytes(self._backend.view(name))

    def view(self, name: str) -> memoryview:
        """`read` with one copy fewer."""
        return self._backend.view(name)

    def view_with_checksum(self, name: str) -> tuple[memoryview, int]:
        """An object that ends in a CRC-32C, and the one that the bytes before it really have."""
        return self._backend.view_with_checksum(name)

    def open(self, name: str, size: int) -> io.RawIOBase:
        """A seekable reader of a remote object whose size is known."""
        return RemoteFile(self._remote, name, size)

    def write(self, name: str, data: Bytes, *, replace: bool = True) -> None:
        """Write an object whole or not at all. Unless replacing, FileExistsError if it exists."""
        self._backend.write(name, data, replace=replace)

    def upload(self, name: str, path: Path) -> None:
        """Copy a local file of any size to a remote object, whole or not at all."""
        self._remote.upload(name, path)

    def filling(self) -> AbstractContextManager[Fill]:
        """A function that writes new folders which nothing refers to yet, so not atomically.

        All of them are durable on leaving. Until then, the caller need not wait for the disk.
        """
        return self._backend.filling()

    def fingerprint(self, name: str) -> Fingerprint | None:
        """That of an object, or None where there is none."""
        return self._backend.fingerprint(name)

    def is_file(self) -> bool:
        """Whether an object has this very address."""
        above, name = self.split()
        return above.fingerprint(name) is not None

    def fingerprints(self) -> dict[str, Fingerprint]:
        """The objects below this folder, at any depth, sorted. Never cached."""
        return dict(sorted(self._backend.fingerprints().items()))

    def names(self) -> list[str]:
        return list(self.fingerprints())

    def children(self) -> list[str]:
        """The objects and folders directly inside this one, sorted."""
        return sorted(self._backend.children())

    def delete(self, *names: str) -> None:
        """Delete objects if they exist, and the folders inside this one that are left empty."""
        self._backend.delete(*names)

    def remove(self) -> None:
        """Delete this folder and all that is in it."""
        self._backend.remove()

    def zarr_store(self, *, read_only: bool = True) -> Any:
        from zarr.storage import LocalStore

        from mtl_dask.storage.zarr_store import ZarrObjectStore

        if self.is_local:
            return LocalStore(self.address, read_only=read_only)
        return ZarrObjectStore(self.store, read_only=read_only)
