"""A first pipeline file for some data."""

import json
import os
from pathlib import Path
from typing import Any

from mtl_dask.core.schema import Roles, Schema
from mtl_dask.errors import SettingsError
from mtl_dask.io.files import ReadOptions, open_files
from mtl_dask.pipeline.config.proposals import proposed_family, proposed_groups, some_rows

_TEMPLATE = """\
name: {name}
data:
{data}
{model}
workdir: work  # the store, caches, registry and run records

# scoring: {{source: to-score/*.parquet, out: scores.parquet, keys: []}}
# schedule: {{cron: "0 3 * * *", timezone: UTC}}
# hooks: {{failed: ./alert.sh, rejected: ./alert.sh, decayed: ./alert.sh}}
"""
_GUESS = "  # a guess: check it"
_NO_MODEL = "# model: {groups: [], family: gaussian}"
_DATED = """\
# window: {days: 90, exclude: []}
# checks: {max_age_days: 2}
"""


def starter(given: str, file: Path, named: dict[str, str | None], reading: dict[str, Any]) -> str:
    """The text of the file. `named` has the task, target and time; the rest are guessed."""
    target = tuple(filter(None, [named["target"]]))
    roles = Roles(named["task"], target, keep=tuple(filter(None, [named["time"]])))
    schema = open_files([given], roles, ReadOptions(**reading)).schema
    lines = [_line("source", given if "://" in given else os.path.relpath(given, file.parent))]
    chosen = {role: name for role, name in named.items() if name}
    model: dict[str, Any] = {}
    if schema.tabular:
        guessed = _guess(schema, chosen)
        lines += [_line(role, name) for role, name in chosen.items()]
        lines += [_line(role, name) + _GUESS for role, name in guessed.items()]
        chosen |= guessed
        features = [name for name in schema.features if name not in chosen.values()]
        rows = some_rows(open_files([given], Roles(), ReadOptions(**reading)))
        if chosen["task"] in rows and chosen["target"] in rows:
            model["groups"] = proposed_groups(rows, chosen["task"], features)
            model["family"] = proposed_family(rows[chosen["target"]], rows[chosen["task"]])
        lines.append(_line("features", [n for n in features if n not in model.get("groups", ())]))
    lines += [_line(name, value) for name, value in reading.items()]
    guesses = [_line(key, value) + _GUESS for key, value in model.items() if value]
    section = "\n".join(["model:", *guesses]) if guesses else _NO_MODEL
    text = _TEMPLATE.format(name=_quoted(file.stem), data="\n".join(lines), model=section)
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
