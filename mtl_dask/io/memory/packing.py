"""Arrays whose stored numbers are not their values: masked, or packed by the CF conventions."""

import base64
import struct
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


def unmasked(array: Any) -> Any:
    """A masked array with NaN for each masked value."""
    if not np.ma.isMaskedArray(array):
        return array
    return _with_gaps(array.data, np.ma.getmaskarray(array))


def _with_gaps(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    if not missing.any():
        return values
    return np.where(missing, np.nan, values if values.dtype.kind in "biuf" else values.astype("O"))


@dataclass(frozen=True)
class Packing:
    """The attributes with which xarray and netCDF say what a zarr array's numbers mean."""

    scale: float
    offset: float
    #: The stored numbers that mean a gap.
    markers: tuple[Any, ...]
    unsigned: bool

    @classmethod
    def of(cls, array: Any) -> Self | None:
        """None for an array that holds its values as they are."""
        if array.dtype.kind not in "iuf":
            return None
        attributes = array.attrs
        fill = attributes.get("_FillValue")
        if "_ARRAY_DIMENSIONS" in attributes and fill is None:
            # In format 2, xarray keeps it as the array's own fill value.
            fill = array.fill_value
        elif isinstance(fill, str):
            fill = float(fill) if fill.lower() == "nan" else _from_base64(fill)
        given = (fill, *np.ravel(attributes.get("missing_value", ())))
        packing = cls(
            float(np.ravel(attributes.get("scale_factor", 1))[0]),
            float(np.ravel(attributes.get("add_offset", 0))[0]),
            tuple(marker for marker in given if marker is not None and not np.isnan(marker)),
            str(attributes.get("_Unsigned")).lower() == "true" and array.dtype.kind == "i",
        )
        return None if packing == cls(1, 0, (), False) else packing

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        values = stored.view(f"u{stored.itemsize}") if self.unsigned else stored
        if (self.scale, self.offset) != (1, 0):
            values = values.astype(np.float64) * self.scale + self.offset
        return _with_gaps(values, np.isin(stored, np.array(self.markers).astype(stored.dtype)))


def _from_base64(text: str) -> float:
    """How xarray writes a float into the attributes of format 3."""
    return float(struct.unpack("<d", base64.b64decode(text))[0])


@dataclass(frozen=True)
class Unpacked:
    """Reads slices of a packed array as their values."""

    stored: Any
    packing: Packing

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.packing.unpack(self.stored[rows])
