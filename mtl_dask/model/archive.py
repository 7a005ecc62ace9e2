"""A model on disk: model.json, written last, and the file of arrays that it names.

No two saves use one name for their arrays. So the arrays of a model.json that has been replaced
are never needed again, and saves need no lock.
"""

import hashlib
import io
import json
import re
import secrets
import time
import zipfile
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mtl_dask.errors import StorageError, first_line, require_intact, require_known_format
from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.model.deferred import resolved
from mtl_dask.model.effects import Effects
from mtl_dask.model.families import FAMILIES
from mtl_dask.model.linear import Model
from mtl_dask.model.products import Coefficients
from mtl_dask.model.terms import FittedTerm, Noise
from mtl_dask.model.uncertainty import Uncertainty
from mtl_dask.model.validation import validate
from mtl_dask.storage import documents
from mtl_dask.storage.folder import Folder

FORMAT, VERSION = "mtl-dask model", 2
HEADER = "model.json"
#: Format 1 has no time in the name.
_ARRAYS = re.compile(r"arrays-(?:(?P<time>\d+)-)?[0-9a-f]{16}\.npz")
#: Arrays that no model.json names may belong to a save in progress for this long.
_SAVE_SECONDS = 24 * 3600
_LOAD_ATTEMPTS = 100

Header = dict[str, Any]


def is_model(folder: Folder) -> bool:
    return _header(folder) is not None


def require_room_for_model(folder: Folder) -> list[str]:
    """Refuse a place that holds anything but a model. Returns the files that are there."""
    if folder.is_local and Path(folder.address).is_file():
        raise StorageError(f"{folder} is a file, but a model is saved as a folder")
    names = folder.names()
    ours = {HEADER} if is_model(folder) else set()
    if others := [name for name in names if name not in ours and not _ARRAYS.fullmatch(name)]:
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
        "model_sha256": _digest(values),
        "model": values,
    }
    _write(folder, header, arrays)


def read_model(folder: Folder) -> Model:
    try:
        header, arrays = _read(folder)
        model = _from_fields(documents.restore(header["model"], io.BytesIO(arrays)))
        validate(model)
    except (ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise StorageError(f"{folder / HEADER} is damaged: {problem}") from error
    return model


def copy_model(source: Folder, target: Folder) -> bool:
    """Make `target` hold the model of `source`, as it is stored. Returns whether it had to."""
    wanted, found = _header(source), _header(target)
    if wanted and found and wanted | {"arrays": None} == found | {"arrays": None}:
        return False
    _write(target, *_read(source))
    return True


def _header(folder: Folder) -> Header | None:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        header: Header = json.loads(folder.read(HEADER))
        if header["format"] == FORMAT:
            return header
    return None


def _write(folder: Folder, header: Header, arrays: bytes) -> None:
    earlier, now = require_room_for_model(folder), int(time.time())
    name = f"arrays-{now}-{secrets.token_hex(8)}.npz"
    folder.write(name, arrays)
    text = json.dumps(header | {"arrays": name}, indent=1).encode()
    replaced = str((_header(folder) or {}).get("arrays"))
    folder.write(HEADER, text)
    stale = {
        match[0]
        for match in map(_ARRAYS.fullmatch, [*earlier, replaced])
        if match and (match[0] == replaced or int(match["time"] or 0) < now - _SAVE_SECONDS)
    }
    if stale:
        folder.delete(*stale)


def _read(folder: Folder) -> tuple[Header, bytes]:
    """A model.json and its arrays, both intact. A save between the two reads means a new try."""
    missing = None
    for _ in range(_LOAD_ATTEMPTS):
        if (header := _header(folder)) is None:
            raise StorageError(f"{folder} is not a saved model: it has no valid {HEADER}")
        found, name = header["version"], header["arrays"]
        require_known_format(folder, "model format", found, VERSION, header["written_by"])
        if found > 1:
            require_intact(folder / HEADER, _digest(header["model"]), header["model_sha256"])
        if not _ARRAYS.fullmatch(name):
            raise StorageError(f"{folder / HEADER} is damaged: it names no file of arrays")
        if name == missing:
            raise StorageError(f"{folder / name} is missing")
        try:
            arrays = folder.read(name)
        except FileNotFoundError:
            missing = name
            continue
        require_intact(folder / name, hashlib.sha256(arrays).hexdigest(), header["sha256"])
        return header, arrays
    raise StorageError(f"{folder} is being replaced faster than it can be read")


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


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
        "terms": [vars(term) for term in model.terms],
        "noise": model.noise and vars(model.noise),
        "family": model.family and {"name": model.family.name, **vars(model.family)},
    }
    if isinstance(weights := model.parameters.get("class_weight"), dict):
        # JSON would turn the labels, as keys, into text.
        fields["parameters"]["class_weight"] = list(weights.items())
    return fields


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
    fields["terms"] = tuple(FittedTerm(**term) for term in fields.get("terms", ()))
    if noise := fields.get("noise"):
        fields["noise"] = Noise(**noise)
    if family := fields.get("family"):
        fields["family"] = FAMILIES[family.pop("name")](**family)
    return Model(**fields)
