"""The distribution of a regression's response, entry by entry, given its linear predictor.

`model.py`, `e_step.py` and `family.py` look a `Response` up in `RESPONSES`. In its methods, `y` is
the response, and `predicted` is the linear predictor: the mean, its logarithm or the log-odds.
`spread` is the model's variance or dispersion, or `None` if it has neither. The three broadcast
together, and in the E-step of `k` components to `(k, d, rows)`.

`Response` itself is the Gaussian. `_Poisson`, `_NegativeBinomial` and `_Gamma` have a log link, so
their mean is `_rates(predicted)`, a bounded exponential. `_Bernoulli` has a logit link, and
`_Multinomial` a softmax over the columns. They override these methods:

- `mean` and `log_prob` give the expected response and the log-density of `y`.
- `slopes` gives the derivative of `log_prob` in the predictor, and minus its second derivative, for
  the Newton step in the coefficients.
- `spread_terms` gives what the E-step must sum to fit the spread, and `next_spread` fits a
  dispersion from the `means` `(k, d, terms)` of those.
- `events` counts two kinds of event in each entry. If one kind is rare, the rows tell less than
  their number suggests, and the fit tightens its tolerance. An empty result skips that.
- `distribution` gives the model without covariates that the response follows at `predicted`, for
  drawing rows and for verbs such as `mean`.
- `straightened` puts `y` `(rows, d)` on a scale on which a start can fit a line by least squares,
  to group the rows. Its `offset` is a known term of each row's predictor, such as a log-exposure.
- `link` gives the predictor for a group's mean response, which is the intercept of its start.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.discrete.bernoulli import Bernoulli
from jaxprob.models.tables.discrete.multinomial import Multinomial
from jaxprob.models.tables.discrete.poisson import Poisson, poisson_log_prob
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.univariate import densities, shipped
from jaxprob.models.tables.univariate.model import Univariate
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.functions.special import (
    LOG_TWO_PI,
    invert_log_minus_digamma,
    relative_deviance,
)
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import COUNTS, MEASUREMENTS, NO_EXPOSURE, Support, ValueSet

# The logarithm of a rate is kept within plus or minus this, so that sums of rates are finite.
_LARGEST_LOG_RATE = 60.0
# The least and the greatest dispersion that fitting gives a negative binomial. Counts that vary no
# more than a Poisson's would otherwise send it to zero.
_DISPERSIONS = 1e-10, 1e8


def _rates(predicted: Array) -> Array:
    """Return the mean `exp(predicted)` of a log link, kept finite.

    The mean is exactly 0 for a row with no exposure, whose offset of `-inf` is stored as
    `NO_EXPOSURE`.
    """
    rates = jnp.exp(jnp.clip(predicted, -_LARGEST_LOG_RATE, _LARGEST_LOG_RATE))
    return jnp.where(predicted < NO_EXPOSURE / 2, 0, rates)


class RelativePrior(NamedTuple):
    """A prior on the dispersions `(k, d)` of a stack of regressions."""

    target: Array  # the dispersion of the imaginary rows
    share: Array  # how many imaginary rows there are for each real one


class Response:
    """The Gaussian response. It is also the base class, whose methods the others override."""

    support = Support.of_table(MEASUREMENTS)  # the values that `y` may hold
    spread: str | None = "variance"  # the field of `Regression` that holds the spread, if any
    can_collapse = True  # whether a spread near zero gives an unbounded likelihood

    def mean(self, predicted: Array) -> Array:
        """Return the expected response, which for a Gaussian is the predictor itself."""
        return predicted

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        """Return the normal log-density of `y`, with the mean `predicted` and variance `spread`."""
        return -(((y - predicted) * lax.rsqrt(spread)) ** 2 + (jnp.log(spread) + LOG_TWO_PI)) / 2

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array | None]:
        """Return the derivative of `log_prob` in the predictor, and minus its second derivative.

        Both may leave out a factor that is the same in all rows, since that changes no Newton step.
        A Gaussian leaves out its variance, and gives `None` for the second, which asks for least
        squares.
        """
        return y - predicted, None

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        """Return the terms whose weighted sums the M-step of the spread needs.

        A Gaussian's are the squared residual, and `y**2`, which sets the floor of the variance.
        """
        return (y - predicted) ** 2, y * y

    def next_spread(self, spread: Array, means: Array, prior: RelativePrior | None) -> Array:
        """Return the next dispersion `(k, d)`, from the `means` `(k, d, terms)` of `spread_terms`.

        `spread` is the present dispersion. Any `prior` holds the dispersion of its imaginary rows,
        and their number for each real row. Only responses with a dispersion have this. `Regression`
        finds a Gaussian's variance itself.
        """
        raise NotImplementedError

    def events(self, y: Array) -> tuple[Array, ...]:
        """Return how many events of two kinds each entry holds, or nothing if none can be rare.

        When one kind is rare, its number measures the size of the data better than that of the rows
        does. `Statistics.rarity` takes the rarer kind.
        """
        return ()

    def distribution(self, predicted: Array, spread: Any) -> Model:
        """Return the model without covariates that the response follows at these predictors."""
        return Gaussian(predicted, spread)

    def straightened(self, y: Array, offset: Array | float) -> Array:
        """Return `y` without its `offset`, on a scale where its noise depends little on its mean.

        A start groups the rows by their residuals on this scale.
        """
        return y - offset

    def link(self, mean: Array) -> Array:
        """Return the predictor that gives about this `mean`, for a start.

        It stays finite for a mean on the edge of its range, such as a count's mean of 0.
        """
        return mean


class _Poisson(Response):
    """Counts, with a log link. The responses below derive from it, and override what differs."""

    support = Support.of_table(COUNTS)
    spread: str | None = None
    can_collapse = False

    def mean(self, predicted: Array) -> Array:
        return _rates(predicted)

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        return poisson_log_prob(y, _rates(predicted))

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        """Return `y - rate` and `rate`, the derivative and the curvature in the log of the rate."""
        return y - _rates(predicted), _rates(predicted)

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        """Return no terms, since a Poisson has no spread to fit."""
        return ()

    def events(self, y: Array) -> tuple[Array, ...]:
        """Give the counts as both kinds of event, since a Poisson has only one kind to be rare."""
        return y, y

    def distribution(self, predicted: Array, spread: Any) -> Model:
        return Poisson(_rates(predicted))

    def straightened(self, y: Array, offset: Array | float) -> Array:
        """Return the root of the count for each unit of exposure, or NaN with no exposure.

        The root evens out a Poisson's variance, and Anscombe's 3/8 helps it to do so for small
        counts.
        """
        return jnp.sqrt(ratio(y + 3 / 8, _rates(jnp.asarray(offset, y.dtype)), jnp.nan))

    def link(self, mean: Array) -> Array:
        """Return `log(mean)`, with the mean raised by up to 0.001 so that 0 has a logarithm."""
        return jnp.log(mean + 1e-3 * jnp.where(mean > 0, jnp.minimum(mean, 1), 1))


class _Bernoulli(_Poisson):
    """Zeros and ones, with a logit link."""

    support = Support.of_levels(2)

    def mean(self, predicted: Array) -> Array:
        return jax.nn.sigmoid(predicted)

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        """Return `log p` for a 1 and `log(1 - p)` for a 0, where `p = sigmoid(predicted)`."""
        return jax.nn.log_sigmoid((2 * y - 1) * predicted)

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        """Return `y - p` and `p (1 - p)`, in forms that keep their digits when `p` is near 1.

        `y` may also lie between 0 and 1, as the probability of a hidden flag does.
        """
        residuals = y * jax.nn.sigmoid(-predicted) - (1 - y) * jax.nn.sigmoid(predicted)
        return residuals, jax.nn.sigmoid(predicted) * jax.nn.sigmoid(-predicted)

    def events(self, y: Array) -> tuple[Array, ...]:
        """Count the ones and the zeros, since either may be rare."""
        return y, 1 - y

    def distribution(self, predicted: Array, spread: Any) -> Model:
        return Bernoulli(logits=predicted)

    def straightened(self, y: Array, offset: Array | float) -> Array:
        """Return the zeros and ones as they are, since any other scale would only rename the two.

        The `offset` is ignored, because a single flag has no finite log-odds to subtract it from.
        """
        return y

    def link(self, mean: Array) -> Array:
        """Return the log-odds of `mean`, kept finite at 0 and at 1.

        The base class gives `log(mean)`, with the mean raised by up to 0.001.
        """
        return super().link(mean) - jnp.log(1 + 1e-3 - mean)


class _NegativeBinomial(_Poisson):
    """Counts with a log link, whose variance is `mean + spread * mean**2`."""

    spread = "dispersion"

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        """Return the log-probability of `y`, whose variance is `mean + spread * mean**2`.

        The shared formula takes the mean, and a size that is one over the dispersion `spread`.
        """
        return densities.negative_binomial_log_prob(y, _rates(predicted), 1 / spread)

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        """Return the derivative `(y - mean) / (1 + spread * mean)`, and the curvature at `y`.

        The curvature is minus the exact second derivative, and not its expectation.
        """
        mean = _rates(predicted)
        share = 1 / (1 + spread * mean)
        return (y - mean) * share, (mean * share) * ((1 + spread * y) * share)

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        """Return the first and second derivatives of `log_prob` in the log of the dispersion.

        The M-step takes a Newton step by their means. Two nested `jvp`s give both, entry by entry.
        """
        zero, one = jnp.zeros_like(spread), jnp.ones_like(spread)

        def score(step: Array) -> Array:
            """Return the log-probabilities, after `step` is added to the log of the dispersion."""
            return self.log_prob(y, predicted, spread * jnp.exp(step))

        return jax.jvp(lambda step: jax.jvp(score, (step,), (one,))[1], (zero,), (one,))

    def next_spread(self, spread: Array, means: Array, prior: RelativePrior | None) -> Array:
        """Take a Newton step in the log of the dispersion, damped to a factor of at most e.

            step = slope / (max(bend, 0) + abs(slope))

        `slope` is the mean first derivative, and `bend` is minus the second. This response takes no
        `prior`. The result stays within the bounds `_DISPERSIONS`, since counts that vary no more
        than a Poisson's would send it to zero.
        """
        slope, bend = means[..., 0], -means[..., 1]
        step = ratio(slope, jnp.maximum(bend, 0) + lax.stop_gradient(abs(slope)))
        return jnp.clip(spread * jnp.exp(step), *_DISPERSIONS)

    def distribution(self, predicted: Array, spread: Any) -> Model:
        """Return the negative binomial of this mean, whose `size` is one over the dispersion."""
        parameters = {"mean": _rates(predicted), "size": 1 / spread}
        return Univariate(parameters, shipped.negative_binomial())


class _Gamma(_Poisson):
    """Positive measurements with a log link, whose variance is `spread * mean**2`."""

    support, spread = Support.of_table("positive"), "dispersion"
    can_collapse = True

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        """Return the log-density of a gamma of shape `1 / spread` and scale `mean * spread`."""
        return densities.gamma_log_prob(y, 1 / spread, _rates(predicted) * spread)

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        """Return `y / mean - 1` and `y / mean`. Both leave out the factor `1 / spread`."""
        quotient = y / _rates(predicted)
        return quotient - 1, quotient

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        """Return the deviance `u - 1 - log u` at `u = y / mean`, whose mean sets the dispersion."""
        return (relative_deviance(y, _rates(predicted)),)

    def next_spread(self, spread: Array, means: Array, prior: RelativePrior | None) -> Array:
        """Solve `log(shape) - digamma(shape) = mean deviance`, and return `1 / shape`.

        The mean deviance, of `u - 1 - log u` at `u = y / mean`, is the one term of `means`. A
        `prior` has `share` imaginary rows for each real one, whose dispersion is `target`. It
        charges the dispersion as it would a variance: `log(dispersion) + target / dispersion`,
        halved, for each imaginary row. That adds `half / shape` on the left and `half * target` on
        the right, where `half` is `share / 2`.
        """
        half, target = (0.0, 0.0) if prior is None else (prior.share / 2, prior.target)
        least = (16 * jnp.finfo(spread.dtype).eps) ** 2
        return 1 / invert_log_minus_digamma(jnp.maximum(means[..., 0] + half * target, least), half)

    def events(self, y: Array) -> tuple[Array, ...]:
        """Count no events, since every positive measurement tells as much as another."""
        return ()

    def distribution(self, predicted: Array, spread: Any) -> Model:
        """Return the gamma of this mean, whose shape is one over the dispersion."""
        parameters = {"shape": 1 / spread, "scale": _rates(predicted) * spread}
        return Univariate(parameters, shipped.gamma())

    def straightened(self, y: Array, offset: Array | float) -> Array:
        """Return `log(y)` less the offset. A gamma's logarithm has one variance at every mean."""
        return jnp.log(y) - offset


class _Multinomial(_Poisson):
    """Counts with a given total. Its columns depend on each other, so it has its own E-step."""

    support = Support.of_table(ValueSet("count", has_total=True))

    def distribution(self, predicted: Array, spread: Any) -> Model:
        """Return the multinomial whose probabilities are the softmax of `predicted` `(..., d)`."""
        return Multinomial(jax.nn.softmax(predicted))

    def straightened(self, y: Array, offset: Array | float) -> Array:
        """Return each count's share of its row's total, or NaN in a row with no counts.

        The shares put rows with different totals on one scale. The `offset` is ignored.
        """
        return ratio(y, jnp.nansum(y, 1, keepdims=True), jnp.nan)


RESPONSES: dict[str, Response] = {
    "gaussian": Response(),
    "poisson": _Poisson(),
    "bernoulli": _Bernoulli(),
    "multinomial": _Multinomial(),
    "negative_binomial": _NegativeBinomial(),
    "gamma": _Gamma(),
}
"""The response for each value of the option `response`."""
