"""All the feature steps of one model."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.block import BLOCK_BYTES, Block
from mtl_dask.core.matrices import column_of, select_columns
from mtl_dask.core.schema import Schema, with_tuples
from mtl_dask.features.assembly import assemble, has_nan
from mtl_dask.features.categories import Vocabulary
from mtl_dask.features.dates import DATE_COLUMNS, chosen_columns, date_columns, distinct_days
from mtl_dask.features.groups import Group
from mtl_dask.features.maps import FeatureMap
from mtl_dask.features.periods import TIME
from mtl_dask.features.settings import FeatureSettings, GroupedSettings
from mtl_dask.features.summary import Summary
from mtl_dask.formula.dates import DATE_PARTS
from mtl_dask.kernels.compilation import frozen_floats

#: By default a category has as many columns as keep the moments under this size, within bounds.
MOMENT_BYTES = 2**29
FEWEST_LEVELS, MOST_LEVELS = 12, 100
#: The share of the rows that a level needs by default, once its category has too many.
LEAST_SHARE = 1 / 400


@dataclass(frozen=True, eq=False)
class Encoder:
    """Encoded columns come in this order: numbers or their map, dates, gap flags, categories."""

    #: The raw columns that it takes.
    schema: Schema
    #: What fills a gap, laid out as in `Summary`. With None, gaps stay and the fit refuses them.
    means: np.ndarray | None = None
    #: The numeric and date columns that had gaps in training, and so have an indicator.
    flagged: tuple[str, ...] = ()
    #: For each date, the positions in DATE_COLUMNS that it becomes.
    date_parts: tuple[list[int], ...] = ()
    vocabularies: tuple[Vocabulary, ...] = ()
    map: FeatureMap | None = None
    #: The raw columns whose encoded features have no per-task part.
    shared: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    #: The number or date along which levels drift. It becomes TIME, and no feature of itself.
    time: str | None = None

    @classmethod
    def of_numbers(cls, schema: Schema, settings: FeatureSettings) -> Self:
        """For features that are numbers with no gaps, which need no look at the rows."""
        return cls(schema, shared=settings.shared_only, groups=_named_groups(settings))

    @classmethod
    def from_summary(cls, summary: Summary, settings: FeatureSettings) -> Self:
        """Every step but the map, which `fit_encoder` adds."""
        schema, time = summary.schema, getattr(settings, "time", None)
        means = summary.means[len(schema.numeric) :].reshape(-1, len(DATE_COLUMNS))
        dates = zip(schema.dates, summary.latest - summary.earliest, means, strict=True)
        encoder = cls(
            schema,
            summary.means,
            flagged=tuple(name for name in summary.columns_with_gaps if name != time),
            date_parts=tuple(
                chosen_columns(settings.date_parts, spans, own, name == time)
                for name, spans, own in dates
            ),
            shared=settings.shared_only,
            time=time,
        )
        most, vocabularies, groups = settings.max_levels, [], list(_named_groups(settings))
        limit = (
            settings.most_levels
            if isinstance(settings, GroupedSettings) and most == "auto"
            else None
        )
        for counts in summary.counts:
            if limit and len(counts.levels) > limit:
                counts.require_repeats()
                groups.append(Group((counts.name,), is_category=True))
        summary = replace(
            summary, counts=tuple(c for c in summary.counts if not limit or len(c.levels) <= limit)
        )
        if most == "auto":
            most = _affordable_levels(summary, len(encoder.names))
        for counts in summary.counts:
            fewest = settings.min_count
            if settings.max_levels == "auto" and len(counts.levels) > most:
                # The head of a long, flat tail is an arbitrary choice that only adds noise.
                fewest = max(fewest, int(np.ceil(LEAST_SHARE * counts.rows.sum())))
            vocabularies.append(Vocabulary.from_counts(counts, most, fewest))
        return replace(encoder, vocabularies=tuple(vocabularies), groups=tuple(groups))

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """The numeric columns but for the time."""
        return tuple(name for name in self.schema.numeric if name != self.time)

    @cached_property
    def fills(self) -> np.ndarray | None:
        """What fills a gap in each of those."""
        is_number = [name != self.time for name in self.schema.numeric]
        return None if self.means is None else self.means[np.flatnonzero(is_number)]

    @cached_property
    def _columns(self) -> list[tuple[str, str]]:
        """The name of each encoded feature, and of the raw column that it comes from."""
        columns = [(name, name) for name in self.numbers]
        if self.map is not None:
            columns = self.map.columns(self.numbers)
        for name, parts in zip(self.schema.dates, self.date_parts, strict=True):
            columns += [(f"{name} ({DATE_COLUMNS[part]})", name) for part in parts]
        columns += [(f"{name} (missing)", name) for name in self.flagged]
        return columns + [(name, v.name) for v in self.vocabularies for name in v.names]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The encoded features."""
        return tuple(name for name, _ in self._columns)

    @property
    def origins(self) -> tuple[str, ...]:
        """The raw column behind each encoded feature; "" where a map mixes several."""
        return tuple(origin for _, origin in self._columns)

    @property
    def shared_only(self) -> tuple[int, ...]:
        """The positions of the encoded features that have no per-task part."""
        origins = self.origins if self.shared else ()
        return tuple(j for j, origin in enumerate(origins) if origin in self.shared)

    @cached_property
    def reference_levels(self) -> frozenset[int]:
        """The position of the first of each set of indicators that add up to one."""
        weekday = DATE_PARTS["weekday"][0]
        firsts = {f"{name} ({weekday})" for name in self.schema.dates}
        firsts |= {each.names[0] for each in self.vocabularies if each.names}
        return frozenset(j for j, name in enumerate(self.names) if name in firsts)

    @property
    def expands(self) -> bool:
        """Whether it does more than fill gaps."""
        return bool(self.flagged or self.date_parts or self.vocabularies or self.map or self.time)

    def encoded_schema(self, schema: Schema) -> Schema:
        counts = self.schema.frequency_weights
        return replace(
            schema,
            numeric=self.names,
            categorical=(),
            dates=(),
            groups=(),
            frequency_weights=counts,
        )

    def with_group_labels(self, block: Block, training: bool = True) -> Block:
        """Among its columns, under the groups' names."""
        labels = {
            group.name: group.labels(block, self.schema.task, training) for group in self.groups
        }
        return replace(block, columns={**block.columns, **labels})

    def with_time(self, block: Block) -> Block:
        """As TIME among its columns, and not in X."""
        if self.time is None:
            return block
        X, numeric = block.X, self.schema.numeric
        if self.time in numeric:
            times = column_of(X, numeric.index(self.time)).astype(np.float64)
            block.require(~np.isinf(times), f"column {self.time!r} holds infinity")
            X = select_columns(X, np.flatnonzero([name != self.time for name in numeric]))
        else:
            codes, days = distinct_days(self.time, block)
            times = days.take(codes)
        return replace(block, X=X, columns={**block.columns, TIME: times})

    def encode(self, block: Block) -> Iterator[Block]:
        """The same rows in order, with X holding the encoded features."""
        block = self.with_time(block)
        if len(self.names) == len(self.numbers) and not (self.map or self._has_gaps(block.X)):
            yield block
            return
        levels = sum(len(vocabulary.shares) for vocabulary in self.vocabularies)
        entries = len(self.names) - levels + len(self.vocabularies)
        # An entry costs half as much again in CSR, and much more than that to work on.
        sparse = len(self.names) > max(32, 3 * entries)
        row_bytes = 12 * entries if sparse else 8 * len(self.names)
        if sp.issparse(block.X) and self.map is not None and self.map.keeps_zeros:
            row_bytes = 12 * block.X.nnz * len(self.names) // np.prod(block.X.shape)
        rows = BLOCK_BYTES // max(1, row_bytes)
        for piece in block.split(rows) if len(block) > rows else [block]:
            yield replace(piece, X=self._encoded(piece, sparse))

    def unseen_levels(self, block: Block) -> dict[str, np.ndarray]:
        """For each category that has a new level, which rows get its training mean."""
        masks = {vocabulary.name: vocabulary.unseen(block) for vocabulary in self.vocabularies}
        return {name: mask for name, mask in masks.items() if mask is not None}

    def _has_gaps(self, X: Any) -> bool:
        return self.means is not None and not sp.issparse(X) and has_nan(frozen_floats(X))

    def _encoded(self, block: Block, sparse: bool) -> Any:
        X, numeric, means = block.X, self.numbers, self.means
        if means is None or self.fills is None or sp.issparse(X):
            assert self.map is not None
            return self.map.apply(block, numeric)
        positions = [numeric.index(name) for name in self.flagged if name in numeric]
        fill, dates, flags = self.fills, [], [np.isnan(X[:, positions])]
        if self.map is not None:
            X = self.map.apply(replace(block, X=np.where(np.isnan(X), fill, X)), numeric)
            fill = np.zeros(X.shape[1])
        date_means = means[len(self.schema.numeric) :].reshape(-1, len(DATE_COLUMNS))
        for name, parts, mean in zip(self.schema.dates, self.date_parts, date_means, strict=True):
            codes, days = distinct_days(name, block)
            gap = np.isnan(days)[:, None]
            dates.append(np.where(gap, mean, date_columns(days))[:, parts].take(codes, axis=0))
            if name in self.flagged:
                flags.append(gap[codes])
        extra = np.hstack([*dates, *flags], dtype=np.float64)
        codes_by_column = [vocabulary.codes(block) for vocabulary in self.vocabularies]
        shares = [vocabulary.shares for vocabulary in self.vocabularies]
        return assemble(X, fill, extra, codes_by_column, shares, sparse)

    def to_document(self) -> dict[str, Any]:
        """JSON values and arrays."""
        return asdict(self)

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        schema = Schema.from_json(document["schema"])
        exact = {"exact": schema.exact_labels}
        return cls(
            schema,
            document["means"],
            tuple(document["flagged"]),
            tuple(document["date_parts"]),
            tuple(Vocabulary(**fields | exact) for fields in document["vocabularies"]),
            document["map"] and FeatureMap(**document["map"]),
            tuple(document["shared"]),
            tuple(Group(**with_tuples(fields)) for fields in document.get("groups", ())),
            document.get("time"),
        )


def _named_groups(settings: FeatureSettings) -> tuple[Group, ...]:
    return tuple(map(Group, settings.groups)) if isinstance(settings, GroupedSettings) else ()


def _affordable_levels(summary: Summary, other_columns: int) -> int:
    """Moments take tasks × width² × 4 bytes, so many tasks leave room for few levels."""
    room = np.sqrt(MOMENT_BYTES / (4 * max(1, len(summary.tasks)))) - other_columns
    sizes = np.array([len(counts.levels) for counts in summary.counts])
    caps = range(MOST_LEVELS, FEWEST_LEVELS, -1)
    return next((cap for cap in caps if np.minimum(sizes, cap).sum() <= room), FEWEST_LEVELS)
