"""A first pipeline file for some data."""

import json
import os
from pathlib import Path
from typing import Any

from mtl_dask.core.schema import Roles, Schema
from mtl_dask.errors import SettingsError
from mtl_dask.io.files import ReadOptions, open_files

_TEMPLATE = """\
name: {name}
data:
{data}
# model: {{type: psvr}}  # by default psvr, or psvc for a target of text or booleans
workdir: work  # the store, caches, registry and run records

# scoring: {{source: to-score/*.parquet, out: scores.parquet, keys: []}}
# schedule: {{cron: "0 3 * * *", timezone: UTC}}
# hooks: {{failed: ./alert.sh, rejected: ./alert.sh}}
"""
_DATED = """\
# window: {days: 90, exclude: []}
# checks: {max_age_days: 2}
"""


def starter(
    location: str, file: Path, named: dict[str, str | None], reading: dict[str, Any]
) -> str:
    """The text of the file. `named` has the task, target and time; the rest are guessed."""
    target = tuple(filter(None, [named["target"]]))
    roles = Roles(named["task"], target, keep=tuple(filter(None, [named["time"]])))
    schema = open_files([location], roles, ReadOptions(**reading)).schema
    if "://" not in location:
        location = os.path.relpath(location, file.parent)
    lines = [_line("source", location)]
    chosen = {role: name for role, name in named.items() if name}
    if schema.tabular:
        guessed = _guess(schema, chosen)
        lines += [_line(role, name) for role, name in chosen.items()]
        lines += [_line(role, name) + "  # a guess: check it" for role, name in guessed.items()]
        chosen |= guessed
        lines.append(_line("features", [n for n in schema.features if n not in chosen.values()]))
    lines += [_line(name, value) for name, value in reading.items()]
    text = _TEMPLATE.format(name=_quoted(file.stem), data="\n".join(lines))
    return text + _DATED * ("time" in chosen)


def _guess(schema: Schema, chosen: dict[str, str]) -> dict[str, str]:
    """Tables tend to begin with their keys and to end with their outcome."""
    guessed: dict[str, str] = {}
    candidates = {
        "task": schema.categorical + schema.numeric,
        "target": schema.numeric[::-1] + schema.categorical[::-1],
        "time": schema.dates,
    }
    for role, names in candidates.items():
        free = [name for name in names if name not in guessed.values()]
        if role not in chosen and free:
            guessed[role] = free[0]
        elif role not in chosen and role != "time":
            raise SettingsError(f"no column is left to be the {role}")
    return guessed


def _line(key: str, value: Any) -> str:
    return f"  {key}: {_quoted(value)}"


def _quoted(value: Any) -> str:
    """JSON is YAML, and keeps any column's name as text."""
    return json.dumps(value, ensure_ascii=False)
