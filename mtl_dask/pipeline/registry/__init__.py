"""The work directory: its lock, its run records and its model versions."""
