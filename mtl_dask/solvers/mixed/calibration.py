"""The scores that a proximal classifier would give its rows had it not seen them.

Training scores flatter a model, and leverages undo that. The moments give the mean and covariance
of the scores within each task and class, so no row is read again unless groups cross the tasks.
Probabilities need few parameters, so a sample of each class is enough.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.model import Coefficients, Uncertainty
from mtl_dask.model.effects import with_parents
from mtl_dask.moments import Moments
from mtl_dask.moments.cells import packed_positions
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.frequencies import by_class, frequency_odds
from mtl_dask.solvers.mixed.platt import HeldOutScores, platt, standard_points
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.solution import Predictor, Solution
from mtl_dask.solvers.mixed.targets import ClassWeight, class_weighted

#: A sample has about this many scores, and this many entries in its cells' matrices.
SAMPLE_SCORES, SAMPLE_ENTRIES = 2**17, 2**21
FEWEST_CELLS_OF_A_CLASS = 4
#: The points that stand for a cell's scores. Past `MANY_CLASSES`, a quarter as many do.
POINTS, MANY_CLASSES = 32, 50


def calibrator(
    statistics: Statistics,
    class_weight: ClassWeight,
    coefficients: Coefficients,
    posterior: Callable[[], Uncertainty],
    solution: Solution | None,
    design: Design,
) -> Callable[[], np.ndarray]:
    """The work that gives `Model.calibration`. Any rows that it needs are read now."""
    if solution and design.classes and [chain[0] for chain in design.chains] != [design.task]:
        return partial(platt, _row_scores(design.rows, statistics.counts, solution), False)
    if solution:
        coefficients = with_parents(coefficients, solution.predictor.effects, design.task)
    of_tasks = partial(solution.uncertainty, coefficients.slopes.shape[2]) if solution else None
    return partial(calibrate, statistics, class_weight, coefficients, posterior, of_tasks)


def calibrate(
    statistics: Statistics,
    class_weight: ClassWeight,
    coefficients: Coefficients,
    posterior: Callable[[], Uncertainty],
    posterior_of_tasks: Callable[[np.ndarray], Uncertainty] | None = None,
) -> np.ndarray:
    """From the moments of a sample of each class's cells."""
    statistics = statistics.view(by_class)
    counts, (_, outputs, n) = statistics.counts, coefficients.slopes.shape
    room = min(SAMPLE_SCORES // (POINTS * max(outputs, 2)), SAMPLE_ENTRIES // (n + 1) ** 2)
    chosen, weight = _sample_cells(counts, room)
    sample, task = _gather(statistics, counts.select(chosen)), counts.task[chosen]
    with serial_blas():
        if posterior_of_tasks:
            tasks, rows = np.unique(task, return_inverse=True)
            uncertainty = posterior_of_tasks(tasks).of_rows(rows)
        else:
            uncertainty = posterior()
            uncertainty = uncertainty.of_rows(task % len(uncertainty.noise))
        leverage = _leverage(class_weighted(sample, class_weight), uncertainty)
        points = _score_points(sample, coefficients.of_tasks(task))
    odds = np.zeros((len(chosen), outputs))
    if class_weight == "balanced":
        odds = frequency_odds(counts, left_out=chosen)
    scores = HeldOutScores(
        weight,
        sample.label,
        _left_out(points, counts.signs()[sample.label], leverage),
        odds,
        sample.observations,
        float(np.average(leverage, weights=weight)),
    )
    return platt(scores, needs_intercepts=class_weight is not None)


def calibrate_rows(
    rows: Rows, class_weight: ClassWeight, left_out: Callable[[], np.ndarray]
) -> np.ndarray:
    """From rows too wide for moments, each of which has its own left-out score."""
    points, counts = left_out(), rows.counts
    odds = np.zeros_like(points)
    if class_weight == "balanced":
        cells, keys = (each.task * len(counts.classes) + each.label for each in (counts, rows))
        odds = frequency_odds(counts, left_out=np.searchsorted(cells, keys))
    # With more features than rows, a row has much of the say in its own score.
    scores = HeldOutScores(rows.weight, rows.label, points[:, None], odds, counts.observations, 0.5)
    return platt(scores, needs_intercepts=class_weight is not None)


def _left_out(points: np.ndarray, targets: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """Leaving a row out divides its error by 1 − leverage. A task's only row has no such limit."""
    growth = 1 / np.maximum(1 - leverage, 1e-3)
    return targets[:, None] + growth[:, None, None] * (points - targets[:, None])


def _sample_cells(counts: Moments, room: int) -> tuple[np.ndarray, np.ndarray]:
    """Cells of each class, drawn in proportion to their weight, and the weight each stands for."""
    quota = max(room // len(counts.classes), FEWEST_CELLS_OF_A_CLASS)
    weight = counts.cells.weight.copy()
    for cells in pd.Series(counts.label).groupby(counts.label).indices.values():
        if len(cells) > quota:
            ends = weight[cells].cumsum()
            drawn = np.searchsorted(ends, (np.arange(quota) + 0.5) * ends[-1] / quota)
            weight[cells] = np.bincount(drawn, minlength=len(cells)) * ends[-1] / quota
    return np.flatnonzero(weight), weight[weight > 0]


def _gather(statistics: Statistics, wanted: Moments) -> Moments:
    """The moments of those cells alone, in this process, with the features in their own order."""
    wanted = wanted.without_unused_labels().with_classes(wanted.classes)
    sample = Moments.merge(statistics.partitions.map(partial(_cells_among, wanted)))
    sample, place = sample.with_classes(wanted.classes), np.argsort(sample.order)
    return replace(sample, cells=sample.cells.select(place), origin=sample.origin[place])


def _cells_among(wanted: Moments, moments: Moments) -> Moments:
    task, classes = pd.Index(wanted.tasks).get_indexer(moments.tasks), len(wanted.classes)
    keys = task[moments.task] * classes + moments.label
    found = moments.select(np.isin(keys, wanted.task * classes + wanted.label))
    return found.without_unused_labels()


def _leverage(weighted: Moments, uncertainty: Uncertainty) -> np.ndarray:
    """The mean over each cell's rows, given each cell's task's posterior."""
    cells, n = weighted.cells, weighted.n_features
    gap = cells.mean + (weighted.origin - uncertainty.centres)
    gap = np.column_stack([gap, np.ones(len(gap))])
    gram = cells.weight[:, None, None] * gap[:, :, None] * gap[:, None, :]
    gram[:, :n, :n] += cells.matrices()
    covariances = uncertainty.covariances.take(packed_positions(n + 1), axis=1)
    return np.einsum("cij,cij->c", covariances, gram) / weighted.cell_observations


def _score_points(sample: Moments, coefficients: Coefficients) -> np.ndarray:
    """(cells, points, outputs): Gaussian scores with each cell's mean and covariance."""
    cells, (slopes, intercepts) = sample.cells, coefficients
    mean = np.einsum("ckj,cj->ck", slopes, cells.mean + sample.origin) + intercepts
    covariance = cells.matrices() / cells.weight[:, None, None]
    # The root is taken among the features or among the scores, whichever are fewer.
    if slopes.shape[2] < slopes.shape[1]:
        roots = _roots(covariance) @ slopes.mT
    else:
        roots = _roots(slopes @ covariance @ slopes.mT)
    count = POINTS // 4 if slopes.shape[1] > MANY_CLASSES else POINTS
    return mean[:, None] + standard_points(count, roots.shape[1]) @ roots


def _roots(matrices: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.mT


def _row_scores(source: Source, counts: Moments, solution: Solution) -> HeldOutScores:
    """From one more pass. Each row has the leverage of a typical row of its levels."""
    classes = len(counts.classes)
    sizes = np.bincount(counts.label, counts.rows, classes)
    chances = np.minimum(max(SAMPLE_SCORES // classes**2, 20) / np.maximum(sizes, 1), 1)
    draw = partial(_draw_rows, solution.predictor, counts.classes, chances)
    pieces = zip(*scan(source, draw, chained, "Calibrating"), strict=True)
    weight, label, scores, variance = map(np.concatenate, pieces)
    shared = solution.edf[[not term.group for term in solution.terms], 0]
    leverage = variance / solution.dispersion[0]
    leverage += (np.nansum(shared) + 1) / counts.cells.weight.sum()
    leverage *= 1 if counts.frequency_weights else weight
    return HeldOutScores(
        weight / chances[label],
        label,
        _left_out(scores[:, None], counts.signs()[label], leverage),
        np.zeros_like(scores),
        weight.sum() if counts.frequency_weights else len(label),
        float(leverage.mean()),
    )


def _draw_rows(
    predictor: Predictor, classes: np.ndarray, chances: np.ndarray, blocks: Iterator[Block]
) -> list[tuple[np.ndarray, ...]]:
    found: list[tuple[np.ndarray, ...]] = []
    codes = LabelCodes("class", classes)
    for block in filter(len, map(Block.counted, blocks)):
        label = codes.find(block.y, block)
        drawn = np.random.default_rng(label[:64]).random(len(block)) < chances[label]
        if drawn.any():
            some = block.take(drawn)
            scores, variance, _ = predictor(some)
            found.append((some.weights, label[drawn], scores, variance[:, 0]))
    return found
