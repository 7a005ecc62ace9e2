"""Which terms an estimator's parameters ask for, allow and forbid."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mtl_dask.core.settings import unknown_key
from mtl_dask.errors import SettingsError
from mtl_dask.features import Encoder
from mtl_dask.features.periods import Periods
from mtl_dask.formula.dates import DATE_PARTS
from mtl_dask.model import Model
from mtl_dask.model.families import Family
from mtl_dask.model.terms import ALL_ROWS, INTERCEPT, NOISE
from mtl_dask.selection.candidates import Candidate
from mtl_dask.solvers.mixed.terms import DRIFTS, SHARED, Term, source_columns

CYCLE_DAYS = {"hour": 1.0, "weekday": 7.0, "season": 365.0}
#: With fewer cycles than these, a group's slope or a surface on one would learn single events.
CYCLES_FOR_SLOPES, CYCLES_FOR_SURFACES = 3, 8


@dataclass(frozen=True)
class TermSettings:
    encoder: Encoder
    #: The task first, and those among them that have more than one level.
    groups: tuple[str, ...]
    varying: tuple[str, ...]
    nested: tuple[str, ...]
    #: The estimator's parameters.
    parameters: Mapping[str, Any]
    #: None without a time, or where all rows have the same.
    periods: Periods | None = None

    @cached_property
    def sources(self) -> dict[str, tuple[int, ...]]:
        """The time's weekday, season and hour count as a column each."""
        time, origins = self.encoder.time, self.encoder.origins
        parts = {
            f"{time} ({column})": f"{part}({time})"
            for part, columns in DATE_PARTS.items()
            for column in columns
        }
        pairs = zip(self.encoder.names, origins, strict=True)
        sources = source_columns([parts[name] if each == time else each for name, each in pairs])
        if self.periods and self.periods.length > CYCLE_DAYS["weekday"]:
            # The first of a month falls on every weekday in turn, which means nothing.
            sources.pop(f"weekday({time})", None)
        return sources

    @cached_property
    def _cycles(self) -> dict[str, float]:
        """How often the history repeats each part of the calendar."""
        days = np.ptp(self.periods.bounds) if self.periods else 0.0
        return {f"{part}({self.encoder.time})": days / each for part, each in CYCLE_DAYS.items()}

    @property
    def cycle_days(self) -> list[float]:
        """The lengths of the cycles for which the time has terms."""
        time = self.encoder.time
        return [days for part, days in CYCLE_DAYS.items() if f"{part}({time})" in self.sources]

    def may_close(self, family: Family) -> bool:
        """Whether runs of zeros over time are to be looked for."""
        may_drift = self.encoder.time is not None and bool(self.parameters["drift"])
        has_zeros = family.link == "log" and bool(family.supports(np.zeros(1))[0])
        return may_drift and has_zeros and not self.parameters["variances"]

    @property
    def drifts(self) -> list[Candidate]:
        """Those that there can be. Where there is one task, its level is that of all rows."""
        if self.periods is None or self.encoder.time is None:
            return []
        groups = (SHARED, *self.varying) if self.varying else self.groups[:1]
        return [Candidate("drift", group, (self.encoder.time,)) for group in groups]

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The feature that stands for each number, and for each date's trend."""
        position = {name: j for j, name in enumerate(self.encoder.names)}
        wanted = {name: name for name in self.encoder.schema.numeric}
        wanted |= {name: f"{name} (days)" for name in self.encoder.schema.dates}
        return {name: position[feature] for name, feature in wanted.items() if feature in position}

    @property
    def signs(self) -> dict[int, int]:
        given = self.parameters.get("signs") or {}
        for name, sign in given.items():
            _require_among("signs", name, self.numbers)
            if sign not in (1, -1):
                raise SettingsError(f"signs: {name!r} must have the sign 1 or -1, not {sign!r}")
        return {self.numbers[name]: int(sign) for name, sign in given.items()}

    @property
    def chooses(self) -> bool:
        kinds = ("slopes", "curves", "task_curves", "interactions")
        may_drift = self.encoder.time is not None and self._is_auto("drift")
        return may_drift or (bool(self.sources) and any(self._is_auto(kind) for kind in kinds))

    @property
    def needs_sample(self) -> bool:
        """To choose terms on, or to place knots or periods by."""
        may_drift = self.encoder.time is not None and bool(self.parameters["drift"])
        return self.chooses or may_drift or any(each.kind != "slope" for each in self.required)

    def _is_auto(self, kind: str) -> bool:
        """Given variances are those of named terms, so with them none is chosen."""
        return self.parameters[kind] == "auto" and not self.parameters["variances"]

    def allows(self, candidate: Candidate) -> bool:
        curves = "task_curves" if candidate.group else "curves"
        kind = {"slope": "slopes", "log": curves, "curve": curves, "drift": "drift"}
        if not self._is_auto(kind.get(candidate.kind, "interactions")):
            return False
        cycles = min(self._cycles.get(name, np.inf) for name in candidate.sources)
        if cycles < (CYCLES_FOR_SURFACES if candidate.kind == "surface" else CYCLES_FOR_SLOPES):
            return False
        forbidden = self.parameters["forbid"] or ()
        return candidate.label not in forbidden and not self._objection(candidate)

    def _objection(self, candidate: Candidate) -> str:
        if candidate.kind == "drift":
            return ""
        if candidate.group and candidate.group not in self.varying:
            return f"{candidate.group!r} has one level"
        if candidate.group and candidate.sources[0] in self.encoder.shared:
            return "it is in features.shared_only"
        signed = set(self.parameters.get("signs") or ()) & set(candidate.sources)
        if signed and (candidate.kind != "slope" or candidate.group not in self.nested):
            return (
                "a feature with a sign is linear, and varies only over groups nested with the task"
            )
        return ""

    @cached_property
    def required(self) -> frozenset[Candidate]:
        found = frozenset(self._named())
        for candidate in found:
            if objection := self._objection(candidate):
                raise SettingsError(f"the term {candidate.label!r} cannot be fitted: {objection}")
        return found

    def _named(self) -> Iterator[Candidate]:
        for group, names in self._by_group("slopes", self.sources).items():
            yield from (Candidate("slope", group, (name,)) for name in names)
        for group, names in self._by_group("task_curves", self.numbers).items():
            for name in names:
                yield from (Candidate("slope", group, (name,)), Candidate("curve", group, (name,)))
        for name in self._names("curves", self.parameters["curves"], self.numbers):
            yield Candidate("curve", SHARED, (name,))
        yield from self._named_drifts()
        pairs = self.parameters["interactions"]
        for pair in () if pairs in ("auto", False, None) else pairs:
            if isinstance(pair, str) or len(set(pair)) != 2:
                raise SettingsError(f"interactions lists pairs of columns, not {pair!r}")
            yield Candidate(
                "surface", SHARED, tuple(sorted(self._names("interactions", pair, self.sources)))
            )

    def _named_drifts(self) -> Iterator[Candidate]:
        """In `drift`, or by having a variance."""
        given, variances = self.parameters["drift"], self.parameters["variances"] or {}
        if self.encoder.time is None and given not in ("auto", False, None):
            raise SettingsError("drift needs a time_column")
        known = [ALL_ROWS, *self.groups]
        named = set(self._names("drift", given, known))
        for each in self.drifts:
            names = {each.group or ALL_ROWS} if self.varying else set(known)
            given_names = (own for name in names if isinstance(own := variances.get(name), Mapping))
            if names & named or any(each.name in own for own in given_names):
                yield each

    def _by_group(self, setting: str, known: Collection[str]) -> dict[str, list[str]]:
        """A list is the task's, and a dict has one for each group that it names."""
        given = self.parameters[setting]
        by_group = given if isinstance(given, Mapping) else {self.groups[0]: given}
        for group in by_group:
            _require_among(setting, group, self.groups)
        free = [name for name in known if name not in self.encoder.shared]
        return {
            group: self._names(setting, names, free if names is True else known)
            for group, names in by_group.items()
            if names is not True or group in self.varying
        }

    @staticmethod
    def _names(setting: str, given: Any, known: Collection[str]) -> list[str]:
        if given is True:
            return list(known)
        names = [] if given in ("auto", False, None) else list(given)
        for name in names:
            _require_among(setting, name, known)
        return names

    def base(self, intercept: int) -> list[Term]:
        """Every model's terms. With no shrinkage, or given variances, shared slopes are free."""
        flat = not self.parameters["shrinkage"] or self.parameters["variances"]
        shared = [
            Term(SHARED, name, columns, np.inf if flat else None, pool=self._pool(name))
            for name, columns in self.sources.items()
        ]
        given = (self.parameters["variances"] or {}).get(ALL_ROWS)
        penalised = given if isinstance(given, Mapping) else {}
        shared = [
            without_references(term, self.encoder) if flat and term.name not in penalised else term
            for term in shared
        ]
        return [*shared, *(Term(group, INTERCEPT, (intercept,)) for group in self.varying)]

    def _pool(self, source: str) -> str:
        """Other features' effects are no reason to expect any of the calendar."""
        return "" if source in self._cycles else "slopes"

    def terms_of(self, model: Model, intercept: int) -> tuple[Term, ...]:
        """Those of an earlier fit with these settings, which start at the variances it learned."""
        assert model.noise is not None
        shared = {term.name for term in model.terms if term.group == SHARED}
        base = (term for term in self.base(intercept) if term.group or term.name in shared)
        terms = {(term.group, term.name): term for term in base}
        drifts = {(each.group, each.name): DRIFTS[each.is_transient] for each in model.drifts}
        for each in model.terms:
            pool = self._pool(each.name) if each.name in self.sources else ""
            own = Term(each.group, each.name, tuple(each.columns), pool=pool)
            own = replace(own, drift=drifts.get((each.group, each.name), ""))
            starts = tuple(each.effect_sd**2 / model.noise.dispersion)
            key = each.group, each.name
            terms[key] = replace(terms.get(key, own), starts=starts)
        return tuple(term for term in terms.values() if self.periods or not term.drift)

    def with_given_variances(self, terms: Sequence[Term]) -> tuple[Term, ...]:
        by_key = {(term.group or ALL_ROWS, term.name): term for term in terms}
        for group, given in (self.parameters["variances"] or {}).items():
            if group == NOISE:
                continue
            _require_among("variances", group, {group for group, _ in by_key})
            for name, sd in (given if isinstance(given, Mapping) else {INTERCEPT: given}).items():
                _require_among(
                    f"variances of {group!r}", name, [n for g, n in by_key if g == group]
                )
                if not 0 <= sd < np.inf:
                    raise SettingsError(f"variances: {sd!r} is no standard deviation")
                by_key[group, name] = replace(by_key[group, name], variance=None, sd=float(sd))
        # Beside given variances, a transient effect is there only if it has one too.
        is_given = bool(self.parameters["variances"])
        return tuple(
            term
            for term in by_key.values()
            if not (is_given and term.drift == "transient" and term.is_learned)
        )


def without_references(term: Term, encoder: Encoder) -> Term:
    """With no prior, a category's first level cannot be told from the intercept, so it is zero."""
    kept = tuple(j for j in term.columns if j not in encoder.reference_levels)
    return replace(term, columns=kept or term.columns)


def _require_among(setting: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise SettingsError(f"{setting}: {name!r} is an {unknown_key(str(name), sorted(known))}")
