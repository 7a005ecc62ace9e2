"""Settings that are checked against a declaration, with one line that says what is wrong."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from mtl_dask.errors import SettingsError


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @classmethod
    def checked(
        cls, fields: Any, within: Sequence[str] = (), context: Mapping[str, Any] | None = None
    ) -> Self:
        """`within` are the keys above this section, for the message."""
        try:
            return cls.model_validate(fields, context=context)
        except ValidationError as error:
            # A misspelt key is also a missing one, and its spelling is the more useful to hear of.
            first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        problem, path = first["msg"].removeprefix("Value error, "), first["loc"]
        if first["type"] == "extra_forbidden":
            problem = unknown_key(str(path[-1]), _keys(cls, path[:-1]))
        elif first["type"] == "missing":
            problem = "this key is required"
        elif first["type"] == "model_type":
            problem = f"this must hold keys, such as {_keys(cls, path)[-1]}"
        place = ".".join(map(str, [*within, *path]))
        raise SettingsError(f"{place}: {problem}" if place else problem)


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
