"""Documents that can be computed again, so that a missing or damaged one only costs time."""

import io
import json
import logging
from collections.abc import Collection
from typing import Any

from fastcrc.crc32 import iscsi as crc32c

from mtl_dask.storage import documents
from mtl_dask.storage.folder import Bytes, Folder

log = logging.getLogger(__name__)


class Cache:
    """Each object is a checksum, a line of JSON, and the arrays that the JSON refers to."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._names = folder, set(folder.children())

    def get(self, name: str) -> Any:
        if name not in self._names:
            return None
        try:
            data = self._folder.view(name)
        except FileNotFoundError:
            return None
        if data[:8] != _checksum(data[8:]):
            log.warning("%s is damaged, and is computed again", self._folder / name)
            return None
        body = io.BytesIO(data[8:])
        return documents.restore(json.loads(body.readline()), body)

    def put(self, name: str, document: Any, at_most: int) -> None:
        """Keep a document, unless it takes more bytes than that."""
        values, arrays = documents.dump(document)
        body = b"\n".join([json.dumps(values).encode(), arrays])
        if len(body) < at_most:
            self._folder.write(name, _checksum(body) + body)
            self._names.add(name)

    def keep_only(self, names: Collection[str]) -> None:
        if unused := self._names - set(names):
            self._folder.delete(*unused)
            self._names -= unused


def _checksum(data: Bytes) -> bytes:
    return b"%08x" % crc32c(data)
