"""How far each feature of the new rows is from those that the champion knows."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source

SAMPLE_ROWS = 2000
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
    bins = dict.fromkeys(new.schema.numeric, _by_decile)
    counts = {name: bins.get(name, _by_level)(before[name], after[name]) for name in before}
    found = {name: _stability(*pair) for name, pair in counts.items()}
    shifted = [name for name, index in found.items() if index > THRESHOLD + noise]
    return {name: found[name] for name in sorted(shifted, key=found.__getitem__, reverse=True)}


def _stability(before: np.ndarray, after: np.ndarray) -> float:
    first, second = (counts / counts.sum() + 1e-4 for counts in (before, after))
    return float((second - first) @ np.log(second / first))


def _by_decile(*sides: pd.Series) -> list[np.ndarray]:
    """Missing values sort last. They are a bin, as is each edge, which many rows may share."""
    ordered = [np.sort(side.to_numpy(np.float64)) for side in sides]
    present = np.searchsorted(ordered[0], np.nan)
    edges = np.unique([*ordered[0][np.arange(1, BINS) * present // BINS], np.nan])
    bounds = [
        [np.searchsorted(v, edges, "left"), np.searchsorted(v, edges, "right")] for v in ordered
    ]
    return [np.diff(np.ravel(pair, "F"), prepend=0) for pair in bounds]


def _by_level(*sides: pd.Series) -> list[np.ndarray]:
    """The most frequent levels, the others, and missing values."""
    levels = sides[0].value_counts().index[:BINS]
    codes = [np.where(side.isna(), BINS + 1, levels.get_indexer(side) + 1) for side in sides]
    return [np.bincount(each, minlength=BINS + 2) for each in codes]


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
