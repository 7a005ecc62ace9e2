"""Task and class labels, and the integer codes that stand for them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtl_dask.block import Block, Column
from mtl_dask.errors import DataError

_KINDS = {"i": "integers", "u": "integers", "b": "booleans", "M": "dates", "O": "text"}


def kind_of(labels: np.ndarray) -> str:
    return _KINDS[labels.dtype.kind]


def canonical(labels: np.ndarray, role: str) -> np.ndarray:
    """Labels in the one dtype of their kind, so that 3, 3.0 and np.int8(3) are the same."""
    if labels.dtype.kind in "USTO":
        labels = labels.astype(str if labels.dtype.kind == "S" else object).astype(object)
        inferred = pd.api.types.infer_dtype(labels)
        if inferred in ("string", "empty"):
            return labels
        values = pd.to_datetime(labels) if inferred.startswith("date") else labels.tolist()
        labels = pd.Index(values).to_numpy()
    match labels.dtype.kind:
        case "b":
            return labels
        case "M":
            return labels.astype("datetime64[us]")
        case "i" | "u":
            return labels if labels.max(initial=0) >= 2**63 else labels.astype(np.int64)
        case "f":
            _require_whole(labels, role)
            return labels.astype(np.int64)
    types = ", ".join(sorted({type(label).__name__ for label in labels}))
    raise DataError(f"Unknown label type: {role} labels must be all text or all integers ({types})")


def _exact_limit(floats: np.ndarray) -> float:
    return float(2.0 ** (np.finfo(floats.dtype).nmant + 1))


def _are_exact_integers(floats: np.ndarray) -> bool:
    return bool(
        np.abs(floats).max(initial=0) < _exact_limit(floats) and (floats == np.rint(floats)).all()
    )


def _require_whole(labels: np.ndarray, role: str) -> None:
    fractional = labels[~np.isfinite(labels) | (labels != np.rint(labels))]
    if len(fractional):
        hint = "Did a scaler change them?" if role == "task" else "Is this a regression?"
        raise DataError(
            f"Unknown label type: {role} labels are continuous, such as {fractional[0]}. {hint}"
        )
    if not _are_exact_integers(labels):
        raise DataError(
            f"{role} labels of {_exact_limit(labels):.0f} or more are not exact as {labels.dtype}: "
            "pass them as integers or text"
        )


def _require_same_kind(labels: np.ndarray, known: np.ndarray, role: str) -> None:
    if len(labels) and len(known) and kind_of(labels) != kind_of(known):
        raise DataError(
            f"{role} labels such as {labels[:1].tolist()[0]!r} are {kind_of(labels)}, "
            f"but earlier ones such as {known[:1].tolist()[0]!r} were {kind_of(known)}"
        )


def concatenate(groups: Sequence[np.ndarray], role: str) -> np.ndarray:
    filled = [group for group in groups if len(group)] or list(groups[:1])
    for group in filled[1:]:
        _require_same_kind(group, filled[0], role)
    if len({group.dtype for group in filled}) > 1:
        # NumPy would round int64 and uint64 to floats.
        return canonical(np.concatenate([group.astype(object) for group in filled]), role)
    return np.concatenate(filled)


def union(groups: Sequence[np.ndarray], role: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted distinct labels, and the codes of each group's labels among them."""
    codes, labels = pd.factorize(concatenate(groups, role), sort=True)
    return labels, np.split(codes, np.cumsum([len(group) for group in groups[:-1]], dtype=int))


def distinct(column: Column, block: Block, role: str) -> tuple[np.ndarray, np.ndarray]:
    """The code of each row among the distinct labels of a column, and those labels."""
    codes, labels = pd.factorize(column)
    block.require(codes >= 0, f"the {role} label is missing (NaN)")
    return codes, canonical(np.asarray(labels), role)


class LabelCodes:
    """A hash table from labels to their positions, which may grow as rows bring new ones."""

    def __init__(self, role: str, labels: np.ndarray | None = None) -> None:
        self.role = role
        self._set(np.empty(0, np.int64) if labels is None else labels)

    def _set(self, labels: np.ndarray) -> None:
        self.labels = labels
        self._index = pd.Index(labels, dtype=labels.dtype)
        # pandas fills its table on first use, which threads must not do at once.
        self._index.get_indexer(self._index[:1])

    def __reduce__(self) -> tuple[type, tuple[str, np.ndarray]]:
        return type(self), (self.role, self.labels)

    def find(self, column: Column, block: Block) -> np.ndarray:
        """The code of each row's label, or -1 for a new one."""
        return self._look_up(column, block, grow=False)

    def encode(self, column: Column, block: Block) -> np.ndarray:
        """The code of each row's label. New labels take the next codes."""
        return self._look_up(column, block, grow=True)

    def _look_up(self, column: Column, block: Block, grow: bool) -> np.ndarray:
        if column.dtype.kind == "f" and _are_exact_integers(column := np.ascontiguousarray(column)):
            column = column.astype(np.int64)
        if column.dtype.kind == "i" == self.labels.dtype.kind and len(self.labels):
            codes = self._index.get_indexer(column.astype(np.int64, copy=False))
            if not grow or codes.min(initial=0) >= 0:
                return codes
        rows, labels = distinct(column, block, self.role)
        _require_same_kind(labels, self.labels, self.role)
        codes = self._index.get_indexer(pd.Index(labels, dtype=labels.dtype))
        new = np.flatnonzero(codes < 0)
        if grow and len(new):
            codes[new] = len(self.labels) + np.arange(len(new))
            self._set(concatenate([self.labels, labels[new]], self.role))
        return codes[rows]
