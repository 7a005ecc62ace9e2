"""Which rows without dates no run has seen: those of new files, and those appended to a file."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import column_of
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.pipeline.training.window import Piece, WindowRows

log = logging.getLogger(__name__)

#: A row's hash is of its task, its target and at most so many features.
HASHED_FEATURES = 4
#: How many of a segment's hashes are kept, and how many segments that have gone.
SAMPLED, MOST_GONE = 8, 1000


class Digest(NamedTuple):
    """Of a segment's rows."""

    name: str
    #: The number of its last row in the file, plus one.
    end: int
    #: The sum of the rows' hashes, modulo 2⁶⁴, which no split into segments changes.
    checksum: int
    #: The least hashes, by which its rows are recognised in another file.
    sample: Sequence[int]


class _Read(NamedTuple):
    digest: Digest
    #: The checksum of its rows that lie before the file's earlier end.
    prefix: int
    #: The hashes that were looked for, and found.
    recognised: list[int]


@dataclass(frozen=True)
class SeenFiles:
    #: By the segments' content.
    segments: Mapping[str, Digest] = field(default_factory=dict)
    #: The content and the file's name of those that have gone, latest last.
    gone: Mapping[str, str] = field(default_factory=dict)

    def to_document(self) -> dict[str, Any]:
        return {"segments": {k: list(v) for k, v in self.segments.items()}, "gone": self.gone}

    @classmethod
    def from_document(cls, fields: Mapping[str, Any]) -> Self:
        return cls({k: Digest(*v) for k, v in fields["segments"].items()}, fields["gone"])

    def after(self, window: WindowRows, fitted: Collection[str]) -> tuple[Self, Source | None]:
        """What will have been seen after this window, and its rows that have not been.

        `fitted` has the content of the champion's segments.
        """
        pieces = {piece.content: piece for piece in window.pieces if piece.segment.rows}
        lost = {content: old for content, old in self.segments.items() if content not in pieces}
        kept = {
            content: old._replace(name=pieces[content].name)
            for content, old in self.segments.items()
            if content in pieces
        }
        ends = Counter[str]()
        for old in (*lost.values(), *kept.values()):
            ends[old.name] = max(ends[old.name], old.end)
        unknown = [piece for content, piece in pieces.items() if content not in kept]
        read = _read(window, unknown, ends, [key for old in lost.values() for key in old.sample])

        restated = _restated(lost.values(), read.values()) | set(self.gone.values()) - ends.keys()
        counted = {*self.gone, *fitted}
        new = [p for p in unknown if p.name not in restated and p.content not in counted]
        found = {key for piece in new for key in read[piece.content].recognised}
        samples = (old.sample for old in lost.values() if old.name in restated)
        if any(2 * len(found.intersection(sample)) > len(sample) for sample in samples):
            log.info("The new files are not scored: they have rows of files that have changed")
            new = []

        gone = [*self.gone.items(), *((content, old.name) for content, old in lost.items())]
        digests = {content: each.digest for content, each in read.items()}
        is_appended = partial(_is_appended, {p.segment.file: ends[p.name] for p in new})
        rows = window.source(new).filter(is_appended) if new else None
        return type(self)(kept | digests, dict(gone[-MOST_GONE:])), rows


def _restated(lost: Collection[Digest], read: Collection[_Read]) -> set[str]:
    """The files whose rows up to their earlier end are no longer those that they had."""
    changes = Counter[str]()
    for old in lost:
        changes[old.name] -= old.checksum
    for each in read:
        changes[each.digest.name] += each.prefix
    return {name for name, change in changes.items() if change % 2**64}


def _is_appended(ends: Mapping[str, int], block: Block) -> np.ndarray:
    return np.asarray(block.positions) >= ends[block.origin]


def _read(
    window: WindowRows, pieces: Sequence[Piece], ends: Counter[str], wanted: Sequence[int]
) -> dict[str, _Read]:
    """By content. A segment is read as one block."""
    files = {piece.segment.file: (piece.name, ends[piece.name]) for piece in pieces}
    digests = partial(_digests, files, np.array(wanted, np.uint64))
    found = scan(window.source(pieces), digests, chained, "Recognising") if pieces else []
    return {piece.content: each for piece, each in zip(pieces, found, strict=True)}


def _digests(
    files: Mapping[str, tuple[str, int]], wanted: np.ndarray, blocks: Iterator[Block]
) -> list[_Read]:
    found = []
    for block in blocks:
        (name, end), keys, positions = files[block.origin], _hashes(block), block.positions
        assert isinstance(positions, np.ndarray)
        least = np.unique(np.partition(keys, min(SAMPLED, len(keys)) - 1)[:SAMPLED]).tolist()
        digest = Digest(name, int(positions.max()) + 1, int(keys.sum()), least)
        recognised = wanted[np.isin(wanted, keys)].tolist()
        found.append(_Read(digest, int(keys[positions < end].sum()), recognised))
    return found


def _hashes(block: Block) -> np.ndarray:
    features = [column_of(block.X, j) for j in range(min(HASHED_FEATURES, block.X.shape[1]))]
    targets = list(block.y.T) if block.y.ndim > 1 else [block.y]
    columns = [each for each in (block.task, *targets, *features) if each is not None]
    # A column's type may widen from night to night.
    widened = (c.astype(np.float64) if c.dtype.kind in "biuf" else c for c in columns)
    frame = pd.DataFrame(dict(enumerate(widened)), copy=False)
    return np.asarray(pd.util.hash_pandas_object(frame, index=False))
