"""The settings for reading files. The defaults read any file that is not ambiguous."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mtl_dask.errors import SettingsError

Format = Literal["parquet", "csv", "svmlight"]
Incomplete = Literal["refuse", "skip"]


@dataclass(frozen=True)
class ReadOptions:
    #: By default, each file's extension tells.
    format: Format | None = None
    #: By default a comma, semicolon, tab or bar: whichever separates the named columns.
    delimiter: str | None = None
    decimal: Literal[".", ","] = "."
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
        try:
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        except LookupError as error:
            raise SettingsError(f"there is no encoding called {self.encoding!r}") from error


DEFAULTS = ReadOptions()
