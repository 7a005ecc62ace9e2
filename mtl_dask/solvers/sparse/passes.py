"""Answer the Newton solver's requests with passes over a source, or over rows held in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.block import BLOCK_BYTES, Block, as_numbers
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.matrices import less_row
from mtl_dask.core.threads import even_slices, slices, thread_count, thread_map
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.solvers.sparse.requests import Each, LossRequest, Scaling, in_turn
from mtl_dask.solvers.sparse.rows import LossSums, SolverRows

#: The most rows × outputs in one piece: a loss makes a dozen arrays of that size.
PIECE_ENTRIES = 2**18
#: The most that the requests of one pass may accumulate, in each thread.
PASS_BYTES = 4 * BLOCK_BYTES
#: Below this many products for a request, threads cost more than they save.
SMALL_WORK = 2**19


@dataclass(frozen=True)
class Reader:
    """Turns blocks into the solver's rows."""

    tasks: LabelCodes | None
    #: None where y holds numbers already.
    classes: LabelCodes | None
    #: (tasks, classes), or (columns, 2) for the negative and positive rows of a 2-D y.
    class_factors: np.ndarray | None
    #: Taken from X and y, where a large offset would cancel digits that the gradient needs.
    shift: np.ndarray
    level: np.ndarray

    def read(self, block: Block) -> Iterator[SolverRows]:
        size = PIECE_ENTRIES // len(self.level)
        return map(self._rows, block.split(size) if len(block) > size else [block])

    def _rows(self, block: Block) -> SolverRows:
        block = block.counted()
        weight = block.weights
        task = None if self.tasks is None else self.tasks.find(block.task, block)
        if self.classes is None:
            y = as_numbers(block.y, "the target").reshape(-1, len(self.level)) - self.level
            y = np.ascontiguousarray(y.T)
            if self.class_factors is not None:
                weight = weight * np.where(y > 0, *self.class_factors.T[::-1, :, None])
        else:
            label = self.classes.find(block.y, block)
            positives = np.arange(len(self.classes.labels))[-len(self.level) :]
            y = np.where(label == positives[:, None], 1.0, -1.0)
            if self.class_factors is not None:
                weight = weight * self.class_factors[0 if task is None else task, label]
        if task is not None:
            block.require(task >= 0, "the data changed during the fit: there is a new task")
        return SolverRows(
            self._shifted(block.X), task, y, np.atleast_2d(weight), block.offset, block.fold
        )

    def _shifted(self, X: Any) -> Any:
        if not self.shift.any():
            return X if sp.issparse(X) else np.ascontiguousarray(X)
        return less_row(X, self.shift)


class Passes:
    """With `hold`, the rows are read once and kept; else each pass reads the source again."""

    def __init__(self, source: Source, reader: Reader, scaling: Scaling, hold: bool) -> None:
        self.costly, self.passes = not hold, 0
        self._source, self._reader = source, reader
        self._scaling = Scaling(scaling.centre - reader.shift, scaling.scale, 0 * scaling.level)
        self._held = scan(source, partial(_read, reader), chained, "Loading") if hold else []
        work = sum(rows.X.size * len(rows.y) for rows in self._held)
        self.each: Each = in_turn if hold and work < SMALL_WORK else thread_map

    def answer(self, requests: Sequence[LossRequest]) -> list[Any]:
        if not self.costly:
            self.passes += 1
            return self.each(partial(self._answer_held, len(requests) == 1), list(requests))
        size = max(request.nbytes for request in requests)
        answers = []
        for batch in slices(len(requests), PASS_BYTES // size):
            self.passes += 1
            work = partial(_scan, self._reader, requests[batch], self._scaling)
            totals = scan(self._source, work, _merge, "Fitting")
            answers += [
                sums.answer(request, self._scaling)
                for sums, request in zip(totals, requests[batch], strict=True)
            ]
        return answers

    def _answer_held(self, alone: bool, request: LossRequest) -> Any:
        """Threads share out the requests, or else one request's rows, or else its outputs."""
        count = min(len(self._held), thread_count()) if alone else 1
        runs = [self._held[run] for run in even_slices(len(self._held), count)]
        inner = self.each if alone and count == 1 else in_turn
        (sums,) = _merge(self.each(partial(_add_up, [request], self._scaling, inner), runs))
        return sums.answer(request, self._scaling)


def _read(reader: Reader, blocks: Iterator[Block]) -> list[SolverRows]:
    return chained(map(reader.read, blocks))


def _scan(
    reader: Reader, requests: Sequence[LossRequest], scaling: Scaling, blocks: Iterator[Block]
) -> list[LossSums]:
    return _add_up(requests, scaling, in_turn, chain.from_iterable(map(reader.read, blocks)))


def _add_up(
    requests: Sequence[LossRequest], scaling: Scaling, each: Each, pieces: Iterable[SolverRows]
) -> list[LossSums]:
    totals = [LossSums.zeros(request) for request in requests]
    for rows in pieces:
        for sums, request in zip(totals, requests, strict=True):
            sums.add(rows, request, scaling, each)
    return totals


def _merge(parts: Sequence[list[LossSums]]) -> list[LossSums]:
    return [LossSums.merge(same) for same in zip(*parts, strict=True)]
