"""A pipeline's `cluster:` section. Importing this brings in neither Dask nor NumPy."""

import os
import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from mtl_dask.core.settings import Section
from mtl_dask.errors import SettingsError

LOCAL = "local"


#: Each timeout's default: for a cluster that is there already, and for one that has to queue.
_TIMEOUTS = {"connect": (10, 10), "worker": (30, 3600), "recovery": (600, 3600)}
_OF_A_NEW_CLUSTER = ("type", "options", "workers", "adapt", "unauthenticated")


class Adapt(Section):
    minimum: int = Field(default=0, ge=0)
    maximum: int = Field(ge=1)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.minimum > self.maximum:
            raise ValueError("minimum is above maximum")
        return self


class ClusterSettings(Section):
    #: Of a running scheduler, or the path of its scheduler file.
    address: str | None = Field(default=None, min_length=1)
    #: The cluster to start for a run: local, or the dotted name of a Dask cluster class.
    type: str = LOCAL
    #: The arguments of that class. They may hold secrets, so they are never shown or recorded.
    options: dict[str, Any] = Field(default_factory=dict, repr=False, exclude=True)
    workers: int | None = Field(default=None, ge=1)
    adapt: Adapt | None = None
    #: Allows a cluster that runs the code of anyone who can reach it.
    unauthenticated: bool = False
    connect_timeout: PositiveFloat | None = None
    #: For the first worker.
    worker_timeout: PositiveFloat | None = None
    #: For a worker when all were lost, or for a scheduler that has stopped answering.
    recovery_timeout: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {} if given == LOCAL else {"address": given}
        return given

    @field_validator("address")
    @classmethod
    def _located(cls, address: str | None, info: ValidationInfo) -> str | None:
        return address and _checked_address(address, (info.context or {}).get("base", ""))

    @field_validator("type")
    @classmethod
    def _is_dotted(cls, name: str) -> str:
        if name != LOCAL and not re.fullmatch(r"\w+(\.\w+)+", name):
            raise ValueError("give local, or a class such as dask_jobqueue.SLURMCluster")
        return name

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if self.address and (others := sorted(self.model_fields_set & set(_OF_A_NEW_CLUSTER))):
            raise ValueError(f"address is for a running cluster, and {others[0]} for a new one")
        if self.workers and self.adapt:
            raise ValueError("give workers, for a fixed number, or adapt, but not both")
        return self

    def timeout(self, kind: str) -> float:
        """In seconds: from the section, else from the environment, else the default."""
        variable = f"MTL_DASK_{kind.upper()}_TIMEOUT"
        running, queueing = _TIMEOUTS[kind]
        default = running if self.type == LOCAL else queueing
        try:
            return float(getattr(self, f"{kind}_timeout") or os.environ.get(variable) or default)
        except ValueError:
            raise SettingsError(f"{variable} must be a number of seconds") from None

    def at(self, address: str) -> Self:
        """The cluster that `--scheduler` names, with these timeouts."""
        kept = self.model_dump(include={f"{kind}_timeout" for kind in _TIMEOUTS})
        where = {} if address == LOCAL else {"address": _checked_address(address, "")}
        return self.model_validate(kept | where)


def is_scheduler_file(address: str) -> bool:
    return ":" not in address or address.startswith(("/", ".", "~"))


def _checked_address(address: str, base: Path | str) -> str:
    if not address:
        raise SettingsError("the scheduler's address is empty")
    if is_scheduler_file(address):
        return str(Path(base, Path(address).expanduser()).absolute())
    if "@" in address:
        raise SettingsError("a scheduler's address holds no credentials: Dask uses certificates")
    return address
