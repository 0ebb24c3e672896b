"""Picking one of a batch: `fits[i]`, and `model.components[j]`.

The *batch axes* of a pytree are the leading axes that all its arrays share. `vmap` gives them to a
`Fit` or a model, and a mixture gives one to its components. `Model` and `Fit` derive from
`Batched`, and each says what its batch axes are.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxprob.runtime.tracing import is_traced, namespace, rearranged


class Batched:
    """A pytree that may hold several of its kind, which can be indexed, counted and iterated."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The sizes of the batch axes, which are `()` if this is just one."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Self:
        """Return one of the batch, or a smaller batch. `index` is as NumPy's, for the batch axes.

        >>> mixture = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [9.0]]))
        >>> mixture.components[1].rates.tolist()
        [9.0]
        """
        shape = self._required_batch_shape()
        count = math.prod(shape)
        # NumPy refuses an index that is out of range, where JAX would take the nearest entry.
        places = namespace(index).arange(count).reshape(shape)[index]

        def pick(array: Any) -> Any:
            """Return the entries of one array at `places`, of the flattened batch axes."""
            return array.reshape(count, *array.shape[len(shape) :])[places]

        if is_traced(places):
            return jax.tree.map(lambda array: pick(jnp.asarray(array)), self)
        return jax.tree.map(partial(rearranged, pick), self)

    def __len__(self) -> int:
        return self._required_batch_shape()[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        """Return `True`, which Python would otherwise decide by a length that there may not be."""
        return True

    def _required_batch_shape(self) -> tuple[int, ...]:
        """Return the sizes of the batch axes, or raise if there are none."""
        if not (shape := self.batch_shape):
            raise TypeError(
                f"this is one {type(self).__name__}, and not a batch or a stack of components, so "
                "it has no items: a mixture's are in .components, and an HMM's in .emissions"
            )
        return shape
