"""Proximal Newton for any loss under any penalty. The solver asks questions; passes answer them.

A point is an array of shape (tasks + 1, outputs, features + 1) in a `Frame`'s coordinates. Its
last column holds the intercepts, and its last task the shared model, where a penalty has one.
"""
