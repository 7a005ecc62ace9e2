"""From YAML or flags to a pipeline, or to one line that says what is wrong."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from mtl_dask.errors import SettingsError
from mtl_dask.pipeline.spec import Pipeline


def load_pipeline(path: Path | str) -> Pipeline:
    """Paths in the file are relative to it, and its name is the pipeline's unless it has one."""
    path = Path(path)
    fields = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(fields, dict):
        raise SettingsError(f"{path} must hold keys, such as name, data, model and workdir")
    given = {key: value for key, value in fields.items() if value is not None}
    try:
        return build_pipeline({"name": path.stem} | given, path.parent)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def parse_yaml(text: bytes | str, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        # The parser's own messages quote values, which may be secrets.
        problem = "a key is repeated" if isinstance(error, DuplicateKeyError) else error.problem
        raise SettingsError(f"{origin}, line {error.problem_mark.line + 1}: {problem}") from None
    except (YAMLError, ValueError) as error:
        raise SettingsError(f"{origin} is not YAML: {str(error).splitlines()[0]}") from None


def build_pipeline(fields: Mapping[str, Any], base: Path = Path()) -> Pipeline:
    try:
        return Pipeline.model_validate(fields, context={"base": base})
    except ValidationError as error:
        # A misspelt key is also a missing one, and its spelling is the more useful to hear of.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = unknown_key(str(first["loc"][-1]), _keys(Pipeline, first["loc"][:-1]))
        elif first["type"] == "missing":
            problem = "this key is required"
        elif first["type"] == "model_type":
            problem = f"this must hold keys, such as {_keys(Pipeline, first['loc'])[-1]}"
        place = ".".join(map(str, first["loc"]))
        raise SettingsError(f"{place}: {problem}" if place else problem) from None


def unknown_key(key: str, known: Iterable[str]) -> str:
    close = get_close_matches(key, known := list(known), n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
    return f"unknown key; {hint}"


def _keys(kind: Any, path: Sequence[str | int]) -> list[str]:
    """The keys of the section at a path."""
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return list(dict.fromkeys(key for part in get_args(kind) for key in _keys(part, path)))
    if path and path[0] in kind.model_fields:
        return _keys(kind.model_fields[str(path[0])].annotation, path[1:])
    return list(kind.model_fields)
