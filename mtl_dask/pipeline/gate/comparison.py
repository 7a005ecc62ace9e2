"""Is the challenger clearly worse than the champion, on rows that neither was fitted on?

Both are represented by their trial models. The challenger has learned from the new rows, so it
would win on them even if they were wrong. What shows wrong rows is the harm that they do on the
champion's own data, so the two sets of rows are compared apart.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
from scipy.special import ndtri

from mtl_dask.metrics.scores import Scores
from mtl_dask.pipeline.config.spec import Gate
from mtl_dask.pipeline.training.window import Piece, WindowRows

#: The chance of taking a challenger that is just as good for a worse one, before any tolerance.
FALSE_ALARM = 0.025
#: Twice the loss needs no test. A few huge errors make their own standard error huge as well.
BEYOND_DOUBT = 1.0
_LISTED_TASKS = 20


@dataclass(frozen=True)
class Comparison:
    #: "new" or "known" to the champion.
    rows: str
    count: int
    loss: str
    champion: float
    challenger: float
    standard_error: float
    tasks_compared: int
    tasks_worse: int
    worst_tasks: list[Any]
    #: Why the challenger fails, if it does.
    objection: str


def compare(
    gate: Gate, rows: str, challenger: Scores, champion: Scores, balanced: bool
) -> Comparison:
    difference = challenger.minus(champion, "error" if balanced else None, balanced)
    base = float(_loss(champion.overall, difference.loss, balanced))
    tasks = difference.per_task[difference.per_task.rows >= gate.min_rows]
    # A task that the champion gets nearly all right is not lost by a single mistake.
    task_base = np.maximum(_loss(champion.per_task, difference.loss, balanced)[tasks.index], base)
    margin = -ndtri(FALSE_ALARM / max(len(tasks), 1)) * tasks.standard_error
    worse = tasks["mean"][tasks["mean"] > np.maximum(gate.task_tolerance * task_base, margin)]

    doubt = -ndtri(FALSE_ALARM) * difference.standard_error
    if difference.loss == "squared_error":
        doubt = min(doubt, BEYOND_DOUBT * base)
    objection, where = "", f"on {champion.rows:,} held-out {rows} rows"
    # Losses that differ only by rounding, as those of exact fits do, are equal.
    exact = champion.overall.get("r2", 0) > 1 - 1e-9 < challenger.overall.get("r2", 0)
    if champion.rows >= gate.min_rows and not exact:
        if not difference.mean <= max(gate.tolerance * base, doubt):
            losses = f"{base + difference.mean:.4g} against the champion's {base:.4g}"
            objection = f"its {difference.loss.replace('_', ' ')} {where} is {losses}"
        elif len(worse) > gate.max_worse_tasks * len(tasks):
            objection = f"{where} it is clearly worse for {len(worse):,} of {len(tasks):,} tasks"
    return Comparison(
        rows,
        champion.rows,
        difference.loss,
        base,
        base + difference.mean,
        difference.standard_error,
        len(tasks),
        len(worse),
        worse.nlargest(_LISTED_TASKS).index.tolist(),
        objection,
    )


def _loss(metrics: Any, loss: str, balanced: bool) -> Any:
    if loss == "squared_error":
        return metrics["rmse"] ** 2
    if loss == "log_loss":
        return metrics["log_loss"]
    return 1 - metrics["balanced_accuracy" if balanced else "accuracy"]


def new_and_known(
    window: WindowRows, lineage: Mapping[str, Any], known_rows: int
) -> tuple[list[Piece], list[Piece]]:
    """The pieces that the champion has not seen, and the latest of those that it has."""
    seen = {file["address"]: (file["size"], file["version"]) for file in lineage["files"]}
    files, new, known = window.intake.manifest.files, list[Piece](), list[Piece]()
    last = date.fromisoformat(lineage["last_day"]).toordinal() if lineage["last_day"] else 0
    grown = {piece.segment.file for piece in window.pieces if piece.last > last > 0}
    same = {name for name in seen.keys() & files if seen[name] == files[name].fingerprint}
    # A file that has gained days is taken to have kept its earlier ones.
    same, contents = same | (grown & seen.keys()), set(lineage["segments"].values())
    for piece in window.pieces:
        if piece.segment.file in same or piece.content in contents:
            known += piece.within(0, last)
            new += piece.within(last + 1, piece.last)
        else:
            new.append(piece)
    return new, list(_latest(known, known_rows))


def _latest(pieces: list[Piece], rows: int) -> Iterator[Piece]:
    for piece in sorted(pieces, key=lambda piece: (piece.last, piece.segment.file), reverse=True):
        if rows <= 0:
            return
        rows -= piece.segment.rows
        yield piece
