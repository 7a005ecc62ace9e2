"""A saved model as one formula, from raw columns to predictions.

A grouping is a way to find each row's level, in `_levels`, and tables with a row for each level.
Another kind of lookup table needs only its own entry there.
"""

from typing import Any

import numpy as np

from mtl_dask.formula import links
from mtl_dask.formula.encoding import Document, Encoding
from mtl_dask.formula.graph import Formula, combined
from mtl_dask.formula.levels import label, spelling
from mtl_dask.formula.operations import Expression, group_label


class ModelFormula:
    """The outputs are lists of expressions, with one for each column of the estimator's result."""

    def __init__(self, document: Document) -> None:
        """`document` is the `model` of a model.json, with its arrays."""
        self.formula, self._document = Formula(), document
        self.tasks: np.ndarray = document["tasks"]
        self.classes: np.ndarray | None = document["classes"]
        self._schema = schema = document["encoder"]["schema"]
        self._encoding = Encoding(self.formula, document["encoder"])
        self._link = links.LINKS[family["name"]] if (family := document.get("family")) else None
        #: After a 2-D y, each row is scored for every task.
        self.columns_are_tasks = len(schema["target"]) > 1
        self._task = self._find_task() if schema["task"] else 0.0
        self.new_task = schema["task"] and ("=", self._task, float(len(self.tasks)))
        if self.new_task and document["parameters"].get("unknown_task") == "error":
            self.formula.require(("not", self.new_task), "the task was not seen in fit")

        scores = self._scores()
        odds = None if document["calibration"] is None else self._log_odds(scores)
        self.decisions = odds if odds and document.get("decides_by_odds") else scores
        #: For a classifier, positions in `classes`.
        self.predictions = self._predictions(self.decisions)
        self.probabilities = odds and self._probabilities(odds)

    def _find_task(self) -> Expression:
        name, key = self._schema["task"], self._encoding.label(self._schema["task"])
        self.formula.require(("not", ("is_no_text", key)), "the task label is missing (NaN)")
        if self.tasks.dtype == object:
            rows = {task: row for row, task in enumerate(self.tasks)}
            return self.formula.find(name, rows, len(rows), key)
        return self._find_id(name, self.tasks, ("spelling", key))

    def _find_id(self, name: str, labels: np.ndarray, key: Expression) -> Expression:
        if labels.dtype.kind in "iu":
            texts = list(map(str, labels.tolist()))
        else:
            texts = [spelling(label(each)) or "" for each in labels]
        rows = dict(zip(texts, range(len(labels)), strict=True))
        return self.formula.find(name, rows, len(labels), key)

    def _levels(self) -> dict[str, Expression]:
        """Each row's level in each grouping. A new one has the last row of its tables."""
        document, encoding = self._document, self._encoding
        labels = {effects["group"]: effects["labels"] for effects in document.get("effects", ())}
        levels = {"": 0.0, self._schema["task"] or "task": self._task}
        for group in document["encoder"].get("groups", ()):
            if (name := ":".join(group["columns"])) in labels:
                key = group_label([*map(encoding.label, group["columns"])], group["is_category"])
                levels[name] = self._find_id(name, labels[name], key)
        for lattice in (document.get("basis") or {}).get("lattices", ()):
            if (name := lattice["name"]) in labels:
                rows = {float(level): row for row, level in enumerate(labels[name])}
                levels[name] = self.formula.find(
                    name, rows, len(rows), encoding.lattice_label(lattice)
                )
        return levels

    def _scores(self) -> list[Expression]:
        formula, document, levels = self.formula, self._document, self._levels()
        linear, own = np.arange(len(self._encoding.features)), document["coefficients"]
        if basis := document.get("basis"):
            self._encoding.expand(basis)
        rows = map(float, range(len(self.tasks))) if self.columns_are_tasks else [self._task]
        task, coefficients = self._schema["task"] or "task", (own["slopes"], own["intercepts"])
        parts = [[x for row in rows for x in self._products(task, linear, coefficients, row)]]
        variances = []
        for effects in document.get("effects", ()):
            name, row = effects["group"], levels[effects["group"]]
            added = self._products(name, effects["columns"], effects["coefficients"], row)
            if (bounds := effects.get("bounds")) is not None:
                if name == task:
                    # The task's table holds the shared linear function too.
                    (shared,) = self._products(task, linear, coefficients, float(len(self.tasks)))
                    shared = formula.step(shared)
                    added = [("-", ("+", added[0], parts[0][0]), shared)]
                    parts[0] = [shared]
                added = [
                    ("clip", formula.step(added[0]), *self._cells(f"{name} bounds", bounds, row))
                ]
            parts.append(added)
            if name:
                variances.append(self._cells(f"{name} variance", effects["variance"], row))
        parts += [self._drift(each, levels[each["group"]]) for each in document.get("drifts", ())]
        offset = self._schema["offset"] and self._encoding.number(self._schema["offset"])
        if offset and self._link == "log":
            is_none = ("<", offset, links.NO_EXPOSURE)
            offset = formula.step(("case", is_none, links.NO_EXPOSURE, offset))
        if offset:
            parts.append([offset] * len(parts[0]))
        etas = [formula.step(combined("+", list(each))) for each in zip(*parts, strict=True)]
        for eta in etas:
            formula.require(("is_finite", eta), "the offset or score is not finite")
        if variances and document["averaged"] and self._link not in (None, "identity"):
            totals = [combined("+", list(each)) for each in zip(*variances, strict=True)]
            if most := document.get("most_variance"):
                totals = [("least", total, most) for total in totals]
            averaged = links.averaged(formula, self._link, etas, [*map(formula.step, totals)])
            etas = [*map(formula.step, averaged)]
        if bounds := document.get("bounds"):
            low, high = (("+", bound, offset) if offset else bound for bound in bounds)
            etas = [formula.step(("clip", eta, low, high)) for eta in etas]
        if closures := document.get("closures"):
            etas = [formula.step(("+", etas[0], *self._drift(closures, self._task)))]
        return etas

    def _drift(self, drift: Document, level: Expression) -> list[Expression]:
        values, name = drift["values"], f"{drift['group']} {drift['name']}"
        time = ("coalesce", self._encoding.time, float(drift["periods"]["bounds"][-1]))
        period = self.formula.rank(name, drift["starts"], time)
        cell = ("+", ("*", level, float(values.shape[1])), period)
        return self._cells(name, values.reshape(-1, values.shape[2]), cell)

    def _cells(self, name: str, table: np.ndarray, row: Expression) -> list[Expression]:
        return [self.formula.dot(name, column[:, None], row, [1.0]) for column in table.T]

    def _products(
        self, name: str, columns: np.ndarray, coefficients: Any, row: Expression
    ) -> list[Expression]:
        """For each output, a level's intercept plus its slopes times the features."""
        (slopes, intercepts), formula = coefficients, self.formula
        if isinstance(row, float):
            slopes, intercepts, row = slopes[int(row)][None], intercepts[int(row)][None], 0.0
        products = []
        for own, intercept in zip(slopes.swapaxes(0, 1), intercepts.T, strict=True):
            is_number, parts = own.any(axis=0), []
            for category in self._encoding.categories:
                inside = (category.columns.start <= columns) & (columns < category.columns.stop)
                if (is_number & inside).any():
                    # A cell for each level and code, so that no indicators have to be made.
                    cells = np.zeros((len(own), len(category.columns) + 2))
                    cells[:, columns[inside] - category.columns.start] = own[:, inside]
                    cells[:, -2] = cells[:, :-2] @ category.shares
                    first = ("*", row, float(cells.shape[1])) if len(own) > 1 else 0.0
                    cell = ("+", first, category.code)
                    parts += self._cells(f"{name} {category.name}", cells.reshape(-1, 1), cell)
                is_number &= ~inside
            terms = [1.0, *(self._encoding.features[column] for column in columns[is_number])]
            table = np.column_stack([intercept, own[:, is_number]])
            products.append(combined("+", [formula.dot(name, table, row, terms), *parts]))
        return products

    def _log_odds(self, scores: list[Expression]) -> list[Expression]:
        calibration = self._document["calibration"]
        if calibration.shape[1] > 2:
            return [self.formula.dot("", row[None], 0.0, [*scores, 1.0]) for row in calibration]
        lines = np.broadcast_to(calibration, (len(scores), 2)).tolist()
        pairs = zip(scores, lines, strict=True)
        return [self.formula.step(("+", ("*", score, a), b)) for score, (a, b) in pairs]

    def _predictions(self, decisions: list[Expression]) -> list[Expression]:
        if self.classes is None:
            return [*map(links.bounded_exp, decisions)] if self._link == "log" else decisions
        if len(self.classes) > 2:
            return [links.argmax(self.formula, decisions)]
        return [("indicator", ("<", 0.0, each)) for each in decisions]

    def _probabilities(self, odds: list[Expression]) -> list[Expression]:
        if (own := self._document.get("task_odds")) is not None:
            by_task = self.columns_are_tasks
            shifts = own[:-1, 0].tolist() if by_task else self._cells("task odds", own, self._task)
            odds = [self.formula.step(("+", *pair)) for pair in zip(odds, shifts, strict=True)]
        if self.columns_are_tasks:
            return [*map(links.expit, odds)]
        if len(odds) == 1:
            return [links.expit(("-", 0.0, odds[0])), links.expit(odds[0])]
        against_rest = self._link is None and self._document["calibration"].shape[1] == 2
        return links.softmax(self.formula, [*map(links.log_expit, odds)] if against_rest else odds)
