"""The floating-point type that the package works in."""

import jax
import numpy as np


def working_dtype() -> np.dtype:
    """float32, or float64 when the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def largest_exact_integer() -> int:
    """Up to this, the working precision holds every whole number."""
    return 2 ** (np.finfo(working_dtype()).nmant + 1)
