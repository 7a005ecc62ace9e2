"""Proximal Newton for the dirty model's losses. The solver makes requests; passes answer them.

A point is an array of shape (tasks + 1, outputs, features + 1) in a `Scaling`'s coordinates. Its
last column holds the intercepts, and its last task the shared model, where a penalty has one.
"""
