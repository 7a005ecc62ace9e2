"""The order in which a query computes a formula's steps."""

from collections import defaultdict
from collections.abc import Sequence

from mtl_dask.formula.graph import Formula, steps_in
from mtl_dask.formula.operations import Expression


def stages_of(formula: Formula, needed: Sequence[int]) -> list[list[int]]:
    """The steps of each stage, which use only those of earlier stages.

    Steps that look rows up wait for each other, so that one join serves all that want one row.
    """
    uses = {step: steps_in([formula.steps[step]]) for step in needed}
    # How many look-ups lead to a step, itself included. Those of one depth are independent.
    depths: dict[int, int] = {}
    lookups: dict[int, list[int]] = defaultdict(list)
    others: dict[int, list[int]] = defaultdict(list)
    for step in needed:
        is_lookup = _is_lookup(formula.steps[step])
        depths[step] = is_lookup + max((depths[each] for each in uses[step]), default=0)
        (lookups if is_lookup else others)[depths[step]].append(step)

    stage_of: dict[int, int] = {}
    stages: dict[int, list[int]] = defaultdict(list)
    for depth in sorted({*depths.values()}):
        for together in (lookups[depth], *([step] for step in others[depth])):
            earlier = (stage_of[each] for step in together for each in uses[step])
            stage = 1 + max(earlier, default=-1)
            stage_of |= dict.fromkeys(together, stage)
            stages[stage] += together
    return [stages[stage] for stage in sorted(stages) if stages[stage]]


def _is_lookup(expression: Expression) -> bool:
    return expression[0] == "dot" and not isinstance(expression[2], float)
