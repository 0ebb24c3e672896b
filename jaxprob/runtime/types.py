"""Names for the types that many signatures share."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

DataLike: TypeAlias = ArrayLike | Mapping[str, "DataLike"]
"""An array, a list, a data frame or a list of sequences; or for a product a dict of those."""

AnyArray: TypeAlias = Array | np.ndarray
"""NumPy's on the host, and JAX's on a device or under a trace."""

Integer: TypeAlias = Array | np.integer | int
"""A whole number that may be an input to a program, and so may be traced."""

Number: TypeAlias = Array | np.floating | float
"""A real number that may be traced."""

Flag: TypeAlias = Array | np.bool_ | bool
"""A truth value that may be traced. `certainly` and `possibly` in `tracing.py` can test it."""
