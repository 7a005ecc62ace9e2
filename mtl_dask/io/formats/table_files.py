"""Parquet and CSV files as one source, whatever the differences between them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Roles, Schema
from mtl_dask.engine.source import Part
from mtl_dask.io.formats import text
from mtl_dask.io.formats.delta import DeltaFile
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.pieces import FilePiece, SurveyedFile, is_small, parallel_map
from mtl_dask.io.formats.source import FileSource, complete_rows, file_block
from mtl_dask.io.formats.table_survey import file_columns, survey_tables, text_types
from mtl_dask.io.formats.widening import Types, conform, unify
from mtl_dask.io.tables import in_zones

NO_COLUMNS = Schema(())


@dataclass(frozen=True)
class _Plan:
    """How tables become blocks. All parts share one."""

    schema: Schema
    types: Types
    kinds: Mapping[str, text.TextType]
    options: ReadOptions

    @cached_property
    def fields(self) -> pa.Schema:
        """Those of the columns that are read."""
        return pa.schema({name: self.types[name] for name in self.schema.columns})

    @cached_property
    def names(self) -> list[str]:
        return list(self.schema.columns)


@dataclass(frozen=True)
class _File:
    origin: str
    #: The schema's name for each column that this file spells in another way.
    spelling: Mapping[str, str]
    absent: frozenset[str]
    keys: Mapping[str, str | None]
    is_text: bool
    #: The numbers of the rows that a Delta table has deleted.
    deleted: Sequence[int] | np.ndarray = ()


#: A piece of a file, and the number of its first row.
_Job = tuple[_File, FilePiece, int]


def table_source(
    files: Sequence[InputFile],
    columns: Roles | Schema,
    options: ReadOptions,
    earlier: Schema = NO_COLUMNS,
) -> FileSource:
    """`earlier` has the columns of files read before, whose names and forms these are to follow."""
    surveys, spellings = survey_tables(
        files, columns, _options_for(columns, options), is_small(files), earlier.columns
    )
    return _source(surveys, spellings, options, earlier, columns)


def _options_for(columns: Roles | Schema, options: ReadOptions) -> ReadOptions:
    return options.with_remembered(columns.read_options if isinstance(columns, Schema) else ())


def _source(
    surveys: Sequence[SurveyedFile],
    spellings: Sequence[Mapping[str, str]],
    given: ReadOptions,
    earlier: Schema,
    columns: Roles | Schema,
) -> FileSource:
    files, options = tuple(survey.file for survey in surveys), _options_for(columns, given)
    small, kinds = is_small(files), text_types(surveys, spellings, columns, options, earlier)
    contents, previous = {}, None
    for survey, spelling in zip(surveys, spellings, strict=True):
        # Most files are like the one before.
        if (layout := (survey.types, survey.wide, list(spelling.items()))) != previous:
            previous, found = layout, file_columns(survey, spelling, columns, kinds, options)
        contents[str(survey.file)] = replace(found, origin=str(survey.file))
    filled = [contents[str(survey.file)] for survey in surveys if survey.pieces]
    schema, types = unify(filled or contents.values(), columns)
    plan = _Plan(schema, types, kinds, options)

    jobs = [job for pair in zip(surveys, spellings, strict=True) for job in _jobs(types, *pair)]
    counts = present = [piece.rows - len(file.deleted) for file, piece, _ in jobs]
    if options.incomplete == "skip" and (schema.task or schema.target):
        labels = Schema((), task=schema.task, target=schema.target)
        count_rows = partial(_count, replace(plan, schema=labels))
        counts = parallel_map(count_rows, jobs, "Counting", small)
    parts, set_aside = [], Counter[str]()
    for (file, piece, start), rows, count in zip(jobs, present, counts, strict=True):
        parts.append(Part(partial(_read, plan, file, piece, start), piece.nbytes, count))
        set_aside[file.origin] += rows - count
    return FileSource(
        schema,
        parts,
        in_memory=small,
        files=files,
        contents=contents,
        set_aside=+set_aside,
        reread=partial(_source, surveys, spellings, given, earlier),
    )


def _jobs(types: Types, survey: SurveyedFile, spelling: Mapping[str, str]) -> Iterator[_Job]:
    file = _File(
        origin=str(survey.file),
        spelling={name: own for own, name in spelling.items() if own != name},
        absent=frozenset(types.keys() - spelling.values()),
        keys={spelling[k]: v for k, v in survey.file.partition.items() if k not in survey.header},
        is_text=survey.file.format == "csv",
    )
    start = 0
    for piece in survey.pieces:
        if isinstance(survey.file, DeltaFile):
            first, stop = survey.file.deleted.searchsorted([start, start + piece.rows])
            file = replace(file, deleted=survey.file.deleted[first:stop])
        yield file, piece, start
        start += piece.rows


def _count(plan: _Plan, job: _Job) -> int:
    return sum(map(len, _read(plan, *job)))


def _read(plan: _Plan, file: _File, piece: FilePiece, start: int) -> Iterator[Block]:
    stored = [name for name in plan.names if name not in file.absent and name not in file.keys]
    own = [file.spelling.get(name, name) for name in stored]
    for table in piece.read(own):
        if not (rows := table.num_rows):
            continue
        table = table.select(own)
        if file.is_text or table.schema != plan.fields:
            table = _conformed(
                plan, file, dict(zip(stored, table.columns, strict=True)), rows, start
            )
        block = file_block(in_zones(table, plan.schema), plan.schema, file.origin, start)
        if len(file.deleted):
            block = block.take(~np.isin(np.arange(start, start + rows), file.deleted))
        if len(block):
            yield complete_rows(block, plan.schema, plan.options)
        start += rows


def _conformed(
    plan: _Plan, file: _File, values: dict[str, pa.ChunkedArray], rows: int, start: int
) -> pa.Table:
    """A file's own columns and its partition keys, as the types that all files share."""
    types = {name: plan.types[name] for name in plan.names}
    if file.is_text:
        for name, cells in values.items():
            kind = plan.kinds[name]
            values[name] = text.convert(cells, kind, plan.options, name, file.origin, start)
    for name in file.keys.keys() & types.keys():
        cell = pa.chunked_array([[file.keys[name]]], pa.string())
        key = text.convert(cell, plan.kinds[name], plan.options, name, file.origin, start)
        values[name] = pa.repeat(key[0], rows)
    return pa.table(conform(values, rows, types, file.origin))
