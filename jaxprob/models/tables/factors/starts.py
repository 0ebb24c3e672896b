"""Starting loadings and noise for `families.py`, from the leading directions of one group's rows.

A factor model has the covariance `loadings.T @ loadings + diag(noise)`, with `rank` rows of
loadings. The group's covariance is given by a *root* `(m, d)`, as `root.T @ root`. That may be its
centred and weighted rows, so a wide table needs no `(d, d)` matrix.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import (
    diagonal_matrix,
    eigh,
    gram_schmidt,
    leading_signs,
    matmul,
    precision_cholesky,
)
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio

# Up to this many columns, the noise starts from what the other columns leave unexplained, which
# takes a `(d, d)` factorisation. On more, it starts at half of each variance.
_WIDEST_REGRESSION = 256
# The steps of subspace iteration that find the leading directions.
_POWER_STEPS = 6
# The iteration follows this many more directions than are wanted, which speeds its convergence.
_SPARE_DIRECTIONS = 8
# A factor starts with at least this variance, in units of the noise, since EM cannot move a loading
# away from zero.
_LEAST_STRENGTH = 0.01


def start_from_root(
    key: Array, restart: Array, root: Array, spare: Array, rank: int, isotropic: bool
) -> tuple[Array, Array]:
    """Return loadings `(rank, d)` and noise `(d,)` that fit `root.T @ root + diag(spare)`.

    `spare` `(d,)` is a little extra variance, which keeps the covariance from being singular.
    `restart` is the number of this start, which is folded into `key`.

    It guesses the share of each column's variance that is noise, and takes the best loadings for
    that guess. In units of the noise, those are the leading eigenvectors of the covariance, times
    `sqrt(eigenvalue - 1)`. If the noise is `isotropic`, it is the mean of the other eigenvalues.
    Otherwise the guess of restart 0 does not depend on the columns' units, and later ones scatter
    it at random. `_leading` finds the eigenvalues `strengths` and their `axes`, and `leading_signs`
    makes each factor's largest entry positive.
    """
    d = root.shape[1]
    count = min(rank + _SPARE_DIRECTIONS, d)
    draws = jax.random.uniform(jax.random.fold_in(key, restart), (count + 1, d), root.dtype)
    # Work on standardised columns. An isotropic model must scale them all alike.
    variances = (root**2).sum(0) + spare
    if isotropic:
        variances = jnp.full(d, variances.mean())
    precisions = ratio(jnp.ones_like(variances), variances)
    root, spare = (
        root * jnp.sqrt(precisions)[None],
        jnp.where(precisions > 0, spare * precisions, 1),
    )
    noise_shares = jnp.full(d, 0.5, root.dtype)
    if not isotropic and d <= _WIDEST_REGRESSION:
        # One over the diagonal of the inverse is what regression on the other columns leaves.
        ridge = spare + 8 * d * jnp.finfo(root.dtype).eps
        factor = precision_cholesky((matmul(root.T, root) + diagonal_matrix(ridge))[None])[0]
        noise_shares = (1 - rank / (2 * d)) / (factor**2).sum(0)
    if not isotropic:
        noise_shares = jnp.where(
            restart == 0, noise_shares, jnp.sqrt(noise_shares) * (0.01 + draws[-1] ** 2)
        )

    strengths, axes = _leading(root * lax.rsqrt(noise_shares)[None], draws[:-1] - 0.5, rank)
    if isotropic:
        # The shares were 0.5, so `0.5 * strengths` are eigenvalues of the standardised covariance.
        unexplained = jnp.maximum(1 - 0.5 * strengths.sum() / d, spare.mean()) * d / (d - rank)
        noise_shares, strengths = jnp.full(d, unexplained), ratio(0.5 * strengths, unexplained)
    loadings = jnp.sqrt(jnp.maximum(strengths - 1, _LEAST_STRENGTH))[:, None] * axes
    loadings *= jnp.sqrt(noise_shares)[None]
    return loadings * leading_signs(loadings) * jnp.sqrt(variances)[None], noise_shares * variances


def _leading(root: Array, guess: Array, rank: int) -> tuple[Array, Array]:
    """Return the top `rank` eigenvalues of `root.T @ root`, and their eigenvectors `(rank, d)`.

    They are found by subspace iteration, from the directions in the rows of `guess`, which are at
    least `rank`. A small eigenproblem within that subspace then separates them. Its matrix is
    negated, so that the largest come first. A start takes its loadings from these.
    """

    def sharpen(_: Array, basis: Array) -> Array:
        """Multiply the rows of `basis` by the covariance, and make them orthonormal again.

        This is one step of the iteration. `basis` `(count, d)` holds the present directions, and
        the first argument is the loop's index.
        """
        return gram_schmidt(matmul(matmul(basis, root.T), root))[1]

    basis = loops.fori_loop(0, _POWER_STEPS, sharpen, guess)
    image = matmul(basis, root.T)
    values, vectors = eigh(-matmul(image, image.T))
    return -values[:rank], matmul(vectors.T[:rank], basis)
