"""Blocks of rows, schemas and labels, and the threads, memory and settings that all layers use."""
