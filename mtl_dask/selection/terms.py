"""Choose a model's terms on a sample of its rows.

Each stage fits the terms so far, drops those whose variance has vanished, and adds those that the
residuals speak for. Learned variances shrink whatever is added in vain, so a stage can be generous.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from math import log

import numpy as np

from mtl_dask.core.threads import thread_map
from mtl_dask.features.basis import Basis
from mtl_dask.selection.candidates import GROUP_INTERVALS, Candidate, Candidates
from mtl_dask.selection.screening import Gain, Residuals
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.terms import SHARED, Term

STAGES = 3
#: A term must gain this much deviance, and this share of the rows' own.
LEAST_GAIN, LEAST_SHARE = 3.0, 2e-4
#: And this much for each coefficient that it adds to a nested grouping, or to a crossed one.
NESTED_COST, CROSSED_COST = 0.004, 0.02
#: A lattice is one more crossed grouping, so it must gain this share.
LATTICE_SHARE = 0.01
#: More of them can fit rare rows between them, by effects that cancel only in those rows.
MOST_LATTICES = 2
#: A further stage is worth its time while the candidates promise this share of the deviance.
WORTH_A_STAGE = 1e-2
#: A term with fewer degrees of freedom than this, for each 10,000 rows and one more, earns nothing.
LEAST_EDF = 0.3
#: The most curves that are tried without evidence, and the strongest columns that may be paired.
HIDDEN_CURVES, PAIRED_SOURCES = 8, 8
#: The same of logarithms. One stays if its slope is two standard errors from zero.
MOST_LOGS, LEAST_LOG_EDF = 32, 0.75
#: Related features speak for the same effect, so a stage adds only the best few surfaces, or
#: curves of one grouping.
MOST_ALIKE = 3
#: The most columns that curves and surfaces add, and the most slopes that a grouping has: one that
#: is crossed with the task pays for them in every iteration.
MOST_COLUMNS, MOST_SLOPES, MOST_CROSSED_SLOPES = 260, 96, 16


@dataclass(frozen=True)
class Choice:
    basis: Basis
    terms: tuple[Term, ...]


#: Where to start learning a term's variance.
Starts = tuple[float, ...]
#: Fits some terms loosely, and gives the residuals too.
TrialFit = Callable[[Choice], tuple[Solution, Residuals]]


@dataclass(frozen=True)
class TermSearch:
    candidates: Candidates
    #: The shared slopes and the groupings' intercepts, given the position of the intercept.
    base: Callable[[int], Sequence[Term]]
    required: frozenset[Candidate]
    allows: Callable[[Candidate], bool]
    #: The groupings that are nested with the task, the task first.
    nested: tuple[str, ...]
    #: Whether the rows are a sample of many more, on which a term in vain would cost much time.
    is_sample: bool = False
    #: Those that levels may have.
    drifts: Sequence[Candidate] = ()
    #: The predictors, each of which pays for a grouping's term in full.
    outputs: int = 1

    def choice(
        self, chosen: Mapping[Candidate, Starts], starts: Mapping[tuple[str, str], Starts]
    ) -> Choice:
        basis, own = self.candidates.build(chosen)
        terms = [
            replace(term, starts=starts.get((term.group, term.name), ()))
            for term in self.base(basis.width)
        ]
        terms += [
            replace(term, starts=starts.get((term.group, term.name), chosen[each]))
            for each in own
            for term in own[each]
        ]
        return Choice(basis, tuple(terms))

    def run(self, fit: TrialFit) -> Choice:
        curves = [each for each in self._all([]) if each.kind == "curve" and each.group == SHARED]
        chosen: dict[Candidate, Starts] = dict.fromkeys(self.required, ())
        # On the wrong scale, a skewed feature's few largest values would set the first residuals.
        logs = [each for each in self._all([]) if each.kind == "log" and each.group == SHARED]
        chosen |= dict.fromkeys(logs[:MOST_LOGS], ())
        # A level's intercept would hide such a curve from the residuals.
        chosen |= dict.fromkeys(
            [c for c in curves if self.candidates.describes_levels(c.sources[0])][:HIDDEN_CURVES],
            (),
        )
        tried, starts, rows = set(chosen), dict[tuple[str, str], Starts](), len(self.candidates.X)
        for _ in range(STAGES):
            solution, residuals = fit(self.choice(chosen, starts))
            keys = [(term.group, term.name) for term in solution.terms]
            starts = dict(zip(keys, map(tuple, solution.variances), strict=True))
            edf = dict(zip(keys, solution.edf.max(axis=1), strict=True))
            for each in set(chosen) - self.required:
                # However many rows there are, a few degrees of freedom may hold their latest level.
                scale = 1 if (each.kind, each.group) == ("drift", SHARED) else 1 + rows / 1e4
                names = each.name, each.transient_name * (each.kind == "drift")
                least = LEAST_LOG_EDF if each in logs else LEAST_EDF * scale
                if sum(edf.get((each.own_group, name), 0) for name in names) < least:
                    del chosen[each]
            others = [each for each in self._all(self._strongest(solution)) if each not in tried]
            found = thread_map(partial(self.candidates.gain, residuals=residuals), others)
            gains = dict(zip(others, found, strict=True))
            # Until the shared curves are in, what they would explain speaks for others too.
            bends = {
                each.sources[0]: gain.deviance for each, gain in gains.items() if each in curves
            }
            waiting = {name for name, gain in bends.items() if gain > WORTH_A_STAGE * rows}
            gains = {
                c: gain
                for c, gain in gains.items()
                if c in curves or c.kind in ("slope", "log") or waiting.isdisjoint(c.sources)
            }
            added = self._affordable(gains, chosen)
            most = np.inf if solution.family.link == "identity" else 1 / solution.dispersion[0]
            for each in added:
                variance = max(gains[each].variance, 1e-4) / residuals.weight.mean()
                chosen[each] = (min(variance, most),)
            tried |= set(added)
            if sum(gains[each].deviance for each in added) < WORTH_A_STAGE * rows:
                break
        return self.choice(chosen, starts)

    def _all(self, paired: Sequence[str]) -> Iterator[Candidate]:
        candidates = self.candidates
        every = list(self.drifts)
        for name in filter(candidates.is_informative, candidates.sources):
            every += [Candidate("slope", group, (name,)) for group in candidates.codes]
            if candidates.is_skewed(name):
                every += [Candidate("log", group, (name,)) for group in (SHARED, *candidates.codes)]
            if candidates.can_bend(name):
                every += [
                    Candidate("curve", group, (name,)) for group in (SHARED, *candidates.codes)
                ]
        for pair in combinations(sorted(paired), 2):
            every.append(Candidate("surface", SHARED, pair))
            if all(map(candidates.is_discrete, pair)):
                every.append(Candidate("lattice", SHARED, pair))
        return filter(self.allows, every)

    def _strongest(self, solution: Solution) -> list[str]:
        """The source columns whose terms add the most variance."""
        shared = zip(solution.terms, solution.variances.mean(axis=1), strict=True)
        variances = {term.name: variance for term, variance in shared if term.group == SHARED}
        strength = {
            name: sum(
                variances.get(Candidate(kind, SHARED, (name,)).name, 0)
                for kind in ("slope", "log", "curve")
            )
            for name in filter(self.candidates.is_informative, self.candidates.sources)
        }
        return sorted(strength, key=lambda name: -strength[name])[:PAIRED_SOURCES]

    def _least_gain(self, candidate: Candidate, chosen: Iterable[Candidate]) -> float:
        """What a term must gain to be worth the time that it adds."""
        candidates, rows = self.candidates, len(self.candidates.X)
        least = max(LEAST_GAIN, LEAST_SHARE * rows)
        if candidate.kind == "lattice":
            return 3 * LEAST_GAIN + LATTICE_SHARE * rows
        if candidate.kind == "surface":
            # Each task keeps the products of its own columns with the surface's.
            own = sum(candidates.width(each) for each in chosen if each.group == self.nested[0])
            return 3 * least + NESTED_COST * own * candidates.levels[self.nested[0]]
        if candidate.group == SHARED:
            return least
        width = (
            GROUP_INTERVALS if candidate.kind in ("curve", "drift") else candidates.width(candidate)
        )
        cost = NESTED_COST if candidate.group in self.nested else CROSSED_COST
        levels = candidates.full_levels if self.is_sample else candidates.levels
        return self.outputs * (least + cost * width * levels[candidate.group])

    def _affordable(
        self, gains: Mapping[Candidate, Gain], chosen: Mapping[Candidate, object]
    ) -> list[Candidate]:
        """The best candidates that fit within the limits on columns."""
        width, taken = self.candidates.width, list(chosen)
        # What the best of so many useless candidates gains by chance.
        chance = LEAST_GAIN + 2 * log(len(gains) or 1) * self.is_sample
        best = max((gain.deviance for gain in gains.values()), default=0.0)
        for each in sorted(gains, key=lambda each: -gains[each].deviance):
            if gains[each].deviance < max(self._least_gain(each, chosen), chance):
                continue
            if each.kind == "lattice" and 2 * gains[each].deviance < best:
                # It would take up what the better terms are about to explain.
                continue
            columns = sum(width(c) for c in [*taken, each] if c.kind in ("curve", "surface"))
            slopes = sum(width(c) for c in [*taken, each] if c.group == each.group)
            most = MOST_SLOPES if each.group in self.nested else MOST_CROSSED_SLOPES
            alike = sum(
                c.kind == each.kind != "slope" and c.group == each.group
                for c in taken[len(chosen) :]
            )
            if each.kind == "lattice" and sum(c.kind == "lattice" for c in taken) >= MOST_LATTICES:
                continue
            if alike >= MOST_ALIKE and (each.group or each.kind != "curve"):
                continue
            if columns <= MOST_COLUMNS and (each.group == SHARED or slopes <= most):
                taken.append(each)
        return taken[len(chosen) :]
