"""The `regression` family, and the start of its models (`model.py`).

The family holds the user's options. `response` names the distribution of the `d` responses, and
`RESPONSES` has the formulas of each. Its *spread* is its variance or dispersion, if it has one.
`prior` is a number of imaginary rows that draw the spread toward a pooled one. `offset` is the
index of an *offset*, one of the `p` covariates whose coefficient is fixed at 1. A `Support`
describes an array that a fit takes, so that the user's data can be read and checked.

A start has two stages. k-means groups the rows by `start_features`, and `block_start` then fits one
regression to each of the `k` groups. Its `Sample` holds a `block` of responses `values` `(rows, d)`
and covariates, and the groups' `weights` `(k, rows)`. Its result is a *stack*, whose arrays have a
first axis of `k` components. By then a fit has centred and whitened the covariates.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.gaussian.prior import ShrinkingFamily
from jaxprob.models.tables.regression.e_step import fitted_covariates
from jaxprob.models.tables.regression.model import Regression, response_support, used_with_offset
from jaxprob.models.tables.regression.responses import RESPONSES
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.columns import column_means, group_means, split_missing, standardize
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.optimization.newton import newton_step
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.parameters.choices import (
    Choice,
    Used,
    checked_choice,
    checked_covariate,
    chosen,
)
from jaxprob.protocol.parameters.predictors import predictors, weighted_gram
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import one_of

# A start adds all the rows to each group, with this share of the group's own weight in total, so
# that the group is not separated or collinear.
_START_SMOOTHING = 0.05
# The Newton steps that a start takes, from a model with no slopes.
_START_STEPS = 3


@dataclasses.dataclass(frozen=True)
class regression(ShrinkingFamily[Regression]):
    """The family of `Regression` models, for responses `(n, d)` and `covariates=` `(n, p)`.

    Alone it is a generalised linear model. The intercept is added for you.

    Args:
        response: `"gaussian"`; `"poisson"`, `"negative_binomial"` or `"gamma"`, with a log link;
            `"bernoulli"`, with a logit link; or `"multinomial"`, for counts `(n, levels)`, so that
            two columns (failures, successes) are the binomial.
        prior: a number of rows, by which a Gaussian response's variance, or a gamma's dispersion,
            is drawn toward the pooled one of the residuals.
        offset: the position or the name of a covariate whose coefficient is fixed at 1, such as the
            logarithm of an exposure. For counts it may be `-inf`, where there is no event.
        covariates: the positions or the names of those that it uses, beside any offset. By default
            it uses all. Names need `covariates=` to be a frame, or to come from a schema.

    >>> fit = jp.fit(jax.random.key(0), jp.regression(), [1.0, 2.0, 6.0], covariates=[0, 1, 2])
    >>> fit.model.coefficients.round(3).tolist()
    [[2.5]]
    """

    response: str = "gaussian"
    prior: float = dataclasses.field(default=0.0, kw_only=True)
    offset: Any = None
    covariates: Choice = dataclasses.field(default=True, kw_only=True)

    covariate_options = ("offset", "covariates")

    def __post_init__(self) -> None:
        """Check the options, and refuse a `prior` on a response whose spread cannot collapse.

        `covariates` is stored as a flag or a tuple, and `prior` as a number of at least 0.
        """
        one_of("response", self.response, RESPONSES)
        if self.offset is not None:
            object.__setattr__(self, "offset", checked_covariate("offset", self.offset))
        object.__setattr__(self, "covariates", checked_choice("covariates", self.covariates))
        self.check_prior_option()
        if self.has_prior_rows and not self.has_shrinkable_covariance:
            raise ValueError(f"prior is on the variance, which a {self.response} response lacks")

    @property
    def has_shrinkable_covariance(self) -> bool:
        """Whether the response has a spread that can collapse to zero, and so may take a prior.

        A Gaussian's variance and a gamma's dispersion can, since the likelihood then grows
        unboundedly. A fit also asks this, to know whether a prior of its own could guard the
        components.
        """
        return RESPONSES[self.response].can_collapse

    def data_support(self) -> Support:
        """Describe the responses: any number of columns, with the values that their kind allows."""
        return response_support(self.response, self.offset)

    def covariate_support(self) -> Support:
        """Describe the covariates: any number of complete columns, of which one may be `offset`."""
        return Support.of_covariates(None, self.offset, self._used)

    @property
    def _used(self) -> Used:
        """The covariates that its models read, with any offset, or `None` for all."""
        return used_with_offset(self.covariates, self.offset)

    def _fitted_covariates(self, block: Block) -> Array:
        """Return the columns of the block's covariates whose coefficients a fit moves."""
        covariates = block.row_covariates
        return chosen(
            covariates, fitted_covariates(self._used, self.offset, covariates.shape[1]), 1
        )

    def _offsets(self, block: Block) -> Any:
        """Return each row's value `(rows, 1)` of the offset covariate, or 0 if there is none.

        A start allows for this known term of the predictor, both when it groups the rows and when
        it sets the intercepts.
        """
        return 0.0 if self.offset is None else block.row_covariates[:, self.offset, None]

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return features for k-means, `(rows, d + d * p)`: how each row pulls on one common line.

        That line is the least-squares fit to all rows, under their `weights` `(rows,)`. The
        responses are first `straightened`, to a scale on which their noise is about even. The
        features are a row's residuals from the line, and those times each covariate, which `tanh`
        bounds. So rows that want a different intercept or different slopes fall into different
        groups. `newton_step`, given no curvature, solves the least squares.
        """
        y = RESPONSES[self.response].straightened(block.values, self._offsets(block))
        y = standardize(y, weights)
        columns = predictors(self._fitted_covariates(block))
        filled, observed = split_missing(y.T)
        gram = weighted_gram(observed * weights[None], columns)
        table = newton_step(matmul(filled * weights[None], columns.T), gram).step
        residuals = standardize(y - matmul(table, columns).T, weights)
        pulls = residuals[..., None] * jnp.tanh(columns.T[:, None, 1:]) / (len(columns) - 1) ** 0.5
        features = jnp.concatenate([residuals, 2 * pulls.reshape(len(y), -1)], 1)
        return features - column_means(features, weights)[None]

    def _without_slopes(self, sample: Sample, weights: Array) -> Regression:
        """Return a stack with no slopes, whose intercepts give each group's mean response.

        The Newton steps of a start begin here. `weights` `(k, rows)` gives the groups. With a log
        link and an offset, the mean is that for each unit of exposure. A multinomial's intercepts
        are taken against its first column. Any spread is 1, and `with_fitted` sets any offset's
        coefficient to 1.
        """
        response, count = RESPONSES[self.response], sample.block.row_covariates.shape[1]
        intercept = response.link(group_means(sample.values, weights))
        if self.response == "multinomial":
            intercept -= intercept[:, :1]
        elif self.offset is not None and self.response not in ("gaussian", "bernoulli"):
            exposures = response.mean(self._offsets(sample.block))
            intercept -= response.link(group_means(exposures, weights))
        slopes = jnp.zeros((len(weights), count, intercept.shape[1]), intercept.dtype)
        spread: Any = {response.spread: jnp.ones_like(intercept)} if response.spread else {}
        options: Any = {
            "response": self.response,
            "offset": self.offset,
            "used_covariates": self._used,
        }
        model = Regression(intercept, slopes, **options, **spread)
        return model.with_fitted(model._fitted)

    def block_start(self, key: Array, sample: Sample) -> Regression:
        """Fit a regression to each group, by a few Newton steps from a model with no slopes.

        Each group also borrows a little weight from all the rows, so that it is not separated or
        collinear. `with_safe_step` shortens each step until it cannot lower the likelihood, given
        that all the rows' covariates lie within `radius` of their centre. `prior_of_a_start` gives
        the fields of any prior. Nothing is random, so `key` is unused.
        """
        covariates = self._fitted_covariates(sample.block)
        overall = sample.weights.sum(0, keepdims=True)
        shares = ratio(sample.weights.sum(1, keepdims=True), overall.sum(), 1.0)
        weights = sample.weights + _START_SMOOTHING * jnp.maximum(shares, 0.01) * overall
        # No row's covariates lie further from their centre, which bounds what a step can do.
        radius = jnp.sqrt(jnp.where(overall[0] > 0, (covariates**2).sum(1), 0).max() + 1e-12)

        def statistics(model: Regression, weights: Array) -> tuple[Array, ...]:
            """Return the E-step's sums over the sample under `model`, for `weights` `(k, rows)`.

            The `Form` says that responses may be NaN, and that the covariates are already whitened.
            """
            e_step = model.block_e_step(Form(missing=True, whitened=True))
            return e_step.statistics(e_step.infer(sample.block)[1], weights)

        def step(_: Array, model: Regression) -> Regression:
            """Take one M-step on the smoothed groups, shortened until it is sure to gain."""
            following = model.block_m_step(statistics(model, weights))[0]
            return following.with_safe_step(model, radius)[0]

        def pooled() -> Array:
            """Return the target `(d,)` of a prior: the groups' spreads, averaged by their weights.

            It takes one more step without the smoothing, so that each spread is about the group's
            own line, which the other rows do not pull.
            """
            sums = statistics(model, sample.weights)
            # The first entry of the Gram matrix is the weight `(k, d)` of the observed responses.
            observed = sums[1][..., 0, 0]
            return ratio((observed * model.block_m_step(sums)[0]._spread).sum(0), observed.sum(0))

        model = loops.fori_loop(0, _START_STEPS, step, self._without_slopes(sample, weights))
        return model.with_parameters(self.prior_of_a_start(pooled, len(weights)))
