"""What a run would read, and the memory that it would need. Nothing is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import partial

import numpy as np
from sklearn.base import is_classifier

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine import executor
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.estimators.grouping import group_names, level_codes
from mtl_dask.estimators.mixed import MixedEstimator
from mtl_dask.features.fitting import encoded, fit_encoder
from mtl_dask.features.groups import Group
from mtl_dask.io.files import InputFile, list_files, open_files
from mtl_dask.io.store import read_manifest
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.footprint import Footprint
from mtl_dask.pipeline.registry.workdir import Workdir, require_room_for_workdir
from mtl_dask.pipeline.runner import require_runnable
from mtl_dask.pipeline.training.intake import given_store, pending
from mtl_dask.pipeline.training.window import first_day
from mtl_dask.solvers.mixed import design
from mtl_dask.solvers.mixed.nesting import find_chains


@dataclass(frozen=True)
class Preview:
    to_read: Sequence[InputFile]
    unchanged: int
    dropped: list[str]
    #: The first day, if there is a limit, and the last.
    days: tuple[date | None, date] | None
    #: Of all the files, whatever the window.
    rows: int
    tasks: int
    features: int
    memory: int
    estimator: str
    #: The levels of each named group.
    groups: dict[str, int]


def preview(pipeline: Pipeline, as_of: date | None) -> Preview:
    """It reads the files' tasks and groups, and a first block to see how wide the features get."""
    require_runnable(pipeline, as_of)
    options, locations = inputs.read_options(pipeline), pipeline.data.source
    files = to_read = [] if given_store(pipeline) else list_files(locations, options)
    dropped = []
    if pipeline.workdir and files:
        workdir = Workdir(inputs.folder(pipeline, pipeline.workdir))
        require_room_for_workdir(workdir.folder, pipeline.name)
        manifest = read_manifest(workdir.store)
        to_read = pending(pipeline, manifest, files)
        dropped = sorted(manifest.files.keys() - set(map(str, files)))

    opened = open_files(locations, inputs.roles(pipeline), options)
    source = inputs.training_rows(pipeline, opened)
    head, schema = replace(source, parts=source.parts[:1]), source.schema
    estimator = inputs.estimator_for(pipeline, source)
    encoder = fit_encoder(head, estimator.feature_settings())
    features, groups = len(encoder.names), [g for g in encoder.groups if not g.is_category]
    only_labels = Schema((), schema.groups, task=schema.task, tabular=True)
    rows = open_files(locations, only_labels, options) if schema.tabular and schema.task else source
    tasks, levels = len(schema.target), list[int]()
    if schema.task:
        tasks, *levels = map(len, scan(rows, partial(_levels, schema.task, groups), _union))
    by_name = {group.name: count for group, count in zip(groups, levels, strict=False)}
    footprint = Footprint(
        opened.n_rows or 0,
        features,
        len(encoder.shared_only),
        _innermost_levels(encoded(head, encoder), group_names(encoder), tasks, by_name),
        (1 + bool(pipeline.holdout)) * (1 + is_classifier(estimator)),
        min(executor.parallelism(executor.current_client()), len(source.parts)),
        isinstance(estimator, MixedEstimator),
        bool(pipeline.report),
    )

    days, day = None, as_of or datetime.now(pipeline.zone).date()
    if pipeline.data.time and pipeline.workdir:
        first = first_day(pipeline, day)
        days = date.fromordinal(first) if first > 1 else None, day
    unchanged = len(files) - len(to_read)
    sizes = footprint.rows, tasks, features, footprint.nbytes
    return Preview(to_read, unchanged, dropped, days, *sizes, type(estimator).__name__, by_name)


def _innermost_levels(
    head: Source, names: Sequence[str], tasks: int, counted: dict[str, int]
) -> list[int]:
    """Of each chain of groups, nested as the first rows show."""
    if len(names) == 1:
        return [tasks]
    codes = level_codes(design.head(head), names)
    levels = {name: len(np.unique(codes[name])) for name in names} | counted | {names[0]: tasks}
    return [max(levels[name] for name in chain) for chain in find_chains(codes)]


def _levels(task: str, groups: Sequence[Group], blocks: Iterator[Block]) -> list[np.ndarray]:
    """Those of the task, and of each group."""
    found = [np.empty(0, np.int64)] * (1 + len(groups))
    for block in blocks:
        columns = [block.task, *(group.labels(block, task, training=True) for group in groups)]
        found = _union([found, [labels.distinct(each, block, "task")[1] for each in columns]])
    return found


def _union(parts: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    return [labels.union(each, "task")[0] for each in zip(*parts, strict=True)]
