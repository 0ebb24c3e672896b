"""The starts of a state-space model. `family.py` asks for one from each group of sequences.

Each start guesses the states as features of the data, and then finds the model by regressions on
those. The kinds differ in their features, and each suits other data:

- *Subspace*: the combinations of the past that best predict the future. They find cycles and
  seasons, and a stationary signal under noise.
- *Integrated*: a smoothed level and slope of each column. They find trends under noise.
- *Lags*: the latest values themselves. That is the autoregression of least squares, with next to
  no noise of measurement, so the fit cannot end below it.

The first two give *predictor* states, which are made from the positions before. Sequences are
`(rows, length, d)`, and `m` is the number of states. The past is written as its latest value and
then differences, which spans the same lags, but stays well conditioned beside a trend.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    eigh,
    factor_of,
    matmul,
    outer,
    svd,
)
from jaxprob.numerics.columns import group_means
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.lags import held_through_gaps

SUBSPACE, INTEGRATED, LAGS = range(3)
"""The kinds of start."""

KINDS = (SUBSPACE, LAGS, INTEGRATED, SUBSPACE, INTEGRATED, SUBSPACE, INTEGRATED, SUBSPACE)
"""The kind of each start in a race, in order. Later races repeat them with other draws."""

# This is added to the variances of standardised features, before their covariance is inverted.
_RIDGE = 2e-5
# A subspace start may look this many times as far back as its states need.
_HORIZONS = 4
# It may always look this many positions back, if the sequences are long enough.
_USUAL_HORIZON = 8
# Unless the states need more, its past has at most this many features.
_MOST_FEATURES = 256
# The rates at which the integrated starts of a race forget, from 0 for never to 1 for at once.
_RATES = (0.2, 0.04, 0.6)
# A predictor start raises each variance of its two noises by this share, to keep them from
# singular.
_SPARE_NOISE = 0.02
# A start on lags has this share of its error of prediction as noise of measurement.
_TRACE_OF_NOISE = 1e-4


class _Table(NamedTuple):
    """Regressions over the positions of some sequences. Arrays are `(rows, length, features)`."""

    weights: Array  # (rows, length), which sum to 1

    def mean(self, features: Array) -> Array:
        """Return the weighted mean of the `features`, as `(1, 1, features)`."""
        return (self.weights[..., None] * features).sum((0, 1), keepdims=True)

    def products(self, left: Array, right: Array) -> Array:
        """Return the weighted mean of `outer(left, right)` over the positions."""
        weighted = (self.weights[..., None] * left).reshape(self.weights.size, -1)
        return matmul(weighted.T, right.reshape(self.weights.size, -1))

    def whitening(self, centred: Array) -> Array:
        """Return the triangular matrix `W` for which `centred @ W` has about unit covariance."""
        gram = self.products(centred, centred)
        scales = ratio(jnp.ones_like(gram[0]), jnp.sqrt(diagonal(gram)))
        ridge = _RIDGE * jnp.eye(len(gram), dtype=gram.dtype)
        return scales[:, None] * factor_of(gram * outer(scales, scales) + ridge).T

    def whitened(self, features: Array) -> Array:
        """Return the `features` centred and whitened, each against those before it."""
        centred = features - self.mean(features)
        return _through(centred, self.whitening(centred))

    def regression(self, inputs: Array, outputs: Array) -> tuple[Array, Array, Array]:
        """Return the slopes `(inputs, outputs)`, the intercept and the residuals' covariance.

        The slopes are corrected once by their own residuals, since a trend dwarfs those.
        """
        center, level = self.mean(inputs), self.mean(outputs)
        whitening = self.whitening(inputs - center)
        white = _through(inputs - center, whitening)
        rough = self.products(white, outputs - level)
        residuals = outputs - level - _through(white, rough)
        correction = self.products(white, residuals)
        residuals -= _through(white, correction)
        slopes = matmul(whitening, rough + correction)
        return slopes, (level - _through(center, slopes))[0, 0], self.products(residuals, residuals)


def _through(features: Array, matrix: Array) -> Array:
    """Return `features @ matrix` at each position."""
    return matmul(features, matrix)


def _delayed(x: Array, lag: Any) -> Array:
    """Return the values from `lag` positions before, with the ends of each sequence held."""
    return x[:, jnp.clip(jnp.arange(x.shape[1]) - lag, 0, x.shape[1] - 1)]


def _window(x: Array, count: int, direction: int) -> Array:
    """Return `(rows, length, count * d)`: each value, and the changes back (1) or ahead (-1)."""
    values = jax.vmap(_delayed, (None, 0), 2)(x, direction * jnp.arange(count))
    return jnp.concatenate([values[:, :, :1], jnp.diff(values, axis=2)], 2).reshape(
        *x.shape[:2], -1
    )


def start(
    key: Array, restart: Array, x: Array, inputs: Array | None, weights: Array, m: int
) -> dict[str, Array]:
    """Return the arrays of one model of `x`, whose sequences have the `weights` `(rows,)`.

    `restart` chooses the kind of start, and with `key` its settings. `inputs` is
    `(rows, length, p)` or `None`. The noise of measurement comes back as a matrix.
    """
    (_, length, d), dtype = x.shape, x.dtype
    kind = jnp.array(KINDS)[restart % len(KINDS)]
    draws = jax.random.uniform(jax.random.fold_in(key, restart), (3,), dtype)
    is_seen = ~jnp.isnan(x).all(2)
    everywhere = _Table(ratio(weights[:, None] * is_seen, (weights[:, None] * is_seen).sum()))
    mean = group_means(x.reshape(-1, d), everywhere.weights.reshape(1, -1))[0]
    # Each column holds its last value through a gap, which would otherwise look like a leap.
    held = jax.vmap(lambda column: held_through_gaps(column[..., None])[..., 0], 2, 2)
    x = held(x - mean[None, None])
    variances = jnp.maximum(everywhere.mean(x**2)[0, 0], variance_floor(mean**2))
    x = x * lax.rsqrt(variances)[None, None]
    # A first position has no past, and is counted only if there is nothing else.
    later = everywhere.weights * jnp.where(jnp.arange(length) > 0, 1, 1e-6)[None]
    table = _Table(ratio(later, later.sum()))

    rate = jnp.array(_RATES, dtype)[(restart // 2 - 1) % len(_RATES)]
    rate = jnp.where(restart < len(KINDS), rate, 0.02 ** draws[0])
    z = _states(table, x, is_seen, m, kind, rate, jnp.where(restart == 0, 1, draws[1]))
    share = jnp.where((restart == 0) | (kind == INTEGRATED), 0.8, 0.2 + 0.8 * draws[2])
    arrays = _regressed(table, x, z, inputs, kind == LAGS, share)
    first = _Table(ratio(weights, weights.sum())[:, None])
    states = jnp.where(kind == LAGS, z, _delayed(z, 1))[:, :1]
    deviations = jnp.sqrt(variances)
    arrays |= {
        "initial_mean": first.mean(states)[0, 0],
        "initial_covariance": jnp.eye(m, dtype=dtype),
        "loadings": arrays["loadings"] * deviations[:, None],
        "mean": mean + arrays["mean"] * deviations,
        "noise": arrays["noise"] * outer(deviations, deviations),
    }
    if inputs is not None:
        arrays["coefficients"] *= deviations[None]
    return arrays


def _states(
    table: _Table, x: Array, is_seen: Array, m: int, kind: Array, rate: Array, reach: Array
) -> Array:
    """Return `m` whitened features of each position and its past, for a start of this `kind`.

    An integrated start forgets at this `rate`. `reach`, from 0 to 1, is how far back a subspace
    start looks, between the least that its states need and the most that it may.
    """
    (_, length, d), fewest = x.shape, math.ceil(m / x.shape[2])
    most = max(
        min(max(_HORIZONS * fewest, _USUAL_HORIZON), length // 4, _MOST_FEATURES // d), fewest + 1
    )
    is_within = jnp.arange(most * d) // d < fewest + 1 + reach * (most - fewest - 1) - 0.5
    past, future = (
        table.whitened(window * is_within[None, None])
        for window in (_window(x, most, 1), _window(_delayed(x, -1), most, -1))
    )
    subspace = _through(past, svd(table.products(future, past))[2][:m].T)

    # With fewer states than columns, the other kinds follow the principal components.
    leading = _through(x, eigh(table.products(x, x))[1][:, ::-1][:, :m])
    lags = _window(leading, fewest, 1)[..., :m]
    trends = _trends(leading, is_seen, rate)[..., :m]
    integrated = jnp.concatenate([trends, subspace[..., trends.shape[2] :]], 2)
    return table.whitened(jnp.stack([subspace, integrated, lags])[kind])


def _trends(x: Array, is_seen: Array, rate: Array) -> Array:
    """Return `(rows, length, 2 d)`: each column's level at the next position, and then its slope.

    They come from Holt's exponential smoothing at this `rate`. It starts at the rate of a running
    fit of a line, so that the first values are forgotten as soon as there are better ones.
    """

    def visit(now: tuple[Array, Array, Array], inputs: tuple[Array, Array]) -> Any:
        """Correct the level and the slope by one position, if it is seen, and step ahead."""
        (level, slope, count), (values, is_seen) = now, inputs
        error, count = jnp.where(is_seen, values - level, 0), count + is_seen
        pairs = jnp.maximum(count * (count + 1), 2)
        slope += error * (count > 1) * jnp.maximum(rate**2 / (2 - rate), 6 / pairs)
        level += error * jnp.maximum(rate, (4 * count - 2) / pairs) + slope
        return (level, slope, count), jnp.concatenate([level, slope], 1)

    first = x[:, 0], 0 * x[:, 0], 0 * x[:, 0, :1]
    return loops.scan(visit, first, (x.swapaxes(0, 1), is_seen.T[..., None]))[1].swapaxes(0, 1)


def _regressed(
    table: _Table, x: Array, z: Array, inputs: Array | None, is_lags: Array, share: Array
) -> dict[str, Array]:
    """Return a model's matrices, offsets and noises, by regressions on the features `z`.

    `z` has seen its own position. So it is the state of that position if the start `is_lags`, and
    otherwise the state of the next. Predictor states leave an error of prediction, of which the
    noise of measurement gets this `share`. They learn of the inputs one position late, which the
    coefficients make up for.
    """
    m, earlier = z.shape[2], _delayed(z, 1)
    u = z[..., :0] if inputs is None else inputs
    before = jnp.concatenate([earlier, u], 2)
    moves, offset, step_noise = table.regression(before, z - earlier)
    predictor = table.regression(before, x)
    direct = table.regression(jnp.concatenate([z, 0 * u], 2), x)
    slopes, mean, noise = jax.tree.map(lambda *both: jnp.where(is_lags, *both), direct, predictor)

    def widened(covariance: Array, spare: Any) -> Array:
        """Raise the diagonal by the share `spare` of itself, and a little for any that is zero."""
        variances = diagonal(covariance)
        least = _RIDGE * variances.max() + jnp.finfo(variances.dtype).eps ** 2
        return covariance + diagonal_matrix(spare * variances + _SPARE_NOISE * least)

    of_lags = widened(noise, _SPARE_NOISE) + _TRACE_OF_NOISE * diagonal_matrix(
        diagonal(predictor[2])
    )
    arrays = {
        "transition": jnp.eye(m, dtype=z.dtype) + moves[:m].T,
        "state_offset": offset,
        "transition_covariance": widened(
            step_noise, jnp.where(is_lags, _TRACE_OF_NOISE, _SPARE_NOISE)
        ),
        "loadings": slopes[:m].T,
        "mean": mean,
        "noise": jnp.where(is_lags, of_lags, share * widened(noise, _SPARE_NOISE)),
    }
    if inputs is None:
        return arrays
    late = jnp.where(is_lags, 0, matmul(moves[m:], slopes[:m]))
    return arrays | {"state_coefficients": moves[m:], "coefficients": slopes[m:] - late}
