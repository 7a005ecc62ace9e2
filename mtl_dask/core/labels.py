"""Task and class labels, and the integer codes that stand for them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.errors import DataError
from mtl_dask.formula.levels import normal_form

Positions = Callable[[np.ndarray], np.ndarray]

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


def normalized(texts: np.ndarray) -> np.ndarray:
    """Text in the one form of all that look alike: composed, with single plain spaces within."""
    # Most labels are in that form, which is far quicker to see for all at once.
    joined = "|".join(texts)
    if normal_form(joined) == joined and " |" not in joined and "| " not in joined:
        return texts
    return np.array([normal_form(text) for text in texts], object)


def exact_limit(floats: np.ndarray) -> float:
    """From here on, neighbouring integers round to the same float of this type."""
    return float(2.0 ** (np.finfo(floats.dtype).nmant + 1))


def _are_exact_integers(floats: np.ndarray) -> bool:
    return bool(
        np.abs(floats).max(initial=0) < exact_limit(floats) and (floats == np.rint(floats)).all()
    )


def _require_whole(labels: np.ndarray, role: str) -> None:
    fractional = labels[~np.isfinite(labels) | (labels != np.rint(labels))]
    if len(fractional):
        hint = "Did a scaler change them?" if role == "task" else "Is this a regression?"
        if role == "class" and 0 < fractional[0] < 1:
            hint += " MultiTaskClassifier.fit takes proportions, with their trials as the weights."
        raise DataError(
            f"Unknown label type: {role} labels are continuous, such as {fractional[0]}. {hint}"
        )
    if not _are_exact_integers(labels):
        raise DataError(
            f"{role} labels of {exact_limit(labels):.0f} or more are not exact as {labels.dtype}: "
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


def require_two_classes(classes: np.ndarray | None) -> None:
    """None stands for a regression."""
    if classes is not None and len(classes) < 2:
        raise DataError(f"y holds only one class, {classes.tolist()[0]!r}")


def positive_classes(classes: np.ndarray) -> slice:
    """Those that have an output, each against the rest. Of two, that is the second alone."""
    return slice(int(len(classes) == 2), None)


def union(groups: Sequence[np.ndarray], role: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted distinct labels, and the codes of each group's labels among them."""
    codes, labels = pd.factorize(concatenate(groups, role), sort=True)
    return labels, np.split(codes, np.cumsum([len(group) for group in groups[:-1]], dtype=int))


def factorize(column: Column) -> tuple[np.ndarray, Any]:
    """As `pd.factorize`. A Categorical has been through that, unless some levels are unused."""
    if isinstance(column, pd.Categorical) and len(column.categories) <= len(column):
        codes, used = column.codes.astype(np.intp), np.zeros(len(column.categories) + 1, bool)
        used[codes] = True
        if used[:-1].all():
            return codes, column.categories
    return pd.factorize(column)


def distinct(
    column: Column, block: Block, role: str, exact: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The code of each row among the distinct labels of a column, and those labels.

    Text is normalised unless `exact`. Classes never are, since predictions must equal the user's y.
    """
    codes, labels = factorize(column)
    block.require(codes >= 0, f"the {role} label is missing (NaN)")
    labels = canonical(np.asarray(labels), role)
    if exact or role == "class" or labels.dtype != object:
        return codes, labels
    if (normal := normalized(labels)) is labels:
        return codes, labels
    merged, labels = pd.factorize(normal)
    return merged[codes], labels


class LabelCodes:
    """A map from labels to their positions, which may grow as rows bring new ones."""

    def __init__(self, role: str, labels: np.ndarray | None = None, exact: bool = False) -> None:
        self.role, self.exact = role, exact
        self._set(np.empty(0, np.int64) if labels is None else labels)

    def _set(self, labels: np.ndarray) -> None:
        self.labels = labels
        self._positions = _direct_positions(labels) or _hashed_positions(labels)

    def __reduce__(self) -> tuple[type, tuple[str, np.ndarray, bool]]:
        return type(self), (self.role, self.labels, self.exact)

    def find(self, column: Column, block: Block) -> np.ndarray:
        """The code of each row's label, or -1 for a new one."""
        return self._look_up(column, block, self._positions)

    def encode(self, column: Column, block: Block) -> np.ndarray:
        """The code of each row's label. New labels take the next codes."""
        return self._look_up(column, block, self._grown)

    def _look_up(self, column: Column, block: Block, positions: Positions) -> np.ndarray:
        if (integers := self._as_integers(column)) is not None:
            return positions(integers)
        rows, labels = distinct(column, block, self.role, self.exact)
        _require_same_kind(labels, self.labels, self.role)
        return positions(labels).take(rows)

    def _grown(self, labels: np.ndarray) -> np.ndarray:
        codes = self._positions(labels)
        if codes.min(initial=0) < 0:
            new = np.flatnonzero(codes < 0)
            rows, found = pd.factorize(labels[new])
            codes[new] = len(self.labels) + rows
            self._set(concatenate([self.labels, found], self.role))
        return codes

    def _as_integers(self, column: Column) -> np.ndarray | None:
        """Labels that can be looked up as they are, with no need to find the distinct ones."""
        if self.labels.dtype.kind != "i":
            return None
        if column.dtype.kind == "f" and _are_exact_integers(column := np.ascontiguousarray(column)):
            return column.astype(np.int64)
        # Booleans match known integers, but keep their type where they are the first labels.
        kinds = "ib" if len(self.labels) else "i"
        return column.astype(np.int64, copy=False) if column.dtype.kind in kinds else None


def _hashed_positions(known: np.ndarray) -> Positions:
    index = pd.Index(known, dtype=known.dtype)
    # pandas fills its table on first use, which threads must not do at once.
    index.get_indexer(index[:1])
    return lambda labels: index.get_indexer(pd.Index(labels, dtype=labels.dtype, copy=False))


def _direct_positions(known: np.ndarray) -> Positions | None:
    """Integers that lie close together index a table, which is several times as fast to read."""
    if known.dtype.kind != "i" or not len(known):
        return None
    below, above = int(known.min()) - 1, int(known.max()) + 1
    if above - below > 8 * len(known) + 2**12 or max(-below, above) > 2**62:
        return None
    table = np.full(above - below + 1, -1)
    table[known - below] = np.arange(len(known))

    def positions(labels: np.ndarray) -> np.ndarray:
        if labels.dtype.kind == "u":
            labels = labels.clip(max=2**63 - 1).astype(np.int64)
        # A label so far off that the difference wraps round still lands past one end.
        return table.take(labels - below, mode="clip")

    return positions
