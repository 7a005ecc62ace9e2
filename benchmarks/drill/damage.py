"""What goes wrong with files. Each function takes a delivery's rows and the feature to strike."""

import numpy as np
import pandas as pd


def _scaled(factor, target):
    def damage(rows, feature):
        column = "y" if target else feature
        return rows.assign(**{column: factor * rows[column]})

    return damage


def _wild(target):
    def damage(rows, feature):
        column = "y" if target else feature
        return rows.assign(**{column: rows[column].mask(rows.index == len(rows) // 2, 999_999)})

    return damage


def _shuffled(rows, feature):
    return rows.assign(y=np.random.default_rng(0).permutation(rows.y))


def _zeroed(rows, feature):
    return rows.assign(y=np.zeros_like(rows.y))


def _some_tasks(share):
    return lambda rows, feature: rows[pd.util.hash_array(rows.task.to_numpy()) % 100 < 100 * share]


def _other_tasks(rows, feature):
    return rows.assign(task=np.roll(rows.task, len(rows) // 3))


def _opposite(rows, feature):
    return rows.assign(y=~rows.y if rows.y.dtype == bool else -rows.y)


#: These need a target of numbers.
OF_NUMBERS = {
    "target × 100": _scaled(100, target=True),
    "target × 2": _scaled(2, target=True),
    "one wild target": _wild(target=True),
}
#: Damage to the deliveries of the nights in question.
TO_NEW_FILES = OF_NUMBERS | {
    "target of the wrong sign": _opposite,
    "target shuffled": _shuffled,
    "target all zero": _zeroed,
    "feature × 100": _scaled(100, target=False),
    "feature / 100": _scaled(0.01, target=False),
    "feature of the wrong sign": _scaled(-1, target=False),
    "one wild feature": _wild(target=False),
    "tasks mixed up": _other_tasks,
    "most tasks absent": _some_tasks(0.3),
    "file lost": lambda rows, feature: rows[:0],
    "rows ten times over": lambda rows, feature: pd.concat([rows] * 10),
    "stray column": lambda rows, feature: rows.assign(batch=7),
    "column renamed": lambda rows, feature: rows.rename(columns={feature: "renamed"}),
    "column dropped": lambda rows, feature: rows.drop(columns=feature),
}
#: Damage to files that had arrived whole, and the share of the window's files that it strikes.
TO_OLD_FILES = {
    "all restated, shuffled": (_shuffled, 1),
    "all restated, feature × 2": (_scaled(2, target=False), 1),
    "all restated, without a fifth of the tasks": (_some_tasks(0.8), 1),
    "a third restated, wrong sign": (_opposite, 1 / 3),
    "most files lost": (lambda rows, feature: rows[:0], 0.9),
}
