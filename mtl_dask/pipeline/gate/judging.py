"""All the checks on a challenger, and the verdict that follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mtl_dask.errors import DataError
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.gate.blame import blame_rows, blame_settings
from mtl_dask.pipeline.gate.comparison import Check, Status
from mtl_dask.pipeline.gate.completeness import check_rows, check_tasks
from mtl_dask.pipeline.gate.contest import NEW_ROWS, SERVING, Champion, Contest
from mtl_dask.pipeline.gate.drift import drifted
from mtl_dask.pipeline.gate.reference import Reference, borrowed, renew
from mtl_dask.pipeline.gate.scoring_input import check_scorable
from mtl_dask.pipeline.training.fitting import Trained
from mtl_dask.pipeline.training.window import WindowRows


@dataclass(frozen=True)
class Verdict:
    #: For the challenger to keep.
    reference: Reference
    checks: list[Check]
    #: Why it is not to be promoted, if it is not, and what to do about that.
    objection: str = ""
    drift: dict[str, float] = field(default_factory=dict)


def judge(
    pipeline: Pipeline,
    window: WindowRows,
    rows_by_day: Mapping[int, int],
    trained: Trained,
    champion: Champion | None,
) -> Verdict:
    """No check may fail, and the comparison that matters most has to be made."""
    gate, model = pipeline.gate, trained.model
    old = champion.reference if champion and gate.known_rows else None
    if old and (len(old.sample) < gate.min_rows or not _same_roles(old, window)):
        old = None
    reference, evidence = renew(pipeline, window, rows_by_day, old)
    if champion is None:
        return Verdict(reference, [Check(SERVING, Status.NOT_CHECKED, "there is no champion")])
    evidence = evidence or borrowed(reference.sample, window, champion.lineage)
    changed = blame_settings(champion.lineage["settings"], pipeline.recipe)
    try:
        rival = replace(champion, reference=old)
        contest = Contest(
            gate, model, trained.gate_trial, rival, evidence, rows_by_day, pipeline.data.time
        )
        if not gate.known_rows:
            comparisons = [Check(SERVING, Status.NOT_CHECKED, "gate.known_rows is 0", "known")]
        elif old:
            comparisons = contest.on_reference(not changed)
        else:
            comparisons = contest.on_borrowed_rows()
        comparisons.append(contest.on_new_rows())
    except DataError as error:
        check = Check(
            SERVING, Status.NOT_CHECKED, f"it cannot be compared with the champion: {error}"
        )
        return Verdict(reference, [check], f"{check.detail}. {changed}")
    others = [
        check_rows(gate, window, rows_by_day, champion),
        check_tasks(gate, window, model, champion, evidence),
        check_scorable(pipeline, model, champion.model),
    ]

    objection = ""
    needed = next(c for c in comparisons if c.check == (SERVING if gate.known_rows else NEW_ROWS))
    if failed := _first_failed(others):
        objection = f"{failed.detail}. {changed}"
    elif failed := _first_failed(comparisons):
        cause = blame_rows(window, evidence, champion.model, contest.loss) if gate.enabled else ""
        objection = f"{failed.detail}. {changed}{cause}"
    elif needed.status == Status.NOT_CHECKED:
        objection = f"{needed.detail}. "
    elif old:
        # A version that a person promotes all the same starts afresh, with no history.
        reference = contest.handed_on(reference)
    drift = drifted(evidence.current, evidence.new)
    return Verdict(reference, comparisons + others, objection, drift)


def _same_roles(old: Reference, window: WindowRows) -> bool:
    """Whether its rows can stand beside tonight's."""
    before, now = old.sample.schema, window.schema
    has_offset = now.offset is None or now.offset in before.columns
    return (before.task, before.target) == (now.task, now.target) and has_offset


def _first_failed(checks: list[Check]) -> Check | None:
    return next((check for check in checks if check.status == Status.FAILED), None)
