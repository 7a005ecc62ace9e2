"""Realised accuracy: how the versions that served did on the rows that came after them."""
