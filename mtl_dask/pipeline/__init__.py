"""Pipeline files, and the one runner behind `fit`, `run` and `schedule`."""
