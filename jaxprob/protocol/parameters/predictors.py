"""Linear predictors, which regressions and the gates of mixtures and HMMs share.

A `Linear` is a predictor of `m` outputs from `p` covariates, with an `intercept` `(..., m)` and
`coefficients` `(..., p, m)`. Its `table` `(..., m, 1 + p)` joins the two, for Newton's method.

A fit works on covariates that are *whitened*, and converts the predictor to the user's units at the
end. A `Basis` defines them as `(covariates - center) @ matrix`, and its `inverse` undoes the
`matrix`. A *gate* is the regression by which the probabilities of classes follow the covariates.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.algebra.compensated import compensated_dot
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.execution import loops
from jaxprob.numerics.optimization.newton import Newton
from jaxprob.protocol.blocks import Basis
from jaxprob.protocol.parameters.choices import Used, among_all, chosen
from jaxprob.protocol.results.fit import Diagnostics, Status
from jaxprob.runtime.tracing import namespace

# `_best_rounding` tries at most this many roundings of the coefficients.
_ROUNDINGS = 1024


class Linear(NamedTuple):
    """The linear predictor `intercept + covariates @ coefficients`, with any leading axes.

    Attributes:
        intercept: `(..., m)`, for `m` outputs.
        coefficients: `(..., p, m)`, for `p` covariates.

    >>> line = jp.protocol.Linear(jnp.array([1.0]), jnp.array([[2.0]]))
    >>> line.at(jnp.array([[0.0], [3.0]])).tolist()
    [[1.0, 7.0]]
    """

    intercept: Array
    coefficients: Array

    @classmethod
    def of(cls, table: Array) -> "Linear":
        """Return the predictor whose `table` `(..., m, 1 + p)` this is."""
        return cls(table[..., 0], table[..., 1:].mT)

    @property
    def table(self) -> Array:
        """One array `(..., m, 1 + p)`, with each output's intercept and then its coefficients."""
        xp = namespace()
        parts = xp.asarray(self.intercept)[..., None], xp.asarray(self.coefficients).mT
        return xp.concatenate(parts, -1)

    def at(self, covariates: Array, whitened: bool = False) -> Array:
        """Return the outputs: `(..., m)` at one row `(p,)`, or `(..., m, rows)` at `(rows, p)`.

        On raw covariates, such as a year and its square, the terms can dwarf their sum, so they are
        added with extra precision. If the covariates are `whitened`, a plain product serves.
        """
        if covariates.ndim == 1:
            return self.at(covariates[None], whitened)[..., 0]
        if whitened:
            slopes = einsum("...pm,rp->...mr", self.coefficients, covariates)
            return self.intercept[..., None] + slopes
        columns = jnp.expand_dims(predictors(covariates), range(self.intercept.ndim))
        return compensated_dot(self.table[..., None], columns, -2)

    def on_chosen(self, used: Used) -> "Linear":
        """Return the predictor with only the coefficients of the `used` covariates."""
        return Linear(self.intercept, chosen(self.coefficients, used, -2))

    def among_all(self, used: Used, count: int) -> "Linear":
        """Undo `on_chosen`, with coefficients of zero for the rest of the `count` covariates."""
        return Linear(self.intercept, among_all(self.coefficients, used, count, -2))

    def in_basis(self, basis: Basis, undo: bool, used: Used = None) -> "Linear":
        """Return the same predictor for covariates in `basis`, or with `undo` for the user's own.

        On the way back, the coefficients are rounded so that the intercept can be held accurately
        too. Gradients are those of the exact conversion. If only some covariates are `used`, the
        coefficients of the others stay zero.
        """
        if used is not None:
            center, *matrices, radius = basis
            matrix, inverse = (chosen(chosen(each, used, 0), used, 1) for each in matrices)
            own = Basis(chosen(center, used, 0), matrix, inverse, radius)
            converted = self.on_chosen(used).in_basis(own, undo) if used else self.on_chosen(used)
            return converted.among_all(used, len(center))
        if not undo:
            return Linear(self.at(basis.center), _turned(basis.inverse, self.coefficients))
        coefficients = _turned(basis.matrix, self.coefficients)
        rounded = _best_rounding(*lax.stop_gradient((self, basis)))
        # This has the value of `rounded`, and the gradient of the exact conversion.
        coefficients = rounded + (coefficients - lax.stop_gradient(coefficients))
        return Linear(Linear(self.intercept, coefficients).at(-basis.center), coefficients)

    def bounds(self, radius: Array) -> tuple[Array, Array]:
        """Return the least and the greatest `(..., m)` of each output, within `radius` of zero.

        The covariates range over the ball of that radius. Applied to a Newton step, this bounds how
        far the step can move a prediction, so that a step that is too long can be shortened.
        """
        spread = radius * jnp.sqrt((self.coefficients**2).sum(-2))
        return self.intercept - spread, self.intercept + spread


def _turned(matrix: Array, coefficients: Array) -> Array:
    """Return `matrix @ coefficients`, for `(p, p)` and `(..., p, m)`, to change their basis.

    `Basis.matrix` takes whitened coefficients to the user's units, and `Basis.inverse` takes them
    back.
    """
    return einsum("ij,...jm->...im", matrix, coefficients)


def _best_rounding(whitened: Linear, basis: Basis) -> Array:
    """Return coefficients `(..., p, m)` in the user's units, whose intercept also rounds well.

    `whitened` is the fitted predictor, for covariates in `basis`.

    Far from the covariates' zero, an intercept is so large that its rounding shifts every
    prediction. Coefficients a few roundings away predict as well, and each needs another intercept.
    So this tries a fixed series of ever larger nudges to the coefficients, and keeps the best for
    each output. It stops once every error is as small as rounding alone would make it.
    """
    level, size = whitened.intercept, len(basis.center)
    eps, nearest = jnp.finfo(level.dtype).eps, _turned(basis.matrix, whitened.coefficients)
    # About how far one rounding in the user's units moves each output's whitened coefficients.
    resolution = eps * _turned(abs(basis.inverse), abs(nearest)).max(-2)
    # `lost` is what `nearest` lacks of the exact coefficients, found with extra precision.
    remainder = jnp.vectorize(
        lambda slopes, near: Linear(-near, basis.matrix.T).at(slopes), signature="(p),(p)->(p)"
    )
    lost = remainder(whitened.coefficients.mT, nearest.mT).mT
    # The nudges have random directions, and lengths that grow from 0 to about 64 resolutions.
    nudges = np.random.default_rng(0).normal(size=(_ROUNDINGS, size)) / size**0.5
    nudges = jnp.asarray(nudges * (np.geomspace(1, 65, _ROUNDINGS)[:, None] - 1), level.dtype)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Try the next nudge, and keep it for each output whose error it lowers.

        The state is the number of trials, the best coefficients, and their errors `(..., m)`. An
        error is the root mean square change in the predictions, from the `shift` at the centre and
        the `tilt` of the whitened coefficients.
        """
        count, best, least = state
        nudge = jnp.expand_dims(nudges[count, :, None], range(level.ndim - 1))
        trial = nearest + (lost + _turned(basis.matrix, nudge * resolution[..., None, :]))
        tilt = _turned(basis.inverse, trial - nearest - lost)
        shift = Linear(Linear(level, trial).at(-basis.center), trial).at(basis.center) - level
        error = jnp.sqrt(shift**2 + (tilt**2).sum(-2))
        is_better = error < least
        return count + 1, jnp.where(is_better[..., None, :], trial, best), jnp.fmin(error, least)

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        """Return whether nudges are left, and some output's error still exceeds its rounding.

        `state` holds the number of trials, the best coefficients, and their errors `(..., m)`.
        """
        return (state[0] < _ROUNDINGS) & (state[2] > resolution + 2 * eps * abs(level)).any()

    start = jnp.int32(0), nearest, jnp.full_like(level, jnp.inf)
    return loops.while_loop(goes_on, improve, start)[1]


def predictors(covariates: Array) -> Array:
    """Return the design matrix `(1 + p, rows)` of `covariates` `(rows, p)`.

    Its first row is ones, for the intercept, so that a `table` times it gives the outputs.
    """
    return jnp.pad(covariates.T, ((1, 0), (0, 0)), constant_values=1)


def weighted_gram(weights: Array, columns: Array) -> Array:
    """Return the Gram matrices `(..., 1 + p, 1 + p)` of `columns` under `weights` `(..., rows)`.

    `columns` is the design matrix `(1 + p, rows)` that `predictors` gives. A regression's M-step
    solves with these, as the matrix of its normal equations or the curvature of its Newton step.
    """
    weighted = weights[..., None, :] * jnp.expand_dims(columns, range(weights.ndim - 1))
    return einsum("...ir,jr->...ij", weighted, columns)


def diagnose(newton: Newton) -> Diagnostics:
    """Return the `Diagnostics` of a Newton step, from which a fit warns the user.

    `newton` is the result of `newton_step` for a stack of regressions or gates. `COLLINEAR` is set
    if the covariates of any of its regressions are collinear. `SEPARATED` is set if any likelihood
    is flat along some direction, as when the covariates separate the responses.
    """
    flags = int(Status.COLLINEAR) * newton.is_collinear.any()
    return Diagnostics(flags=flags + int(Status.SEPARATED) * newton.is_separated.any())
