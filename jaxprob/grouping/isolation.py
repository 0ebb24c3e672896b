"""Finding the rows that lie apart from all others, which a mixture with noise starts without.

`models/wrappers/mixture/family.py` calls this, so that k-means spends no centre on outliers.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.random.draws import pick

# Each row is compared with this many reference rows.
_REFERENCES = 256
# A row's *reach* is the distance within which it has this many of the references.
_NEIGHBOURS = 12
# A row is isolated if its reach is over this many times the median one.
_ISOLATION = 2.5


def isolated_rows(features: Array, weights: Array) -> Array:
    """Flag the rows that must reach far further than most to find a few percent of the others.

    `features` is `(rows, f)`, and may hold NaN. A row's *reach* is its distance to the
    `_NEIGHBOURS`-th nearest of some reference rows, and it is flagged if that is over `_ISOLATION`
    times the median reach. `pick` spreads the references evenly over the total of the `weights`
    `(rows,)`, so no key is needed. Distances are held as mean squares over a row's observed
    features. If the median reach is zero, as with many equal rows, no row is flagged.
    """
    chosen = pick(weights, (jnp.arange(_REFERENCES, dtype=weights.dtype) + 0.5) / _REFERENCES)
    x, observed = split_missing(features - jnp.nanmedian(features[chosen], 0, keepdims=True))
    others = x[chosen]
    squared = (x**2).sum(1, keepdims=True) - 2 * matmul(x, others.T) + matmul(observed, others.T**2)
    reach = -lax.top_k(-ratio(squared, observed.sum(1, keepdims=True)), _NEIGHBOURS)[0][:, -1]
    usual = jnp.median(reach[chosen])
    return (reach > _ISOLATION**2 * usual) & (usual > 0)
