"""What each task's own class frequencies add to the log-odds, where balancing took them out."""

from dataclasses import replace

import numpy as np

from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.cells import pack


def task_odds(moments: Moments) -> np.ndarray:
    """(tasks + 1, outputs): the log-odds that balancing took from each task, beyond the usual."""
    return np.pad(frequency_odds(by_class(moments)), ((0, 1), (0, 0)))


def by_class(moments: Moments) -> Moments:
    """One cell per task and class. A ±1 target column is split into its two classes."""
    moments, n = moments.collapsed(classes=False), moments.n_features
    if not moments.n_targets:
        return moments
    cells, scatter = moments.cells, moments.cells.matrices()
    target = cells.mean[:, n] + moments.origin[n]
    mixed = scatter[:, n, n] > 1e-12 * cells.weight
    gap = scatter[:, n, :n] / np.where(mixed, scatter[:, n, n], np.inf)[:, None]
    # Only the sum of the two classes' scatter is known, so each gets its share.
    within = pack(scatter[:, :n, :n] - gap[:, :, None] * scatter[:, None, n, :n])
    shares = (1 + np.outer(target, [-1, 1])) / 2
    cell, label = np.nonzero(shares > 1e-12)
    share, rows = shares[cell, label], moments.rows[cell]
    mean = cells.mean[cell, :n] + gap[cell] * (2 * label - 1 - target[cell])[:, None]
    return replace(
        moments,
        task=moments.task[cell],
        fold=moments.fold[cell],
        label=label,
        rows=np.maximum(np.rint(rows * share), 1).astype(np.int64),
        cells=Cells(cells.weight[cell] * share, mean, within[cell] * share[:, None]),
        origin=moments.origin[:n],
    )


def frequency_odds(moments: Moments, left_out: np.ndarray | None = None) -> np.ndarray:
    """For each task; or for each `left_out` cell, as if one of its rows had not been seen."""
    weight = np.zeros((len(moments.tasks), len(moments.classes)))
    weight[moments.task, moments.label] = moments.cells.weight
    totals, overall = weight.sum(axis=1), weight.sum(axis=0) / weight.sum()
    sizes = np.bincount(moments.task, moments.cell_observations, len(weight))
    counts, seen = weight * (sizes / totals)[:, None], overall > 0
    # Frequencies are pulled toward the overall ones as far as chance explains their differences.
    expected = np.outer(sizes, overall[seen])
    chi_squared = ((counts[:, seen] - expected) ** 2 / expected).sum() / max(seen.sum() - 1, 1)
    room = max(sizes.sum() - sizes @ sizes / sizes.sum() - (len(sizes) - 1), 1)
    prior = 1 / np.clip((chi_squared - (len(sizes) - 1)) / room, 1e-9, 0.5) - 1
    if left_out is not None:
        cells, counts = moments.select(left_out), counts[moments.task[left_out]]
        counts[np.arange(len(counts)), cells.label] *= 1 - 1 / cells.cell_observations
    ratio = np.divide(counts, overall, out=np.zeros_like(counts), where=seen)
    logs = np.log((ratio + prior) / (counts.sum(axis=1, keepdims=True) + prior))
    return np.diff(logs) if len(overall) == 2 else logs
