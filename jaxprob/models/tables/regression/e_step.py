"""The E-steps of regressions, whose statistics are those of a step of Newton's method.

`model.py` builds them, and takes the step. There are `k` components, `d` responses and `p`
covariates. A row's *predictors* are a 1, for the intercept, and then its covariates. A *linear
predictor* is their sum under the coefficients. An *offset* is a covariate whose coefficient is
fixed at 1. The statistics cover only the `fitted` covariates: those that are used, and no offset.

`IndependentEStep` serves responses that are independent given the covariates. It holds the
intercepts and coefficients as `linear`, any variances or dispersions as `spread` `(k, d)`, and a
`response` (`responses.py`) with the distribution of one entry. `MultinomialEStep` serves counts
whose probabilities are the softmax of the linear predictors. Their `form.missing` says that
responses may be NaN, and `form.whitened` that the covariates are centred and whitened, so that a
plain product gives accurate predictors. Both have these methods:

- `infer` gives the log-densities `(k, rows)` of a block of rows, and the values `hidden` that the
  others take back. Those are the responses `y`, flags of the `observed` ones and the linear
  predictors `predicted`, which all broadcast to `(k, d, rows)`, and the `covariates` `(rows, p)`.
- `statistics` sums over the block for the M-step, under the `responsibilities` `(k, rows)`.
- `draw` serves `sample`. `fill` and `fill_at_random` serve `impute`, which uses only the missing
  entries. All give `(rows, d)`, and `component` `(rows,)` indexes each row's component.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.class_priors import gate_statistics
from jaxprob.models.tables.discrete.multinomial import multinomial_log_prob, unseen_counts
from jaxprob.models.tables.regression.responses import Response
from jaxprob.numerics.algebra.linalg import einsum, outer
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.functions.logspace import has_vanished, normalize, ratio
from jaxprob.protocol.blocks import Block, by_row
from jaxprob.protocol.e_step import INCOMPLETE, EStep, Form
from jaxprob.protocol.parameters.choices import Used, chosen
from jaxprob.protocol.parameters.predictors import Linear, predictors, weighted_gram

# Below this share of the rows, events measure the size of the data, and the rows do not.
_RARE = 0.05
# The logarithm of a multinomial's probability is kept above this, so that it does not underflow.
_LEAST_LOG_SHARE = -60.0


class Statistics(NamedTuple):
    """Weighted sums over the rows, for each response of each component.

    `u` is a row's predictors, of the fitted covariates. `slope` and `bend` are what
    `Response.slopes` gives.
    """

    gradient: Array  # (k, d, 1 + p): slope * u
    gram: Array  # (k, d, 1 + p, 1 + p): outer(u, u), so its first entry is the total weight
    curvature: Array | None  # (k, d, 1 + p, 1 + p): bend * outer(u, u); `None` if Gaussian
    spread: Any  # (k, d, terms): `Response.spread_terms`, or `None` if there are none
    events: Any  # (k, d, 2): `Response.events`, or `None` if there are none

    def rarity(self) -> tuple[Array, Array]:
        """Return how rare each response's events are `(d,)`, and flags of those that never vary.

        `events` `(k, d, 2)` counts two kinds of event, such as ones and zeros, and the first entry
        of `gram` is the weight of the rows. The rarity is 1 if the rarer kind makes up at least
        `_RARE` of that weight, or if no events are counted, and falls in proportion below that. It
        is the factor by which a row tells less than usual, so Newton's safeguards and the fit's
        tolerance are scaled by it. A response never varies if it was observed and one kind never
        occurred; its rarity is then 1.
        """
        weight = self.gram[..., 0, 0].sum(0)
        rarer = weight if self.events is None else self.events.sum(0).min(1)
        is_constant = has_vanished(rarer)
        rarity = jnp.where(is_constant, 1, jnp.minimum(ratio(rarer, _RARE * weight), 1))
        return lax.stop_gradient(rarity), is_constant & ~has_vanished(weight)


def fitted_covariates(used: Used, offset: int | None, count: int) -> Used:
    """Return the positions, among `count`, of the covariates whose coefficients a fit moves.

    They are the `used` ones but for any `offset`, whose coefficient stays at 1.
    """
    if offset is None:
        return used
    return tuple(place for place in (range(count) if used is None else used) if place != offset)


class _Hidden(NamedTuple):
    """What `infer` keeps of a block."""

    y: Array  # (1, d, rows) or (k, d, rows): the responses, with a stand-in for each missing one
    observed: Array  # (1, d, rows): ones where a response is observed
    covariates: Array  # (rows, p), with any offset
    predicted: Array  # (k, d, rows): the linear predictors


class IndependentEStep(EStep):
    """The E-step of responses that are independent given the covariates.

    `linear` holds the intercepts `(k, d)` and the coefficients `(k, p, d)`, with the offset's.
    `spread` holds the variances or dispersions `(k, d)`, or is `None`.
    """

    def __init__(
        self, response: Response, linear: Linear, spread: Any, fitted: Used, form: Form
    ) -> None:
        """Keep a stack's parameters, and the `form` that says what its blocks are like.

        `form.missing` says that responses may be NaN, and `form.whitened` that the covariates are
        centred and whitened. `row_cost`, the working values of a row, sets the size of a block.
        """
        self.response, self.linear, self.spread = response, linear, spread
        self.fitted, self.form = fitted, form
        self.row_cost = linear.coefficients.size + 6 * linear.intercept.size

    @property
    def _spreads(self) -> Array | None:
        """The spread as `(k, d, 1)`, to broadcast over the rows.

        The `response`'s formulas take it so, beside arrays `(k, d, rows)`. A response without a
        spread gets `None`.
        """
        return None if self.spread is None else self.spread[..., None]

    def _hidden(self, block: Block) -> _Hidden:
        """Find the linear predictors, and give each missing response a harmless stand-in.

        `infer` scores the block from these values, and returns them as `hidden`. A stand-in is
        masked later, but it must score finitely, since 0 times NaN or inf is NaN. A Gaussian's is
        its prediction, a gamma's is 1, and that of a count or a level is 0.
        """
        y, observed = split_missing(block.values.T[None])
        predicted = self.linear.at(block.row_covariates, self.form.whitened)
        if (domain := self.response.support.values.domain) != "real":
            # An HMM also hands over a zero, with no weight, for a position that is wholly missing.
            y = jnp.where(y == 0, DOMAINS[domain].stand_in, y)
        elif self.response.support.values.kind == "real" and self.form.missing:
            y = jnp.where(observed > 0, y, lax.stop_gradient(predicted))
        return _Hidden(y=y, observed=observed, covariates=block.row_covariates, predicted=predicted)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        """Score each row by the sum of the log-densities of its observed responses.

        `_hidden` finds the predictors, and gives missing responses a stand-in that scores finitely.
        """
        hidden = self._hidden(block)
        scores = self.response.log_prob(hidden.y, hidden.predicted, self._spreads)
        return (scores * hidden.observed).sum(1), hidden

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> Statistics:
        """Sum what Newton's step needs, over the rows in which each response is observed.

            gradient = sum(r * slope * u)
            gram = sum(r * outer(u, u))
            curvature = sum(r * bend * outer(u, u))

        Here `r` is a row's responsibility and `u` its predictors. `slope` is the derivative of its
        log-density in the linear predictor, and `bend` is minus the second derivative.
        """
        y, observed, covariates, predicted = hidden
        columns = predictors(chosen(covariates, self.fitted, 1))
        weights = responsibilities[:, None] * (observed if self.form.missing else 1)

        def totals(terms: tuple[Array, ...]) -> Array | None:
            """Return the weighted sums `(k, d, len(terms))`, or `None` if there are no terms.

            Each term has a value for each response of each row. They are those from which the
            M-step fits the spread, or the counts of events by which it judges how rare those are.
            """
            sums = [
                jnp.broadcast_to((weights * term).sum(2), predicted.shape[:2]) for term in terms
            ]
            return jnp.stack(sums, 2) if terms else None

        slopes, bends = self.response.slopes(y, predicted, self._spreads)
        gradient = einsum("kdr,ir->kdi", weights * slopes, columns)
        return Statistics(
            gradient=gradient,
            gram=jnp.broadcast_to(weighted_gram(weights, columns), outer(gradient, gradient).shape),
            curvature=None if bends is None else weighted_gram(weights * bends, columns),
            spread=totals(self.response.spread_terms(y, predicted, self._spreads)),
            events=totals(self.response.events(y)),
        )

    def draw(self, key: Array, component: Array, covariates: Any = None) -> Array:
        """Draw the responses at each row's `covariates`.

        The rows' distributions form one stack of models without covariates, such as Poissons, with
        a component for each row. That stack's own sampler then draws each row from its component.
        The sampler comes from a plain E-step that allows NaN (`INCOMPLETE`), and the two `None`s
        mean no length of a sequence and no covariates.
        """
        rows = jnp.arange(len(component))
        predicted = self.linear.at(by_row(covariates))[component, :, rows]
        spread = None if self.spread is None else self.spread[component]
        e_step = self.response.distribution(predicted, spread).block_e_step(INCOMPLETE)
        return e_step.sampler(None)(key, rows, None)

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        """Return the expected responses, averaged over the components by their responsibilities.

        A binary response gets the likelier of 0 and 1 instead.
        """
        mean = (responsibilities[:, None] * self.response.mean(hidden.predicted)).sum(0).T
        return (
            (mean > 0.5).astype(mean.dtype)
            if self.response.support.values.kind == "level"
            else mean
        )

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        """Draw whole rows afresh, since within a component the observed responses tell no more."""
        return self.draw(key, component, hidden.covariates)


class MultinomialEStep(IndependentEStep):
    """The E-step of counts with a given total, whose probabilities are the predictors' softmax.

    That is also the model of a mixture's `Gate` (`models/class_priors.py`). So its statistics are a
    gate's, in which each row weighs as much as its total.
    """

    def _odds(self, hidden: _Hidden) -> Array:
        """Return `(k, d, rows)`: each column's probability, over the total of the observed columns.

        So an observed column gets its probability among those, and a missing one its expected count
        for each observed count. A row with nothing observed divides by its likeliest column's
        probability. The logarithms are clipped, so that nothing underflows or overflows. Scoring,
        the statistics and filling all start from these.
        """
        total = normalize(jnp.where(hidden.observed > 0, hidden.predicted, -jnp.inf), 1)[1]
        total = jnp.where(hidden.observed.any(1), total, hidden.predicted.max(1))
        return jnp.exp(jnp.clip(hidden.predicted - total[:, None], _LEAST_LOG_SHARE, 60))

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        """Score each row as a multinomial over its observed columns, given their total count.

        `_odds` gives each column's probability among the observed ones, and `_hidden` sets missing
        counts to zero.
        """
        hidden = self._hidden(block)
        return multinomial_log_prob(hidden.y, self._odds(hidden) * hidden.observed, 1), hidden

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        """Return the weighted counts `(k, d)`, and the gradient and curvature of Newton's step.

        The model is that of a mixture's `Gate`, a softmax regression, so the latter are
        `GateStatistics`. The gradient of each column is `sum(r * (y - total * probability) * u)`,
        for a row's responsibility `r`, observed `total` and predictors `u`. `_odds` gives the
        probabilities, among the observed columns.
        """
        counts, shares = responsibilities[:, None] * hidden.y, self._odds(hidden) * hidden.observed
        covariates = chosen(hidden.covariates, self.fitted, 1)
        return counts.sum(2), gate_statistics(shares, counts, covariates)

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        """Return the expected counts of the missing entries, averaged over the components.

        Each is the row's observed total, times its probability over that of the observed columns.
        """
        return einsum("kr,kdr->rd", responsibilities * hidden.y.sum(1), self._odds(hidden))

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        """Draw the missing counts, given each row's observed total and its `component`.

        `_odds` gives each column's probability over that of the observed columns. `unseen_counts`
        draws from the negative multinomial with those odds.
        """
        odds = self._odds(hidden)[component, :, jnp.arange(len(component))]
        return unseen_counts(key, hidden.y[0].sum(0), odds)
