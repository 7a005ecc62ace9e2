"""Which days, files and column made a challenger worse, and what to do about them."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import chained
from mtl_dask.model import Model
from mtl_dask.pipeline.gate.reference import Evidence
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.pipeline.training.window import WindowRows, days_in
from mtl_dask.selection.folds import row_fraction
from mtl_dask.selection.row_ids import row_ids

#: A day or file stands out where the champion's loss is so many times the usual.
UNUSUAL = 1.3
_MOST_DAYS, _MOST_COLUMNS, _SAMPLE_ROWS = 14, 500, 2000


def blame_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    old, new = (pd.json_normalize(dict(each)).iloc[0].to_dict() for each in (before, after))
    keys = sorted(key for key in old | new if old.get(key) != new.get(key))
    keys = [key for key in keys if not key.startswith(("gate.", "data.source", "window.exclude"))]
    return f"The settings have changed since the champion: {', '.join(keys)}. " if keys else ""


def blame_rows(window: WindowRows, evidence: Evidence, champion: Model, loss: str) -> str:
    """The champion scores every row that is new to it: the cause need not be in any sample."""
    if not evidence.new_pieces or not len(evidence.kept):
        return ""
    usual = float(evidence.kept.losses(champion, loss).mean())
    add_up = partial(_add_up, window.schema, window.time, champion.for_workers(), loss)
    parts = scan(window.source(evidence.new_pieces), add_up, chained, "Finding the cause")
    if not parts:
        return ""
    found = pd.concat(parts, ignore_index=True)
    sums = found.groupby(["day", "file"])[["rows", "loss"]].sum()
    excess = (sums["loss"] - usual * sums["rows"])[sums["loss"] > UNUSUAL * usual * sums["rows"]]
    if excess.empty:
        return "No one day or file stands out. "
    (day, file), culprits = excess.idxmax(), excess[excess > excess.max() / 20].index
    rows, total = sums.loc[(day, file)]
    there = found[(found["day"] == day) & (found["file"] == file)]
    pieces = [
        p for piece in window.pieces if piece.segment.file == file for p in piece.within(day, day)
    ]
    wanted = partial(_is_wanted, _SAMPLE_ROWS / rows, there["worst"].to_numpy())
    column = _column(
        Sample.read(window.source(pieces).filter(wanted)), evidence.kept, champion, loss, usual
    )

    place = (f"column {column!r} of " if column else "") + file
    place += f", on {date.fromordinal(day)}" if day else ""
    text = f"Look at {place}, where the champion's loss is {total / rows:.4g} and not {usual:.4g}"
    text += f", and at {others:,} more like it" if (others := len(culprits) - 1) else ""
    days = sorted(set(culprits.get_level_values("day")))
    if not day or len(days) > _MOST_DAYS or set(days) >= {piece.last for piece in window.pieces}:
        return f"{text}: correct or remove the rows. "
    listed = ", ".join(str(date.fromordinal(day)) for day in sorted({*days, *window.days.excluded}))
    return f"{text}: correct the rows, or add to window `exclude: [{listed}]`. "


def _add_up(
    schema: Schema, time: str | None, model: Model, loss: str, blocks: Iterator[Block]
) -> list[pd.DataFrame]:
    """For each day of each block: its rows, their loss, and the id of the worst."""
    parts = []
    for block in blocks:
        losses = pd.Series(Sample(schema, block).losses(model, loss).mean(axis=1))
        by_day = losses.groupby(days_in(block, time) if time else np.zeros(len(block), int))
        sums = by_day.agg(rows="size", loss="sum").rename_axis("day").reset_index()
        parts.append(sums.assign(file=block.origin, worst=row_ids(block)[by_day.idxmax()]))
    return parts


def _is_wanted(share: float, ids: np.ndarray, block: Block) -> np.ndarray:
    return (row_fraction(block) < share) | np.isin(row_ids(block), ids)


def _column(rows: Sample, known: Sample, model: Model, loss: str, usual: float) -> str | None:
    """The column that removes most of the excess loss when it is given its known distribution."""
    schema = rows.schema
    if not schema.tabular:
        return None
    names = [*schema.target] if len(schema.target) == 1 else []
    best, least = None, (rows.losses(model, loss).mean() + usual) / 2
    for name in [*names, *schema.numeric[:_MOST_COLUMNS]]:
        values, before = rows.column(name), known.column(name)
        if before is None:
            continue
        if pd.isna(values).mean() > 0.5 > 2 * pd.isna(before).mean():
            return name
        is_label = name in schema.target and model.classes is not None
        for repaired in _swapped(values, model.classes) if is_label else _rescaled(values, before):
            if (left := rows.with_column(name, repaired).losses(model, loss).mean()) < least:
                best, least = name, left
    return best


def _rescaled(values: Any, known: Any) -> Sequence[np.ndarray]:
    """The known values at the same ranks, as for a change of units, and at the opposite ones."""
    ranks = pd.Series(values, dtype=float).rank().to_numpy() / (len(values) + 1)
    if not len(known := pd.to_numeric(pd.Series(known, dtype=object), errors="coerce").dropna()):
        return []
    grid, ordered = np.linspace(0, 1, len(known)), np.sort(known.to_numpy(float))
    return [np.interp(each, grid, ordered) for each in (ranks, 1 - ranks)]


def _swapped(labels: Any, classes: Any) -> Sequence[np.ndarray]:
    return [classes[(np.asarray(labels) == classes[0]).astype(int)]] if len(classes) == 2 else []
