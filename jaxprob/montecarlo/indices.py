"""Draws of an index with given probabilities: `discrete` and its tables, in `jaxprob.montecarlo`.

Probabilities are held as whole *units* of 2**-31, so their sums are exact and one of zero is never
drawn (`numerics/random/alias.py`). Traced probabilities cannot raise, so a table that was built
from invalid ones draws -1.

An `AliasTable` holds `_cells`, each of which packs a threshold and an alias, so that a draw is one
look-up. A `CdfTable` holds `_bounds` `(k,)`, the cumulative probabilities in units, so that a draw
is a binary search. Both hold `_is_valid`, and `nan_unless` turns their indices into -1 where that
is false.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.reading.conversion import read_array
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.execution.blocks import draw_plan, map_blocks
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.alias import BITS, alias_cells, alias_draw, to_units
from jaxprob.numerics.random.draws import random_words
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, one_of, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_traced
from jaxprob.runtime.types import AnyArray

# The most entries that `probs` may have. If they are equal, each still gets 128 of the units.
_MOST_CATEGORIES = 2**24


@pytree
class AliasTable:
    """What `alias_table` builds: each draw costs one look-up. Its fields are private.

    >>> jp.montecarlo.discrete(jax.random.key(0), jp.montecarlo.alias_table([0, 3]), 2).tolist()
    [1, 1]
    """

    _cells: Array  # uint32 (a power of two,): each packs a threshold and an alias
    _is_valid: Array  # whether the probabilities were valid

    def _draw(self, bits: Array) -> Array:
        """Return an index for each random uint32 in `bits`, as one block of `discrete`'s draws."""
        return nan_unless(self._is_valid, alias_draw(self._cells[None], 0, bits))


@pytree
class CdfTable:
    """What `cdf_table` builds: each draw is a binary search. Its fields are private.

    >>> jp.montecarlo.cdf_table([0.0, 0.5, 0.5]).quantile([0.0, 0.6, 1.0]).tolist()
    [1, 2, 2]
    """

    _bounds: Array  # uint32 (k,): the cumulative probabilities, in units
    _is_valid: Array  # whether the probabilities were valid

    @verb
    def quantile(self, u: Any) -> Array:
        """Return the index whose stretch of [0, 1] holds each `u`.

        This is the inverse of the distribution function, so a uniform `u` gives a draw.
        """
        return self._at(read_array(u, "u"))

    @program
    def _at(self, u: AnyArray) -> Array:
        """Return the index at each cumulative probability `u`, as the compiled part of `quantile`.

        `u` is scaled to units, of which there are `2**BITS`. A `u` of 1 counts as the last unit, so
        that it finds an index too.
        """
        scaled = (jnp.clip(u.astype(working_dtype()), 0, 1) * 2.0**BITS).astype(jnp.uint32)
        return self._find(jnp.minimum(scaled, 2**BITS - 1))

    def _find(self, units: Array) -> Array:
        """Return the index that owns each of these `units`, which lie in `[0, 2**31)`.

        An index owns the units from the bound before it up to its own. Draws and quantiles both end
        in this search.
        """
        index = jnp.searchsorted(self._bounds, units, side="right").astype(jnp.int32)
        return nan_unless(self._is_valid, index)

    def _draw(self, bits: Array) -> Array:
        """Return an index for each random uint32 in `bits`, as one block of `discrete`'s draws.

        The top `BITS` bits of each, which are 31, choose a unit uniformly.
        """
        return self._find(bits >> 32 - BITS)


@verb
def alias_table(probs: Any) -> AliasTable:
    """Build a table for `discrete`, from `probs` `(k,)`, which need not sum to 1.

    >>> table = jp.montecarlo.alias_table([1, 2, 5])
    >>> jp.montecarlo.discrete(jax.random.key(0), table, 4).shape
    (4,)
    """
    return _build(_checked(probs), "alias")


@verb
def cdf_table(probs: Any) -> CdfTable:
    """Build a table for `discrete` from the cumulative sums of `probs` `(k,)`.

    Beside `alias_table` it is quicker to build and slower to draw from, and it is monotone.

    >>> int(jp.montecarlo.cdf_table([1, 2, 5]).quantile(0.25))
    1
    """
    return _build(_checked(probs), "cdf")


@verb
def discrete(key: Array, probs: Any, n: int, *, method: Literal["alias", "cdf"] = "alias") -> Array:
    """Draw `(n,)` indices in proportion to `probs` `(k,)`, or from a table that was built before.

    `method` says which table to build from `probs`: that of `alias_table`, or that of `cdf_table`.
    A table that is passed in is used as it is.

    >>> jp.montecarlo.discrete(jax.random.key(0), [0.0, 0.0, 1.0], 3).tolist()
    [2, 2, 2]
    """
    one_of("method", method, ("alias", "cdf"))
    table = probs if isinstance(probs, AliasTable | CdfTable) else _build(_checked(probs), method)
    return _draw(checked_key(key), table, whole_number("n", n, 0))


def _checked(probs: Any) -> Any:
    """Return `probs` `(k,)` in the working precision, or raise if they are invalid.

    Concrete ones are divided by the largest in float64 first, so that any scale survives the cast.
    Traced ones have only their shape checked.
    """
    probs = read_array(probs, "probs")
    if probs.ndim != 1 or not 0 < len(probs) <= _MOST_CATEGORIES:
        raise ValueError(
            f"probs must have shape (k,), with k from 1 to {_MOST_CATEGORIES:,}, not {probs.shape}"
        )
    if is_traced(probs):
        return probs.astype(working_dtype())
    probs = np.asarray(probs, float)
    require("probs", probs, probs >= 0, "finite and at least 0")
    if not probs.any():
        raise ValueError("all probs are zero")
    return (probs / probs.max()).astype(working_dtype())


@program
def _build(probs: Array, method: str) -> Any:
    """Return the `AliasTable` of `probs` if `method` is `"alias"`, and else their `CdfTable`.

    `probs` `(k,)` need not sum to 1. This is the compiled part of `alias_table`, `cdf_table` and
    `discrete`.
    """
    is_valid = ((probs >= 0) & jnp.isfinite(probs)).all() & (probs > 0).any()
    if method == "alias":
        return AliasTable(alias_cells(probs), is_valid)
    return CdfTable(jnp.cumsum(to_units(probs)), is_valid)


@program
def _draw(key: Array, table: AliasTable | CdfTable, n: int) -> Array:
    """Return `(n,)` indices from `table`, in blocks that each fold their index into `key`.

    This is the compiled part of `discrete`. The blocks, whose size `draw_plan` chooses, bound the
    working memory, and `map_blocks` joins their draws.
    """
    plan = draw_plan(1, n, stretch=8)

    def draw(_: None, index: Array) -> Array:
        """Return the draws of the block at `index`. `map_blocks` has no inputs to pass first."""
        return table._draw(random_words(jax.random.fold_in(key, index), (min(plan.size, n),)))

    return map_blocks(draw, None, n, plan)
