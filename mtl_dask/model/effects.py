"""A table of coefficients: a row for each level of a grouping, or one that all rows share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import LabelCodes, factorize
from mtl_dask.core.matrices import Matrix, select_columns
from mtl_dask.features.levels import level_texts
from mtl_dask.model.products import Coefficients, row_scores


@dataclass(frozen=True, eq=False)
class Effects:
    #: The grouping, and its sorted labels. Shared coefficients have neither.
    group: str
    labels: np.ndarray
    #: The features that it has slopes on.
    columns: np.ndarray
    #: The last row is for a new level, or for all rows.
    coefficients: Coefficients
    #: (levels + 1, outputs): the posterior variance that a level adds to a typical row's predictor.
    variance: np.ndarray
    #: The grouping that this one is nested in, and each level's code there.
    parent: str = ""
    parent_codes: np.ndarray | None = None
    #: (levels + 1, 2), under a log link where levels have slopes: the range within which what a
    #: level adds to a row is held.
    bounds: np.ndarray | None = None

    @cached_property
    def _codes(self) -> LabelCodes:
        return LabelCodes(self.group, self.labels)

    @cached_property
    def _by_text(self) -> pd.Index:
        index = pd.Index(level_texts(self.labels), object)
        # pandas fills its table on first use, which threads must not do at once.
        index.get_indexer(index[:1])
        return index

    def codes(self, labels: Column, block: Block) -> np.ndarray:
        """Each row's level, or -1 for a new one. Rows with no labels are all of one level."""
        if labels is None or not len(self.labels):
            return np.zeros(len(block), np.intp)
        are_integers = self.labels.dtype.kind in "iu"
        if are_integers and labels.dtype.kind in "iu":
            return self._codes.find(labels, block)
        # A file may write the same label as a number or as text.
        rows, values = factorize(labels)
        texts = level_texts(values)
        if are_integers:
            texts = np.array([text.removesuffix(".0") for text in texts], object)
        return np.append(self._by_text.get_indexer(texts), -1)[rows]

    def scores(self, X: Matrix, codes: np.ndarray) -> np.ndarray:
        columns = self.columns
        if not len(columns):
            return self.coefficients.intercepts.take(codes, axis=0)
        if len(columns) < X.shape[1]:
            adjacent = columns[-1] - columns[0] == len(columns) - 1
            X = select_columns(X, slice(columns[0], columns[-1] + 1) if adjacent else columns)
        return row_scores(X, codes, self.coefficients)


def parents(tables: Mapping[str, Effects], group: str) -> Iterator[tuple[Effects, np.ndarray]]:
    """The groupings that hold one, from the nearest out, with each of its levels' code in them."""
    table = tables[group]
    codes = np.arange(len(table.labels))
    while table.parent_codes is not None:
        codes, table = table.parent_codes[codes], tables[table.parent]
        yield table, codes


def with_parents(own: Coefficients, tables: Mapping[str, Effects], group: str) -> Coefficients:
    """A grouping's coefficients on the first features, plus those of the levels that hold it."""
    if tables[group].parent_codes is None:
        return own
    slopes, intercepts = map(np.copy, own)
    for table, codes in parents(tables, group):
        linear = table.columns < slopes.shape[2]
        slopes[:-1, :, table.columns[linear]] += table.coefficients.slopes[codes][..., linear]
        intercepts[:-1] += table.coefficients.intercepts[codes]
    return Coefficients(slopes, intercepts)
