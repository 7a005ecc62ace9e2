"""How two versions differ."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.model import Model
from mtl_dask.pipeline.registry.versions import Registry, Version

_FACTS = ("estimator", "written_by", "as_of", "first_day", "last_day", "rows", "tasks")
_SECTIONS = ("settings", "fitted", "scores")


def differences(registry: Registry, old: Version, new: Version) -> dict[str, Any]:
    lineages = [registry.lineage(version) for version in (old, new)]
    models = [registry.model(version) for version in (old, new)]
    before, after = (dict(flattened({k: each[k] for k in _FACTS + _SECTIONS})) for each in lineages)
    files = [{file["address"]: file for file in each["files"]} for each in lineages]
    changed = [name for name, file in files[1].items() if files[0].get(name, file) != file]
    return {
        "values": {
            name: [before.get(name), after.get(name)]
            for name in before | after
            if before.get(name) != after.get(name)
        },
        "files": _membership(*files) | {"changed": changed},
        "tasks": _membership(*(dict.fromkeys(model.tasks.tolist()) for model in models)),
        "features": _membership(*(dict.fromkeys(model.encoder.names) for model in models)),
        "shared_coefficients": _moved_slopes(*models),
    }


def flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _membership(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[str, list[Any]]:
    added, removed = [name for name in new if name not in old], [n for n in old if n not in new]
    return {"added": added, "removed": removed}


def _moved_slopes(old: Model, new: Model) -> dict[str, list[float]]:
    """Those of the features that both have, from the one that moved most for its size."""
    if not np.array_equal(np.asarray(old.classes), np.asarray(new.classes)):
        return {}
    both = pd.concat([_shared_slopes(old), _shared_slopes(new)], axis=1, join="inner")
    change = (both[1] - both[0]).abs() / both.abs().max(axis=1)
    moved = change[change > 1e-9].sort_values(ascending=False).index
    return dict(zip(moved, both.loc[moved].to_numpy().tolist(), strict=True))


def _shared_slopes(model: Model) -> pd.Series:
    slopes, names = model.coefficients.slopes[-1], list(model.encoder.names)
    if model.classes is not None and len(slopes) > 1:
        names = [f"{name} ({label})" for label in model.classes for name in names]
    return pd.Series(slopes.ravel(), names)
