"""Arrays, frames, files and stores as sources of rows, and scores as files."""
