"""Which columns are constant but for rounding, and so must not be scaled up to unit variance."""

import numpy as np

#: The sizes of what is left when numbers of everyday size should have cancelled.
RESIDUE_SIZES = 1e-20, 1e-12
#: Cancellation leaves at most so many significant bits. A measurement has 24 or 53.
RESIDUE_BITS = 16


def varies(mean: np.ndarray, deviation: np.ndarray, example: np.ndarray) -> np.ndarray:
    """Whether each column differs between rows by more than rounding.

    `example` is any one row. It tells a column in tiny units from one such as (a + b) − b − a.
    """
    size = np.hypot(mean, deviation)
    has_few_bits = np.ldexp(np.frexp(example)[0], RESIDUE_BITS) % 1 == 0
    is_residue = (RESIDUE_SIZES[0] < size) & (size < RESIDUE_SIZES[1]) & has_few_bits
    return (deviation > 4 * np.finfo(float).eps * np.abs(mean)) & ~is_residue
