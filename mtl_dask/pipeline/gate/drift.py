"""How far each feature of the new rows is from those that the champion knows."""

import numpy as np
import pandas as pd

from mtl_dask.pipeline.gate.sample import Sample

SAMPLE_ROWS = 2000
BINS = 10
#: The customary mark of a major shift.
THRESHOLD = 0.25


def drifted(known: Sample, new: Sample) -> dict[str, float]:
    """The population stability index of each feature that has shifted, largest first."""
    if not (new.schema.tabular and len(known) and len(new)):
        return {}
    before, after = _frame(known.conformed(new.schema)), _frame(new)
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


def _frame(sample: Sample) -> pd.DataFrame:
    schema, rows = (
        sample.schema,
        sample.rows.take(slice(None, None, len(sample) // SAMPLE_ROWS + 1)),
    )
    levels = {name: np.asarray(rows.columns[name], object) for name in schema.categorical}
    return pd.concat([pd.DataFrame(rows.X, columns=schema.numeric), pd.DataFrame(levels)], axis=1)
