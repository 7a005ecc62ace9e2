"""The moments of a window's rows, as a run adds them up and caches them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from mtl_dask.engine.source import Source
from mtl_dask.estimators.passes import OnePass
from mtl_dask.features import Encoder, Summary
from mtl_dask.features.carry import carry_matrix
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.labelled import shared_only_first
from mtl_dask.moments.merging import merge_statistics
from mtl_dask.moments.statistics import Statistics
from mtl_dask.pipeline.registry.workdir import digest
from mtl_dask.pipeline.training.cache import Cache
from mtl_dask.pipeline.training.cached_survey import WindowSurvey
from mtl_dask.pipeline.training.holdout import Holdout
from mtl_dask.pipeline.training.window import Piece
from mtl_dask.selection.ageing import reweighted_statistics


@dataclass
class MomentsAggregator:
    """Moments are cached with the encoder of their night, and carried over to tonight's."""

    one_pass: OnePass
    holdout: Holdout
    tasks: int
    survey_of: Callable[[Sequence[Piece]], WindowSurvey]

    def __post_init__(self) -> None:
        own = self.one_pass
        margins = [m for each in own.basis.expansions for m in each.margins] if own.basis else []
        curves = [np.hstack([*vars(margin).values()]).tolist() for margin in margins]
        layout = sorted(own.layout.items())
        self.name = digest(own.classifies, own.weighs_classes, own.folds, layout, curves)
        self.name += repr(self.holdout)

    def scan(self, source: Source) -> Statistics:
        return self.one_pass.statistics(source, self.holdout.is_held)

    def merge(self, parts: Sequence[Statistics]) -> Statistics:
        return merge_statistics(parts, self.one_pass.may_shard)

    def scaled(self, total: Statistics, factor: float) -> Statistics:
        return reweighted_statistics(total, factor)

    def projected_bytes(self, rows: int) -> int:
        own = self.one_pass
        features = own.basis.width if own.basis else len(own.encoder.names)
        omitted = len(own.layout["shared_only"]) if own.layout.get("pooled") else 0
        return Cells.projected_bytes(min(2 * self.tasks, rows), features + 1, omitted)

    def put(self, cache: Cache, name: str, total: Statistics, at_most: int) -> None:
        cache.put(name, total.partitions, partial(_document, self.one_pass.encoder), at_most)

    def get(self, cache: Cache, name: str, pieces: Sequence[Piece]) -> Statistics | None:
        if not cache.has(name):
            return None
        found = cache.get(name, partial(_restored, self.one_pass, self.survey_of(pieces).summary))
        if found and found.client:
            return Statistics.sharded(found.client, list(found.parts))
        return self.merge(list(map(Statistics.whole, found.parts))) if found else None


def _document(encoder: Encoder, moments: Moments) -> Any:
    return {"encoder": encoder.to_document(), "moments": moments.to_document()}


def _restored(one_pass: OnePass, rows: Summary | None, document: Any) -> Moments | None:
    moments = Moments.from_document(document["moments"])
    old, new = Encoder.from_document(document["encoder"]), one_pass.encoder
    if rows is None:
        return moments if old.map is None and new.map is None else None
    if (matrix := carry_matrix(old, new, rows)) is None:
        return None
    if np.array_equal(matrix, np.eye(len(matrix))):
        return moments
    return None if one_pass.basis else _carried(moments, matrix)


def _carried(moments: Moments, matrix: np.ndarray) -> Moments | None:
    """None if the new features would need products that the cells omit."""
    features, omitted = matrix.shape[1], moments.cells.omitted
    matrix = matrix[np.ix_(moments.order, shared_only_first(moments.shared_only, features))]
    if matrix[:omitted, omitted:].any() or matrix[omitted:, :omitted].any():
        return None
    whole = block_diag(matrix, np.eye(moments.n_targets))
    return replace(
        moments,
        cells=moments.cells.transformed(whole, omitted),
        origin=moments.origin @ whole,
        n_features=features,
        shared=moments.shared and _carried(moments.shared, matrix[:omitted, :omitted]),
    )
