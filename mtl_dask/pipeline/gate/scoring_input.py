"""Whether a model can score the rows that wait for it, and whether they are like any it knows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.core.schema import Schema
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.errors import DataError, MtlDaskError
from mtl_dask.io.files import open_files
from mtl_dask.io.matching import follow_labels
from mtl_dask.model import Model
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.gate.comparison import Check, Status
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.selection.folds import row_fraction
from mtl_dask.selection.row_ids import with_row_ids

SCORING = "scoring input"
#: Values are far out when this share of them lies beyond the known range by more than its width.
FAR_SHARE = 0.1
#: Or when their size is this many times the known size, or as much smaller.
FAR_FACTOR = 20
#: A few predictions are wild when they lie beyond the known range by so many widths.
WILD_WIDTHS = 10
SAMPLE_ROWS = 5000


def check_scorable(pipeline: Pipeline, model: Model, champion: Model) -> Check:
    added = [name for name in model.schema.features if name not in champion.schema.features]
    if pipeline.scoring is None:
        needs = f", and it needs the new column {added[0]!r}" if added else ""
        return Check(SCORING, Status.NOT_CHECKED, f"the pipeline scores nothing{needs}")
    problem, forgotten = _try_scoring(pipeline, model, champion.tasks)
    if forgotten > pipeline.gate.max_missing_tasks:
        detail = (
            f"{forgotten:.0%} of the rows to score have tasks that only the champion knows: "
            "deliver their rows, or lengthen window.days"
        )
        return Check(SCORING, Status.FAILED, detail)
    if not problem:
        return Check(SCORING, Status.PASSED, "it can score scoring.source")
    if not added and _try_scoring(pipeline, champion, champion.tasks)[0]:
        return Check(SCORING, Status.NOT_CHECKED, f"nor can the champion score it: {problem}")
    detail = f"it cannot score scoring.source: {problem}"
    if added and model.schema.tabular:
        dropped = ", ".join([*pipeline.features.drop, *added])
        detail += f". To do without its new columns, add to features `drop: [{dropped}]`"
    return Check(SCORING, Status.FAILED, detail)


def _try_scoring(pipeline: Pipeline, model: Model, tasks: np.ndarray) -> tuple[str, float]:
    """The error, if any, and the share of rows that are of those tasks but new to the model.

    Every file's columns are checked, but only about 16 parts are scored.
    """
    try:
        source = _rows_to_score(pipeline, model)
        some = replace(source, parts=source.parts[:: len(source.parts) // 16 + 1])
        count = partial(_count_forgotten, model.for_workers(), pd.Index(tasks).astype(str))
        rows, forgotten = (
            scan(some, count, partial(np.sum, axis=0), "Checking") if some.parts else (0, 0)
        )
    except MtlDaskError as error:
        return str(error), 0
    return "", forgotten / max(rows, 1)


def _count_forgotten(model: Model, tasks: pd.Index, blocks: Iterator[Block]) -> Any:
    counts = np.zeros(2, int)
    for block in blocks:
        new = model.score(block)[1]
        forgotten = pd.Index(block.task[new]).astype(str).isin(tasks).sum() if new.any() else 0
        counts += len(block), forgotten
    return counts


def _rows_to_score(pipeline: Pipeline, model: Model) -> Source:
    assert pipeline.scoring is not None
    options = inputs.read_options(pipeline, pipeline.scoring)
    files = open_files(pipeline.scoring.source, model.schema.for_scoring(), options)
    return follow_labels(files, model)


class _Seen(NamedTuple):
    """Of one block."""

    rows: int
    sample: Block
    #: How many predictions are far out, and the sum of squares by which the wild ones are.
    far: int
    wild: float
    #: The row whose prediction is furthest out, and by how much.
    worst: Block
    distance: float


def draw_known(source: Source, rows: int) -> Sample:
    """Training rows to set the scoring input against, for a model that keeps none."""
    return Sample.draw(source, SAMPLE_ROWS / max(rows, 1))


def require_familiar(pipeline: Pipeline, model: Model, known: Sample) -> None:
    """Refuse inputs or predictions far outside the known rows', where that moves the scores."""
    known = known.conformed(model.schema)
    source, model = _rows_to_score(pipeline, model), model.for_workers()
    low, high, error = _range_and_error(model, known)
    share = SAMPLE_ROWS / max(source.n_rows or 0, 1)
    look = partial(_look, model, low, high, share)
    if not (seen := scan(with_row_ids(source), look, chained, "Checking")):
        return
    rows, sample = sum(s.rows for s in seen), Sample.of(source.schema, (s.sample for s in seen))
    problem = unfamiliar_column(model, sample, known, "scoring.source") if len(sample) else ""
    far, wild = sum(s.far for s in seen), np.sqrt(sum(s.wild for s in seen) / rows)
    if not problem and (far > FAR_SHARE * rows or wild > error):
        worst = max(seen, key=lambda s: s.distance).worst
        value = max(_predictions(model, worst).ravel(), key=abs)
        problem = (
            f"{far:,} of {rows:,} predictions are far outside the known {low:.4g} to {high:.4g}, "
            f"such as {value:.4g} in {worst.place(0)}{_furthest_out(source.schema, worst, known)}"
        )
    if problem:
        raise DataError(
            f"no scores are published: {problem}. Correct scoring.source or, if it is right, "
            "add to scoring `check: false`"
        )


def _range_and_error(model: Model, known: Sample) -> tuple[float, float, float]:
    """The ends of the known targets and predictions, and the typical error."""
    before = _predictions(replace(model, parameters={}), known.rows)
    if model.classes is not None:
        return min(before.min(), -3), max(before.max(), 3), 1.0
    y = np.asarray(known.rows.y, float).reshape(before.shape)
    error = max(_rms(before - y), 0.1 * y.std())
    return min(y.min(), before.min()), max(y.max(), before.max()), error


def _predictions(model: Model, block: Block) -> np.ndarray:
    """A classifier's scores stand for its predictions."""
    scores = model.score(block)[0]
    return model.prediction(scores).reshape(len(block), -1) if model.classes is None else scores


def _look(
    model: Model, low: float, high: float, share: float, blocks: Iterator[Block]
) -> list[_Seen]:
    seen = []
    for block in blocks:
        values = _predictions(model, block)
        beyond = np.maximum(low - values, values - high).max(axis=1)
        wild = np.maximum(beyond - WILD_WIDTHS * (high - low), 0)
        sample, worst = block.take(row_fraction(block) < share), block.take(beyond.argmax()[None])
        far = int((beyond > high - low).sum())
        seen.append(_Seen(len(block), sample, far, float(wild @ wild), worst, beyond.max()))
    return seen


def unfamiliar_column(model: Model, rows: Sample, known: Sample, origin: str) -> str:
    """It matters if known values in its place move the predictions by half the model's error."""
    model, schema, found = replace(model, parameters={}), rows.schema, []
    if not schema.tabular:
        return ""
    for name in (*schema.numeric, *schema.categorical):
        values, before = rows.column(name), known.column(name)
        if how := _how_unfamiliar(values, before, name in schema.numeric):
            usual = rows.with_column(name, before[np.arange(len(rows)) % len(known)])
            moved = _rms(_predictions(model, usual.rows) - _predictions(model, rows.rows))
            found.append((moved, f"column {name!r} of {origin} {how}"))
    moved, problem = max(found, default=(0, ""))
    return problem if found and moved > _range_and_error(model, known)[2] / 2 else ""


def _how_unfamiliar(column: Column, known: Column, is_numeric: bool) -> str:
    values, before = pd.Series(column).dropna(), pd.Series(known).dropna()
    if len(values) < len(column) / 2 and len(before) > 0.95 * len(known):
        return f"is empty in {1 - len(values) / len(column):.0%} of the rows"
    if values.empty or before.empty:
        return ""
    if not is_numeric:
        unseen = values[~values.astype(str).isin(before.astype(str))]
        # One new level may be the next month, and a column of many is expected to bring more.
        renamed = unseen.nunique() > 1 and before.nunique() < len(before) / 50
        if renamed and len(unseen) > len(values) / 2:
            return f"mostly holds levels that the model does not know, such as {unseen.iloc[0]!r}"
        return ""
    low, high = before.min(), before.max()
    far = ~values.between(2 * low - high, 2 * high - low)
    if far.mean() > FAR_SHARE or _dwarfs(values, before) or _dwarfs(before, values):
        span = f"{values.min():.4g} to {values.max():.4g}"
        return f"runs from {span}, where the model knows {low:.4g} to {high:.4g}"
    return ""


def _dwarfs(large: pd.Series, small: pd.Series) -> bool:
    """Zeros are left out, since their share can change a lot while the units stay."""
    large, small = (each[each != 0].abs() for each in (large, small))
    return bool(large.quantile(0.9) > max(FAR_FACTOR * small.quantile(0.9), small.max()))


def _furthest_out(schema: Schema, row: Block, known: Sample) -> str:
    names: Sequence[str] = schema.numeric if schema.tabular else ()
    before = pd.DataFrame(known.rows.X if names else None, columns=names, dtype=float)
    values = pd.Series(np.asarray(row.X)[0] if names else None, names, float)
    widths = ((values - before.median()).abs() / (before.max() - before.min())).dropna()
    if not (widths > 2).any():
        return ""
    return f", where column {widths.idxmax()!r} holds {values[widths.idxmax()]:.6g}"


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
