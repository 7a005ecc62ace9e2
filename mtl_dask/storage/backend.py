"""What a folder asks of the place that keeps its objects. `Folder` says what each method means."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

Bytes: TypeAlias = bytes | memoryview
#: Takes the name of a new folder, and its objects.
Fill: TypeAlias = Callable[[str, Mapping[str, Bytes]], None]


class Fingerprint(NamedTuple):
    """Changes whenever an object does."""

    size: int
    #: The modification time on disk, or the ETag in an object store.
    version: str


class Backend(Protocol):
    def view(self, name: str) -> memoryview: ...
    def write(self, name: str, data: Bytes, *, replace: bool = True) -> None: ...
    def filling(self) -> AbstractContextManager[Fill]: ...
    def fingerprint(self, name: str) -> Fingerprint | None: ...
    def fingerprints(self) -> dict[str, Fingerprint]: ...
    def children(self) -> set[str]: ...
    def delete(self, *names: str) -> None: ...
    def remove(self) -> None: ...
