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
Number: TypeAlias = Array | np.floating | float
Flag: TypeAlias = Array | np.bool_ | bool
"""Scalars that may be inputs to a program, and so may be traced."""
