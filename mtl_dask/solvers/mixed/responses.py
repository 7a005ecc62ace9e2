"""A block's y as a family takes it: checked, and with a column for each output."""

from dataclasses import dataclass, replace

import numpy as np

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes, positive_classes
from mtl_dask.core.schema import Schema
from mtl_dask.model.families import Family


@dataclass(frozen=True)
class Targets:
    family: Family
    schema: Schema
    classes: LabelCodes | None = None
    #: (tasks, classes), or one row for all tasks: a factor on the rows' weights.
    class_factors: np.ndarray | None = None
    tasks: LabelCodes | None = None

    def __call__(self, block: Block) -> Block:
        if self.classes is None:
            return self._with_exposure(self._of_numbers(block))
        block, known = self._with_exposure(block.counted()), self.classes.labels
        if len(known) == 2 and has_proportions(block):
            return replace(block, y=block.y.astype(np.float64)[:, None])
        label = self.classes.find(block.y, block)
        block.require(label >= 0, "the data changed during the fit: there is a new class")
        if self.class_factors is not None:
            task = 0 if self.tasks is None else self.tasks.find(block.task, block)
            block = replace(block, weight=block.weights * self.class_factors[task, label])
        return replace(block, y=np.eye(len(known))[:, positive_classes(known)].take(label, axis=0))

    def _of_numbers(self, block: Block) -> Block:
        y = as_numbers(block.y, "the target").astype(np.float64, copy=False).ravel()
        block.require_finite(y, self.schema.target)
        name, support = self.family.name, self.family.support
        problem = f"the {name} family needs a target that is {support}; not so"
        block.require(self.family.supports(y), problem)
        return replace(block, y=y[:, None])

    def _with_exposure(self, block: Block) -> Block:
        """A count of zero in no exposure says nothing, so its row gets no weight."""
        if block.offset is None or (is_finite := np.isfinite(block.offset)).all():
            return block
        is_idle = block.weights == 0
        if self.family.link == "log":
            is_idle |= (block.offset < 0) & (block.y[:, 0] == 0)
        problem = (
            f"the offset {self.schema.offset!r} is not finite (the log of no exposure is allowed "
            "only with a count of zero)"
        )
        block.require(is_finite | is_idle, problem)
        offset = np.where(is_finite, block.offset, 0)
        return replace(block, weight=block.weights * is_finite, offset=offset)


def has_proportions(block: Block) -> bool:
    """Whether y holds shares of successes, among as many trials as each row's weight."""
    if block.weight is None or block.y.dtype.kind != "f":
        return False
    return bool(((block.y >= 0) & (block.y <= 1)).all() and (block.y % 1).any())
