"""What a pipeline hands to others: a copy of the model, its SQL, and batch scores."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mtl_dask.errors import StorageError
from mtl_dask.io.files import list_files
from mtl_dask.io.output import require_apart, require_room_for_output
from mtl_dask.io.scoring import score_files
from mtl_dask.io.sql_export import export_sql, require_room_for_export
from mtl_dask.model import Model, require_room_for_model
from mtl_dask.model.archive import copy_model
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.gate.reference import read_reference
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.pipeline.gate.scoring_input import require_familiar
from mtl_dask.pipeline.registry.versions import Registry, Version
from mtl_dask.pipeline.registry.workdir import Workdir, digest, write_document
from mtl_dask.storage.folder import Folder
from mtl_dask.storage.model_files import read_document

log = logging.getLogger(__name__)

_SCORED = "scored.json"
#: Fewer reference rows than this say too little about the range of a column.
FEWEST_KNOWN = 100


def require_room(pipeline: Pipeline) -> None:
    """Refuse, before anything is written, an output that would harm something or be read back."""
    scoring = pipeline.scoring
    sources = [*pipeline.data.source, *(scoring.source if scoring else ())]
    places = [pipeline.workdir, pipeline.out, pipeline.report_copy, scoring and scoring.out]
    places.append(pipeline.export.out if pipeline.export else None)
    outputs = [inputs.folder(pipeline, place) for place in places if place]
    for output in outputs:
        require_apart(output, sources)
    for place, content, require_room_in in (
        (pipeline.out, "model", require_room_for_model),
        (pipeline.export and pipeline.export.out, "export", require_room_for_export),
    ):
        if place:
            out = inputs.folder(pipeline, place)
            if sum(f"{other}/".startswith(f"{out}/") for other in outputs) > 1:
                raise StorageError(
                    f"{out} is for the {content} alone, but another output lies in it"
                )
            require_room_in(out)
    if scoring:
        require_room_for_output(inputs.folder(pipeline, scoring.out))


def score(
    pipeline: Pipeline, model: Model, known: Callable[[], Sample], constants: dict[str, Any]
) -> dict[str, Any]:
    """`known` gives rows like those that the model was fitted on."""
    scoring = pipeline.scoring
    assert scoring is not None
    if scoring.check:
        require_familiar(pipeline, model, known())
    out, options = inputs.folder(pipeline, scoring.out), inputs.read_options(pipeline, scoring)
    scored = score_files(model, scoring.source, out, scoring.keys, options, constants)
    new = f"{scored.new_task_rows:,} of new tasks"
    log.info("Scored %s rows, %s, into %s", f"{scored.rows:,}", new, out)
    for column, rows in scored.new_level_rows.items():
        log.info("%s rows have a level of %r that was not in training", f"{rows:,}", column)
    if scored.far_out_rows:
        log.warning("%s rows were far out, and were held at a bound", f"{scored.far_out_rows:,}")
    return scored._asdict() | {"out": str(out)} | constants


def publish(
    pipeline: Pipeline, workdir: Workdir, champion: Version, window_sample: Callable[[], Sample]
) -> dict[str, Any] | None:
    """Bring the outputs up to the champion, whether a run, a crash or an operator left them behind.

    Returns what was scored, if anything was.
    """
    registry = Registry(workdir.registry)
    if pipeline.out:
        out = inputs.folder(pipeline, pipeline.out)
        registry.require_intact(champion)
        if copy_model(registry.place(champion) / "model", out):
            log.info("Saved version %s to %s", champion.number, out)
    if export := pipeline.export:
        out = inputs.folder(pipeline, export.out)
        registry.require_intact(champion)
        if export_sql(registry.place(champion) / "model", export.sql, out):
            log.info("Exported version %s as SQL to %s", champion.number, out)
    if (scoring := pipeline.scoring) is None:
        return None
    files = list_files(scoring.source, inputs.read_options(pipeline, scoring))
    wanted = digest(champion.sha256, scoring, [(str(file), file.fingerprint) for file in files])
    out = inputs.folder(pipeline, scoring.out)
    with suppress(FileNotFoundError):
        done = read_document(workdir.folder, _SCORED)
        if (done["inputs"], done["output"]) == (wanted, _fingerprint(out)):
            return None

    def known() -> Sample:
        reference = read_reference(registry, champion)
        if reference and len(reference.sample) >= FEWEST_KNOWN:
            return reference.sample
        return window_sample()

    scored = score(pipeline, registry.model(champion), known, {"model_version": champion.number})
    write_document(
        workdir.folder, _SCORED, "scores", {"inputs": wanted, "output": _fingerprint(out)}
    )
    return scored


def _fingerprint(out: Folder) -> str:
    above, name = out.split()
    return digest(above.fingerprint(name) or out.fingerprints())
