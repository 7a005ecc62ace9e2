"""Score the trial models on held-out rows, beside the champion's where there is one."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, NoRowsError
from mtl_dask.io.files import read_files
from mtl_dask.metrics.scores import Scores, evaluate
from mtl_dask.model import Model
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.gate.comparison import Comparison, compare, new_and_known
from mtl_dask.pipeline.gate.drift import drifted
from mtl_dask.pipeline.training.fitting import OURS, Trained
from mtl_dask.pipeline.training.holdout import RandomRows
from mtl_dask.pipeline.training.window import Piece, WindowRows

log = logging.getLogger(__name__)

CHAMPION = "champion"


@dataclass(frozen=True)
class Champion:
    model: Model
    #: None if it had too few rows to hold any out.
    trial: Model | None
    lineage: Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    scores: dict[str, Scores]
    #: Why the challenger is not to be promoted, if it is not.
    objection: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    drift: dict[str, float] = field(default_factory=dict)


def held_out_scores(held: Source, models: Mapping[str, Model]) -> dict[str, Scores]:
    try:
        return evaluate(held, models) if models and held.parts else {}
    except NoRowsError:
        return {}


def judge(
    pipeline: Pipeline, window: WindowRows, trained: Trained, champion: Champion | None
) -> Verdict:
    """With no champion to compare with, any model that has converged will do."""
    verdict, objection = None, ""
    if champion and trained.gate_trial:
        try:
            verdict = _contest(pipeline, window, trained, champion)
            objection = verdict.objection
        except DataError as error:
            objection = f"it cannot be compared with the champion: {error}"
    elif champion:
        objection = "there are too few rows to hold any out"
    verdict = replace(verdict or Verdict({}), scores=trained.scores())
    if not trained.model.details.get("converged", True):
        return replace(verdict, objection="its solver did not converge")
    return replace(verdict, objection=objection if pipeline.gate.enabled else "")


def _contest(
    pipeline: Pipeline, window: WindowRows, trained: Trained, champion: Champion
) -> Verdict:
    gate, ours, theirs = pipeline.gate, trained.model.schema, champion.model.schema
    if (theirs.task, theirs.target) != (ours.task, ours.target):
        raise DataError("their task or target columns differ")
    assert trained.gate_trial is not None
    trials, holdout = {OURS: trained.gate_trial}, RandomRows(pipeline.holdout)

    def held(pieces: Sequence[Piece]) -> Source:
        return holdout.held(_rows_for(pipeline, window, pieces, theirs))

    new, known = new_and_known(window, champion.lineage, gate.known_rows)
    rival = {CHAMPION: champion.trial or replace(champion.model, parameters={})}
    scores = {"new": held_out_scores(held(new), trials | rival)}
    if champion.trial:
        scores["known"] = held_out_scores(held(known), trials | rival)
    balanced = trained.model.parameters.get("class_weight") == "balanced"
    comparisons = [
        compare(gate, rows, each[OURS], each[CHAMPION], balanced)
        for rows, each in scores.items()
        if each
    ]
    objection = next(filter(None, (each.objection for each in comparisons)), "")
    if (most := max((each.count for each in comparisons), default=0)) < gate.min_rows:
        objection = (
            f"{most} held-out rows are too few to judge by: gate.min_rows is {gate.min_rows}"
        )
    drift = drifted(window.source(known), window.source(new))
    return Verdict(scores["new"] or scores.get("known", {}), objection, comparisons, drift)


def _with_gaps(schema: Schema, block: Block) -> Block:
    absent = np.full((len(block), len(schema.numeric) - block.X.shape[1]), np.nan)
    columns = dict.fromkeys(schema.categorical, np.full(len(block), np.nan))
    columns |= dict.fromkeys(schema.dates, np.full(len(block), "NaT", "datetime64[us]"))
    return replace(block, X=np.hstack([block.X, absent]), columns=columns | dict(block.columns))


def _rows_for(
    pipeline: Pipeline, window: WindowRows, pieces: Sequence[Piece], theirs: Schema
) -> Source:
    """Columns that only the champion takes are not in the store, so are read from the files."""
    ours = window.schema
    others = [*theirs.categorical, *theirs.dates]
    if not pieces or (
        set(theirs.numeric) <= set(ours.numeric) and set(others) <= set(ours.columns)
    ):
        return window.source(pieces)
    if not ours.tabular:
        raise DataError("their features or time columns differ")
    numeric = tuple(dict.fromkeys(ours.numeric + theirs.numeric))
    categorical = (name for name in ours.categorical + theirs.categorical if name not in numeric)
    both = replace(
        ours,
        numeric=numeric,
        categorical=tuple(dict.fromkeys(categorical)),
        dates=tuple(dict.fromkeys(ours.dates + theirs.dates)),
        keep=tuple(filter(None, [pipeline.data.time])),
    )
    if pipeline.data.features is None and not set(theirs.numeric) & set(ours.columns) - set(
        ours.numeric
    ):
        # The store has every column, so those have left the data. To the champion they are gaps.
        return window.source(pieces).map(partial(_with_gaps, both), both)
    addresses = {piece.segment.file for piece in pieces}
    files = [file for file in window.intake.files if str(file) in addresses]
    return window.clipped(read_files(files, both, inputs.read_options(pipeline)), pieces)
