"""Turn rows encoded one way into the same rows encoded another, without reading them again."""

import numpy as np

from mtl_dask.features.categories import GAP, NEW, Counts, Vocabulary
from mtl_dask.features.dates import DATE_COLUMNS
from mtl_dask.features.encoder import Encoder
from mtl_dask.features.summary import Summary


def carry_matrix(old: Encoder, new: Encoder, rows: Summary) -> np.ndarray | None:
    """The matrix M with `new.encode(X) == old.encode(X) @ M` on the summarised rows, or None.

    The map is linear, so it serves the moments' origin as well as `Cells.transformed`; give it
    an identity block for the target columns. It allows for other imputation means, new gap flags,
    and levels that came or went. There is none where `old` lost something that `new` needs:
    a gap that it did not flag, a level that it counted as rare, a part of a date, or the
    columns before a map.
    """
    if old.schema.features != new.schema.features or old.schema.numeric != new.schema.numeric:
        return None
    if old.groups != new.groups:
        return None
    gaps = rows.columns_with_gaps
    if not _same_map(old, new, gaps) or not set(gaps) <= set(old.flagged):
        return None
    matrix = np.zeros((len(old.names), len(new.names)))
    old_places, new_places = _places(old), _places(new)
    for place, column in new_places.items():
        if place in old_places:
            matrix[old_places[place], column] = 1
        elif place[0] != "flag":
            return None
    for name in gaps:
        # A filled gap holds the old mean, so its flag can make up the difference.
        for place, slot in _filled_places(new, name):
            change = new.means[slot] - old.means[slot]  # type: ignore[index]
            matrix[old_places["flag", name], new_places[place]] = change
    top, left = len(old_places), len(new_places)
    counts = {each.name: each for each in rows.counts}
    for before, after in zip(old.vocabularies, new.vocabularies, strict=True):
        if (levels := _level_matrix(before, after, counts[after.name])) is None:
            return None
        matrix[top : top + len(levels), left : left + levels.shape[1]] = levels
        top, left = top + len(levels), left + levels.shape[1]
    return matrix


def _same_map(old: Encoder, new: Encoder, gaps: tuple[str, ...]) -> bool:
    if old.map is None or new.map is None:
        return old.map is new.map
    same = all(map(np.array_equal, vars(old.map).values(), vars(new.map).values()))
    return same and not set(gaps) & set(old.schema.numeric)


def _places(encoder: Encoder) -> dict[tuple, int]:
    """What each column before the categories stands for, and its position."""
    numeric = encoder.schema.numeric
    count = len(numeric if encoder.map is None else encoder.map.columns(numeric))
    places: list[tuple] = [("number", number) for number in range(count)]
    for name, parts in zip(encoder.schema.dates, encoder.date_parts, strict=True):
        places += [("date", name, part) for part in parts]
    places += [("flag", name) for name in encoder.flagged]
    return {place: position for position, place in enumerate(places)}


def _filled_places(encoder: Encoder, name: str) -> list[tuple[tuple, int]]:
    """The places that a gap in one raw column fills, each with its position in the means."""
    numeric, dates = encoder.schema.numeric, encoder.schema.dates
    if name in numeric:
        return [(("number", numeric.index(name)), numeric.index(name))]
    first = len(numeric) + dates.index(name) * len(DATE_COLUMNS)
    return [(("date", name, part), first + part) for part in encoder.date_parts[dates.index(name)]]


def _level_matrix(old: Vocabulary, new: Vocabulary, counts: Counts) -> np.ndarray | None:
    pairs = np.column_stack([old.columns_of(counts.levels), new.columns_of(counts.levels)])
    before, after = np.unique(pairs if counts.gaps else pairs[:-1], axis=0).T
    if len(set(before)) < len(before) or (before < 0).any():
        return None
    matrix = np.zeros((len(old.shares), len(new.shares)))
    matrix[before[after > NEW], after[after > NEW]] = 1
    matrix[before[after == GAP]] = new.shares
    return matrix
