"""The uncertainty of a few tasks, for a caller that would not wait for that of them all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from mtl_dask.model.deferred import Deferred
from mtl_dask.model.uncertainty import Uncertainty


class DeferredByTask(Deferred[Uncertainty]):
    """Its function also takes the codes of some tasks."""

    def of_tasks(self, codes: np.ndarray) -> Uncertainty:
        """Enough for the intervals of rows with these codes, and of new tasks."""
        if self._compute is None:
            return self.get()
        # The posterior needs at least one task.
        known = np.unique(codes.clip(0)) if len(codes) else np.zeros(1, np.intp)
        found = cast(Callable[[np.ndarray], Uncertainty], self._compute)(known)
        return _OfSomeTasks(**vars(found), codes=known)


@dataclass(frozen=True)
class _OfSomeTasks(Uncertainty):
    #: The task of each row but the last, in order.
    codes: np.ndarray

    def predictor_variance(self, X: Any, codes: np.ndarray) -> np.ndarray:
        rows = np.where(codes < 0, -1, self.codes.searchsorted(codes))
        return super().predictor_variance(X, rows)
