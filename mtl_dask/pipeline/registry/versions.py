"""Immutable model versions, and a numbered log whose last entry says which is the champion.

Each change is the create-only write of one entry. So it is atomic, it cannot undo another that
was made meanwhile, and the log is the audit trail.
"""

import hashlib
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self
from uuid import uuid4

from mtl_dask.core.threads import thread_map
from mtl_dask.errors import SettingsError, StorageError
from mtl_dask.model import Model, read_model, write_model
from mtl_dask.model.archive import HEADER
from mtl_dask.pipeline.registry.record import Outcome, now
from mtl_dask.pipeline.registry.workdir import packed, unpacked, write_document
from mtl_dask.storage.folder import Folder
from mtl_dask.storage.model_files import read_checked, read_document

_LINEAGE = "version.json"
#: What a version may keep beside its models: some of its rows, and the means of its tasks.
DOCUMENTS = ("reference", "means")


@dataclass(frozen=True)
class Version:
    number: int
    #: Its folder under versions/, and the checksum of the lineage there, which has the models'.
    folder: str
    sha256: str
    #: A digest of the rows and settings that it follows from.
    inputs: str
    #: What the run that added it decided.
    outcome: str = ""


@dataclass(frozen=True)
class State:
    champion: Version | None = None
    pinned: bool = False
    latest: Version | None = None
    #: How many versions in a row the gate has rejected.
    rejections: int = 0

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        champion, latest = (fields[k] and Version(**fields[k]) for k in ("champion", "latest"))
        return cls(champion, fields["pinned"], latest, fields["rejections"])


@dataclass(frozen=True)
class Entry:
    #: "add", "promote", "rollback", "release" or "prune", and the versions that it concerns.
    action: str
    versions: list[int]
    state: State
    reason: str = ""
    at: str = field(default_factory=now)
    by: str = field(
        default_factory=lambda: f"{os.getenv('USER', os.getuid())}@{socket.gethostname()}"
    )


@dataclass(frozen=True)
class Registry:
    folder: Folder

    def state(self) -> State:
        return self._head()[1]

    def log(self) -> list[Entry]:
        return thread_map(self._entry, range(1, self._head()[0] + 1))

    def versions(self) -> dict[int, Version]:
        """Those that have not been pruned, oldest first."""
        versions = {}
        for entry in self.log():
            if entry.action == "add" and entry.state.latest:
                versions[entry.state.latest.number] = entry.state.latest
            elif entry.action == "prune":
                versions = {n: v for n, v in versions.items() if n not in entry.versions}
        return versions

    def find(self, number: int | None = None) -> Version:
        """A version by its number, or else the champion."""
        if number is None:
            if (champion := self.state().champion) is None:
                raise StorageError(f"{self.folder} has no champion: no run has promoted a model")
            return champion
        if number not in (versions := self.versions()):
            known = ", ".join(map(str, list(versions)[-10:])) or "none"
            raise SettingsError(f"there is no version {number}; the latest are {known}")
        return versions[number]

    def place(self, version: Version) -> Folder:
        return self.folder / "versions" / version.folder

    def lineage(self, version: Version) -> dict[str, Any]:
        return read_document(self.place(version), _LINEAGE, version.sha256)

    def model(self, version: Version, name: str = "model") -> Model:
        """The version's "model", or its "trial", which was fitted without the held-out rows."""
        self.require_intact(version, name)
        return read_model(self.place(version) / name)

    def require_intact(self, version: Version, name: str = "model") -> None:
        """The model's header, which has the checksum of its arrays."""
        read_checked(self.place(version) / name, HEADER, self.lineage(version)["checksums"][name])

    def reference(self, version: Version) -> Any:
        """The document of the rows that the version keeps, or None."""
        return self.document(version, "reference")

    def document(self, version: Version, name: str) -> Any:
        """One of `DOCUMENTS`, or None if the version lacks it."""
        if (checksum := self.lineage(version).get(f"{name}_sha256")) is None:
            return None
        return unpacked(read_checked(self.place(version), name, checksum))

    def write(
        self,
        models: Mapping[str, Model],
        kept: Mapping[str, Any],
        lineage: Mapping[str, Any],
        inputs: str,
    ) -> Version:
        """Store a version, which has no number and does not count until it is added."""
        version, checksums = Version(0, uuid4().hex[:16], "", inputs), {}
        folder = self.place(version)
        for name, model in models.items():
            write_model(model, folder / name)
            checksums[name] = hashlib.sha256((folder / name).read(HEADER)).hexdigest()
        fields = {**lineage, "checksums": checksums}
        for name, document in kept.items():
            folder.write(name, body := packed(document))
            fields[f"{name}_sha256"] = hashlib.sha256(body).hexdigest()
        return replace(version, sha256=write_document(folder, _LINEAGE, "version", fields))

    def add(self, version: Version, seen: State, objection: str, counts: bool = True) -> Entry:
        """Add a version, and promote it unless the gate objects or things are not as were `seen`.

        An objection that `counts` brings the champion closer to being stale.
        """

        def change(state: State) -> Entry:
            outcome, reason = Outcome.PROMOTED, ""
            if objection:
                outcome, reason = Outcome.REJECTED, objection
            elif state.pinned:
                outcome, reason = Outcome.PINNED, "the champion is pinned until it is released"
            elif (state.champion, state.latest) != (seen.champion, seen.latest):
                outcome = Outcome.REJECTED
                reason = "the registry changed while this run was at work"
            number = state.latest.number + 1 if state.latest else 1
            added = replace(version, number=number, outcome=outcome)
            rejections = state.rejections + bool(objection and counts)
            after = replace(state, latest=added, rejections=rejections)
            if outcome == Outcome.PROMOTED:
                after = State(added, False, added)
            return Entry("add", [number], after, reason)

        return self._commit(change)

    def promote(self, number: int, reason: str = "") -> Entry:
        """Make a version the champion, whatever the gate said. A pin stays."""

        def change(state: State) -> Entry:
            after = replace(state, champion=self._fit_to_serve(number), rejections=0)
            return Entry("promote", [number], after, reason)

        return self._commit(change)

    def rollback(self, number: int | None = None, reason: str = "") -> Entry:
        """Go back to a version, by default the champion before this one, and pin it."""

        def change(state: State) -> Entry:
            if (target := self.previous() if number is None else number) is None:
                raise SettingsError("there is no earlier champion to go back to")
            after = replace(state, champion=self._fit_to_serve(target), pinned=True, rejections=0)
            return Entry("rollback", [target], after, reason)

        return self._commit(change)

    def release(self, reason: str = "") -> Entry:
        def change(state: State) -> Entry:
            if not state.pinned or state.champion is None:
                raise SettingsError("the champion is not pinned")
            return Entry("release", [state.champion.number], replace(state, pinned=False), reason)

        return self._commit(change)

    def prune(self, keep: int) -> list[int]:
        """Keep only the newest versions, the champion and the one before it. Needs the lock."""

        def change(state: State) -> Entry:
            used = {self.previous(), state.champion and state.champion.number}
            numbers = list(self.versions())
            old = numbers[: max(len(numbers) - keep, 0)]
            return Entry("prune", [number for number in old if number not in used], state)

        pruned = self._commit(change).versions
        # This also finds what a run or a prune that was killed left behind.
        kept = {version.folder for version in self.versions().values()}
        for name in set((self.folder / "versions").children()) - kept:
            (self.folder / "versions" / name).remove()
        return pruned

    def previous(self) -> int | None:
        """The champion before this one. Those that were rolled back, or pruned, do not count."""
        line: list[int] = []
        for entry in self.log():
            number = entry.state.champion and entry.state.champion.number
            if entry.action == "rollback":
                line = line[: line.index(number)] if number in line else line[:-1]
            if number and number not in line[-1:]:
                line.append(number)
        known = self.versions().keys() - line[-1:]
        return next((number for number in reversed(line) if number in known), None)

    def champions(self, entries: int) -> Iterator[Version]:
        """Those of the log's last so many entries, latest first. They may have been pruned."""
        head, last = self._head()[0], None
        for number in range(head, max(head - entries, 0), -1):
            if (champion := self._entry(number).state.champion) and champion != last:
                yield (last := champion)

    def _fit_to_serve(self, number: int) -> Version:
        version = self.find(number)
        if not has_converged(self.model(version)):
            raise SettingsError(f"version {number} did not converge, so it cannot be the champion")
        return version

    def _head(self) -> tuple[int, State]:
        names = [name for name in (self.folder / "log").children() if name[0].isdigit()]
        number = int(names[-1].partition(".")[0]) if names else 0
        return number, self._entry(number).state if number else State()

    def _entry(self, number: int) -> Entry:
        fields = read_document(self.folder, _entry_name(number))["entry"]
        return Entry(**fields | {"state": State.from_json(fields["state"])})

    def _commit(self, change: Callable[[State], Entry]) -> Entry:
        while True:
            number, state = self._head()
            name, entry = _entry_name(number + 1), change(state)
            try:
                write_document(self.folder, name, "log", {"entry": asdict(entry)}, replace=False)
            except FileExistsError:
                continue
            return entry


def has_converged(model: Model) -> bool:
    return bool(model.details.get("converged", True))


def _entry_name(number: int) -> str:
    return f"log/{number:010}.json"
