"""A model on disk: model.json, written last, and the file of arrays that it names."""

import hashlib
import io
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mtl_dask.errors import StorageError, require_intact, require_known_format
from mtl_dask.features import Encoder
from mtl_dask.model.deferred import resolved
from mtl_dask.model.linear import Model
from mtl_dask.model.products import Coefficients
from mtl_dask.model.uncertainty import Uncertainty
from mtl_dask.storage import documents
from mtl_dask.storage.folder import Folder

FORMAT, VERSION = "mtl-dask model", 1
HEADER = "model.json"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}\.npz")


def is_model(folder: Folder) -> bool:
    try:
        return bool(json.loads(folder.read(HEADER))["format"] == FORMAT)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return False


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
    earlier = require_room_for_model(folder)
    fields: dict[str, Any] = {
        name: resolved(getattr(model, name)) for name in Model.__dataclass_fields__
    }
    if fields["uncertainty"] is not None:
        fields["uncertainty"] = vars(fields["uncertainty"])
    fields |= {
        "parameters": dict(model.parameters),
        "encoder": model.encoder.to_document(),
        "coefficients": model.coefficients._asdict(),
    }
    if isinstance(weights := model.parameters.get("class_weight"), dict):
        # JSON would turn the labels, as keys, into text.
        fields["parameters"]["class_weight"] = list(weights.items())
    values, arrays = documents.dump(fields)
    checksum = hashlib.sha256(arrays).hexdigest()
    header: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": version("mtl-dask"),
        "arrays": f"arrays-{checksum[:16]}.npz",
        "sha256": checksum,
        "model": values,
    }
    folder.write(header["arrays"], arrays)
    folder.write(HEADER, json.dumps(header, indent=1).encode())
    if stale := set(earlier) - {HEADER, header["arrays"]}:
        folder.delete(*stale)


def read_model(folder: Folder) -> Model:
    if not is_model(folder):
        raise StorageError(f"{folder} is not a saved model: it has no valid {HEADER}")
    header = json.loads(folder.read(HEADER))
    require_known_format(folder, "model format", header["version"], VERSION, header["written_by"])
    try:
        arrays = folder.read(header["arrays"])
    except FileNotFoundError as error:
        raise StorageError(f"{folder}/{header['arrays']} is missing") from error
    require_intact(folder / header["arrays"], hashlib.sha256(arrays).hexdigest(), header["sha256"])
    fields = documents.restore(header["model"], io.BytesIO(arrays))
    if isinstance(weights := fields["parameters"].get("class_weight"), list):
        fields["parameters"]["class_weight"] = dict(weights)
    fields["encoder"] = Encoder.from_document(fields["encoder"])
    fields["coefficients"] = Coefficients(**fields["coefficients"])
    if fields["uncertainty"] is not None:
        fields["uncertainty"] = Uncertainty(**fields["uncertainty"])
    return Model(**fields)
