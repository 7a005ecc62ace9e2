"""Which rows a trial model does not see: a random share, or the latest period."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.selection.folds import row_fraction
from mtl_dask.selection.periods import period_of
from mtl_dask.selection.row_ids import with_row_ids


class Holdout(ABC):
    @abstractmethod
    def is_held(self, block: Block) -> np.ndarray: ...

    def is_rest(self, block: Block) -> np.ndarray:
        return ~self.is_held(block)

    def held(self, source: Source) -> Source:
        return with_row_ids(source).filter(self.is_held)

    def rest(self, source: Source) -> Source:
        return with_row_ids(source).filter(self.is_rest)

    def describe(self) -> str:
        """Which rows it holds, unless they are random."""
        return ""


@dataclass(frozen=True)
class RandomRows(Holdout):
    """It goes by the rows' ids, so a file's rows keep their side from night to night."""

    share: float

    def is_held(self, block: Block) -> np.ndarray:
        return row_fraction(block) < self.share


@dataclass(frozen=True)
class LatestPeriod(Holdout):
    time: str
    #: The first and last time that is held out: NumPy dates, or numbers.
    first: Any
    last: Any

    def is_held(self, block: Block) -> np.ndarray:
        """A row without a time is not held out."""
        held = ~pd.isna(times := block.columns[self.time])
        dated = block if held.all() else block.take(held)
        held[held] = period_of(dated, np.array([self.first]), lambda _: times[held]) > 0
        return held

    def describe(self) -> str:
        first, last = pd.Index(np.array([self.first, self.last])).astype(str)
        return f"{self.time} {first}" + (f" to {last}" if last != first else "")
