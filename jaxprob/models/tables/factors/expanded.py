"""The E-step of factor models on complete rows, multiplied out about one common centre.

All components then share two wide matrix products, and no array holds a residual for each. It
cancels when the noise is small beside the loadings, or beside the distance from that centre.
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
    x: Array  # (rows, d), about the centre
    squares: Array
    whitened: Array  # (k, rank, rows): the factors' means, in their posterior deviations


class ExpandedFactorEStep(FactorEStep):
    """For scores and statistics alone."""

    def __init__(self, mean: Array, loadings: Array, noise: Array, form: Form, hard: Hard) -> None:
        super().__init__(mean, loadings, noise, form, hard)
        k, rank, d = loadings.shape
        self.center = common_center(mean, noise)
        self.offset = mean - self.center[None]
        reader = matmul(self.root, self.scaled) * self.scale[:, None]
        self.readers = jnp.concatenate([reader, (self.offset / noise)[:, None]], axis=1)
        self.origins = einsum("kid,kd->ki", self.readers, self.offset)
        magnification = (self.offset**2 + (loadings**2).sum(1)) / noise + 1
        self.cancellation = jnp.sqrt((magnification**2).mean(1)).max()
        self.row_cost = 2 * d + 3 * k * (rank + 1)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:  # type: ignore[override]
        x = block.values - self.center[None]
        squares, read = x * x, einsum("kid,rd->kir", self.readers, x)
        whitened = read[:, :-1] - self.origins[:, :-1, None]
        unexplained = einsum("kd,rd->kr", 1 / self.noise, squares) - 2 * read[:, -1]
        log_det = log_determinant(self.root) + (jnp.log(self.noise) + LOG_TWO_PI).sum(1)
        constant = (self.origins[:, -1] + log_det)[:, None]
        return -0.5 * (unexplained - (whitened**2).sum(1) + constant), _Hidden(x, squares, whitened)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> tuple[Array, ...]:  # type: ignore[override]
        x, squares, whitened = hidden
        extended = jnp.pad(whitened, ((0, 0), (0, 1), (0, 0)), constant_values=1)
        weighted = extended * responsibilities[:, None]
        products = einsum("kir,kjr->kij", weighted, extended)
        return products, einsum("kir,rd->kid", weighted, x), matmul(responsibilities, squares)

    def finish(self, statistics: tuple[Array, ...]) -> FactorStatistics:
        products, raw_cross, raw_squares = statistics
        weight, back = products[:, -1, -1], self.root.mT
        # First about each mean, with the factors in their own units; then as residuals.
        centred = raw_cross - outer(products[:, -1], self.offset)
        first, cross = centred[:, -1], matmul(back, centred[:, :-1])
        factors = einsum("kij,kj->ki", back, products[:, -1, :-1])
        factor_products = matmul(matmul(back, products[:, :-1, :-1]), self.root)
        residual_cross = cross - matmul(factor_products, self.loadings)
        squares = raw_squares - self.offset * (raw_cross[:, -1] + first)
        squares -= (self.loadings * (cross + residual_cross)).sum(1)
        doubt, pulled, own_squares = self.posterior_terms(weight)
        return FactorStatistics(
            weight,
            factors,
            factor_products + doubt,
            first - einsum("ki,kid->kd", factors, self.loadings),
            residual_cross - pulled,
            jnp.maximum(squares, rounding_of(raw_squares)) + own_squares,
        )
