"""Parquet and CSV files as one source, whatever the differences between them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import pyarrow as pa

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Roles, Schema, require_columns
from mtl_dask.core.zones import zone_of
from mtl_dask.engine.source import Part
from mtl_dask.io.formats import text
from mtl_dask.io.formats.delimited import TextFile, find_header
from mtl_dask.io.formats.delta import DeltaFile
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.names import essential, named, respell
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.parquet import survey_parquet
from mtl_dask.io.formats.pieces import FilePiece, SurveyedFile, is_small, spread
from mtl_dask.io.formats.source import FileSource, complete_rows, file_block
from mtl_dask.io.formats.text_survey import survey_text
from mtl_dask.io.formats.widening import Columns, Types, conform, unify
from mtl_dask.io.tables import in_zones

NO_COLUMNS = Schema(())
_UNREAD = text.Kind(pa.null())


@dataclass(frozen=True)
class _Plan:
    """How tables become blocks. All parts share one."""

    schema: Schema
    types: Types
    kinds: Mapping[str, text.Kind]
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


def table_source(
    files: Sequence[InputFile],
    columns: Roles | Schema,
    options: ReadOptions,
    earlier: Schema = NO_COLUMNS,
) -> FileSource:
    """`earlier` has the columns of files read before, whose names and forms these are to follow."""
    surveys, spellings = _survey(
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
    small, kinds = is_small(files), _decide(surveys, spellings, columns, options, earlier)
    contents, previous = {}, None
    for survey, spelling in zip(surveys, spellings, strict=True):
        if previous != (previous := (survey.types, survey.wide, list(spelling.items()))):
            found = _columns_of(survey, spelling, columns, kinds, options)
        contents[str(survey.file)] = replace(found, origin=str(survey.file))
    filled = [contents[str(survey.file)] for survey in surveys if survey.pieces]
    schema, types = unify(filled or contents.values(), columns)
    plan = _Plan(schema, types, kinds, options)

    jobs = []
    for survey, spelling in zip(surveys, spellings, strict=True):
        keys = {spelling[k]: v for k, v in survey.file.partition.items() if k not in survey.header}
        file = _File(
            origin=str(survey.file),
            spelling={name: own for own, name in spelling.items() if own != name},
            absent=frozenset(types.keys() - spelling.values()),
            keys=keys,
            is_text=survey.file.format == "csv",
        )
        deleted = survey.file.deleted if isinstance(survey.file, DeltaFile) else None
        start = 0
        for piece in survey.pieces:
            if deleted is not None:
                first, stop = deleted.searchsorted([start, start + piece.rows])
                file = replace(file, deleted=deleted[first:stop])
            jobs.append((file, piece, start))
            start += piece.rows
    counts = present = [piece.rows - len(file.deleted) for file, piece, _ in jobs]
    if options.incomplete == "skip" and (schema.task or schema.target):
        labels = Schema((), task=schema.task, target=schema.target)
        counts = spread(partial(_count, replace(plan, schema=labels)), jobs, "Counting", small)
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


def _columns_of(
    survey: SurveyedFile,
    spelling: Mapping[str, str],
    columns: Roles | Schema,
    kinds: Mapping[str, text.Kind],
    options: ReadOptions,
) -> Columns:
    typed = {spelling[own]: kind for own, kind in survey.types.items() if own in spelling}
    # Ids that are whole decimals are text in a file where they go past int64, so may be in any.
    decimals = {n for n, kind in typed.items() if pa.types.is_decimal(kind) and not kind.scale}
    decimals = {name for name in decimals if _use(name, columns) in ("id", "level", "kept")}
    typed |= dict.fromkeys(decimals & {spelling[own] for own in survey.wide}, pa.string())
    untyped = {name: kinds.get(name, _UNREAD) for name in spelling.values() if name not in typed}
    types = {
        name: typed[name] if name in typed else untyped[name].type for name in spelling.values()
    }
    zones = {name: zone_of(kind) for name, kind in typed.items()}
    zones |= {name: kind.zone for name, kind in untyped.items()}
    return Columns(
        str(survey.file),
        types,
        frozenset(untyped.keys() | decimals),
        tuple((name, zone) for name, zone in zones.items() if zone is not None),
        options.remembered if untyped else (),
        tuple((name, kind.date_format) for name, kind in untyped.items() if kind.date_format),
    )


def _survey(
    files: Sequence[InputFile],
    columns: Roles | Schema,
    options: ReadOptions,
    small: bool,
    earlier: Iterable[str],
) -> tuple[list[SurveyedFile], list[dict[str, str]]]:
    """What each file holds, and the common name for each of its columns and partition keys."""
    use_of = cache(partial(_use, columns=columns))
    look = partial(_look_at, named(columns), options, use_of if small else None)
    tops = spread(look, files, "Opening", small)
    known, spellings = dict.fromkeys([*named(columns), *earlier]), []
    previous = None
    for top in tops:
        own = [*filter(None, top.header)]
        own += [key for key in top.file.partition if key not in own]
        is_empty = isinstance(top, SurveyedFile) and not top.pieces
        if previous == (previous := (own, is_empty)):
            spellings.append(spellings[-1])
            continue
        names = respell(own, known)
        used = [name for name in names if _use(name, columns)] if len(set(names)) < len(own) else []
        needed = named(columns) if isinstance(columns, Schema) else essential(columns)
        require_columns([*used, *([] if is_empty else needed)], names, str(top.file))
        known |= dict.fromkeys(names)
        spellings.append(dict(zip(own, names, strict=True)))
    texts = [
        (top, s)
        for top, s in zip(tops, spellings, strict=True)
        if not isinstance(top, SurveyedFile)
    ]
    uses = [
        {own: use for own in top.header if own and (use := use_of(spelling[own]))}
        for top, spelling in texts
    ]
    surveyed = iter(survey_text([top for top, _ in texts], uses, small))
    return [top if isinstance(top, SurveyedFile) else next(surveyed) for top in tops], spellings


def _look_at(
    wanted: Sequence[str],
    options: ReadOptions,
    hold: Callable[[str], object] | None,
    file: InputFile,
) -> SurveyedFile | TextFile:
    if file.format == "parquet":
        return survey_parquet(file, hold)
    return find_header(wanted, options, file)


def _use(name: str, columns: Roles | Schema) -> text.Use | None:
    """What a column is for, or None if it is not read."""
    if name == columns.task:
        return "id"
    if name in columns.categorical:
        return "level"
    if name in columns.target:
        return "target" if len(columns.target) == 1 else "number"
    if name in (columns.weight, columns.offset):
        return "number"
    if isinstance(columns, Schema):
        if name in columns.features:
            return "date" if name in columns.dates else "number"
    elif name in columns.features if columns.features is not None else name not in columns.keep:
        return "feature"
    return "kept" if name in columns.keep else None


def _decide(
    surveys: Sequence[SurveyedFile],
    spellings: Sequence[Mapping[str, str]],
    columns: Roles | Schema,
    options: ReadOptions,
    earlier: Schema,
) -> dict[str, text.Kind]:
    """The types of the columns and partition keys that are text, from all files together."""
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    keys: dict[str, list[str | None]] = defaultdict(list)
    for survey, spelling in zip(surveys, spellings, strict=True):
        for own, counts in survey.tallies.items():
            tallies[spelling[own]].update(counts)
        for own, value in survey.file.partition.items():
            if own not in survey.header:
                keys[spelling[own]].append(value)
    for name, values in keys.items():
        if use := _use(name, columns):
            tallies[name].update(text.tally(pa.chunked_array([values], pa.string()), use, options))
    known = columns if isinstance(columns, Schema) else earlier
    return {
        name: text.decide(name, use, found, options, known, known is columns)
        for name, found in tallies.items()
        if (use := _use(name, columns))
    }


def _count(plan: _Plan, job: tuple[_File, FilePiece, int]) -> int:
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
    for name in values if file.is_text else ():
        kind = plan.kinds[name]
        values[name] = text.convert(values[name], kind, plan.options, name, file.origin, start)
    for name in file.keys.keys() & types.keys():
        cell = pa.chunked_array([[file.keys[name]]], pa.string())
        key = text.convert(cell, plan.kinds[name], plan.options, name, file.origin, start)
        values[name] = pa.repeat(key[0], rows)
    return pa.table(conform(values, rows, types, file.origin))
