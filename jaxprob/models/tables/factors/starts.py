"""Starting loadings and noise, from the leading directions of one group's rows."""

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

# Up to this width, the noise starts from what the other columns leave unexplained.
_WIDEST_REGRESSION = 256
_POWER_STEPS, _SPARE_DIRECTIONS = 6, 8
# EM cannot move a loading away from zero.
_LEAST_STRENGTH = 0.01


def start_from_root(
    key: Array, restart: Array, root: Array, spare: Array, rank: int, isotropic: bool
) -> tuple[Array, Array]:
    """Loadings `(rank, d)` and noise `(d,)` for the covariance `root.T @ root + diag(spare)`.

    The first restart does not depend on the columns' units. Later ones scatter the noise.
    """
    d = root.shape[1]
    count = min(rank + _SPARE_DIRECTIONS, d)
    draws = jax.random.uniform(jax.random.fold_in(key, restart), (count + 1, d), root.dtype)
    variances = (root**2).sum(0) + spare
    if isotropic:
        variances = jnp.full(d, variances.mean())
    precisions = ratio(jnp.ones_like(variances), variances)
    root, spare = (
        root * jnp.sqrt(precisions)[None],
        jnp.where(precisions > 0, spare * precisions, 1),
    )
    shares = jnp.full(d, 0.5, root.dtype)
    if not isotropic and d <= _WIDEST_REGRESSION:
        ridge = spare + 8 * d * jnp.finfo(root.dtype).eps
        factor = precision_cholesky((matmul(root.T, root) + diagonal_matrix(ridge))[None])[0]
        shares = (1 - rank / (2 * d)) / (factor**2).sum(0)
    if not isotropic:
        shares = jnp.where(restart == 0, shares, jnp.sqrt(shares) * (0.01 + draws[-1] ** 2))

    strengths, axes = _leading(root * lax.rsqrt(shares)[None], draws[:-1] - 0.5, rank)
    if isotropic:
        unexplained = jnp.maximum(1 - 0.5 * strengths.sum() / d, spare.mean()) * d / (d - rank)
        shares, strengths = jnp.full(d, unexplained), ratio(0.5 * strengths, unexplained)
    loadings = jnp.sqrt(jnp.maximum(strengths - 1, _LEAST_STRENGTH))[:, None] * axes
    loadings *= jnp.sqrt(shares)[None]
    return loadings * leading_signs(loadings) * jnp.sqrt(variances)[None], shares * variances


def _leading(root: Array, guess: Array, rank: int) -> tuple[Array, Array]:
    """The top eigenvalues and eigenvectors of `root.T @ root`, by subspace iteration."""

    def sharpen(_: Array, basis: Array) -> Array:
        return gram_schmidt(matmul(matmul(basis, root.T), root))[1]

    basis = loops.fori_loop(0, _POWER_STEPS, sharpen, guess)
    image = matmul(basis, root.T)
    values, vectors = eigh(-matmul(image, image.T))
    return -values[:rank], matmul(vectors.T[:rank], basis)
