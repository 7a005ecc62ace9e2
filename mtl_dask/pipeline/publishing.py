"""What a pipeline hands to others: a copy of the model, and batch scores."""

import logging
from contextlib import suppress
from typing import Any

from mtl_dask.errors import StorageError
from mtl_dask.io.files import list_files
from mtl_dask.io.output import require_apart, require_room_for_output
from mtl_dask.io.scoring import score_files
from mtl_dask.model import Model, require_room_for_model, write_model
from mtl_dask.model.archive import HEADER
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.registry.versions import Registry, Version
from mtl_dask.pipeline.registry.workdir import Workdir, digest, read_document, write_document
from mtl_dask.storage.folder import Folder

log = logging.getLogger(__name__)

_SCORED = "scored.json"


def require_room(pipeline: Pipeline) -> None:
    """Refuse, before anything is written, an output that would harm something or be read back."""
    scoring = pipeline.scoring
    sources = [*pipeline.data.source, *(scoring.source if scoring else ())]
    places = [pipeline.workdir, pipeline.out, pipeline.report_copy, scoring and scoring.out]
    outputs = [inputs.folder(pipeline, place) for place in places if place]
    for output in outputs:
        require_apart(output, sources)
    if pipeline.out:
        out = inputs.folder(pipeline, pipeline.out)
        if sum(f"{other}/".startswith(f"{out}/") for other in outputs) > 1:
            raise StorageError(f"{out} is for the model alone, but another output lies in it")
        require_room_for_model(out)
    if scoring:
        require_room_for_output(inputs.folder(pipeline, scoring.out))


def score(pipeline: Pipeline, model: Model, constants: dict[str, Any]) -> dict[str, Any]:
    scoring = pipeline.scoring
    assert scoring is not None
    out, options = inputs.folder(pipeline, scoring.out), inputs.read_options(pipeline, scoring)
    scored = score_files(model, scoring.source, out, scoring.keys, options, constants)
    new = f"{scored.new_task_rows:,} of new tasks"
    log.info("Scored %s rows, %s, into %s", f"{scored.rows:,}", new, out)
    return scored._asdict() | {"out": str(out)} | constants


def publish(pipeline: Pipeline, workdir: Workdir, champion: Version) -> dict[str, Any] | None:
    """Bring the outputs up to the champion, whether a run, a crash or an operator left them behind.

    Returns what was scored, if anything was.
    """
    registry = Registry(workdir.registry)
    if pipeline.out:
        out = inputs.folder(pipeline, pipeline.out)
        if _header(out) != _header(registry.place(champion) / "model"):
            write_model(registry.model(champion), out)
            log.info("Saved version %s to %s", champion.number, out)
    if (scoring := pipeline.scoring) is None:
        return None
    files = list_files(scoring.source, inputs.read_options(pipeline, scoring))
    wanted = digest(champion.sha256, scoring, [(str(file), file.fingerprint) for file in files])
    out = inputs.folder(pipeline, scoring.out)
    with suppress(FileNotFoundError):
        done = read_document(workdir.folder, _SCORED)
        if (done["inputs"], done["output"]) == (wanted, _fingerprint(out)):
            return None
    scored = score(pipeline, registry.model(champion), {"model_version": champion.number})
    write_document(
        workdir.folder, _SCORED, "scores", {"inputs": wanted, "output": _fingerprint(out)}
    )
    return scored


def _header(folder: Folder) -> bytes | None:
    return folder.read(HEADER) if folder.fingerprint(HEADER) else None


def _fingerprint(out: Folder) -> str:
    above, name = out.split()
    return digest(above.fingerprint(name) or out.fingerprints())
