"""The first look at Parquet and CSV files: the name, use and type of each column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

import pyarrow as pa

from mtl_dask.core.schema import Roles, Schema, require_columns
from mtl_dask.core.zones import zone_of
from mtl_dask.io.formats import text
from mtl_dask.io.formats.delimited import TextFile, find_header
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.names import respell
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.parquet import survey_parquet
from mtl_dask.io.formats.pieces import SurveyedFile, parallel_map
from mtl_dask.io.formats.text_survey import survey_text
from mtl_dask.io.formats.widening import Columns

_UNREAD = text.TextType(pa.null())


def survey_tables(
    files: Sequence[InputFile],
    columns: Roles | Schema,
    options: ReadOptions,
    small: bool,
    earlier: Iterable[str],
) -> tuple[list[SurveyedFile], list[dict[str, str]]]:
    """What each file holds, and the common name for each of its columns and partition keys."""
    use_of = cache(partial(_use, columns=columns))
    look = partial(_look_at, columns.columns, options, use_of if small else None)
    tops = parallel_map(look, files, "Opening", small)
    known, previous = dict.fromkeys([*columns.columns, *earlier]), None
    spellings: list[dict[str, str]] = []
    for top in tops:
        own = [*filter(None, top.header)]
        own += [key for key in top.file.partition if key not in own]
        is_empty = isinstance(top, SurveyedFile) and not top.pieces
        if (own, is_empty) == previous:
            spellings.append(spellings[-1])
            continue
        previous, names = (own, is_empty), respell(own, known)
        if len(set(names)) < len(names):
            # A name may occur twice, unless that column is read.
            require_columns(filter(use_of, names), names, str(top.file))
        if not is_empty:
            require_columns(columns.required, names, str(top.file))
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
    elif columns.features is None:
        return "kept" if name in columns.keep else "feature"
    elif name in columns.features:
        return "feature"
    return "kept" if name in columns.keep else None


def text_types(
    surveys: Sequence[SurveyedFile],
    spellings: Sequence[Mapping[str, str]],
    columns: Roles | Schema,
    options: ReadOptions,
    earlier: Schema,
) -> dict[str, text.TextType]:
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


def file_columns(
    survey: SurveyedFile,
    spelling: Mapping[str, str],
    columns: Roles | Schema,
    kinds: Mapping[str, text.TextType],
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
