"""A fitted model's terms, and the variances that were learned for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

INTERCEPT = "(intercept)"
#: In tables and settings: the group of the coefficients that all rows share, and that of the noise.
ALL_ROWS, NOISE = "(shared)", "(noise)"


@dataclass(frozen=True, eq=False)
class FittedTerm:
    #: Empty for shared coefficients.
    group: str
    name: str
    #: Positions among the expanded features. The one after the last is the intercept.
    columns: list[int]
    #: For each output: the standard deviation of its coefficients, that of what it adds to a row,
    #: and its effective degrees of freedom. The first two are infinite where there is no prior.
    sd: np.ndarray
    effect_sd: np.ndarray
    edf: np.ndarray


@dataclass(frozen=True, eq=False)
class Noise:
    #: For each output: the variance of a typical row of weight one, or under a link the dispersion.
    dispersion: np.ndarray
    row_weight: float
    #: A grouping whose levels differ in it, and their multiples of it, the last for a new level.
    group: str = ""
    multiples: np.ndarray | None = None


def term_label(group: str, name: str) -> str:
    """A term's name among all of a model's."""
    if not group:
        return name
    return group if name == INTERCEPT else f"{name} | {group}"


def variance_table(
    terms: Sequence[FittedTerm], noise: Noise | None, classes: np.ndarray | None
) -> pd.DataFrame:
    """A row for each term that has a variance, the groups' first, and one for any noise."""
    ordered = sorted(terms, key=lambda term: not term.group)
    rows = [
        (output, term.group or ALL_ROWS, term.name, sd, term.effect_sd[output], term.edf[output])
        for term in ordered
        for output, sd in enumerate(term.sd)
        if np.isfinite(sd)
    ]
    for output, sd in enumerate(() if noise is None else np.sqrt(noise.dispersion)):
        rows.append((output, NOISE, "", sd, sd, np.nan))
    table = pd.DataFrame(rows, columns=["class", "group", "column", "sd", "effect_sd", "edf"])
    if classes is None or len(classes) == 2:
        return table.drop(columns="class")
    return table.assign(**{"class": classes[table["class"]]})
