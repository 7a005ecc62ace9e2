"""Something computed from each row's scores: at once for rows in memory, else lazily."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.lazy import map_rows
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.errors import NewTaskWarning
from mtl_dask.model import Model

Output = Callable[[Model, Block, np.ndarray], np.ndarray]


def outputs(source: Source, model: Model, output: Output, empty: np.ndarray, **needed: Any) -> Any:
    """`empty` is the output of no rows. `needed` are fields that workers do not get otherwise."""
    if not source.in_memory:
        model = replace(model.for_workers(), **needed)
        return map_rows(source, partial(_lazy_piece, model, output), empty)
    pieces = scan(source, partial(_pieces, model, output), chained, "Scoring")
    _warn_of_new_tasks(sum(new for _, new in pieces))
    return np.concatenate([empty, *(values for values, _ in pieces)])


def of_scores(function: Callable[..., Any], model: Model, _: Block, scores: np.ndarray) -> Any:
    return function(model, scores)


def prediction_and_deviation(model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    return np.stack([model.prediction(scores), model.predictive_deviation(block)], axis=-1)


def probability_in_task(model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    return model.probability(scores, model.task_codes(block))


def _piece(model: Model, output: Output, block: Block) -> tuple[np.ndarray, int]:
    scores, new = model.score(block)
    return output(model, block, scores), int(new.sum())


def _pieces(model: Model, output: Output, blocks: Iterator[Block]) -> list[tuple[Any, int]]:
    return [_piece(model, output, block) for block in blocks]


def _lazy_piece(model: Model, output: Output, block: Block) -> np.ndarray:
    values, new = _piece(model, output, block)
    _warn_of_new_tasks(new)
    return values


def _warn_of_new_tasks(rows: int) -> None:
    if rows:
        message = f"{rows:,} row(s) of tasks that were not seen in fit got the shared model"
        warnings.warn(message, NewTaskWarning, stacklevel=5)
