"""Proximal Newton for the dirty model's losses. The solver makes requests; passes answer them.

A point is an array of shape (tasks, outputs, features + 1) in a `Scaling`'s coordinates. Its
last column holds the intercepts.
"""
