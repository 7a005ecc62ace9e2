"""Which column plays which part."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, Self

from mtl_dask.errors import DataError, MissingColumnError
from mtl_dask.formula.operations import Expression, as_tuples, columns_of

#: What pandas and Dask call the row numbers that they save.
_ROW_NUMBER = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")


@dataclass(frozen=True)
class Roles:
    """What the user says about a table's columns. Features default to all the others."""

    task: str | None = None
    target: tuple[str, ...] = ()
    features: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    weight: str | None = None
    offset: str | None = None
    #: Carried beside the rows without being features: keys, time, groups.
    keep: tuple[str, ...] = ()

    @property
    def required(self) -> tuple[str, ...]:
        """The columns that every file must have. Where one lacks another, that is all gaps."""
        single = (self.task, self.weight, self.offset)
        return (*(name for name in single if name is not None), *self.target)

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that is asked for by name, once each."""
        names = (*self.required, *(self.features or ()), *self.categorical, *self.keep)
        return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Schema:
    """What the blocks of a source hold."""

    #: The columns of `Block.X`.
    numeric: tuple[str, ...]
    #: Features that `Block.columns` holds until they are encoded.
    categorical: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    task: str | None = None
    #: Several names mean a 2-D y.
    target: tuple[str, ...] = ()
    weight: str | None = None
    offset: str | None = None
    keep: tuple[str, ...] = ()
    #: Tables have names of their own, and may have gaps. Arrays are matched by position.
    tabular: bool = False
    #: Each feature of times whose zone is known, and that zone: see `core.zones`.
    zones: tuple[tuple[str, str], ...] = ()
    #: How text files were read, so that later ones can be read alike: the `ReadOptions` that say
    #: what a cell means, and the form that each column of dates had.
    read_options: tuple[tuple[str, Any], ...] = field(default=(), compare=False)
    date_formats: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    #: Whether the weights count repeated rows, and are not precisions.
    frequency_weights: bool = False
    #: The categories that group the rows, and so become no columns.
    groups: tuple[str, ...] = ()
    #: Models of format 1 match labels as written, and give an unseen level no column.
    exact_labels: bool = False
    #: Each computed column and its expression, and the kind of each raw column that those read.
    derived: tuple[tuple[str, Expression], ...] = ()
    inputs: tuple[tuple[str, str], ...] = ()
    #: Those that `features.drop` took away.
    dropped: tuple[str, ...] = field(default=(), compare=False)
    #: The columns that held true and false.
    booleans: tuple[str, ...] = field(default=(), compare=False)

    @property
    def features(self) -> tuple[str, ...]:
        return self.numeric + self.categorical + self.dates

    @property
    def categories(self) -> tuple[str, ...]:
        """The categorical columns whose levels are counted."""
        return tuple(name for name in self.categorical if name not in self.groups)

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that is read, once each."""
        roles = (self.task, self.weight, self.offset)
        names = (*self.features, *self.target, *self.keep, *(r for r in roles if r is not None))
        return tuple(dict.fromkeys(names))

    @property
    def required(self) -> tuple[str, ...]:
        """Unlike `Roles`, a schema demands all its columns of every file."""
        return self.columns

    def for_scoring(self, keep: tuple[str, ...] = ()) -> Self:
        """The columns that a model trained on this schema needs in order to predict."""
        return replace(self, target=(), weight=None, keep=keep)

    def underived(self) -> Self:
        """The raw columns that these are, or are computed from."""
        if not (derived := dict(self.derived)):
            return self
        needed = {raw for name in self.columns for raw in columns_of(derived.get(name))}
        needed -= {*self.features, self.task, self.weight, self.offset}
        fields: dict[str, Any] = {
            role: None for role in ("task", "weight", "offset") if getattr(self, role) in derived
        }
        for kind in ("numeric", "categorical", "dates", "keep"):
            own = (name for name in getattr(self, kind) if name not in derived)
            fields[kind] = (*own, *(n for n, k in self.inputs if k == kind and n in needed))
        return replace(self, **fields, derived=(), inputs=())

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**with_tuples({"exact_labels": True} | fields))


def with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Fields from JSON, with tuples in the place of lists."""

    return {name: as_tuples(value) for name, value in fields.items()}


def is_row_number(name: str) -> bool:
    """Such a column is a feature only if it is asked for."""
    return _ROW_NUMBER.fullmatch(name) is not None


@lru_cache(maxsize=8)
def positional_names(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{position}" for position in range(count))


def require_columns(wanted: Iterable[str], present: Sequence[str], origin: str = "") -> None:
    counts = Counter(present)
    for name in wanted:
        if counts[name] > 1:
            raise DataError(f"{origin or 'the data'} has {counts[name]} columns called {name!r}")
        if counts[name] == 0:
            close = get_close_matches(name, present, n=1)
            shown = ", ".join(present[:8]) + (", …" if len(present) > 8 else "")
            hint = f"did you mean {close[0]!r}?" if close else f"it has {shown}"
            raise MissingColumnError(f"{origin or 'the data'} has no column {name!r}: {hint}")
