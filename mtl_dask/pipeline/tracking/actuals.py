"""Score the rows that are new to a run with the versions that served, before anything is fitted."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, StorageError
from mtl_dask.model import Model
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.registry.history import RECENT, History, HistoryEntry
from mtl_dask.pipeline.registry.lock import Confirm
from mtl_dask.pipeline.registry.record import Record
from mtl_dask.pipeline.registry.versions import Registry, Version
from mtl_dask.pipeline.registry.workdir import Workdir, as_json
from mtl_dask.pipeline.tracking.dated_rows import NewTimes, SeenTimes
from mtl_dask.pipeline.tracking.decay import decay_in
from mtl_dask.pipeline.tracking.errors import by_version, loss_name, sums_by_time
from mtl_dask.pipeline.tracking.means import as_forecasts, plotted_tasks
from mtl_dask.pipeline.tracking.undated_rows import SeenFiles
from mtl_dask.pipeline.training.window import WindowRows, days_in

log = logging.getLogger(__name__)

#: Late rows are scored by the champions of at most so many of the registry's last changes.
LOOK_BACK = 14


@dataclass(frozen=True)
class _Served:
    version: Version
    lineage: dict[str, Any]

    @property
    def last_day(self) -> int | None:
        day = self.lineage["last_day"]
        return day and date.fromisoformat(day).toordinal()


@dataclass(frozen=True)
class Tracking:
    pipeline: Pipeline
    workdir: Workdir
    window: WindowRows
    #: Reads a version's model, once for the whole run.
    model_of: Callable[[Version], Model]

    def update(self, record: Record, confirm: Confirm) -> list[HistoryEntry]:
        """Fills in the record, and returns the recent history."""
        history, schema = History(self.workdir.history), self.window.schema
        entries, head = history.entries(RECENT), history.head()
        last = entries[-1] if entries and entries[-1].number == head else None
        before = history.seen(last) if last else None
        if before and before["time"] != self.window.time:
            before = None
        after, new = self._dated(before) if self.window.time else self._undated(before)
        seen = {"time": self.window.time, **after.to_document()}
        excluded = sorted(map(str, self.pipeline.window.exclude))
        if not (last and last.excluded == excluded and as_json(seen) == as_json(before)):
            subject = [schema.task, *schema.target]
            entry = HistoryEntry(head + 1, record.id, subject, excluded=excluded)
            plotted = {row["task"] for each in entries[-3:] for row in each.tasks}
            for served, rows in new:
                try:
                    self._score(served, rows, plotted, entry)
                except (DataError, StorageError, FileNotFoundError) as error:
                    # Or the same rows would fail every night to come.
                    number = served.version.number
                    log.warning("version %s cannot be scored on the new rows: %s", number, error)
            confirm()
            history.add(entry, seen)
            entries.append(entry)
            record.realised = by_version(pd.DataFrame(entry.totals))
        record.decay = decay_in(entries, self.pipeline.decay)
        return entries

    @property
    def _registry(self) -> Registry:
        return Registry(self.workdir.registry)

    def _champions(self) -> Iterator[_Served]:
        for version in self._registry.champions(LOOK_BACK):
            try:
                yield _Served(version, self._registry.lineage(version))
            except (FileNotFoundError, StorageError):
                return

    def _dated(
        self, before: dict[str, Any] | None
    ) -> tuple[SeenTimes, list[tuple[_Served, Source]]]:
        seen = SeenTimes.from_document(before) if before else SeenTimes()
        if not before and (champion := next(self._champions(), None)):
            # With no word of what was seen, only rows after the champion's are surely new.
            seen = SeenTimes.up_to(champion.last_day or max(p.last for p in self.window.pieces))
        seen, new = seen.after(self.window)
        return seen, list(self._by_champion(new))

    def _by_champion(self, new: NewTimes) -> Iterator[tuple[_Served, Source]]:
        """A row goes to the latest champion whose own rows end before it."""
        if (first_new := new.first_day) is None:
            return
        last = self.window.as_of
        for served in self._champions():
            if served.last_day is None or served.lineage["time"] != self.window.time:
                return
            first = served.last_day + (not new.has_times_of_day)
            if rows := new.within(first, last):
                yield served, rows
            if (last := min(last, first - 1)) < first_new:
                return

    def _undated(
        self, before: dict[str, Any] | None
    ) -> tuple[SeenFiles, list[tuple[_Served, Source]]]:
        champion, seen = next(self._champions(), None), before and SeenFiles.from_document(before)
        fitted = champion.lineage["segments"].values() if champion else ()
        after, rows = (seen or SeenFiles()).after(self.window, fitted)
        return after, [(champion, rows)] if seen and champion and rows else []

    def _score(self, served: _Served, rows: Source, plotted: set[str], entry: HistoryEntry) -> None:
        model, number, time = self.model_of(served.version), served.version.number, self.window.time
        if [model.schema.task, *model.schema.target] != entry.subject:
            raise DataError("its task or target is another column")
        document = self._registry.document(served.version, "means")
        means = document and as_forecasts(document)
        tasks = plotted_tasks(model, means, self.pipeline.report_tasks, plotted) if time else {}
        sums = sums_by_time(rows, model, means, partial(_days, time), list(tasks))
        if sums is None:
            return
        for day, row in sums.totals.to_dict("index").items():
            dates = {"day": _as_text(day), "horizon": day - served.last_day if time else None}
            entry.totals.append({"version": number, **dates, "metric": loss_name(model), **row})
        for (task, day), row in sums.tasks.to_dict("index").items():
            entry.tasks.append({"task": tasks[task], "day": _as_text(day), **row})


def _days(time: str | None, block: Block) -> np.ndarray:
    return days_in(block, time) if time else np.zeros(len(block), np.int64)


def _as_text(day: int) -> str | None:
    return str(date.fromordinal(day)) if day else None
