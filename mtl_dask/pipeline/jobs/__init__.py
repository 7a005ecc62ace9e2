"""Runs on a cluster, detached from their caller, or on a schedule."""
