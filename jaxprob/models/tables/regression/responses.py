"""The distribution of a response, entry by entry, given its linear predictor.

`spread` is a model's variance or dispersion, if it has one.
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

# A rate stays within the exponential of this, so that sums of them are finite.
_LARGEST_LOG_RATE = 60.0
_DISPERSIONS = 1e-10, 1e8


def _rates(predicted: Array) -> Array:
    rates = jnp.exp(jnp.clip(predicted, -_LARGEST_LOG_RATE, _LARGEST_LOG_RATE))
    return jnp.where(predicted < NO_EXPOSURE / 2, 0, rates)


class RelativePrior(NamedTuple):
    """A prior on the dispersions `(k, d)` of a stack of regressions."""

    target: Array  # the dispersion of the imaginary rows
    share: Array  # how many imaginary rows there are for each real one


class Response:
    """The Gaussian, from which the others differ."""

    support = Support.of_table(MEASUREMENTS)
    spread: str | None = "variance"  # the field that holds it
    can_collapse = True  # whether a spread near zero gives an unbounded likelihood

    def mean(self, predicted: Array) -> Array:
        return predicted

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        return -(((y - predicted) * lax.rsqrt(spread)) ** 2 + (jnp.log(spread) + LOG_TWO_PI)) / 2

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array | None]:
        """The first derivative in the predictor, and but for least squares minus the second."""
        return y - predicted, None

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        """What `next_spread` needs the sums of."""
        return (y - predicted) ** 2, y * y

    def next_spread(self, spread: Array, means: Array, prior: RelativePrior | None) -> Array:
        """Return the next dispersion `(k, d)`, from the `means` of the `spread_terms`."""
        raise NotImplementedError

    def events(self, y: Array) -> tuple[Array, ...]:
        """What may be so rare that its number, and not that of the rows, measures the data."""
        return ()

    def distribution(self, predicted: Array, spread: Any) -> Model:
        return Gaussian(predicted, spread)

    def straightened(self, y: Array, offset: Array | float) -> Array:
        """On a scale where the noise is about the same at every mean, for seeding."""
        return y - offset

    def link(self, mean: Array) -> Array:
        """Of a mean that may lie on the edge of its range, for a start."""
        return mean


class _Poisson(Response):
    support = Support.of_table(COUNTS)
    spread: str | None = None
    can_collapse = False

    def mean(self, predicted: Array) -> Array:
        return _rates(predicted)

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        return poisson_log_prob(y, _rates(predicted))

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        return y - _rates(predicted), _rates(predicted)

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        return ()

    def events(self, y: Array) -> tuple[Array, ...]:
        return y, y

    def distribution(self, predicted: Array, spread: Any) -> Model:
        return Poisson(_rates(predicted))

    def straightened(self, y: Array, offset: Array | float) -> Array:
        return jnp.sqrt(ratio(y + 3 / 8, _rates(jnp.asarray(offset, y.dtype)), jnp.nan))

    def link(self, mean: Array) -> Array:
        return jnp.log(mean + 1e-3 * jnp.where(mean > 0, jnp.minimum(mean, 1), 1))


class _Bernoulli(_Poisson):
    support = Support.of_levels(2)

    def mean(self, predicted: Array) -> Array:
        return jax.nn.sigmoid(predicted)

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        return jax.nn.log_sigmoid((2 * y - 1) * predicted)

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        residuals = (2 * y - 1) * jax.nn.sigmoid((1 - 2 * y) * predicted)
        return residuals, jax.nn.sigmoid(predicted) * jax.nn.sigmoid(-predicted)

    def events(self, y: Array) -> tuple[Array, ...]:
        return y, 1 - y

    def distribution(self, predicted: Array, spread: Any) -> Model:
        return Bernoulli(logits=predicted)

    def straightened(self, y: Array, offset: Array | float) -> Array:
        return y

    def link(self, mean: Array) -> Array:
        return super().link(mean) - jnp.log(1 + 1e-3 - mean)


class _NegativeBinomial(_Poisson):
    spread = "dispersion"

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        return densities.negative_binomial_log_prob(y, _rates(predicted), 1 / spread)

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        mean = _rates(predicted)
        share = 1 / (1 + spread * mean)
        return (y - mean) * share, (mean * share) * ((1 + spread * y) * share)

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        """The first derivative in its logarithm, and the second."""
        zero, one = jnp.zeros_like(spread), jnp.ones_like(spread)

        def score(step: Array) -> Array:
            return self.log_prob(y, predicted, spread * jnp.exp(step))

        return jax.jvp(lambda step: jax.jvp(score, (step,), (one,))[1], (zero,), (one,))

    def next_spread(self, spread: Array, means: Array, prior: RelativePrior | None) -> Array:
        """By a step of Newton's method, which is cut to a factor of about 3."""
        slope, bend = means[..., 0], -means[..., 1]
        step = ratio(slope, jnp.maximum(bend, 0) + lax.stop_gradient(abs(slope)))
        return jnp.clip(spread * jnp.exp(step), *_DISPERSIONS)

    def distribution(self, predicted: Array, spread: Any) -> Model:
        parameters = {"mean": _rates(predicted), "size": 1 / spread}
        return Univariate(parameters, shipped.negative_binomial())


class _Gamma(_Poisson):
    support, spread = Support.of_table("positive"), "dispersion"
    can_collapse = True

    def log_prob(self, y: Array, predicted: Array, spread: Any) -> Array:
        return densities.gamma_log_prob(y, 1 / spread, _rates(predicted) * spread)

    def slopes(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, Array]:
        """In units of the shape, which changes no step."""
        quotient = y / _rates(predicted)
        return quotient - 1, quotient

    def spread_terms(self, y: Array, predicted: Array, spread: Any) -> tuple[Array, ...]:
        return (relative_deviance(y, _rates(predicted)),)

    def next_spread(self, spread: Array, means: Array, prior: RelativePrior | None) -> Array:
        """Solve for the dispersion `1 / shape`, from the mean deviance.

        A prior charges the dispersion as it would a variance: `log(dispersion) + target /
        dispersion`, halved, for each imaginary row.
        """
        half, target = (0.0, 0.0) if prior is None else (prior.share / 2, prior.target)
        least = (16 * jnp.finfo(spread.dtype).eps) ** 2
        return 1 / invert_log_minus_digamma(jnp.maximum(means[..., 0] + half * target, least), half)

    def events(self, y: Array) -> tuple[Array, ...]:
        return ()

    def distribution(self, predicted: Array, spread: Any) -> Model:
        parameters = {"shape": 1 / spread, "scale": _rates(predicted) * spread}
        return Univariate(parameters, shipped.gamma())

    def straightened(self, y: Array, offset: Array | float) -> Array:
        return jnp.log(y) - offset


class _Multinomial(_Poisson):
    """Its columns depend on each other, so it has an E-step of its own."""

    support = Support.of_table(ValueSet("count", has_total=True))

    def distribution(self, predicted: Array, spread: Any) -> Model:
        return Multinomial(jax.nn.softmax(predicted))

    def straightened(self, y: Array, offset: Array | float) -> Array:
        return ratio(y, jnp.nansum(y, 1, keepdims=True), jnp.nan)


RESPONSES: dict[str, Response] = {
    "gaussian": Response(),
    "poisson": _Poisson(),
    "bernoulli": _Bernoulli(),
    "multinomial": _Multinomial(),
    "negative_binomial": _NegativeBinomial(),
    "gamma": _Gamma(),
}
