"""The E-step of factor models, and the regression that their M-step (`model.py`) solves.

A row is `x = mean + z @ loadings + e`, with standard normal factors `z` and a residual `e` whose
variances are `noise`. So it is Gaussian, with the covariance `loadings.T @ loadings + diag(noise)`,
but no `(d, d)` matrix is ever formed. Given a complete row, the factors are normal with

    C = inverse(I + (loadings / noise) @ loadings.T)
    E[z] = C @ (loadings / noise) @ (x - mean)

The squared distance of a row is its scaled residual plus the size of its factors, at their
posterior mean. Both terms are positive, so nothing cancels however small the noise, and an error in
the factors counts only in second order.

There are `k` components, each with `rank` factors. `FactorEStep` holds their `mean` `(k, d)`,
`loadings` `(k, rank, d)` and `noise` `(k, d)`. It also holds `scale = 1 / sqrt(noise)`,
`scaled = loadings * scale`, and a `root` with `C = root.T @ root`.

Its `infer` gives the log-densities `(k, rows)` of a block of rows, and a `Posterior` that the other
methods take back as `hidden`. That has each row's `E[z]` and `E[e]`, and with missing values the
flags `observed` and the row's own `C`. `statistics` sums the moments of `z` and `e` under the
`responsibilities` `(k, rows)`, as `FactorStatistics`: `weight`, `factors` (`z`), `factor_products`
(`outer(z, z)`), `residuals` (`e`), `cross` (`outer(z, e)`) and `squares` (`e**2`). The methods that
draw and fill rows serve `sample` and `impute`, and their `component` `(rows,)` indexes each row's
component.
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
    """Sums over the rows of expectations under the current model, each times its responsibility."""

    weight: Array  # (k,): the responsibilities alone
    factors: Array  # (k, rank): E[z]
    factor_products: Array  # (k, rank, rank): E[outer(z, z)]
    residuals: Array  # (k, d): E[e]
    cross: Array  # (k, rank, d): E[outer(z, e)]
    squares: Array  # (k, d): E[e**2]


class Posterior(NamedTuple):
    """What each row of a block says of its factors and its residual."""

    factors: Array  # (k, rank, rows): E[z]
    residuals: Array  # (k, d, rows): E[e], which is zero for missing values
    observed: Array | None  # (d, rows): ones where observed, if rows may have missing values
    covariance: Array | None  # (k, rank, rank, rows): C, if missing values make it differ by row


class FactorEStep(EStep):
    """The direct E-step, for means `(k, d)`, loadings `(k, rank, d)` and noise `(k, d)`."""

    def __init__(self, mean: Array, loadings: Array, noise: Array, form: Form, hard: Hard) -> None:
        """Factorise the posterior covariance that all complete rows share: `C = root.T @ root`.

        `form.missing` says that blocks may hold NaN, and `hard.missing` that those count as
        observed at their conditional means. `row_cost`, the working values of a row, sets the size
        of a block.
        """
        self.mean, self.loadings, self.noise = mean, loadings, noise
        self.form, self.hard = form, hard
        k, rank, d = loadings.shape
        self.scale = lax.rsqrt(noise)
        self.scaled = loadings * self.scale[:, None]
        identity = jnp.broadcast_to(jnp.eye(rank, dtype=mean.dtype), (k, rank, rank))
        # The factors' precision is the Gram matrix of `[scaled, I]`, and `root` whitens it.
        self.root = gram_precision_cholesky(jnp.concatenate([self.scaled, identity], axis=2))
        self.row_cost = k * (3 * d + (4 * rank * rank if form.missing else 2 * rank))

    def infer(self, block: Block) -> tuple[Array, Posterior]:
        """Find each row's posterior, and score its observed entries at `z = E[z]`.

            log p(x) = -(sum(e**2 / noise) + sum(z**2) + sum(log(2 pi noise)) - log det C) / 2

        If blocks may hold NaN (`form.missing`), `_solve_rows` finds each row's own `E[z]` and `C`.
        With `hard.missing`, a missing value counts as observed at its conditional mean, so the row
        has the `C` of a complete one.
        """
        deviations, observed, covariance = block.values.T[None] - self.mean[..., None], None, None
        log_det = log_determinant(self.root) + (jnp.log(self.noise) + LOG_TWO_PI).sum(1)
        log_det = log_det[:, None]
        if self.form.missing:
            filled, observed = split_missing(block.values.T)
            deviations = (filled[None] - self.mean[..., None]) * observed[None]
            factors, row_covariance, row_log_det = self._solve_rows(deviations, observed)
            if not self.hard.missing:
                covariance = row_covariance
                log_det = row_log_det + matmul(jnp.log(self.noise) + LOG_TWO_PI, observed)
        else:
            projection = matmul(self.root, self.scaled) * self.scale[:, None]
            factors = matmul(self.root.mT, matmul(projection, deviations))
        residuals = deviations - matmul(self.loadings.mT, factors)
        residuals = residuals if observed is None else residuals * observed[None]
        squared = ((residuals * self.scale[..., None]) ** 2).sum(1) + (factors**2).sum(1)
        return -0.5 * (squared + log_det), Posterior(factors, residuals, observed, covariance)

    def _solve_rows(self, deviations: Array, observed: Array) -> tuple[Array, Array, Array]:
        """Find the posterior of each row's factors from its observed columns alone.

        `deviations` `(k, d, rows)` is zero where `observed` `(d, rows)` is. Return `E[z]`
        `(k, rank, rows)`, `C` `(k, rank, rank, rows)` and `-log det C` `(k, rows)`. `infer` needs
        this for rows with missing values, whose `C` differ. `solve_many` solves all their systems
        at once, along its last axis.
        """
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
        """Sum the posterior moments of `z` and `e` under the responsibilities.

            E[outer(z, z)] = outer(E[z], E[z]) + C
            E[outer(z, e)] = outer(E[z], E[e]) - C @ loadings
            E[e**2] = E[e]**2 + diagonal(loadings.T @ C @ loadings)

        A missing value's residual is pure noise: it is independent of the factors, and its
        `E[e**2]` is `noise`. Rows that share one `C` get its terms from `posterior_terms`.
        """
        factors, residuals, observed, covariance = hidden
        weights, weight = responsibilities[:, None], responsibilities.sum(1)
        # With a last factor of 1, the same two products also give the sums of `e` and of `z`.
        weighted = jnp.concatenate([factors * weights, weights], axis=1)
        cross = einsum("kir,kdr->kid", weighted, residuals)
        squares = (residuals * residuals * weights).sum(2)
        if covariance is None or observed is None:
            summed_covariance, covariance_loadings, residual_variances = self.posterior_terms(
                weight
            )
            squares += residual_variances
        else:
            covariance = covariance * weights[:, None]
            summed_covariance = covariance.sum(3)
            by_column = einsum("kijr,dr->kijd", covariance, observed)
            covariance_loadings = (by_column * self.loadings[:, None]).sum(2)
            squares += jnp.maximum((covariance_loadings * self.loadings).sum(1), 0)
            squares += self.noise * matmul(responsibilities, 1 - observed.T)
        products = einsum("kir,kjr->kij", weighted, factors)
        return FactorStatistics(
            weight=weight,
            factors=products[:, -1],
            factor_products=products[:, :-1] + summed_covariance,
            residuals=cross[:, -1],
            cross=cross[:, :-1] - covariance_loadings,
            squares=squares,
        )

    def posterior_terms(self, weight: Array) -> tuple[Array, Array, Array]:
        """Return what the factors' uncertainty adds to the statistics of complete rows.

        All such rows have the same `C`, so only their total `weight` `(k,)` matters. The results
        are that times `C`, `C @ loadings` and `diagonal(loadings.T @ C @ loadings)`. They are added
        to `factor_products`, taken from `cross`, and added to `squares`, in that order.
        """
        whitened, scaled = matmul(self.root, self.loadings), weight[:, None, None] * self.root.mT
        squares = weight[:, None] * (whitened**2).sum(1)
        return matmul(scaled, self.root), matmul(scaled, whitened), squares

    def _rows_from(self, factors: Array, responsibilities: Array) -> Array:
        """Return `mean + z @ loadings` `(rows, d)`, averaged over the components.

        `factors` holds `z`, as `(k, rank, rows)`, and `responsibilities` `(k, rows)` weighs the
        components. Drawing and filling rows both end with this.
        """
        offsets = einsum("kir,kid->rd", factors * responsibilities[:, None], self.loadings)
        return matmul(responsibilities.T, self.mean) + offsets

    def _draw_given(self, key: Array, component: Array, mean: Array, root: Array | None) -> Array:
        """Draw rows `(rows, d)` from each one's `component`, with normal factors and fresh noise.

        `draw` passes the factors' prior, and `fill_at_random` their posterior. The factors have the
        `mean` `(k, rank, rows)`. `root` `(rows, rank, rank)` is the Cholesky root of their
        covariance, or `None` for the identity. `_rows_from` maps the factors to
        `mean + z @ loadings`.
        """
        (k, rank, d), dtype = self.loadings.shape, self.mean.dtype
        normal = jax.random.normal(key, (len(component), rank + d), dtype)
        deviations = normal[:, :rank] if root is None else (root * normal[:, None, :rank]).sum(2)
        responsibilities = jax.nn.one_hot(component, k, dtype=dtype, axis=0)
        noise = jnp.sqrt(self.noise)[component] * normal[:, rank:]
        return self._rows_from(mean + deviations.T[None], responsibilities) + noise

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw rows `(rows, d)`, from standard normal factors and fresh noise.

        `_draw_given` takes the factors' mean, here zero, and the root of their covariance, here
        `None` for the identity. A factor model has no `covariates`.
        """
        return self._draw_given(key, component, jnp.zeros((1, 1, 1), self.mean.dtype), None)

    def fill(self, hidden: Posterior, responsibilities: Array) -> Array:
        """Return each row's expectation given `E[z]`, averaged over the components.

        The result is `(rows, d)`. `impute` uses only its missing entries, which are conditional
        means. `_rows_from` gives `mean + z @ loadings` under the `responsibilities`.
        """
        return self._rows_from(hidden.factors, responsibilities)

    def fill_at_random(self, key: Array, hidden: Posterior, component: Array) -> Array:
        """Draw the factors from each row's posterior, and then a row from them.

        The result is `(rows, d)`, of which `impute` uses only the missing entries. The diagonal of
        `C` is raised by a few roundings, so that it has a Cholesky root. `_draw_given` draws the
        factors from their mean and that root, and adds fresh noise.
        """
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
    """Return the M-step's means and loadings, and the noise `(k, d)` before any constraint.

    `statistics` must hold means over the rows, and not sums, taken under the present `mean` and
    `loadings`. The residual `e` is regressed on the factors `z`. The factors' own mean and
    covariance are refitted too, and folded into the result, so that the factors are standard again.
    With `L` for the Cholesky root of `Cov(z)`:

        change = inverse(L) @ Cov(z, e)
        mean = mean + E[e] + E[z] @ loadings
        loadings = L.T @ loadings + change
        noise = Var(e) - sum(change**2, over the factors)

    This parameter expansion spares EM its crawl when the noise is small. `factor` is `inverse(L)`,
    from which `square_root` gets `L`.
    """
    covariance = statistics.factor_products - outer(statistics.factors, statistics.factors)
    rank = covariance.shape[-1]
    # The margin keeps the covariance positive definite, in spite of that subtraction's rounding.
    margin = 4 * rank * jnp.finfo(mean.dtype).eps
    is_diagonal = jnp.eye(rank, dtype=bool)[None]
    covariance += jnp.where(is_diagonal, margin * statistics.factor_products, 0)
    factor = precision_cholesky(covariance)
    change = matmul(factor, statistics.cross - outer(statistics.factors, statistics.residuals))
    mean = mean + statistics.residuals + einsum("ki,kid->kd", statistics.factors, loadings)
    loadings = matmul(square_root(covariance, factor).mT, loadings) + change
    return mean, loadings, statistics.squares - statistics.residuals**2 - (change**2).sum(1)
