"""Have rows or tasks gone missing? A model of what is left can look as good as ever."""

from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.model import Model
from mtl_dask.pipeline.config.spec import Gate
from mtl_dask.pipeline.gate.comparison import Check, Status, status_of
from mtl_dask.pipeline.gate.contest import Champion
from mtl_dask.pipeline.gate.reference import Evidence
from mtl_dask.pipeline.training.window import WindowRows

ROWS, TASKS = "missing rows", "missing tasks"


def check_rows(
    gate: Gate, window: WindowRows, rows_by_day: Mapping[int, int], champion: Champion
) -> Check:
    """Tonight's rows against the champion's on the days that are still in the window."""
    before = _rows_by_day(champion, window)
    before = {day: rows for day, rows in before.items() if window.days.hold(np.array(day))}
    if not (expected := sum(before.values())):
        return Check(ROWS, Status.NOT_CHECKED, "none of the champion's days is known to be left")
    rows = sum(rows_by_day.values())
    detail = f"the window has {rows:,} rows, where the champion had {expected:,} on its days"
    if failed := rows < (1 - gate.max_missing_rows) * expected:
        day = max(before, key=lambda day: before[day] - rows_by_day.get(day, 0))
        detail += f", and {date.fromordinal(day)} has lost the most" if day else ""
        detail += _files_to_blame(window, champion.lineage)
    return Check(ROWS, status_of(failed), detail)


def check_tasks(
    gate: Gate, window: WindowRows, model: Model, champion: Champion, evidence: Evidence
) -> Check:
    """Tasks may leave the window with their last rows, though not most of them at once."""
    # As text, since ids that were all integers may have been joined by others.
    ours, theirs = (pd.Index(each.tasks).astype(str) for each in (model, champion.model))
    lost, share = theirs.difference(ours), 0.0
    if len(lost) and not evidence.expired.all():
        tasks = pd.Index(evidence.kept.rows.task[~evidence.expired]).astype(str)
        share = tasks.isin(lost).mean()
    detail = f"it lacks {len(lost):,} of the champion's {len(theirs):,} tasks"
    if failed := share > gate.max_missing_tasks or len(ours) < len(theirs) / 2:
        detail += f", such as {lost[0]}" + _files_to_blame(window, champion.lineage)
    return Check(TASKS, status_of(failed), detail)


def _rows_by_day(champion: Champion, window: WindowRows) -> Mapping[int, int]:
    if champion.reference:
        return champion.reference.rows_by_day
    # Its lineage has only a total, which holds for as long as all its days do.
    lineage = champion.lineage
    if lineage["first_day"] is None:
        return {0: lineage["rows"]}
    first, last = (
        date.fromisoformat(lineage[end]).toordinal() for end in ("first_day", "last_day")
    )
    return {last: lineage["rows"]} if window.days.hold(np.arange(first, last + 1)).all() else {}


def _files_to_blame(window: WindowRows, lineage: Mapping[str, Any]) -> str:
    now = window.intake.manifest.files
    gone = [file["address"] for file in lineage["files"] if file["address"] not in now]
    shrunk = [
        file["address"]
        for file in lineage["files"]
        if file["address"] in now and now[file["address"]].fingerprint.size < file["size"]
    ]
    if not (files := gone or shrunk):
        return ". Their latest rows have left the window: deliver the newer ones"
    verb = "gone" if gone else "shrunk"
    return f". {len(files):,} file(s) have {verb}, such as {files[-1]}: restore them"
