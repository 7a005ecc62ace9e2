"""Judge a fit by its loss on each sampled row, as if it had not seen that row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.model.families import Family, NegativeBinomial, Poisson
from mtl_dask.solvers.mixed.design import Design, group_column
from mtl_dask.solvers.mixed.solution import Solution

#: Fits are judged on about so many rows at most.
JUDGED_ROWS = 6000
#: One fit beats another if its loss is less by this factor. It does so surely if by so many
#: standard errors, which no single row can bring about.
CLEARLY, STANDARD_ERRORS = 1.2, 1.5


@dataclass(frozen=True)
class Losses:
    """Each judged row's, times its weight."""

    values: np.ndarray
    #: Each one's sorted level in the innermost grouping.
    levels: np.ndarray

    @classmethod
    def of_fit(cls, solution: Solution, design: Design) -> Self:
        """Given the coded rows in memory that it was fitted to, with any further columns."""
        family, block = solution.family, _judged(design)
        eta, variance, codes = solution.predictor.with_codes(design.labels)(block)
        offset = 0.0 if block.offset is None else block.offset[:, None]
        variance = variance * solution.averaged
        working = family.working(block.y, eta + offset, variance)
        weight = block.weights
        if solution.precision is not None:
            weight = weight * solution.precision[codes[solution.noise_group]]
        odds = solution.leverage_odds(block, codes, working.weight * weight[:, None])
        link = family.averaged(eta - odds * working.residual, variance)
        link = np.clip(link, *solution.bounds) if solution.bounds else link
        return cls._of(family, design, block, family.mean(link + offset))

    @classmethod
    def of_task_means(cls, family: Family, design: Design) -> Self:
        """Each task's mean of its other rows, and of one typical row. No features, no offsets."""
        assert design.typical_target is not None
        totals = np.zeros((len(design.labels[design.task]), len(design.typical_target) + 1))
        for block in design.rows.blocks():
            np.add.at(totals, group_column(design.task, design.task, block), _sums(block))
        block = _judged(design)
        typical = np.append(design.typical_target, 1) * block.weights.mean()
        others = totals[group_column(design.task, design.task, block)] - _sums(block)
        others = others.clip(min=0 if family.link != "identity" else None) + typical
        return cls._of(family, design, block, others[:, :-1] / others[:, -1:])

    @classmethod
    def _of(cls, family: Family, design: Design, block: Block, mean: np.ndarray) -> Self:
        # The negative binomial's own deviance hardly minds a mean that is far too large.
        family = Poisson() if isinstance(family, NegativeBinomial) else family
        mean = np.maximum(mean, 1e-100) if family.link == "log" else mean
        levels = group_column(design.task, design.chains[0][0], block)
        return cls(block.weights * family.deviance(block.y, mean).sum(axis=1), levels)

    def weighted(self, precision: np.ndarray | None) -> "Losses":
        """With any wild tasks weighed down."""
        if precision is None:
            return self
        return Losses(self.values * precision[self.levels], self.levels)

    def beat(self, other: "Losses") -> bool:
        return bool(CLEARLY * self.values.sum() < other.values.sum())

    def surely_beat(self, other: "Losses") -> bool:
        gains = other.values - self.values
        return self.beat(other) and bool(gains.sum() > STANDARD_ERRORS * np.linalg.norm(gains))


def _sums(block: Block) -> np.ndarray:
    return np.column_stack([block.y, np.ones(len(block))]) * block.weights[:, None]


def _judged(design: Design) -> Block:
    """Every so-manieth row, whatever the blocks."""
    step, start, pieces = -(-(design.rows.n_rows or 1) // JUDGED_ROWS), 0, []
    for block in design.rows.blocks():
        pieces.append(block.take(np.arange(start, len(block), step)))
        start = (start - len(block)) % step
    return _joined(pieces)


def _joined(blocks: list[Block]) -> Block:
    def of(name: str) -> np.ndarray | None:
        arrays = [getattr(block, name) for block in blocks]
        return None if arrays[0] is None else np.concatenate(arrays)

    X = np.concatenate([dense(block.X) for block in blocks], dtype=np.float64)
    columns = {
        name: np.concatenate([b.columns[name] for b in blocks]) for name in blocks[0].columns
    }
    return Block(X, of("y"), of("task"), of("weight"), of("offset"), columns=columns)
