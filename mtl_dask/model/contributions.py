"""Each term's part in a prediction."""

from collections.abc import Iterator

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.features.periods import TIME
from mtl_dask.model.effects import Effects
from mtl_dask.model.linear import Model
from mtl_dask.model.terms import INTERCEPT, term_label

OFFSET, AVERAGING = "(offset)", "(uncertainty)"


def contribution_names(model: Model) -> list[str]:
    names = [INTERCEPT, *(term_label(term.group, term.name) for term in model.terms)]
    if model.closures:
        names.append(term_label(model.closures.group, model.closures.name))
    names += [OFFSET] * (model.schema.offset is not None) + [AVERAGING] * model.is_averaged
    if model.classes is None or len(model.classes) == 2:
        return names
    return [f"{label}: {name}" for label in model.classes for name in names]


def contributions(model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    """(rows, names) for raw rows, given their scores."""
    parts = np.concatenate(
        [np.dstack(list(_parts(model, *each))) for each in model.expanded(block)]
    )
    if model.is_averaged:
        parts = np.dstack([parts, scores - parts.sum(axis=2)])
    return parts.reshape(len(block), -1)


def _parts(model: Model, block: Block, codes: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
    """Each (rows, outputs)."""
    assert model.centre is not None
    X, tables = dense(block.X) - model.centre, model.tables

    def at_centre(table: Effects) -> np.ndarray:
        slopes, intercepts = table.coefficients
        return (intercepts + slopes @ model.centre[table.columns])[codes[table.group]]  # type: ignore[index]

    yield at_centre(tables[""])
    drifts = {(each.group, each.name): each for each in model.drifts}
    for term in model.terms:
        if drift := drifts.get((term.group, term.name)):
            yield drift.scores(codes[term.group], block.columns[TIME])
            continue
        table = tables[term.group]
        own = np.flatnonzero(np.isin(table.columns, term.columns))
        slopes = table.coefficients.slopes[..., own][codes[term.group]]
        part = np.einsum("ikj,ij->ik", slopes, X[:, table.columns[own]])
        yield part + at_centre(table) if X.shape[1] in term.columns else part
    if model.closures:
        yield model.closure(block, codes)
    if model.schema.offset is not None and block.offset is not None:
        yield np.broadcast_to(block.offset[:, None], (len(block), tables[""].variance.shape[1]))
