"""A model on disk: model.json, written last, and the file of arrays that it names.

No two saves use one name for their arrays. So the arrays of a model.json that has been replaced
are never needed again, and saves need no lock.
"""

import hashlib
import io
import json
import secrets
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mtl_dask.errors import StorageError
from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.features.periods import Periods
from mtl_dask.model.deferred import resolved
from mtl_dask.model.drift import Drift
from mtl_dask.model.effects import Effects
from mtl_dask.model.families import FAMILIES
from mtl_dask.model.linear import Model
from mtl_dask.model.products import Coefficients
from mtl_dask.model.terms import FittedTerm, Noise
from mtl_dask.model.uncertainty import Uncertainty
from mtl_dask.model.validation import validate
from mtl_dask.storage import documents
from mtl_dask.storage.folder import Folder
from mtl_dask.storage.model_files import (
    ARRAYS,
    FORMAT,
    HEADER,
    VERSION,
    Header,
    blaming,
    digest,
    read_files,
    read_header,
    upgraded,
)

#: Arrays that no model.json names may belong to a save in progress for this long.
_SAVE_SECONDS = 24 * 3600


def is_model(folder: Folder) -> bool:
    return read_header(folder) is not None


def require_room_for_model(folder: Folder) -> list[str]:
    """Refuse a place that holds anything but a model. Returns the files that are there."""
    if folder.is_local and Path(folder.address).is_file():
        raise StorageError(f"{folder} is a file, but a model is saved as a folder")
    names = folder.names()
    ours = {HEADER} if is_model(folder) else set()
    if others := [name for name in names if name not in ours and not ARRAYS.fullmatch(name)]:
        raise StorageError(f"{folder} holds {others[0]}, which is no part of a model")
    return names


def write_model(model: Model, folder: Folder) -> None:
    """Save a model, replacing an earlier one in one step."""
    validate(model)
    values, arrays = documents.dump(_to_fields(model))
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": version("mtl-dask"),
        "arrays": None,
        "sha256": hashlib.sha256(arrays).hexdigest(),
        "model_sha256": digest(values),
        "model": values,
    }
    _write(folder, header, arrays)


def read_model(folder: Folder) -> Model:
    with blaming(folder / HEADER):
        header, arrays = read_files(folder)
        model = _from_fields(documents.restore(upgraded(header), io.BytesIO(arrays)))
        validate(model)
    return model


def copy_model(source: Folder, target: Folder) -> bool:
    """Make `target` hold the model of `source`, as it is stored. Returns whether it had to."""
    wanted, found = read_header(source), read_header(target)
    if wanted and found and wanted | {"arrays": None} == found | {"arrays": None}:
        return False
    _write(target, *read_files(source))
    return True


def _write(folder: Folder, header: Header, arrays: bytes) -> None:
    earlier, now = require_room_for_model(folder), int(time.time())
    name = f"arrays-{now}-{secrets.token_hex(8)}.npz"
    folder.write(name, arrays)
    text = json.dumps(header | {"arrays": name}, indent=1).encode()
    replaced = str((read_header(folder) or {}).get("arrays"))
    folder.write(HEADER, text)
    stale = {
        match[0]
        for match in map(ARRAYS.fullmatch, [*earlier, replaced])
        if match and (match[0] == replaced or int(match["time"] or 0) < now - _SAVE_SECONDS)
    }
    if stale:
        folder.delete(*stale)


def _to_fields(model: Model) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: resolved(getattr(model, name)) for name in Model.__dataclass_fields__
    }
    if fields["uncertainty"] is not None:
        fields["uncertainty"] = vars(fields["uncertainty"])
    fields |= {
        "parameters": dict(model.parameters),
        "encoder": model.encoder.to_document(),
        "coefficients": model.coefficients._asdict(),
        "basis": model.basis and model.basis.to_document(),
        "effects": [asdict(effects) for effects in model.effects],
        "drifts": [asdict(drift) for drift in model.drifts],
        "closures": model.closures and asdict(model.closures),
        "terms": [vars(term) for term in model.terms],
        "noise": model.noise and vars(model.noise),
        "family": model.family and {"name": model.family.name, **vars(model.family)},
    }
    if isinstance(weights := model.parameters.get("class_weight"), dict):
        # JSON would turn the labels, as keys, into text.
        fields["parameters"]["class_weight"] = list(weights.items())
    return fields


def _drift(fields: dict[str, Any]) -> Drift:
    fields["periods"] = Periods(**fields["periods"])
    return Drift(**fields)


def _from_fields(fields: dict[str, Any]) -> Model:
    if isinstance(weights := fields["parameters"].get("class_weight"), list):
        fields["parameters"]["class_weight"] = dict(weights)
    fields["encoder"] = Encoder.from_document(fields["encoder"])
    fields["coefficients"] = Coefficients(**fields["coefficients"])
    if fields["uncertainty"] is not None:
        fields["uncertainty"] = Uncertainty(**fields["uncertainty"])
    if basis := fields.get("basis"):
        fields["basis"] = Basis.from_document(basis)
    fields["effects"] = tuple(
        Effects(**each | {"coefficients": Coefficients(*each["coefficients"])})
        for each in fields.get("effects", ())
    )
    fields["drifts"] = tuple(map(_drift, fields.get("drifts", ())))
    if closures := fields.get("closures"):
        fields["closures"] = _drift(closures)
    fields["terms"] = tuple(FittedTerm(**term) for term in fields.get("terms", ()))
    if noise := fields.get("noise"):
        fields["noise"] = Noise(**noise)
    if family := fields.get("family"):
        fields["family"] = FAMILIES[family.pop("name")](**family)
    return Model(**fields)
