"""The sample of its own rows that a version keeps, and what has become of them since."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.pipeline.config.spec import Gate, Pipeline
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.pipeline.registry.versions import Registry, Version
from mtl_dask.pipeline.training.window import Days, Piece, WindowRows, days_in
from mtl_dask.selection.folds import row_fraction
from mtl_dask.selection.row_ids import ROW_ID, row_ids

#: A sample stays within this size, unless that leaves fewer rows than FEWEST_ROWS.
MOST_BYTES, FEWEST_ROWS = 2**23, 1000
#: Keys of `Block.columns`: a digest of the content of each row's file, and the row's day.
_FILE, _DAY = "row:file", "row:day"


@dataclass(frozen=True, eq=False)
class Reference:
    """Held-out rows of a version's window, and enough about the window to tell what is new."""

    sample: Sample
    days: Days
    rows_by_day: Mapping[int, int]
    #: The digests of the window's files, and of the way in which they were read.
    files: Sequence[int]
    reading: str
    #: In its first column, the rows' losses but for what surprising nights have added to them.
    #: NaN for a row that came on such a night.
    history: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    loss: str = ""
    #: For each of their nights, the log of the loss on the new rows over that on the known ones.
    surprises: Sequence[float] = ()

    def to_document(self) -> dict[str, Any]:
        lists = {"rows_by_day": list(self.rows_by_day.items()), "files": np.array(self.files)}
        return vars(self) | lists | {"sample": self.sample.to_document()}

    @classmethod
    def from_document(cls, fields: dict[str, Any]) -> Self:
        first, last, excluded = fields["days"]
        own = {
            "sample": Sample.from_document(fields["sample"]),
            "days": Days(first, last, tuple(excluded)),
            "rows_by_day": dict(fields["rows_by_day"]),
            "files": fields["files"].tolist(),
        }
        return cls(**fields | own)


@dataclass(frozen=True, eq=False)
class Evidence:
    """A champion's reference rows, set against tonight's window."""

    #: As the champion kept them, and with tonight's columns wherever a row is still there.
    kept: Sample
    current: Sample
    #: Which are still there with the same values, and which are of days no longer in the window.
    unchanged: np.ndarray
    expired: np.ndarray
    #: Held-out rows that the champion has not seen, and the pieces that they can lie in.
    new: Sample
    new_pieces: Sequence[Piece]

    def with_known(self, rows: np.ndarray) -> Self:
        """With those of the new rows counted among the reference rows, after the others."""
        if not rows.any():
            return self
        added = self.new.take(rows)
        added = replace(added, rows=replace(added.rows, weight=added.rows.weights))
        kept, current = (
            Sample.of(each.schema, [each.rows, added.conformed(each.schema).rows])
            for each in (self.kept, self.current)
        )
        return replace(
            self,
            kept=kept,
            current=current,
            unchanged=np.r_[self.unchanged, np.ones(len(added), bool)],
            expired=np.r_[self.expired, np.zeros(len(added), bool)],
            new=self.new.take(~rows),
        )


def days_of(sample: Sample) -> np.ndarray:
    """Of reference rows. Undated rows are all of day 0."""
    return sample.rows.columns[_DAY] if len(sample) else np.empty(0, np.int64)


def read_reference(registry: Registry, version: Version) -> Reference | None:
    document = registry.reference(version)
    return document and Reference.from_document(document)


def renew(
    pipeline: Pipeline, window: WindowRows, rows_by_day: Mapping[int, int], old: Reference | None
) -> tuple[Reference, Evidence | None]:
    """Tonight's reference, for which only the pieces that the old one does not cover are read."""
    share, files = _share(pipeline, window, rows_by_day), sorted(set(window.digests.values()))
    described = partial(Reference, days=window.days, rows_by_day=rows_by_day, files=files)
    if old is None:
        return described(
            _read(pipeline, window, window.pieces, share), reading=window.reading
        ), None
    kept, known = old.sample, set(old.files)
    new_pieces = [
        part
        for piece in window.pieces
        for part in (old.days.outside(piece) if window.digests[piece.name] in known else [piece])
    ]
    same_reading = old.reading == window.reading
    pieces = new_pieces if same_reading else window.pieces
    fresh = _read(pipeline, window, pieces, share, row_ids(kept.rows))
    expired = ~window.days.hold(kept.rows.columns[_DAY])
    untouched = np.isin(kept.rows.columns[_FILE], files) & ~expired & same_reading
    found = _find(kept, fresh)

    moved = np.flatnonzero(found >= 0)
    order = np.argsort(np.concatenate([np.flatnonzero(found < 0), moved]))
    blocks = [kept.take(found < 0).conformed(window.schema).rows, fresh.take(found[moved]).rows]
    current = _of(pipeline, window, blocks).take(order)
    unchanged = untouched | (found >= 0)
    new = fresh.take(~np.isin(np.arange(len(fresh)), found))
    new = new.take(row_fraction(new.rows) < share)
    carried = current.take(unchanged & (row_fraction(current.rows) < share))
    sample = _of(pipeline, window, [carried.rows, new.rows])
    evidence = Evidence(kept, current, unchanged, expired, new, new_pieces)
    return described(sample, reading=window.reading), evidence


def borrowed(tonight: Sample, window: WindowRows, lineage: Mapping[str, Any]) -> Evidence:
    """For a champion that kept too few rows, or none: tonight's rows that it was fitted on."""
    seen = {(file["address"], file["size"], file["version"]) for file in lineage["files"]}
    files, contents = window.intake.manifest.files, set(lineage["segments"].values())
    same = {
        window.digests[piece.name]
        for piece in window.pieces
        if piece.content in contents
        or (piece.segment.file, *files[piece.segment.file].fingerprint) in seen
    }
    last = date.fromisoformat(lineage["last_day"] or str(date.max)).toordinal()
    known = np.zeros(len(tonight), bool)
    if len(tonight):
        columns = tonight.rows.columns
        known = np.isin(columns[_FILE], list(same)) & (columns[_DAY] <= last)
    kept, unchanged = tonight.take(known), np.ones(known.sum(), bool)
    return Evidence(kept, kept, unchanged, ~unchanged, tonight.take(~known), window.pieces)


def _share(pipeline: Pipeline, window: WindowRows, rows_by_day: Mapping[int, int]) -> float:
    """Rows are taken by the fraction that holds them out, so a smaller share is held out too."""
    segments = [piece.segment for piece in window.pieces]
    row_bytes = sum(s.nbytes for s in segments) / sum(s.rows for s in segments)
    wanted = pipeline.holdout * (pipeline.gate.known_rows or Gate().known_rows)
    rows = min(wanted, max(FEWEST_ROWS, MOST_BYTES / row_bytes))
    return min(pipeline.holdout, rows / sum(rows_by_day.values()))


def _read(
    pipeline: Pipeline,
    window: WindowRows,
    pieces: Sequence[Piece],
    share: float,
    also: np.ndarray | None = None,
) -> Sample:
    """A share of the pieces' rows, and `also` those with certain ids."""
    digests = {piece.segment.file: window.digests[piece.name] for piece in pieces}
    source = window.source(pieces).filter(partial(_is_wanted, share, also)).map(Block.counted)
    label = partial(_labelled, digests, window.time, _kept_columns(pipeline, window))
    return Sample.read(source.map(label))


def _of(pipeline: Pipeline, window: WindowRows, blocks: Sequence[Block]) -> Sample:
    names = [*_kept_columns(pipeline, window), _FILE, _DAY]
    # Weights are those that the rows had when they were read, and may have come or gone since.
    own = [
        replace(block, weight=block.weights, columns={name: block.columns[name] for name in names})
        for block in filter(len, blocks)
    ]
    return Sample.of(window.schema, own)


def _kept_columns(pipeline: Pipeline, window: WindowRows) -> list[str]:
    """Of `Block.columns`. A column that the user dropped is never copied into a version."""
    schema = window.schema
    roles = {schema.task, schema.weight, schema.offset, *schema.target, *schema.numeric}
    return [ROW_ID, *(n for n in schema.columns if n not in {*roles, *pipeline.features.drop})]


def _is_wanted(share: float, also: np.ndarray | None, block: Block) -> np.ndarray:
    wanted = row_fraction(block) < share
    return wanted if also is None else wanted | pd.Index(row_ids(block)).isin(also)


def _labelled(
    digests: Mapping[str, int], time: str | None, names: Sequence[str], block: Block
) -> Block:
    columns = {name: block.columns[name] for name in names if name in block.columns}
    columns[_FILE] = np.full(len(block), digests[block.origin])
    columns[_DAY] = days_in(block, time) if time else np.zeros(len(block), np.int64)
    return replace(block, columns=columns)


def positions(rows: Sample, among: Sample) -> np.ndarray:
    """Where each row is among the others, by its id, or -1."""
    return _keys(among).get_indexer(_keys(rows))


def _keys(sample: Sample) -> pd.Index:
    """With the task, since each task's part of a zarr group numbers its rows from 0."""
    ids, task = row_ids(sample.rows), sample.rows.task
    return pd.Index(ids if task is None else ids + pd.util.hash_array(np.asarray(task)))


def _find(rows: Sample, among: Sample) -> np.ndarray:
    """Where each row is among the others, with the same id and values, or -1."""
    found = positions(rows, among)
    if not (there := np.flatnonzero(found >= 0)).size:
        return found
    old, new, schema = rows.take(there), among.take(found[there]), rows.schema
    features = schema.features if schema.tabular else ()
    for name in (*schema.target, *features, _DAY):
        if (values := new.column(name)) is not None:
            before, after = (pd.Series(np.asarray(each)) for each in (old.column(name), values))
            same = (before == after) | (before.isna() & after.isna())
            found[there[~same.to_numpy()]] = -1
    return found
