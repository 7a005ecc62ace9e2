"""Documents that can be computed again, so that a missing or damaged one only costs time."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain, compress
from operator import is_not
from typing import Any, TypeVar

from fastcrc.crc32 import iscsi as crc32c

from mtl_dask.engine.executor import current_client
from mtl_dask.engine.partitions import Partitions
from mtl_dask.engine.sealed import Sealed
from mtl_dask.pipeline.registry.workdir import packed, unpacked
from mtl_dask.storage.folder import Bytes, Folder

log = logging.getLogger(__name__)

Value = TypeVar("Value")


class Cache:
    """A document is stored in parts, so that workers can each write and read their own.

    Each part is a checksum, and then the packed document.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._parts = Sealed[Folder](folder), dict[str, set[str]]()
        for part in folder.children():
            self._parts.setdefault(part.partition("-")[0], set()).add(part)

    def has(self, name: str) -> bool:
        """Whether all its parts are there."""
        found = self._parts.get(name)
        return bool(found and found == set(_part_names(name, len(found))))

    def get(self, name: str, restore: Callable[[Any], Value | None]) -> Partitions[Value] | None:
        """Several parts stay on the workers of a cluster, if there is one."""
        if not self.has(name):
            return None
        names = _part_names(name, len(self._parts[name]))
        read, client = partial(_read, self._folder, restore), current_client()
        if client and len(names) > 1:
            found = Partitions[Value](client.map(read, names, pure=False), client)
        else:
            found = Partitions(list(map(read, names)))
        return found if all(found.map(partial(is_not, None))) else None

    def put(
        self, name: str, parts: Partitions[Value], dump: Callable[[Value], Any], at_most: int
    ) -> None:
        """Keep the parts, unless they take more bytes than that."""
        names = _part_names(name, len(parts))
        if outdated := self._parts.get(name):
            self._folder.open().delete(*outdated)
        # Hashing makes shards alike in size, but not equal.
        share = at_most if len(parts) == 1 else 2 * at_most // len(parts)
        written = parts.map(partial(_write, self._folder, dump, share), names)
        self._parts[name] = set(compress(names, written))

    def keep_only(self, names: Collection[str]) -> None:
        if unused := [self._parts.pop(name) for name in self._parts.keys() - set(names)]:
            self._folder.open().delete(*chain(*unused))


def _part_names(name: str, count: int) -> list[str]:
    return [f"{name}-{number + 1}-of-{count}" for number in range(count)]


def _read(
    folder: Sealed[Folder], restore: Callable[[Any], Value | None], name: str
) -> Value | None:
    try:
        data = folder.open().view(name)
    except FileNotFoundError:
        return None
    if data[:8] != _checksum(data[8:]):
        log.warning("%s is damaged, and is computed again", folder.open() / name)
        return None
    return restore(unpacked(data[8:]))


def _write(
    folder: Sealed[Folder], dump: Callable[[Value], Any], at_most: int, value: Value, name: str
) -> bool:
    body = packed(dump(value))
    if is_small := len(body) < at_most:
        folder.open().write(name, _checksum(body) + body)
    return is_small


def _checksum(data: Bytes) -> bytes:
    return b"%08x" % crc32c(data)
