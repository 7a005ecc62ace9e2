"""Arrays and frames, in this process or in Dask, as sources of rows."""
