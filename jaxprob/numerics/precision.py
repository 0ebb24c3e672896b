"""The floating-point type that the package works in."""

import jax
import numpy as np


def working_dtype() -> np.dtype:
    """Return float32, or float64 if the user has enabled it in JAX."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def largest_exact_integer() -> int:
    """Return the number up to which the working precision holds every whole number exactly."""
    return 2 ** (np.finfo(working_dtype()).nmant + 1)
