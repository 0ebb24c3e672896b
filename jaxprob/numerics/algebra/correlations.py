"""Taking the noise out of estimated correlations, for the target of a prior on covariances.

`fitting/shrinkage.py` and `models/tables/gaussian/prior.py` call this.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, outer
from jaxprob.numerics.functions.logspace import has_vanished, ratio


def without_chance_correlations(covariance: Array, rows: Any) -> Array:
    """Shrink the correlations of `covariance` `(d, d)`, which was estimated from so many `rows`.

    They lose the share of their squares that chance alone would give. The result is positive
    definite with any number of rows, so it can serve as the target of a prior.
    """
    d, variances = len(covariance), diagonal(covariance)
    is_constant = has_vanished(variances)
    scales = jnp.where(is_constant, 0, jnp.where(is_constant, 1, variances) ** -0.5)
    between = covariance - diagonal_matrix(variances)
    # Among independent columns, each squared correlation is about `1 / rows`.
    by_chance, observed = d * (d - 1) / rows, ((between * outer(scales, scales)) ** 2).sum()
    return jnp.maximum(1 - ratio(by_chance, observed, 1.0), 0) * between + diagonal_matrix(
        variances
    )
