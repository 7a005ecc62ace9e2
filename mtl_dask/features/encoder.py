"""All the feature steps of one model."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from mtl_dask.block import Block
from mtl_dask.schema import Schema


@dataclass(frozen=True)
class Encoder:
    #: The raw columns that it takes.
    schema: Schema

    @property
    def names(self) -> tuple[str, ...]:
        """The encoded features."""
        return self.schema.numeric

    @property
    def shared_only(self) -> np.ndarray:
        """Which encoded features have no per-task part."""
        return np.zeros(len(self.names), bool)

    def encoded_schema(self, schema: Schema) -> Schema:
        return replace(schema, numeric=self.names, categorical=(), dates=())

    def encode(self, block: Block) -> Iterator[Block]:
        """The same rows in order, with X holding the encoded features."""
        yield block

    def to_document(self) -> dict[str, Any]:
        """JSON values and arrays."""
        return {"schema": asdict(self.schema)}

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        return cls(Schema.from_json(document["schema"]))
