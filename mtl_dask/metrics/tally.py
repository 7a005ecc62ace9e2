"""The pass that scores models: the moments of each row's losses, rankings, and a sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError
from mtl_dask.features.roles import conformer
from mtl_dask.metrics import ranking
from mtl_dask.metrics.ranking import Ranking
from mtl_dask.model import Model
from mtl_dask.model.families import Family, NegativeBinomial, Poisson
from mtl_dask.moments import Accumulator, Moments

SAMPLE_ROWS = 20_000


def deviance_family(model: Model) -> Family | None:
    """The family whose deviance a regressor is judged by. None without a link."""
    if model.family is None or model.family.link != "log":
        return None
    # The negative binomial's own deviance falls as α grows, so no two fits could be compared by it.
    return Poisson() if isinstance(model.family, NegativeBinomial) else model.family


def require_supported(model: Model, block: Block) -> None:
    """That each y has a deviance."""
    if model.family and (family := deviance_family(model)):
        problem = f"the {model.family.name} family needs a target that is {family.support}; not so"
        block.require(family.supports(block.y.ravel()), problem)


def loss_names(model: Model) -> tuple[str, ...]:
    """The losses that each row has under a model, the most telling first."""
    if model.classes is None:
        errors = ("squared_error", "absolute_error")
        return ("deviance", *errors) if deviance_family(model) else errors
    return ("error",) if model.calibration is None else ("log_loss", "error")


def shared_losses(first: Model, second: Model) -> list[str]:
    """Those by which two models can be compared, the most telling first."""
    shared = [name for name in loss_names(first) if name in loss_names(second)]
    same_family = deviance_family(first) == deviance_family(second)
    return [name for name in shared if same_family or name != "deviance"]


class ScoredRows(NamedTuple):
    """One model on some rows. Each array has a column per task for a 2-D y, else one."""

    losses: list[np.ndarray]
    #: The prediction and y; for classes, a probability (else a score) and whether it came true.
    predicted: np.ndarray
    observed: np.ndarray
    #: For each output, its scores and which rows are of its class.
    ranked: list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Tally:
    tasks: np.ndarray
    rows: int
    #: By task and class. The columns are each model's losses, then y for a regression.
    losses: Moments
    #: The same under squared weights, which standard errors need.
    spread: Moments
    #: For a 2-D y, whose tasks share rows: the spread of each row's mean over the tasks.
    row_spread: Moments | None
    #: For each output of each model: over all rows, and by task.
    overall: list[Ranking]
    by_task: list[Ranking]
    #: A random key, the weight, then `predicted` and `observed` of each model.
    sample: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        tasks, codes = labels.union([part.tasks for part in parts], "task")
        zeros = [np.zeros(1, np.intp)] * len(parts)
        row_spreads = [part.row_spread for part in parts if part.row_spread]
        return cls(
            tasks,
            sum(part.rows for part in parts),
            Moments.merge([part.losses for part in parts]),
            Moments.merge([part.spread for part in parts]),
            Moments.merge(row_spreads) if row_spreads else None,
            [Ranking.merge(r, zeros) for r in zip(*(p.overall for p in parts), strict=True)],
            [Ranking.merge(r, codes) for r in zip(*(p.by_task for p in parts), strict=True)],
            _least_keys(np.vstack([part.sample for part in parts])),
        )


def scan_tally(source: Source, models: Sequence[Model]) -> Tally:
    columns = len(source.schema.target)
    if not columns:
        raise DataError("scoring needs the true y, but the data has no target")
    for model in models:
        if len(model.schema.target) != columns:
            raise DataError(f"y has {columns} column(s), but the model {len(model.schema.target)}")
        if (model.classes is None) != (models[0].classes is None):
            raise DataError("a regressor and a classifier cannot be scored on the same y")
    conformers = [conformer(source, model.schema) for model in models]
    tally = partial(
        _tally,
        [model.for_workers() for model in models],
        conformers,
        source.schema.target,
        ranking.ROOM,
    )
    return scan(source, tally, Tally.merge, "Evaluating")


def output_count(model: Model) -> int:
    """The rankings that a model has."""
    return 0 if model.classes is None else int(model.coefficients.slopes.shape[1])


def row_losses(model: Model, block: Block) -> dict[str, np.ndarray]:
    """By the names of `loss_names`: the loss of each raw row, with a column for each target."""
    if model.classes is None:
        block = replace(block, y=as_numbers(block.y, "the target"))
    return dict(zip(loss_names(model), _score(model, block).losses, strict=True))


def _tally(
    models: Sequence[Model],
    conformers: Sequence[Callable[[Block], Block]],
    targets: Sequence[str],
    room: int,
    blocks: Iterator[Block],
) -> Tally:
    regression, tasks = models[0].classes is None, LabelCodes("task")
    names = [name for model in models for name in loss_names(model)]
    losses, spread, row_spread = (Accumulator(names, ["y"] * regression) for _ in range(3))
    outputs = sum(map(output_count, models))
    overall, by_task = ([Ranking(room // (2 * outputs)) for _ in range(outputs)] for _ in range(2))
    sample, rows, weighted = np.empty((0, 2 + 2 * len(models))), 0, False

    for block in filter(len, map(Block.counted, blocks)):
        rows += len(block)
        if regression:
            block = replace(block, y=as_numbers(block.y, "the target"))
            block.require_finite(block.y, targets)
        scored = [_score(model, own(block)) for model, own in zip(models, conformers, strict=True)]
        values = np.stack([loss for each in scored for loss in each.losses], axis=2)
        weight = block.weights
        if len(targets) > 1:
            row_spread.add(Block(values.mean(axis=1), np.zeros(len(block), int), None, weight**2))
            task, y = np.tile(np.arange(len(targets)), len(block)), block.y.ravel()
            weight = weight.repeat(len(targets))
        else:
            task, y = np.zeros(len(block), int) if block.task is None else block.task, block.y
        code = tasks.encode(task, block)
        flat = Block(values.reshape(len(code), -1), y, code)
        losses.add(flat if block.weight is None else replace(flat, weight=weight))
        if weighted := block.weight is not None:
            spread.add(replace(flat, weight=weight**2))

        ranked = [pair for each in scored for pair in each.ranked]
        for (score, positive), together, apart in zip(ranked, overall, by_task, strict=True):
            score, positive = score.ravel(), positive.ravel()
            together.add(np.broadcast_to(0, len(code)), score, positive, weight)
            apart.add(code, score, positive, weight)
        sample = _with_sample_of(sample, weight, scored)

    moments = [losses.result(), (spread if weighted else losses).result()]
    if rows:
        moments = [replace(each, tasks=tasks.labels[each.tasks]) for each in moments]
    means = row_spread.result() if len(targets) > 1 else None
    return Tally(tasks.labels, rows, moments[0], moments[1], means, overall, by_task, sample)


def _score(model: Model, block: Block) -> ScoredRows:
    scores, _ = model.score(block)
    if model.classes is None:
        return _score_regression(model, block, scores)

    raw, scores = scores, model.decision(scores).reshape(scores.shape)
    multiclass = len(model.classes) > 2
    if model.columns_are_tasks:
        label = (block.y == model.classes[1]).astype(np.intp)
    else:
        label = LabelCodes("class", model.classes).find(block.y, block)[:, None]
    if multiclass:
        observed = correct = scores.argmax(axis=1)[:, None] == label
        ranked = [(scores[:, k], label == k) for k in range(len(model.classes))]
    else:
        observed, correct = label == 1, (scores > 0) == label
        ranked = [(scores, observed)]
    losses, predicted = [1.0 - correct], scores.max(axis=1)[:, None] if multiclass else scores
    if model.calibration is not None:
        probability = model.probability(raw, model.task_codes(block))
        if model.columns_are_tasks:
            predicted, given = probability, np.where(observed, probability, 1 - probability)
        else:
            predicted = probability.max(axis=1)[:, None] if multiclass else probability[:, 1:]
            # A class that the model has never seen has no probability.
            given = np.take_along_axis(probability, label, axis=1) * (label >= 0)
        losses.insert(0, -np.log(np.maximum(given, np.finfo(float).eps)))
    return ScoredRows(losses, predicted, observed, ranked)


def _score_regression(model: Model, block: Block, scores: np.ndarray) -> ScoredRows:
    y, mean = block.y.reshape(len(block), -1), model.prediction(scores).reshape(scores.shape)
    losses = [(mean - y) ** 2, np.abs(mean - y)]
    if family := deviance_family(model):
        require_supported(model, block)
        losses.insert(0, family.deviance(y.astype(np.float64, copy=False), mean))
    return ScoredRows(losses, mean, y, [])


def _with_sample_of(
    sample: np.ndarray, weight: np.ndarray, scored: Sequence[ScoredRows]
) -> np.ndarray:
    columns = [array.ravel() for each in scored for array in (each.predicted, each.observed)]
    key = np.random.default_rng(columns[0][:8].view(np.uint64)).random(len(weight))
    rows = np.flatnonzero(key < (sample[:, 0].max() if len(sample) == SAMPLE_ROWS else 1))
    new = np.column_stack([column[rows] for column in (key, weight, *columns)])
    return _least_keys(np.vstack([sample, new]))


def _least_keys(sample: np.ndarray) -> np.ndarray:
    if len(sample) <= SAMPLE_ROWS:
        return sample
    return sample[np.argpartition(sample[:, 0], SAMPLE_ROWS)[:SAMPLE_ROWS]]
