"""From YAML or flags to a pipeline, or to one line that says what is wrong."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from mtl_dask.errors import SettingsError, first_line
from mtl_dask.pipeline.config.spec import Pipeline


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
        raise SettingsError(f"{origin} is not YAML: {first_line(error)}") from None


def build_pipeline(fields: Mapping[str, Any], base: Path = Path()) -> Pipeline:
    return Pipeline.checked(fields, context={"base": base})
