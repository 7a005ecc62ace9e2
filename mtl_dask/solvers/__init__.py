"""Arrays in, arrays out: nothing here knows of Dask or of where rows come from."""
