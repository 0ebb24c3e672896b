"""The E-step of factor models on complete rows, multiplied out about one common centre.

A row is `mean + z @ loadings + e`, with `rank` standard normal factors `z`, and a residual `e`
whose variances are `noise`. Given a row, the factors have the covariance `C = root.T @ root`.
`ExpandedFactorEStep` takes that `root` from its base in `e_step.py`, and gives the same results.

The rows `x` are taken about a `center`, from which the means of the `k` components lie at `offset`.
A *raw* sum is one about that centre. `infer` gives a block's log-densities `(k, rows)`, and keeps
as `hidden` the rows, their squares, and `whitened` `(k, rank, rows)`, for which
`E[z] = root.T @ whitened`. `statistics` takes raw sums of those under the `responsibilities`
`(k, rows)`, and `finish` converts their total for the M-step.

All components share two wide matrix products, and no array holds a residual for each. The terms
cancel when the noise is small beside the loadings, or beside the distance from the centre.
`cancellation` is the factor by which that magnifies rounding, and a pass takes the direct E-step if
it is too large. `model.py` chooses this one when a pass allows an expanded form.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.factors.e_step import FactorEStep, FactorStatistics
from jaxprob.numerics.algebra.linalg import einsum, log_determinant, matmul, outer
from jaxprob.numerics.columns import common_center
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Form, Hard


class _Hidden(NamedTuple):
    """What `infer` keeps of a block."""

    x: Array  # (rows, d): the rows, about the centre
    squares: Array  # (rows, d): x**2
    whitened: Array  # (k, rank, rows): E[z] in posterior deviations, so E[z] = root.T @ whitened


class ExpandedFactorEStep(FactorEStep):
    """An E-step that gives scores and statistics alone. It cannot fill in missing values."""

    def __init__(self, mean: Array, loadings: Array, noise: Array, form: Form, hard: Hard) -> None:
        """Gather all that is linear in a row into `projections` `(k, rank + 1, d)`.

        The first `rank` of them give `whitened`, and the last gives the cross term
        `x @ (offset / noise)`. `origins` holds their values at each component's mean. `scaled` is
        the loadings in standard deviations of the noise, and `scale` is one over those. `form` and
        `hard` concern only missing values, and go to the base class. `row_cost`, the working values
        of a row, sets the size of a block.
        """
        super().__init__(mean, loadings, noise, form, hard)
        k, rank, d = loadings.shape
        self.center = common_center(mean, noise)
        self.offset = mean - self.center[None]
        projection = matmul(self.root, self.scaled) * self.scale[:, None]
        self.projections = jnp.concatenate([projection, (self.offset / noise)[:, None]], axis=1)
        self.origins = einsum("kid,kd->ki", self.projections, self.offset)
        magnification = (self.offset**2 + (loadings**2).sum(1)) / noise + 1
        self.cancellation = jnp.sqrt((magnification**2).mean(1)).max()
        self.row_cost = 2 * d + 3 * k * (rank + 1)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:  # type: ignore[override]
        """Score the rows by Woodbury's identity, with the first sum multiplied out.

            squared distance = sum((x - offset)**2 / noise) - sum(whitened**2)

        The last of a row's linear `projections` gives `x @ (offset / noise)`. The others give
        `whitened`, once their values at the component's mean, `origins`, are subtracted.
        """
        x = block.values - self.center[None]
        squares, projected = x * x, einsum("kid,rd->kir", self.projections, x)
        whitened = projected[:, :-1] - self.origins[:, :-1, None]
        unexplained = einsum("kd,rd->kr", 1 / self.noise, squares) - 2 * projected[:, -1]
        log_det = log_determinant(self.root) + (jnp.log(self.noise) + LOG_TWO_PI).sum(1)
        constant = (self.origins[:, -1] + log_det)[:, None]
        return -0.5 * (unexplained - (whitened**2).sum(1) + constant), _Hidden(x, squares, whitened)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> tuple[Array, ...]:  # type: ignore[override]
        """Return raw sums under the responsibilities, in which `u` is `[whitened, 1]`.

        They are those of `outer(u, u)` `(k, rank + 1, rank + 1)`, of `outer(u, x)`
        `(k, rank + 1, d)` and of `x**2` `(k, d)`.
        """
        x, squares, whitened = hidden
        extended = jnp.pad(whitened, ((0, 0), (0, 1), (0, 0)), constant_values=1)
        weighted = extended * responsibilities[:, None]
        products = einsum("kir,kjr->kij", weighted, extended)
        return products, einsum("kir,rd->kid", weighted, x), matmul(responsibilities, squares)

    def finish(self, statistics: tuple[Array, ...]) -> FactorStatistics:
        """Turn the raw sums into the summed moments of `z` and `e` that the M-step takes.

        `statistics` holds the sums of `outer(u, u)`, `outer(u, x)` and `x**2`, for
        `u = [whitened, 1]`. Those treat `z` as known, so `posterior_terms` supplies what `C` adds
        to the sums of `outer(z, z)` and `e**2`, and takes from that of `outer(z, e)`, which is
        `cross`. The sum of `e**2` stays above the rounding of the raw squares.
        """
        products, raw_cross, raw_squares = statistics
        weight, back = products[:, -1, -1], self.root.mT
        # Move the sums to each component's mean, and turn `whitened` back into `E[z]`.
        centred = raw_cross - outer(products[:, -1], self.offset)
        first, cross = centred[:, -1], matmul(back, centred[:, :-1])
        factors = einsum("kij,kj->ki", back, products[:, -1, :-1])
        factor_products = matmul(matmul(back, products[:, :-1, :-1]), self.root)
        # Then replace the row by its residual, `e = x - mean - z @ loadings`.
        residual_cross = cross - matmul(factor_products, self.loadings)
        squares = raw_squares - self.offset * (raw_cross[:, -1] + first)
        squares -= (self.loadings * (cross + residual_cross)).sum(1)
        summed_covariance, covariance_loadings, residual_variances = self.posterior_terms(weight)
        return FactorStatistics(
            weight=weight,
            factors=factors,
            factor_products=factor_products + summed_covariance,
            residuals=first - einsum("ki,kid->kd", factors, self.loadings),
            cross=residual_cross - covariance_loadings,
            squares=jnp.maximum(squares, rounding_of(raw_squares)) + residual_variances,
        )
