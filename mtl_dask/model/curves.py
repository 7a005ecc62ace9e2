"""A model's curves, as values at their knots. A logarithm counts as one."""

from typing import NamedTuple

import numpy as np

from mtl_dask.model.effects import Effects
from mtl_dask.model.linear import Model


class Curve(NamedTuple):
    """All that bends one feature's effect: the shared curve, and those of any groupings."""

    name: str
    feature: int
    knots: np.ndarray
    #: (knots, expanded features): the columns of those curves at the knots, and zero elsewhere.
    columns: np.ndarray

    def values(self, table: Effects, codes: np.ndarray) -> np.ndarray:
        """(codes, outputs, knots): what some levels of a table add, beside their slope."""
        return table.coefficients.slopes[codes] @ self.columns[:, table.columns].T


def curves(model: Model, logarithms: bool = True) -> list[Curve]:
    if (basis := model.basis) is None:
        return []
    splines = [
        (expansion.margins[0], columns)
        for expansion, columns in zip(basis.expansions, basis.columns, strict=True)
        if len(expansion.margins) == 1 and (logarithms or expansion.margins[0].is_spline)
    ]
    names = {term.columns[0]: term.name for term in model.terms if term.columns}
    found = []
    for feature in sorted({margin.columns[0] for margin, _ in splines}):
        own = [(margin, columns) for margin, columns in splines if margin.columns[0] == feature]
        knots = np.unique(np.concatenate([margin.knots for margin, _ in own]))
        X, values = np.tile(knots[:, None], feature + 1), np.zeros((len(knots), basis.width))
        for margin, columns in own:
            values[:, columns] = margin.values(X)
        found.append(Curve(names[own[0][1].start], feature, knots, values))
    return found
