"""Converting between the arrays that `Rows` stores and the floats that a model gets.

A *stored* array may hold narrow integers, with -1 for a missing value, and is in the user's units.
`Rows.decode` (`data/containers/rows.py`) converts one block at a time with the functions here, so
no converted copy of all the data is made. `Rows.compact` goes the other way, from floats to bytes.

A *part* is one array of the data, and its `Support` says what it may hold, such as *levels*, the
codes of categories. The *working* floats are float32, or float64 if that is enabled. A fit may
choose `centers` for measurements that lie far from zero, and a `Basis` that whitens the covariates,
so that rounding does less harm. An *offset* is a covariate whose coefficient is fixed at 1, such as
the log of an exposure.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.layouts import layout_of
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis, Values
from jaxprob.protocol.support import NO_EXPOSURE, Support, minus_one_is_missing
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import at_once, is_traced

# An array of fewer entries stays in cache from one pass to the next, so it is not worth compacting.
_CACHED_ENTRIES = 2**21


def decode_part(support: Support, part: Array, may_have_missing: bool) -> Array:
    """Return a stored `part` as working floats of the same shape, with NaN for missing values.

    The marker -1 is looked for only if the data `may_have_missing`, or if the part holds sequences,
    whose ends are padded with missing values. An offset of -inf among covariates becomes the finite
    `NO_EXPOSURE`, so that it can be multiplied by zero. Levels that floats would round come back as
    int32 instead, with -1 if missing.
    """
    if support.values.needs_integers:
        # Only NaN differs from itself.
        return jnp.where(part == part, part, -1).astype(jnp.int32)
    floats = part.astype(working_dtype())
    floats = jnp.where(floats == -jnp.inf, NO_EXPOSURE, floats) if support.offsets else floats
    may_be_marked = layout_of(support).may_end_early or may_have_missing
    if may_be_marked and minus_one_is_missing(support, part.dtype):
        return jnp.where(floats == -1, jnp.nan, floats)
    return floats


def subtract_centers(values: Values, centers: Values) -> Values:
    """Return `values` less `centers`, which has a `(d,)` or `None` for each of their parts."""

    def of_part(center: Array | None, part: Array) -> Array:
        return part if center is None else part - jnp.broadcast_to(center, part.shape)

    return jax.tree.map(of_part, centers, values, is_leaf=lambda node: node is None)


def in_basis(covariates: Array, basis: Basis) -> Array:
    """Return `(covariates - basis.center) @ basis.matrix`, for covariates `(..., p)`."""
    centred = covariates - jnp.broadcast_to(basis.center, covariates.shape)
    # The product is made with the columns on its first axis, which is how the E-steps take them.
    columns = einsum("ij,...i->j...", basis.matrix, centred)
    return jnp.moveaxis(columns, 0, -1)


def compact_part(support: Support, part: Array, traced_too: bool) -> Array:
    """Return a large array of levels as int8, with -1 if missing. Leave any other `part` alone.

    Each pass then reads less memory. Bytes carry no gradient, so a traced array is converted only
    with `traced_too`.
    """
    fits = support.values.kind == "level" and np.max(support.values.levels) <= np.iinfo(np.int8).max
    if not fits or part.dtype.itemsize == 1 or part.size < _CACHED_ENTRIES:
        return part
    return at_once(_as_bytes, part) if traced_too or not is_traced(part) else part


@program
def _as_bytes(levels: Array) -> Array:
    """Return `levels` as int8, with -1 in place of NaN. Each must be at most 127.

    `compact_part` stores large arrays so, to make each pass read less memory.
    """
    return jnp.where(jnp.isnan(levels), -1, levels).astype(jnp.int8)
