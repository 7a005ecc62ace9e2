"""Splits of the rows, and the choice of penalties by held-out error."""
