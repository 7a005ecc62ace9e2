"""Something computed from each row's scores: at once for rows in memory, else lazily."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.lazy import map_rows
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.io.files import FileSource
from mtl_dask.model import Model
from mtl_dask.model.intervals import deviations
from mtl_dask.model.unseen import Unseen, new_levels

Output = Callable[[Model, Block, np.ndarray], np.ndarray]


def outputs(
    source: Source,
    model: Model,
    output: Output,
    empty: np.ndarray,
    warn: bool = True,
    **needed: Any,
) -> Any:
    """`empty` is the output of no rows. `needed` are fields that workers do not get otherwise."""
    # Small files are held in memory too, but the type of the result must not depend on their size.
    if not source.in_memory or (isinstance(source, FileSource) and source.files):
        model = replace(model.for_workers(), **needed)
        return map_rows(source, partial(_lazy_piece, model, output, warn), empty)
    pieces = scan(source, partial(_pieces, model, output), chained, "Scoring")
    if warn:
        Unseen.total(unseen for _, unseen in pieces).warn()
    return np.concatenate([empty, *(values for values, _ in pieces)])


def of_scores(function: Callable[..., Any], model: Model, _: Block, scores: np.ndarray) -> Any:
    return function(model, scores)


def prediction_and_deviation(model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    return np.stack([model.decision(each) for each in (scores, deviations(model, block))], axis=-1)


def probability_in_task(model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    return model.probability(scores, model.task_codes(block))


def new_level_flags(model: Model, block: Block, _: np.ndarray) -> np.ndarray:
    """(rows, groupings), the task first."""
    groups = (new.rows for new in new_levels(model, block).values())
    return np.column_stack([model.task_codes(block) < 0, *groups])


def _piece(model: Model, output: Output, block: Block) -> tuple[np.ndarray, Unseen]:
    scores = model.scored(block)
    return output(model, block, scores.values), Unseen.of(model, block, scores)


def _pieces(model: Model, output: Output, blocks: Iterator[Block]) -> list[tuple[Any, Unseen]]:
    return [_piece(model, output, block) for block in blocks]


def _lazy_piece(model: Model, output: Output, warn: bool, block: Block) -> np.ndarray:
    values, unseen = _piece(model, output, block)
    if warn:
        unseen.warn()
    return values
