"""Where a sample is grouped: in NumPy if it is small, and otherwise by compiled programs.

k-means on a few hundred rows takes under a millisecond. Compiling it takes seconds, and a program
must work through all of its padding. So this folder, but for `isolation.py`, is written for both
NumPy and JAX. Fresh starts, moves and the test of separation pass their arrays through a
`Placement`, and the work then runs where those lie.

A `Placement` holds the sample's `capacity`, which is its rows with their padding, and `used`: how
many rows NumPy takes, up to the last that has weight, or `None` if programs do the work.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.runtime.tracing import is_near_host, is_tracing

# Past this product of rows and groups, XLA's fused kernels repay their compilation.
_MOST_NUMPY_ENTRIES = 2**20


class Placement(NamedTuple):
    """Whether one sample is grouped in NumPy or by programs, and how many of its rows count."""

    capacity: int
    """The rows of the sample, with its padding."""

    used: int | None
    """How many rows NumPy takes, up to the last that has weight. It is `None` for programs."""

    @classmethod
    def of(cls, weights: Any, features: Any, slots: int) -> "Placement":
        """Choose NumPy or programs, for a sample with `weights` `(..., rows)` and `slots` groups.

        Programs take it under a trace, if the `features` must stay on their device, or if it is
        large. Its size is judged with the padding, so that samples of one capacity all go the same
        way.
        """
        capacity = weights.shape[-1]
        if is_tracing() or not is_near_host(features) or capacity * slots > _MOST_NUMPY_ENTRIES:
            return cls(capacity, None)
        has_weight = np.asarray(weights).reshape(-1, capacity).sum(0) > 0
        return cls(capacity, capacity - int(has_weight[::-1].argmax()))

    def placed(self, array: Any, axis: int = -1) -> Any:
        """Return `array`, whose rows lie along `axis`, as the grouping should get it.

        For NumPy that is a view without the padding. For programs it is a JAX array, which is what
        makes a `numpy_or_program` function compile.
        """
        if array is None:
            return None
        if self.used is None:
            return array if is_tracing() or isinstance(array, jax.Array) else jax.device_put(array)
        return np.asarray(array).swapaxes(axis, 0)[: self.used].swapaxes(axis, 0)

    def padded(self, members: Any) -> Any:
        """Give `members` `(..., rows)` back the padding that `placed` took from the sample.

        `members` are the weights that groups take from rows, and the padding gets zeros. The
        programs that start components from them need the sample's full capacity.
        """
        if self.used is None or self.used == self.capacity:
            return members
        whole = np.zeros((*members.shape[:-1], self.capacity), members.dtype)
        whole[..., : self.used] = members
        return whole
