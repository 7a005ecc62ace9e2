"""Folds, metrics and search."""
