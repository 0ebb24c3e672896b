"""Gaussians whose covariance is `loadings.T @ loadings + diag(noise)`, with no `(d, d)` matrix.

The squared distance of a row is its scaled residual plus the size of its factors, at their
posterior mean. Both terms are positive, so nothing cancels however small the noise, and an error
in the factors counts only in second order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import (
    cholesky,
    einsum,
    gram_precision_cholesky,
    log_determinant,
    matmul,
    outer,
    precision_cholesky,
    solve_many,
    square_root,
)
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Form, Hard


class FactorStatistics(NamedTuple):
    """Expectations of the factors `z` and of the residual `e` under the current model."""

    weight: Array  # (k,)
    factors: Array  # (k, rank)
    factor_products: Array  # (k, rank, rank)
    residuals: Array  # (k, d)
    cross: Array  # (k, rank, d): z times e
    squares: Array  # (k, d)


class Posterior(NamedTuple):
    factors: Array  # (k, rank, rows)
    residuals: Array  # (k, d, rows), zero for missing values
    observed: Array | None  # (d, rows)
    covariance: Array | None  # (k, rank, rank, rows), if it differs by row


class FactorEStep(EStep):
    """For means `(k, d)`, loadings `(k, rank, d)` and noise variances `(k, d)`."""

    def __init__(self, mean: Array, loadings: Array, noise: Array, form: Form, hard: Hard) -> None:
        self.mean, self.loadings, self.noise, self.form, self.hard = (
            mean,
            loadings,
            noise,
            form,
            hard,
        )
        k, rank, d = loadings.shape
        self.scale = lax.rsqrt(noise)
        self.scaled = loadings * self.scale[:, None]
        identity = jnp.broadcast_to(jnp.eye(rank, dtype=mean.dtype), (k, rank, rank))
        # Whitens the precision of the factors of a complete row.
        self.root = gram_precision_cholesky(jnp.concatenate([self.scaled, identity], axis=2))
        self.row_cost = k * (3 * d + (4 * rank * rank if form.missing else 2 * rank))

    def infer(self, block: Block) -> tuple[Array, Posterior]:
        deviations, observed, covariance = block.values.T[None] - self.mean[..., None], None, None
        log_det = log_determinant(self.root) + (jnp.log(self.noise) + LOG_TWO_PI).sum(1)
        log_det = log_det[:, None]
        if self.form.missing:
            filled, observed = split_missing(block.values.T)
            deviations = (filled[None] - self.mean[..., None]) * observed[None]
            factors, own_covariance, own_log_det = self._solve_rows(deviations, observed)
            if not self.hard.missing:
                covariance = own_covariance
                log_det = own_log_det + matmul(jnp.log(self.noise) + LOG_TWO_PI, observed)
        else:
            reader = matmul(self.root, self.scaled) * self.scale[:, None]
            factors = matmul(self.root.mT, matmul(reader, deviations))
        residuals = deviations - matmul(self.loadings.mT, factors)
        residuals = residuals if observed is None else residuals * observed[None]
        squared = ((residuals * self.scale[..., None]) ** 2).sum(1) + (factors**2).sum(1)
        return -0.5 * (squared + log_det), Posterior(factors, residuals, observed, covariance)

    def _solve_rows(self, deviations: Array, observed: Array) -> tuple[Array, Array, Array]:
        """Each row's factors, their covariance, and the log-determinant of their precision."""
        k, rank, _ = self.loadings.shape
        pairs = self.scaled.swapaxes(0, 1)[:, None] * self.scaled.swapaxes(0, 1)[None]
        precision = einsum("ijkd,dr->ijkr", pairs, observed).reshape(rank, rank, -1)
        # The margin keeps pivots positive when the noise is near the rounding of the loadings.
        is_diagonal = jnp.eye(rank, dtype=bool)[..., None]
        margin = 1 + rank * jnp.finfo(precision.dtype).eps
        precision = jnp.where(is_diagonal, precision * margin + 1, precision)
        evidence = einsum("kid,kdr->ikr", self.scaled * self.scale[:, None], deviations)
        factors, covariance, log_det = solve_many(precision, evidence.reshape(rank, -1))
        return (
            factors.reshape(rank, k, -1).swapaxes(0, 1),
            jnp.moveaxis(covariance.reshape(rank, rank, k, -1), 2, 0),
            log_det.reshape(k, -1),
        )

    def statistics(self, hidden: Posterior, responsibilities: Array) -> FactorStatistics:
        """A missing value's residual is pure noise, which is independent of the factors."""
        factors, residuals, observed, covariance = hidden
        weights, weight = responsibilities[:, None], responsibilities.sum(1)
        weighted = jnp.concatenate([factors * weights, weights], axis=1)
        cross = einsum("kir,kdr->kid", weighted, residuals)
        squares = (residuals * residuals * weights).sum(2)
        if covariance is None or observed is None:
            doubt, pulled, own_squares = self.posterior_terms(weight)
            squares += own_squares
        else:
            covariance = covariance * weights[:, None]
            doubt = covariance.sum(3)
            by_column = einsum("kijr,dr->kijd", covariance, observed)
            pulled = (by_column * self.loadings[:, None]).sum(2)
            squares += jnp.maximum((pulled * self.loadings).sum(1), 0)
            squares += self.noise * matmul(responsibilities, 1 - observed.T)
        products = einsum("kir,kjr->kij", weighted, factors)
        return FactorStatistics(
            weight,
            products[:, -1],
            products[:, :-1] + doubt,
            cross[:, -1],
            cross[:, :-1] - pulled,
            squares,
        )

    def posterior_terms(self, weight: Array) -> tuple[Array, Array, Array]:
        """What the factors' posterior covariance adds to the statistics of complete rows."""
        whitened, scaled = matmul(self.root, self.loadings), weight[:, None, None] * self.root.mT
        squares = weight[:, None] * (whitened**2).sum(1)
        return matmul(scaled, self.root), matmul(scaled, whitened), squares

    def _rows_from(self, factors: Array, responsibilities: Array) -> Array:
        """`(rows, d)` from factors `(k, rank, rows)`, averaged over the components."""
        offsets = einsum("kir,kid->rd", factors * responsibilities[:, None], self.loadings)
        return matmul(responsibilities.T, self.mean) + offsets

    def _draw_given(self, key: Array, component: Array, mean: Array, root: Array | None) -> Array:
        """Rows whose factors have `mean` `(k, rank, rows)` and `root` `(rows, rank, rank)`."""
        (k, rank, d), dtype = self.loadings.shape, self.mean.dtype
        normal = jax.random.normal(key, (len(component), rank + d), dtype)
        deviations = normal[:, :rank] if root is None else (root * normal[:, None, :rank]).sum(2)
        responsibilities = jax.nn.one_hot(component, k, dtype=dtype, axis=0)
        noise = jnp.sqrt(self.noise)[component] * normal[:, rank:]
        return self._rows_from(mean + deviations.T[None], responsibilities) + noise

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        return self._draw_given(key, component, jnp.zeros((1, 1, 1), self.mean.dtype), None)

    def fill(self, hidden: Posterior, responsibilities: Array) -> Array:
        return self._rows_from(hidden.factors, responsibilities)

    def fill_at_random(self, key: Array, hidden: Posterior, component: Array) -> Array:
        assert hidden.covariance is not None
        covariance = hidden.covariance[component, :, :, jnp.arange(len(component))]
        rank = covariance.shape[-1]
        margin = 1 + 16 * rank * jnp.finfo(covariance.dtype).eps
        covariance = jnp.where(jnp.eye(rank, dtype=bool)[None], covariance * margin, covariance)
        root = cholesky(covariance)
        return self._draw_given(key, component, hidden.factors, root)


def regress(
    statistics: FactorStatistics, mean: Array, loadings: Array
) -> tuple[Array, Array, Array]:
    """The M-step's means and loadings, and the mean squared residual `(k, d)`. Weights must be 1.

    The factors' own mean and covariance are refitted too, and folded into the loadings. This
    parameter expansion spares EM its crawl when the noise is small.
    """
    covariance = statistics.factor_products - outer(statistics.factors, statistics.factors)
    rank = covariance.shape[-1]
    margin = 4 * rank * jnp.finfo(mean.dtype).eps
    is_diagonal = jnp.eye(rank, dtype=bool)[None]
    covariance += jnp.where(is_diagonal, margin * statistics.factor_products, 0)
    factor = precision_cholesky(covariance)
    change = matmul(factor, statistics.cross - outer(statistics.factors, statistics.residuals))
    mean = mean + statistics.residuals + einsum("ki,kid->kd", statistics.factors, loadings)
    loadings = matmul(square_root(covariance, factor).mT, loadings) + change
    return mean, loadings, statistics.squares - statistics.residuals**2 - (change**2).sum(1)
