"""The peak memory of a run on one machine, projected from the sizes of its data.

The factors count the copies that are alive together. The benchmark `dry_run` checks them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mtl_dask.core.block import BLOCK_BYTES
from mtl_dask.estimators.mixed_fit import SAMPLE_ROWS, SAMPLE_VALUES
from mtl_dask.moments import Cells
from mtl_dask.solvers.mixed.coded_rows import HELD_BYTES

#: Python with the libraries and kernels loaded, and what drawing a report adds.
PROCESS_BYTES, REPORT_BYTES = 350 * 2**20, 60 * 2**20


@dataclass(frozen=True)
class Footprint:
    rows: int
    features: int
    shared_only: int
    #: The innermost levels of each chain of nested groups, the task's first. Chains are crossed.
    levels: Sequence[int]
    #: Of moments, for each level: one for each class, and as many again for held-out rows.
    cells: int
    threads: int
    #: Such a model gives crossed groups slopes only where a sample of the rows calls for them.
    chooses_terms: bool
    has_report: bool

    @property
    def nbytes(self) -> int:
        process = PROCESS_BYTES + REPORT_BYTES * self.has_report
        blocks = 4 * min(self.threads * BLOCK_BYTES, 8 * self.rows * (self.features + 2))
        if self.rows < self.features:
            # The dual form.
            return process + blocks + 5 * 8 * self.rows**2
        sample = 6 * 8 * min(min(self.rows, SAMPLE_ROWS) * self.features, SAMPLE_VALUES)
        return process + blocks + sample * self.chooses_terms + self._moments() + self._crossing()

    def _moments(self) -> int:
        # Each thread accumulates moments of its own, and merging them takes two more sets.
        return (self.threads + 2) * sum(
            Cells.projected_bytes(
                min(self.cells * count, self.rows), self.features + 1, self.features - slopes
            )
            for count, slopes in zip(self.levels, self._slopes(), strict=True)
        )

    def _crossing(self) -> int:
        if len(self.levels) == 1:
            return 0
        row_bytes = 4 * len(self.levels) + 8 * max(self._slopes())
        coded_rows = min(self.rows * row_bytes, self.threads * HELD_BYTES)
        # Each level keeps its eliminations, and its part of the conjugate gradients' tables.
        return coded_rows + sum(
            8 * count * (slopes + 1) * (8 * (self.features + 1) + 200)
            for count, slopes in zip(self.levels, self._slopes(), strict=True)
        )

    def _slopes(self) -> list[int]:
        own = self.features - self.shared_only
        return [own, *[0 if self.chooses_terms else own] * (len(self.levels) - 1)]
