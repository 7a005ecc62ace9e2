"""A last row that adds up the others, as spreadsheets and reports append."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from mtl_dask.errors import DataError
from mtl_dask.io.formats.delimited import TextFile
from mtl_dask.io.formats.pieces import FilePiece
from mtl_dask.io.formats.text import Use, numbers_or_nulls

_LABEL = re.compile(
    r"(?i)\W*(grand |overall )?(totals?|sum|all|totale|totaal|summe|gesamt\w*)\b.{0,20}"
)


def is_total_label(cell: str | None) -> bool:
    return cell is not None and _LABEL.fullmatch(cell) is not None


def require_no_total(
    text: TextFile, pieces: Sequence[FilePiece], uses: Mapping[str, Use], label: str
) -> None:
    """For a file whose last row has such a label. A firm may be called Total, so sums decide."""
    names = [name for name, use in uses.items() if use in ("feature", "number", "target")]
    if not names:
        return
    sums, nonzero, last = np.zeros((3, len(names)))
    for table in (table for piece in pieces for table in piece.read(names) if table.num_rows):
        for number, name in enumerate(names):
            cells = numbers_or_nulls(table[name], text.options)
            values = pc.fill_null(cells, 0).to_numpy()
            sums[number] += values.sum()
            nonzero[number] += np.count_nonzero(values)
            last[number] = values[-1]
    # A total is often rounded, or is that of values that have since been rounded.
    is_sum = np.isclose(sums - last, last, rtol=5e-3, atol=0) & (last != 0) & (nonzero > 2)
    if is_sum.any():
        raise DataError(
            f"the last row of {text.file}, {label!r}, holds the sum of the others in column "
            f"{names[is_sum.argmax()]!r}: delete it"
        )
