"""Folders on disk and in object stores, and the documents that are kept in them."""
