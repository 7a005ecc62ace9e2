"""The groups and the family that some of a table's rows suggest."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from mtl_dask.engine.source import Source
from mtl_dask.estimators.mixed import MOST_LEVELS

#: The rows come from the start of about so many parts.
PARTS, ROWS_PER_PART = 8, 50_000
_ID = re.compile(r"(?i:(.*[ _.-])?(id|key|code|sku))|.*[a-z](Id|ID)")


def some_rows(source: Source) -> pd.DataFrame:
    """Of a table that was opened with all its columns as features."""
    schema, frames = source.schema, []
    for part in source.parts[:: len(source.parts) // PARTS + 1]:
        for block in islice(replace(source, parts=[part]).blocks(), 1):
            head = block.take(slice(ROWS_PER_PART))
            others = {name: np.asarray(head.columns[name], object) for name in schema.categorical}
            frames.append(
                pd.DataFrame(np.asarray(head.X), columns=schema.numeric).join(pd.DataFrame(others))
            )
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def proposed_groups(rows: pd.DataFrame, task: str, features: Iterable[str]) -> list[str]:
    """Ids, text with many levels, and text that holds whole tasks. A group has no gaps."""
    groups, tasks = [], rows[task].nunique()
    for name in filter(rows.__contains__, features):
        column, levels = rows[name], rows[name].nunique()
        if column.isna().any() or not 2 < levels <= len(rows) / 2:
            continue
        holds_tasks = tasks <= len(rows) / 2 and len(rows[[task, name]].drop_duplicates()) == tasks
        if holds_tasks and levels == tasks:
            # It is another name for the task.
            continue
        is_text = not pd.api.types.is_numeric_dtype(column)
        is_id = _ID.fullmatch(name) and (is_text or (column % 1 == 0).all())
        if is_id or (is_text and (holds_tasks or levels > MOST_LEVELS)):
            groups.append(name)
    return groups


def proposed_family(target: pd.Series, tasks: pd.Series) -> str | None:
    """None for a Gaussian target, and for text, which says that it holds classes."""
    y = target.dropna()
    if not pd.api.types.is_numeric_dtype(y) or y.empty or y.min() < 0:
        return None
    if set(y.unique()) == {0, 1}:
        return "binomial"
    # Marks and ratings are whole and positive too, but have no long tail.
    if not y.skew() > 0.75:
        return None
    if (y % 1 == 0).all() and y.min() <= 1:
        by_task = y.groupby(tasks)
        return "negative_binomial" if (by_task.var() / by_task.mean()).median() > 2 else "poisson"
    if y.min() == 0:
        return "tweedie"
    return "gamma" if y.skew() > 2 else None
