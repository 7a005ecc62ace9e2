"""The settings for reading files. The defaults read any file that is not ambiguous."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

from mtl_dask.errors import SettingsError

Format = Literal["parquet", "csv", "svmlight"]
Incomplete = Literal["refuse", "skip"]
#: The settings that say what a cell means, which a model keeps. It does not keep the encoding:
#: under the wrong one, a later file would give other labels and no error.
_REMEMBERED = ("decimal", "thousands", "date_format", "null_values")


class _Default(str):
    """A value that was not asked for, and so gives way to a model's."""


@dataclass(frozen=True)
class ReadOptions:
    #: By default, each file's extension tells.
    format: Format | None = None
    #: By default a comma, semicolon, tab or bar: whichever separates the named columns.
    delimiter: str | None = None
    #: A point or a comma.
    decimal: str = _Default(".")
    #: The character that groups digits, as the comma does in 1,234.5.
    thousands: str | None = None
    encoding: str = "utf-8"
    #: As for `strptime`. By default any usual form, if the whole column leaves no doubt.
    date_format: str | None = None
    #: What means missing, besides an empty cell. By default NA, n/a, null, NaN and the like.
    null_values: tuple[str, ...] | None = None
    #: What becomes of a row without a task or a target: an error, or set aside and counted.
    incomplete: Incomplete = "refuse"
    #: For obstore's client, such as `endpoint` and `region`. They may hold secrets.
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        choices = {
            "format": (*get_args(Format), None),
            "decimal": (".", ","),
            "incomplete": get_args(Incomplete),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                listed = " or ".join(map(repr, filter(None, allowed)))
                raise SettingsError(f"{name} must be {listed}, not {value!r}")
        if self.delimiter in ("\\t", "tab"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and len(self.delimiter.encode()) != 1:
            raise SettingsError(f"delimiter must be one ASCII character, not {self.delimiter!r}")
        if self.thousands == self.decimal:
            raise SettingsError(f"thousands and decimal cannot both be {self.decimal!r}")
        if isinstance(self.null_values, str):
            raise SettingsError(f"null_values must be a list, such as [{self.null_values!r}]")
        if self.null_values is not None:
            object.__setattr__(self, "null_values", tuple(self.null_values))
        try:
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        except LookupError as error:
            raise SettingsError(f"there is no encoding called {self.encoding!r}") from error

    @property
    def remembered(self) -> tuple[tuple[str, Any], ...]:
        """What a model keeps of them, as `Schema.read_options`."""
        pairs = ((name, getattr(self, name)) for name in _REMEMBERED)
        return tuple(pair for pair in pairs if pair[1] != getattr(DEFAULTS, pair[0]))

    def with_remembered(self, remembered: Iterable[tuple[str, Any]]) -> Self:
        """With a model's settings in the place of those that were not given."""
        values = {name: v for name, v in remembered if getattr(self, name) in (None, ".")}
        if not isinstance(self.decimal, _Default) or self.thousands:
            # The two marks only make sense together.
            values = {name: values[name] for name in values.keys() - {"decimal", "thousands"}}
        return replace(self, **values)


DEFAULTS = ReadOptions()
