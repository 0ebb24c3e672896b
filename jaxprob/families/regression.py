"""Generalised linear models: independent responses, each linear in the covariates."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.blocks import Basis, Block, Columns, Sample, by_row
from jaxprob.core.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard
from jaxprob.core.errors import one_of
from jaxprob.core.fields import constant, parameter, static
from jaxprob.core.linear import Linear, diagnose, predictors, weighted_gram
from jaxprob.core.model import Model
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Diagnostics, Status
from jaxprob.core.support import Support
from jaxprob.families.discrete.bernoulli import Bernoulli
from jaxprob.families.discrete.poisson import Poisson, poisson_log_prob
from jaxprob.families.gaussian.model import Gaussian
from jaxprob.families.gaussian.prior import ShrinkingFamily, prior_of
from jaxprob.numerics import loops
from jaxprob.numerics.columns import column_means, group_means, split_missing, standardize
from jaxprob.numerics.domains import Variances
from jaxprob.numerics.floors import rounding_of, variance_floor
from jaxprob.numerics.linalg import einsum, matmul, outer
from jaxprob.numerics.logspace import has_vanished, ratio
from jaxprob.numerics.newton import newton_step, safe_share
from jaxprob.numerics.special import LOG_TWO_PI

_SUPPORTS = {
    "gaussian": Support("real"),
    "poisson": Support("count"),
    "bernoulli": Support("level", levels=2),
}
# A rate stays within the exponential of this, so that sums of them are finite.
_LARGEST_LOG_RATE = 60.0
# A start's group takes on this share of all the rows, so that it is not separated or collinear.
_START_SMOOTHING, _START_STEPS = 0.05, 3
# Below this share of the rows, events measure the size of the data, and the rows do not.
_RARE = 0.05


class _Statistics(NamedTuple):
    gradient: Array  # (k, d, 1 + p)
    gram: Array  # (k, d, 1 + p, 1 + p)
    curvature: Array | None  # likewise, unless it is Gaussian
    squares: Any  # (k, d, 2): of a Gaussian's residuals, and of its responses
    events: Any = None  # (k, d, 2): or else the totals of the responses, and of a flag's opposites

    def rarity(self) -> tuple[Array, Array]:
        """`(d,)` each: a factor of at most 1 on each row's information; and which never vary."""
        rarer, weight = self.events.sum(0).min(1), self.gram[..., 0, 0].sum(0)
        is_constant = has_vanished(rarer)
        rarity = jnp.where(is_constant, 1, jnp.minimum(ratio(rarer, _RARE * weight), 1))
        return lax.stop_gradient(rarity), is_constant & ~has_vanished(weight)


@pytree
class Regression(Model):
    """Responses that are independent given the covariates.

    Attributes:
        intercept: `(d,)`.
        coefficients: `(p, d)`. With the intercept they give the mean, the log of the rate or the
            log-odds.
        variance: `(d,)` for Gaussian responses, and otherwise `None`.
        response: `"gaussian"`, `"poisson"` or `"bernoulli"`.
        prior, prior_rows: as in a `Gaussian`, for the variance.

    >>> line = jp.Regression([1.0], [[2.0]], [0.25])
    >>> jp.mean(line, covariates=[0.0, 3.0]).tolist()
    [[1.0], [7.0]]
    """

    intercept: Array = parameter("real", "d")
    coefficients: Array = parameter("real", "p", "d")
    variance: Any = parameter(Variances(), "d", default=None)
    response: str = static(default="gaussian")
    prior: Any = constant("nonnegative", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("response", self.response, _SUPPORTS)
        if (self.variance is None) == (self.response == "gaussian"):
            raise ValueError(
                "Gaussian responses need a variance, and others have none: pass one, or "
                "response='poisson' or 'bernoulli'"
            )

    @property
    def _linear(self) -> Linear:
        return Linear(self.intercept, self.coefficients)

    def _holding(self, linear: Linear, variance: Array | None) -> "Regression":
        return self._holding_parameters(linear._asdict() | {"variance": variance})

    def units(self) -> dict[str, Array]:
        """The covariates of a fit have unit covariance."""
        if self.variance is None:
            return {}
        deviations = jnp.sqrt(self.variance)
        return {"intercept": deviations, "coefficients": deviations[None]}

    def _support(self) -> Support:
        return dataclasses.replace(_SUPPORTS[self.response], width=self.intercept.shape[-1])

    def _covariates(self) -> Support:
        return Support.of_covariates(self.coefficients.shape[-2])

    def _in_basis(self, basis: Basis, undo: bool) -> "Regression":
        return self._holding(self._linear.in_basis(basis, undo), self.variance)

    def _at(self, covariates: Array) -> Model:
        return _distribution(self.response, self._linear.at(covariates), self.variance)

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _RegressionEStep(self, form)

    def _m_step(self, statistics: _Statistics) -> tuple["Regression", Diagnostics]:
        if statistics.curvature is not None:
            rarity, is_constant = statistics.rarity()
            found = newton_step(*statistics[:3], rarity[None])
            found = found._replace(is_separated=found.is_separated & ~is_constant[None])
            flags = Diagnostics(flags=int(Status.CONSTANT_RESPONSE) * is_constant.any())
            moved = self._holding(Linear.of(self._linear.table + found.step), None)
            return moved, diagnose(found) + flags
        found = newton_step(statistics.gradient, statistics.gram)
        moved = self._holding(Linear.of(self._linear.table + found.step), self.variance)
        weight = statistics.gram[..., 0, 0]
        left = moved._recentred(statistics, self).squares[..., 0]
        variance = ratio(jnp.maximum(left, rounding_of(statistics.squares[..., 0])), weight)
        variance = prior.shrunk(variance, weight) if (prior := prior_of(self)) else variance
        floor = 16 * variance_floor(ratio(statistics.squares[..., 1], weight))
        is_seen = ~has_vanished(weight)
        floored = Diagnostics(((variance <= floor) & is_seen).sum())
        variance = jnp.where(is_seen, jnp.maximum(variance, floor), self.variance)
        return self._holding(moved._linear, variance), diagnose(found) + floored

    def _log_prior(self) -> Array | float:
        prior = prior_of(self)
        return prior.log_density(self.variance) if prior else 0.0

    def _positions(self, statistics: _Statistics) -> Array | None:
        if statistics.events is None:
            return None
        return statistics.gram[..., 0, 0].sum(0).max() * statistics.rarity()[0].min()

    def _safeguarded(self, previous: "Regression", radius: Array) -> tuple["Regression", Any]:
        if self.variance is not None:
            return self, 0.0
        step = self._linear.table - previous._linear.table
        low, high = Linear.of(step).bounds(radius)
        reach = jnp.maximum(-low, high)
        table = previous._linear.table + step * safe_share(reach)[..., None]
        return self._holding(Linear.of(table), None), reach.max()

    def _recentred(self, statistics: _Statistics, previous: "Regression") -> _Statistics:
        gradient, gram, curvature, squares, _ = statistics
        step = self._linear.table - previous._linear.table
        fall = matmul(gram if curvature is None else curvature, step[..., None])[..., 0]
        if squares is not None:
            squares = squares.at[..., 0].add((step * (fall - 2 * gradient)).sum(-1))
        return statistics._replace(gradient=gradient - fall, squares=squares)

    def _information(self) -> dict[str, Array]:
        if self.variance is not None:
            return {}
        variance = _moments(self.response, jnp.clip(self.intercept, -4, None))[1] + 0.02
        return {"intercept": variance, "coefficients": variance[:, None]}

    def marginal(self, columns: Columns) -> "Regression":
        return jax.tree.map(lambda a: a[..., np.array(columns)] if np.ndim(a) else a, self)


def _rates(predicted: Array) -> Array:
    return jnp.exp(jnp.clip(predicted, -_LARGEST_LOG_RATE, _LARGEST_LOG_RATE))


def _moments(response: str, predicted: Array) -> tuple[Array, Array]:
    """The mean of a count or a flag, and its variance."""
    if response == "poisson":
        return _rates(predicted), _rates(predicted)
    return jax.nn.sigmoid(predicted), jax.nn.sigmoid(predicted) * jax.nn.sigmoid(-predicted)


def _distribution(response: str, predicted: Array, variance: Any) -> Model:
    if response == "gaussian":
        return Gaussian(predicted, variance)
    return (Poisson if response == "poisson" else Bernoulli)(_moments(response, predicted)[0])


class _Hidden(NamedTuple):
    y: Array  # (1, d, rows), with zeros for missing values
    observed: Array
    covariates: Array
    predicted: Array  # (k, d, rows)


class _RegressionEStep(EStep):
    def __init__(self, model: Regression, form: Form) -> None:
        self.model, self.form, self.response = model, form, model.response
        self.row_cost = model.coefficients.size + 6 * model.intercept.size

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        y, observed = split_missing(block.values.T[None])
        predicted = self.model._linear.at(block.row_covariates, self.form.whitened)
        if self.response == "gaussian":
            variance = self.model.variance[..., None]
            squared = ((y - predicted) * observed * lax.rsqrt(variance)) ** 2
            scores = -(squared + (jnp.log(variance) + LOG_TWO_PI)) / 2
        elif self.response == "poisson":
            scores = poisson_log_prob(y, _rates(predicted))
        else:
            scores = jax.nn.log_sigmoid((2 * y - 1) * predicted)
        return (scores * observed).sum(1), _Hidden(y, observed, block.row_covariates, predicted)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> _Statistics:
        y, observed, covariates, predicted = hidden
        columns, curvature, squares, events = predictors(covariates), None, None, None
        weights = responsibilities[:, None] * (observed if self.form.missing else 1)
        if self.response == "gaussian":
            residuals = y - predicted
            squares = jnp.stack(
                [(weights * values * values).sum(2) for values in (residuals, y)], 2
            )
        else:
            mean, variance = _moments(self.response, predicted)
            residuals, curvature = y - mean, weighted_gram(weights * variance, columns)
            outcomes = y, 1 - y if self.response == "bernoulli" else y
            events = jnp.stack([(weights * outcome).sum(2) for outcome in outcomes], 2)
            if self.response == "bernoulli":
                residuals = (2 * y - 1) * jax.nn.sigmoid((1 - 2 * y) * predicted)
        gradient = einsum("kdr,ir->kdi", weights * residuals, columns)
        gram = jnp.broadcast_to(weighted_gram(weights, columns), outer(gradient, gradient).shape)
        return _Statistics(gradient, gram, curvature, squares, events)

    def _rows(self, covariates: Array, component: Array) -> EStep:
        """With a component for each row."""
        predicted = self.model._linear.at(covariates)[component, :, jnp.arange(len(component))]
        variance = None if self.model.variance is None else self.model.variance[component]
        return _distribution(self.response, predicted, variance)._e_step(INCOMPLETE)

    def draw(self, key: Array, component: Array, covariates: Any = None) -> Array:
        draw = self._rows(by_row(covariates), component).sampler(None)
        return draw(key, jnp.arange(len(component)), None)

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        is_linear = self.response == "gaussian"
        means = hidden.predicted if is_linear else _moments(self.response, hidden.predicted)[0]
        mean = (responsibilities[:, None] * means).sum(0).T
        return (mean > 0.5).astype(mean.dtype) if self.response == "bernoulli" else mean

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        return self.draw(key, component, hidden.covariates)


@dataclasses.dataclass(frozen=True)
class regression(ShrinkingFamily[Regression]):
    """The family of `Regression` models, for responses `(n, d)` and `covariates=` `(n, p)`.

    Alone it is a generalised linear model. The intercept is added for you.

    Args:
        response: `"gaussian"`; `"poisson"`, with a log link; or `"bernoulli"`, with a logit link.
        prior: a number of rows, by which a Gaussian response's variance is drawn toward the pooled
            one of the residuals.

    >>> fit = jp.fit(jax.random.key(0), jp.regression(), [1.0, 2.0, 6.0], covariates=[0, 1, 2])
    >>> fit.model.coefficients.round(3).tolist()
    [[2.5]]
    """

    response: str = "gaussian"
    prior: float = 0.0

    def __post_init__(self) -> None:
        one_of("response", self.response, _SUPPORTS)
        self._check_prior()
        if self._has_strength and self.response != "gaussian":
            raise ValueError(f"prior is on the variance, which a {self.response} response lacks")

    def _support(self) -> Support:
        return _SUPPORTS[self.response]

    def _covariates(self) -> Support:
        return Support.of_covariates()

    def _embed(self, block: Block, weights: Array) -> Array:
        """Each row's pull on one line through all: its residual, and that times each covariate."""
        y = jnp.sqrt(block.values + 3 / 8) if self.response == "poisson" else block.values
        y = standardize(y, weights)
        columns, (filled, observed) = predictors(block.row_covariates), split_missing(y.T)
        gram = weighted_gram(observed * weights[None], columns)
        table = newton_step(matmul(filled * weights[None], columns.T), gram).step
        residuals = standardize(y - matmul(table, columns).T, weights)
        pulls = residuals[..., None] * jnp.tanh(columns.T[:, None, 1:]) / (len(columns) - 1) ** 0.5
        features = jnp.concatenate([residuals, 2 * pulls.reshape(len(y), -1)], 1)
        return features - column_means(features, weights)[None]

    def _start(self, key: Array, sample: Sample) -> Regression:
        y, covariates = sample.values, sample.block.row_covariates
        overall = sample.weights.sum(0, keepdims=True)
        shares = ratio(sample.weights.sum(1, keepdims=True), overall.sum(), 1.0)
        weights = sample.weights + _START_SMOOTHING * jnp.maximum(shares, 0.01) * overall
        mean = group_means(y, weights)
        least = 1e-3 * jnp.where(mean > 0, jnp.minimum(mean, 1), 1)
        if self.response == "poisson":
            mean = jnp.log(mean + least)
        elif self.response == "bernoulli":
            mean = jnp.log((mean + least) / (1 + 1e-3 - mean))
        slopes = jnp.zeros((len(mean), covariates.shape[1], y.shape[1]), mean.dtype)
        variance = jnp.ones_like(mean) if self.response == "gaussian" else None
        radius = jnp.sqrt(jnp.where(overall[0] > 0, (covariates**2).sum(1), 0).max())

        def step(_: Array, model: Regression) -> Regression:
            e_step = model._e_step(Form(missing=True, whitened=True))
            statistics = e_step.statistics(e_step.infer(sample.block)[1], weights)
            return model._m_step(statistics)[0]._safeguarded(model, radius)[0]

        first = Regression(mean, slopes, variance, self.response)
        model = loops.fori_loop(0, _START_STEPS, step, first)

        def pooled() -> Array:
            """About each group's own line, which the other rows do not pull."""
            e_step = model._e_step(Form(missing=True, whitened=True))
            statistics = e_step.statistics(e_step.infer(sample.block)[1], sample.weights)
            observed = statistics.gram[..., 0, 0]
            return ratio((observed * model._m_step(statistics)[0].variance).sum(0), observed.sum(0))

        return model._holding_parameters(self._prior_fields(pooled, len(mean)))
