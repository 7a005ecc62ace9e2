"""Exact multi-task linear models for data larger than memory."""
