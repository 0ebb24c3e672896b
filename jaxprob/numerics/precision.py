"""The floating-point type that the package works in, which is called the *working precision*.

Data and parameters are cast to it, and counts and levels are held in it where it can hold them.
"""

import jax
import numpy as np


def working_dtype() -> np.dtype:
    """Return float32, or float64 if the user has enabled it in JAX."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def largest_exact_integer() -> int:
    """Return the number up to which the working precision holds every whole number exactly.

    Floats would round a larger count or level, so callers refuse those or keep them as integers.
    """
    return 2 ** (np.finfo(working_dtype()).nmant + 1)
