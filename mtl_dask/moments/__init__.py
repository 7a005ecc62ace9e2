"""Weights, means and centred scatter matrices: all that a linear model needs of its rows."""

from mtl_dask.moments.accumulator import Accumulator
from mtl_dask.moments.cells import Cells
from mtl_dask.moments.labelled import Moments

__all__ = ["Accumulator", "Cells", "Moments"]
