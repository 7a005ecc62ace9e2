"""Replay nightly pipelines, clean and with damaged files, and count the errors of the gate."""
