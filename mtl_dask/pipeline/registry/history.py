"""The history of realised accuracy: one numbered entry for each run that met new rows.

An entry is a create-only write, and names the document of what has been seen up to it. So rows are
counted and marked as seen in one step, and of two runs at once only one counts them.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import pandas as pd

from mtl_dask.core.threads import thread_map
from mtl_dask.errors import LockedError, StorageError, require_intact
from mtl_dask.pipeline.registry.record import now
from mtl_dask.pipeline.registry.workdir import as_json, write_document
from mtl_dask.storage.folder import Folder
from mtl_dask.storage.model_files import digest, read_document

log = logging.getLogger(__name__)

#: Pruning spares so many entries, which decay is judged from and the report shows.
RECENT = 60


@dataclass(frozen=True)
class HistoryEntry:
    number: int
    run: str
    #: The task and target columns. Entries are comparable if they agree.
    subject: list[str | None]
    #: Sums over the new rows, for each version and day; and for some tasks and each day.
    totals: list[dict[str, Any]] = field(default_factory=list)
    tasks: list[dict[str, Any]] = field(default_factory=list)
    #: The days that the pipeline left out of its window.
    excluded: list[str] = field(default_factory=list)
    seen: str = field(default_factory=lambda: uuid4().hex[:16])
    at: str = field(default_factory=now)


@dataclass(frozen=True)
class History:
    folder: Folder

    def entries(self, latest: int | None = None) -> list[HistoryEntry]:
        """Oldest first. One that is damaged is left out, since no night should fail for it."""
        numbers = self._numbers()[-latest if latest else 0 :]
        return list(filter(None, thread_map(self._entry, numbers)))

    def head(self) -> int:
        return max(self._numbers(), default=0)

    def seen(self, entry: HistoryEntry) -> dict[str, Any] | None:
        """Only the latest entry's is kept."""
        return self._read(_seen_name(entry))

    def add(self, entry: HistoryEntry, seen: Mapping[str, Any]) -> None:
        self._write(_seen_name(entry), "seen rows", seen)
        try:
            self._write(_name(entry.number), "accuracy", vars(entry))
        except FileExistsError:
            raise LockedError(f"another run is at work in {self.folder.split()[0]}") from None
        # Also those that a killed run left behind.
        others, later = set(self.folder.children()), f"seen-{entry.number + 1:010}"
        others.discard(_seen_name(entry))
        self.folder.delete(*(name for name in others if name.startswith("seen-") and name < later))

    def prune(self, before: str) -> int:
        """Delete the entries that were written before a time, but not the recent ones."""
        older = self._numbers()[:-RECENT]
        entries = thread_map(self._entry, older)
        old = [n for n, entry in zip(older, entries, strict=True) if not entry or entry.at < before]
        self.folder.delete(*map(_name, old))
        return len(old)

    def _numbers(self) -> list[int]:
        names = (name.removesuffix(".json") for name in self.folder.children())
        return [int(name) for name in names if name.isdecimal()]

    def _entry(self, number: int) -> HistoryEntry | None:
        fields = self._read(_name(number))
        return None if fields is None else HistoryEntry(**fields)

    def _write(self, name: str, kind: str, content: Mapping[str, Any]) -> None:
        fields = {"content": content, "sha256": digest(json.loads(as_json(content)))}
        write_document(self.folder, name, kind, fields, replace=False)

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            fields = read_document(self.folder, name)
            require_intact(
                self.folder / name, digest(fields.get("content")), fields.get("sha256", "")
            )
        except FileNotFoundError:
            return None
        except StorageError as error:
            log.warning("%s, and is left out", error)
            return None
        return dict(fields["content"])


def sums_in(entries: Sequence[HistoryEntry], part: str = "totals") -> pd.DataFrame:
    """The "totals" or "tasks" that are comparable with the latest, and not of an excluded day."""
    rows = [
        row | {"entry": entry.number}
        for entry in entries
        if entry.subject == entries[-1].subject
        for row in getattr(entry, part)
        if row["day"] not in entries[-1].excluded
    ]
    return pd.DataFrame(rows)


def _name(number: int) -> str:
    return f"{number:010}.json"


def _seen_name(entry: HistoryEntry) -> str:
    return f"seen-{entry.number:010}-{entry.seen}.json"
