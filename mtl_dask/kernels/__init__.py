"""What compiled code shares: compilation, vectors and batched solves."""
