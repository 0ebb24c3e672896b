"""The E-steps of stacked regressions. Their statistics are those of a step of Newton's method."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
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
from jaxprob.protocol.parameters.predictors import Linear, predictors, weighted_gram

# Below this share of the rows, events measure the size of the data, and the rows do not.
_RARE = 0.05
_LEAST_LOG_SHARE = -60.0


class Statistics(NamedTuple):
    """Any offset is left out of the `p` covariates."""

    gradient: Array  # (k, d, 1 + p)
    gram: Array  # (k, d, 1 + p, 1 + p)
    curvature: Array | None  # likewise, unless it is Gaussian
    spread: Any  # (k, d, terms), as the response has them
    events: Any  # (k, d, 2), likewise

    def rarity(self) -> tuple[Array, Array]:
        """`(d,)` each: a factor of at most 1 on each row's information; and which never vary."""
        weight = self.gram[..., 0, 0].sum(0)
        rarer = weight if self.events is None else self.events.sum(0).min(1)
        is_constant = has_vanished(rarer)
        rarity = jnp.where(is_constant, 1, jnp.minimum(ratio(rarer, _RARE * weight), 1))
        return lax.stop_gradient(rarity), is_constant & ~has_vanished(weight)


def without_offset(array: Any, offset: int | None, axis: int) -> Any:
    """The covariates, or their coefficients, that are fitted."""
    if offset is None:
        return array
    return jnp.take(array, np.delete(np.arange(array.shape[axis]), offset), axis)


class _Hidden(NamedTuple):
    y: Array  # (1, d, rows), with a stand-in for each missing value
    observed: Array
    covariates: Array
    predicted: Array  # (k, d, rows)


class IndependentEStep(EStep):
    def __init__(
        self, response: Response, linear: Linear, spread: Any, offset: int | None, form: Form
    ) -> None:
        self.response, self.linear, self.spread = response, linear, spread
        self.offset, self.form = offset, form
        self.row_cost = linear.coefficients.size + 6 * linear.intercept.size

    @property
    def _spreads(self) -> Array | None:
        return None if self.spread is None else self.spread[..., None]

    def _hidden(self, block: Block) -> _Hidden:
        y, observed = split_missing(block.values.T[None])
        predicted = self.linear.at(block.row_covariates, self.form.whitened)
        if (domain := self.response.support.values.domain) != "real":
            # A position that is missing as a whole comes as a zero, and has no weight.
            y = jnp.where(y == 0, DOMAINS[domain].stand_in, y)
        elif self.response.support.values.kind == "real" and self.form.missing:
            y = jnp.where(observed > 0, y, lax.stop_gradient(predicted))
        return _Hidden(y, observed, block.row_covariates, predicted)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        hidden = self._hidden(block)
        scores = self.response.log_prob(hidden.y, hidden.predicted, self._spreads)
        return (scores * hidden.observed).sum(1), hidden

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> Statistics:
        y, observed, covariates, predicted = hidden
        columns = predictors(without_offset(covariates, self.offset, 1))
        weights = responsibilities[:, None] * (observed if self.form.missing else 1)

        def totals(terms: tuple[Array, ...]) -> Array | None:
            each = [jnp.broadcast_to((weights * a).sum(2), predicted.shape[:2]) for a in terms]
            return jnp.stack(each, 2) if terms else None

        slopes, bends = self.response.slopes(y, predicted, self._spreads)
        gradient = einsum("kdr,ir->kdi", weights * slopes, columns)
        return Statistics(
            gradient,
            jnp.broadcast_to(weighted_gram(weights, columns), outer(gradient, gradient).shape),
            None if bends is None else weighted_gram(weights * bends, columns),
            totals(self.response.spread_terms(y, predicted, self._spreads)),
            totals(self.response.events(y)),
        )

    def draw(self, key: Array, component: Array, covariates: Any = None) -> Array:
        rows = jnp.arange(len(component))
        predicted = self.linear.at(by_row(covariates))[component, :, rows]
        spread = None if self.spread is None else self.spread[component]
        each = self.response.distribution(predicted, spread).block_e_step(INCOMPLETE)
        return each.sampler(None)(key, rows, None)

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        mean = (responsibilities[:, None] * self.response.mean(hidden.predicted)).sum(0).T
        return (
            (mean > 0.5).astype(mean.dtype)
            if self.response.support.values.kind == "level"
            else mean
        )

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        return self.draw(key, component, hidden.covariates)


class MultinomialEStep(IndependentEStep):
    """Its statistics are a gate's, in which each row weighs as much as its total."""

    def _odds(self, hidden: _Hidden) -> Array:
        """Of each level, against all those that are observed."""
        total = normalize(jnp.where(hidden.observed > 0, hidden.predicted, -jnp.inf), 1)[1]
        total = jnp.where(hidden.observed.any(1), total, hidden.predicted.max(1))
        return jnp.exp(jnp.clip(hidden.predicted - total[:, None], _LEAST_LOG_SHARE, 60))

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        hidden = self._hidden(block)
        return multinomial_log_prob(hidden.y, self._odds(hidden) * hidden.observed, 1), hidden

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        counts, shares = responsibilities[:, None] * hidden.y, self._odds(hidden) * hidden.observed
        covariates = without_offset(hidden.covariates, self.offset, 1)
        return counts.sum(2), gate_statistics(shares, counts, covariates)

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        return einsum("kr,kdr->rd", responsibilities * hidden.y.sum(1), self._odds(hidden))

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        odds = self._odds(hidden)[component, :, jnp.arange(len(component))]
        return unseen_counts(key, hidden.y[0].sum(0), odds)
