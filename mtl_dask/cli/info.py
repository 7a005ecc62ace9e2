"""mtl-dask info"""

import json
from collections import Counter
from collections.abc import Iterable, Sized
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtl_dask.cli.common import Json, in_brief, working
from mtl_dask.errors import StorageError

if TYPE_CHECKING:
    from mtl_dask.core.schema import Schema
    from mtl_dask.model import Model
    from mtl_dask.storage.folder import Folder


def info(
    location: Annotated[
        str, typer.Argument(metavar="PATH", help="A store, zarr group, model or work directory.")
    ],
    verify: Annotated[
        bool, typer.Option("--verify", help="Read all the data, and check its checksums.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Describe a store or a model."""
    from mtl_dask.io.formats.input_file import is_zarr_group
    from mtl_dask.model.archive import is_model
    from mtl_dask.pipeline.opening import open_model
    from mtl_dask.pipeline.registry.workdir import is_workdir
    from mtl_dask.storage.folder import Folder

    folder = Folder.at(location)
    if is_model(folder) or is_workdir(folder):
        model, champion = open_model(location)
        facts = _model_facts(model) | {"champion": champion}
    elif is_zarr_group(folder):
        facts = _data_facts(folder, verify)
    else:
        raise StorageError(f"{folder} is not a store, a zarr group or a saved model")
    facts = {name: value for name, value in facts.items() if value not in (None, (), [], {})}
    if as_json:
        print(json.dumps(facts, indent=1, default=str))
        return
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):<{max(map(len, facts))}}  {_written(value)}")


def _model_facts(model: "Model") -> dict[str, Any]:
    from mtl_dask.model.terms import term_label

    groups = model.encoder.groups
    found = {name: v for name, v in model.details.items() if isinstance(v, int | float | str)}
    return {
        "kind": "model",
        "estimator": model.estimator,
        "parameters": {name: v for name, v in model.parameters.items() if v is not None},
        **_column_facts(model.schema),
        "encoded_features": len(model.encoder.names),
        "tasks": len(model.tasks),
        "groups": {group.name: len(model.tables[group.name].labels) for group in groups},
        "family": model.family and model.family.name,
        "terms": [term_label(term.group, term.name) for term in model.terms],
        "classes": None if model.classes is None else model.classes.tolist(),
        "fitted": found,
    }


def _data_facts(folder: "Folder", verify: bool) -> dict[str, Any]:
    from mtl_dask.core.schema import Roles
    from mtl_dask.engine.scan import scan
    from mtl_dask.engine.source import chained
    from mtl_dask.io.files import open_files
    from mtl_dask.io.store import is_store, read_manifest

    facts: dict[str, Any] = {"kind": "zarr group"}
    if is_store(folder):
        manifest = read_manifest(folder)
        segments = manifest.segments
        ends = [end for segment in segments for end in segment.time_range or ()]
        committed = datetime.fromtimestamp(manifest.committed, UTC).isoformat(" ", "seconds")
        facts = {
            "kind": "store",
            "commit": manifest.number,
            "committed": committed if manifest.number else None,
            "files": len(manifest.files),
            "segments": len(segments),
            "bytes": sum(segment.nbytes for segment in segments),
            "time": {manifest.time: f"{min(ends)} to {max(ends)}"} if ends else None,
            "missing_values": dict(sum((Counter(s.nulls) for s in segments), Counter())),
            "rows_set_aside": sum(file.set_aside for file in manifest.files.values()) or None,
            "rows": manifest.rows,
        }
        if not segments:
            return facts
    source = open_files([folder], Roles())
    facts |= {"rows": source.n_rows, **_column_facts(source.schema)}
    if verify:
        with working():
            facts["rows_verified"] = sum(scan(source, _lengths, chained))
    return facts


def _lengths(blocks: Iterable[Sized]) -> list[int]:
    return list(map(len, blocks))


def _column_facts(schema: "Schema") -> dict[str, Any]:
    return {name: value for name, value in vars(schema).items() if name != "tabular"}


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return _written([f"{name}={_written(item)}" for name, item in value.items()])
    if isinstance(value, list | tuple):
        return in_brief(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else str(value)
