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
from mtl_dask.model.unseen import Unseen

Output = Callable[[Model, Block, np.ndarray], np.ndarray]


def outputs(source: Source, model: Model, output: Output, empty: np.ndarray, **needed: Any) -> Any:
    """`empty` is the output of no rows. `needed` are fields that workers do not get otherwise."""
    # Small files are held in memory too, but the type of the result must not depend on their size.
    if not source.in_memory or (isinstance(source, FileSource) and source.files):
        model = replace(model.for_workers(), **needed)
        return map_rows(source, partial(_lazy_piece, model, output), empty)
    pieces = scan(source, partial(_pieces, model, output), chained, "Scoring")
    Unseen.total(unseen for _, unseen in pieces).warn()
    return np.concatenate([empty, *(values for values, _ in pieces)])


def of_scores(function: Callable[..., Any], model: Model, _: Block, scores: np.ndarray) -> Any:
    return function(model, scores)


def prediction_and_deviation(model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    return np.stack([model.prediction(scores), model.predictive_deviation(block)], axis=-1)


def probability_in_task(model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    return model.probability(scores, model.task_codes(block))


def _piece(model: Model, output: Output, block: Block) -> tuple[np.ndarray, Unseen]:
    scores, new = model.score(block)
    return output(model, block, scores), Unseen.of(model, block, new)


def _pieces(model: Model, output: Output, blocks: Iterator[Block]) -> list[tuple[Any, Unseen]]:
    return [_piece(model, output, block) for block in blocks]


def _lazy_piece(model: Model, output: Output, block: Block) -> np.ndarray:
    values, unseen = _piece(model, output, block)
    unseen.warn()
    return values
