"""Linear predictors: an intercept `(..., m)`, and coefficients `(..., p, m)` for `m` outputs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.algebra.compensated import compensated_dot
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.execution import loops
from jaxprob.numerics.optimization.newton import Newton
from jaxprob.protocol.blocks import Basis
from jaxprob.protocol.results.fit import Diagnostics, Status
from jaxprob.runtime.tracing import namespace

_ROUNDINGS = 1024


class Linear(NamedTuple):
    intercept: Array
    coefficients: Array

    @classmethod
    def of(cls, table: Array) -> "Linear":
        """Undo `table`."""
        return cls(table[..., 0], table[..., 1:].mT)

    @property
    def table(self) -> Array:
        """`(..., m, 1 + p)`."""
        xp = namespace()
        parts = xp.asarray(self.intercept)[..., None], xp.asarray(self.coefficients).mT
        return xp.concatenate(parts, -1)

    def at(self, covariates: Array, whitened: bool = False) -> Array:
        """`(..., m)` for one row `(p,)`, and `(..., m, rows)` for `(rows, p)`.

        On raw covariates, such as a year and its square, the terms can dwarf their sum.
        """
        if covariates.ndim == 1:
            return self.at(covariates[None], whitened)[..., 0]
        if whitened:
            slopes = einsum("...pm,rp->...mr", self.coefficients, covariates)
            return self.intercept[..., None] + slopes
        columns = jnp.expand_dims(predictors(covariates), range(self.intercept.ndim))
        return compensated_dot(self.table[..., None], columns, -2)

    def in_basis(self, basis: Basis, undo: bool) -> "Linear":
        if not undo:
            return Linear(self.at(basis.center), _turned(basis.inverse, self.coefficients))
        coefficients = _turned(basis.matrix, self.coefficients)
        chosen = _best_rounding(*lax.stop_gradient((self, basis)))
        coefficients = chosen + (coefficients - lax.stop_gradient(coefficients))
        return Linear(Linear(self.intercept, coefficients).at(-basis.center), coefficients)

    def bounds(self, radius: Array) -> tuple[Array, Array]:
        """The least and the greatest of each output, within that radius."""
        spread = radius * jnp.sqrt((self.coefficients**2).sum(-2))
        return self.intercept - spread, self.intercept + spread


def _turned(matrix: Array, coefficients: Array) -> Array:
    return einsum("ij,...jm->...im", matrix, coefficients)


def _best_rounding(whitened: Linear, basis: Basis) -> Array:
    """Coefficients in the user's units, for which the intercept can be held too.

    Far from the covariates' zero, an intercept is so large that its rounding shifts every
    prediction. Coefficients a few roundings away predict as well, and each needs another intercept.
    """
    level, size = whitened.intercept, len(basis.center)
    eps, nearest = jnp.finfo(level.dtype).eps, _turned(basis.matrix, whitened.coefficients)
    resolution = eps * _turned(abs(basis.inverse), abs(nearest)).max(-2)
    # What `nearest` lacks of the exact coefficients.
    each = jnp.vectorize(
        lambda slopes, near: Linear(-near, basis.matrix.T).at(slopes), signature="(p),(p)->(p)"
    )
    lost = each(whitened.coefficients.mT, nearest.mT).mT
    nudges = np.random.default_rng(0).normal(size=(_ROUNDINGS, size)) / size**0.5
    nudges = jnp.asarray(nudges * (np.geomspace(1, 65, _ROUNDINGS)[:, None] - 1), level.dtype)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, best, least = state
        nudge = jnp.expand_dims(nudges[count, :, None], range(level.ndim - 1))
        trial = nearest + (lost + _turned(basis.matrix, nudge * resolution[..., None, :]))
        tilt = _turned(basis.inverse, trial - nearest - lost)
        shift = Linear(Linear(level, trial).at(-basis.center), trial).at(basis.center) - level
        error = jnp.sqrt(shift**2 + (tilt**2).sum(-2))
        is_better = error < least
        return count + 1, jnp.where(is_better[..., None, :], trial, best), jnp.fmin(error, least)

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < _ROUNDINGS) & (state[2] > resolution + 2 * eps * abs(level)).any()

    start = jnp.int32(0), nearest, jnp.full_like(level, jnp.inf)
    return loops.while_loop(goes_on, improve, start)[1]


def predictors(covariates: Array) -> Array:
    """`(1 + p, rows)`: ones, and then the columns of `(rows, p)`."""
    return jnp.pad(covariates.T, ((1, 0), (0, 0)), constant_values=1)


def weighted_gram(weights: Array, columns: Array) -> Array:
    """`(..., 1 + p, 1 + p)`, from weights `(..., rows)` and `predictors`."""
    weighted = weights[..., None, :] * jnp.expand_dims(columns, range(weights.ndim - 1))
    return einsum("...ir,jr->...ij", weighted, columns)


def diagnose(found: Newton) -> Diagnostics:
    flags = int(Status.COLLINEAR) * found.is_collinear.any()
    return Diagnostics(flags=flags + int(Status.SEPARATED) * found.is_separated.any())
