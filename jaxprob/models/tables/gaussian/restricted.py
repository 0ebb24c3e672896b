"""The M-step of Gaussians some of whose means or covariances are fixed.

`Gaussian.restricted_statistics` calls `restricted_moments`, which restates the sums of an E-step so
that the ordinary M-step gives the restricted one. Ties, structures, priors and floors then work as
they always do. Arrays are stacked, with a first axis of `k` components. `Moments` are weighted sums
about the present means, and a *mask* flags fixed entries, or is one flag for a whole field.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import diagonal_matrix, matmul, outer, precision_cholesky
from jaxprob.numerics.functions.logspace import ratio


def restricted_moments(
    present: Ellipsoids, moments: Moments, mean_mask: Any, covariance_mask: Any
) -> Moments:
    """Return the moments of rows that have the best mean given the masks, and the scatter about it.

    With `shift` for the move from the `present` mean to that one, the scatter is

        second - outer(first, shift) - outer(shift, first) + weight * outer(shift, shift)

    A fixed covariance gets the scatter that would give it back. A component that is narrow around a
    few rows is then not reported as collapsed, since its variance does not follow them.
    """
    share, weight, first, second = moments
    shift = _best_shift(present, ratio(first, weight), mean_mask)
    times: Any
    if present.is_full:
        times, weights, unchanged = outer, weight[..., None], share[..., None] * present.covariance
    else:
        times, weights, unchanged = jnp.multiply, weight, share * present.variances
    of_shift = weights * times(shift, shift)
    scatter = second - times(first, shift) - times(shift, first) + of_shift
    is_fixed = jnp.broadcast_to(covariance_mask, present.covariance.shape)
    is_fixed = jnp.expand_dims(is_fixed, range(is_fixed.ndim, scatter.ndim))
    scatter = jnp.where(is_fixed, unchanged, scatter)
    return moments._replace(first=weight * shift, second=scatter + of_shift)


def _best_shift(present: Ellipsoids, shift: Array, mask: Any) -> Array:
    """Return the best move `(k, d)` of the means that leaves the entries under `mask` alone.

    `shift` is the move to the means of the rows. Under a full covariance `C`, the free entries `f`
    make up for the distance that the fixed ones `g` may not go, as far as the two are correlated:

        shift[f] - C[f, g] inverse(C[g, g]) shift[g]

    That takes the present covariance, so it is a conditional maximisation, which EM then repeats.
    """
    if isinstance(mask, bool) or not present.is_full:
        return jnp.where(mask, 0, shift)
    is_fixed = mask.astype(shift.dtype)
    among_fixed = present.covariance * outer(is_fixed, is_fixed) + diagonal_matrix(1 - is_fixed)
    factor = precision_cholesky(among_fixed)
    pull = matmul(factor.mT, matmul(factor, (is_fixed * shift)[..., None]))
    return jnp.where(mask, 0, shift - matmul(present.covariance, pull)[..., 0])
