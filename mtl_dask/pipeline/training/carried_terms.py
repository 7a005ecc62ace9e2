"""When a fit takes over the terms, knots and feature steps of an earlier one, and when not."""

from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Any

from mtl_dask.estimators.warm_start import NEW_SHARE, chooses_terms, has_same_features
from mtl_dask.features import Encoder
from mtl_dask.model import Model
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.training.window import WindowRows

#: On fewer rows than this, terms that were chosen with the held-out ones would flatter a score.
FEW_ROWS = 20_000


def rows_since_terms(
    pipeline: Pipeline, window: WindowRows, days: Counter[int], champion: Mapping[str, Any]
) -> int | None:
    """Given the champion's lineage. None where its terms are due to be chosen anew."""
    before, now = champion["settings"], pipeline.recipe
    if any(before.get(section) != now.get(section) for section in ("model", "features")):
        return None
    known = set(champion["segments"].values())
    new = sum(piece.segment.rows for piece in window.pieces if piece.content not in known)
    if last := champion["last_day"]:
        # A window may slide through files that have not changed.
        last_day = date.fromisoformat(last).toordinal()
        new = max(new, sum(rows for day, rows in days.items() if day > last_day))
    since: int = champion.get("rows_since_terms", 0) + new
    return since if since <= NEW_SHARE * days.total() else None


def can_carry(model: Model, encoder: Encoder) -> bool:
    """Whether the model's features are still the ones that tonight's rows call for."""
    return has_same_features(model.encoder, encoder) and not _bends_in_time(model)


def could_flatter(model: Model, is_forecast: bool) -> bool:
    """Whether a trial has to choose terms of its own, for its score to be fair."""
    few = model.details["task_rows"].sum() < FEW_ROWS
    return bool(chooses_terms(model) and few) or (is_forecast and _bends_in_time(model))


def _bends_in_time(model: Model) -> bool:
    """A curve in a date has knots up to the last day that it was fitted on, and none beyond."""
    dates = [origin in model.schema.dates for origin in model.encoder.origins]
    return model.basis is not None and any(dates[m.columns[0]] for m in model.basis.splines)
