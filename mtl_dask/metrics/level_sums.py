"""Weighted sums of some columns for each label, which can be merged."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mtl_dask.core import labels


class LevelSums(NamedTuple):
    labels: np.ndarray
    #: (labels, columns).
    values: np.ndarray

    @classmethod
    def of(
        cls, codes: np.ndarray, found: np.ndarray, values: np.ndarray, weight: np.ndarray
    ) -> Self:
        """Given each row's code among the labels that were found."""
        shape = len(found), len(codes)
        return cls(found, sp.csc_array((weight, codes, np.arange(len(codes) + 1)), shape) @ values)

    @classmethod
    def by(cls, keys: Any, values: np.ndarray) -> Self:
        """Plain sums, in the order of their labels."""
        codes, found = pd.factorize(keys, sort=True)
        return cls.of(codes, found, values, np.ones(len(values)))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        every = [part.labels for part in parts]
        are_times = every[0].dtype.kind == "f"
        joined = np.concatenate(every) if are_times else labels.concatenate(every, "group")
        values = np.concatenate([part.values for part in parts])
        return cls.by(joined, values)
