"""Sources of row blocks, and `scan`, the one map-reduce over them."""
