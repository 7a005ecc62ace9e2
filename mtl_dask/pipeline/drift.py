"""How far each feature of the new rows is from those that the champion knows."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from mtl_dask.block import Block
from mtl_dask.data.scan import scan
from mtl_dask.data.source import Source

SAMPLE_ROWS = 5000
BINS = 10
#: The customary mark of a major shift.
THRESHOLD = 0.25


def drifted(known: Source, new: Source) -> dict[str, float]:
    """The population stability index of each feature that has shifted, largest first."""
    if not new.schema.tabular or not known.parts or not new.parts:
        return {}
    before, after = _sample(known), _sample(new)
    if not len(before) or not len(after):
        return {}
    # Three times what sampling alone gives.
    noise = 3 * BINS * (1 / len(before) + 1 / len(after))
    numeric = set(new.schema.numeric)
    found = {name: _stability(before[name], after[name], name in numeric) for name in before}
    shifted = [name for name, index in found.items() if index > THRESHOLD + noise]
    return {name: found[name] for name in sorted(shifted, key=found.__getitem__, reverse=True)}


def _stability(before: pd.Series, after: pd.Series, numeric: bool) -> float:
    """Over deciles, or the most frequent levels and the rest. Missing values have their own bin."""
    if numeric:
        values = np.sort(before.dropna())
        edges = np.unique(values[np.arange(1, BINS) * len(values) // BINS] if len(values) else [])
        # A value that many rows share, such as the 0 or 1 of a flag, is a bin by itself.
        bins = [
            np.searchsorted(edges, side, "left") + np.searchsorted(edges, side, "right")
            for side in (before, after)
        ]
    else:
        levels = before.value_counts().index[:BINS]
        bins = [levels.get_indexer(side) + 1 for side in (before, after)]
    first, second = (
        (np.bincount(np.where(side.isna(), 2 * BINS, codes), minlength=2 * BINS + 1)) / len(side)
        + 1e-4
        for side, codes in zip((before, after), bins, strict=True)
    )
    return float((second - first) @ np.log(second / first))


def _sample(source: Source) -> pd.DataFrame:
    row_bytes = 4 * len(source.schema.columns)
    rows = sum(part.rows or part.nbytes // row_bytes for part in source.parts)
    take = partial(_take, source.schema.numeric, source.schema.categorical, SAMPLE_ROWS / rows)
    return scan(source, take, pd.concat, "Sampling")


def _take(
    numeric: Sequence[str], categorical: Sequence[str], share: float, blocks: Iterator[Block]
) -> pd.DataFrame:
    frames = []
    for block in blocks:
        rows = np.flatnonzero(np.random.default_rng(len(block)).random(len(block)) < share)
        levels = {name: np.asarray(block.columns[name][rows], object) for name in categorical}
        frames.append(
            pd.concat([pd.DataFrame(block.X[rows], columns=numeric), pd.DataFrame(levels)], axis=1)
        )
    return pd.concat(frames) if frames else pd.DataFrame()
