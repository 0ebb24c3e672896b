"""Rows of counts whose total is given, such as the words of a document.

The model `Multinomial` holds `probs` `(d,)`, which sum to 1, and a `pseudocount` that smooths its
fit. The methods named `block_...` and `prior_log_density` get a stack of `k` components, with
`probs` `(k, d)`. The moments, `marginal`, `condition`, `draw` and `log_tails` get one component,
and serve the *verbs* (the public functions). The moments are those of a row whose total is 1. The
family `multinomial` says what data it takes, and starts a fit.

A row with missing entries is a multinomial over the others. Its *total* is theirs, and its *mass*
is their probability, by which `probs` is divided.

`MultinomialEStep` holds `probs` `(k, d)` and their `logs`. For a block of rows, `infer` gives the
*scores*, which are log-probabilities `(k, rows)`, and the triple `hidden` that its other methods
take: the rows, their totals `(rows,)`, and their mass `(k, rows)`. The mass is ones `(k, 1)` unless
values may be `missing`. Responsibilities are `(k, rows)`, and `component` `(rows,)` names the one
that each row is drawn from.

`as_counts` gives dense or sparse rows `x` the products `times(table)`, which is `table @ x.T`, and
`summed(weights)`, which is `weights @ x`. With `of_gaps`, flags of the missing entries replace `x`.
`IMPOSSIBLE` is a finite stand-in for log 0, and `possible` turns a score that has it among its
terms into -inf.

`models/tables/regression/e_step.py` also uses `multinomial_log_prob` and `unseen_counts`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.discrete import levels
from jaxprob.models.tables.discrete.poisson import poisson_log_prob
from jaxprob.models.tables.discrete.sparse import (
    IMPOSSIBLE,
    possible,
    rescored_if_coarse,
    sums_over_entries,
)
from jaxprob.numerics.algebra.linalg import matmul, outer
from jaxprob.numerics.algebra.sparse import Dense, Sparse, as_counts, log_factorial
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.constraints.domains import Distributions
from jaxprob.numerics.functions.distribution_functions import LogTails, beta_log_tails
from jaxprob.numerics.functions.logspace import first_max, ratio, safe_log
from jaxprob.numerics.functions.tails import Tails
from jaxprob.numerics.profiles import profile_features
from jaxprob.numerics.random.draws import poisson_offsets
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import parameter, strength
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support, ValueSet
from jaxprob.runtime.errors import numeric_option

# The least probability that fitting gives. With it a column that was never seen still scores
# finitely, and millions of such columns take no visible share.
_FLOOR = 1e-20
# A start gives this share of its probability to a broader distribution: EM never leaves a zero.
_START_SMOOTHING = 0.1


@pytree
class Multinomial(Model, Restrictable):
    """Counts that share out a row's total. A row with missing entries has that of the others.

    Attributes:
        probs: `(d,)`, which sum to 1. They are also its `mean`, which is for a total of 1.
        pseudocount: what fitting adds to the count of each column.

    >>> round(float(np.exp(jp.log_prob(jp.Multinomial([0.5, 0.5]), [[2, 1]])[0])), 4)
    0.375
    """

    probs: Array = parameter(Distributions(least=_FLOOR), "d")
    pseudocount: Any = strength()

    def data_support(self) -> Support:
        """Describe the data that it takes: `d` columns of counts with a given total."""
        return Support.of_table(
            ValueSet("count", has_total=True), self.probs.shape[-1], may_be_sparse=True
        )

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that scores and counts rows under this stack.

        Only `form.missing` is read, which says whether blocks may hold NaN, and is false in the
        default `COMPLETE`. The E-step has no faster form, and ignores `hard`, by which hard EM asks
        to fill in missing values.
        """
        return MultinomialEStep(self.probs, form.missing)

    def block_m_step(self, statistics: Array) -> tuple["Multinomial", Diagnostics]:
        """Return the next stack, with `probs` in proportion to `counts + pseudocount`.

        `statistics` holds the expected counts `(k, d)`. A component with none keeps its `probs`. A
        tiny floor keeps the score of an unseen column finite. The diagnostics are empty.
        """
        counts = statistics + jnp.reshape(self.pseudocount, (-1, 1))
        probs = jnp.maximum(ratio(counts, counts.sum(1, keepdims=True), self.probs), _FLOOR)
        return self.with_parameters({"probs": probs}), Diagnostics()

    def prior_log_density(self) -> Array | float:
        """Return `pseudocount * sum(log(probs))`, over all the columns and components.

        Fits add this to the log-likelihood, so that the smoothed M-step maximises their objective.
        """
        return levels.log_prior(self.probs, self.pseudocount, is_valid=True)

    def mean_vector(self) -> Array:
        return jnp.asarray(self.probs)

    def covariance_matrix(self) -> Array:
        return jnp.diag(self.probs) - outer(self.probs, self.probs)

    def marginal(self, columns: Columns) -> "Multinomial":
        """Return the multinomial of those columns, given their own total."""
        probs = jnp.asarray(self.probs)[np.array(columns)]
        return self.with_parameters({"probs": ratio(probs, probs.sum(), 1 / len(columns))})

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "Multinomial":
        """Return the model of `rest`, given the `values` of `columns`.

        Those change only the total that is left, which is given, so this is the marginal.
        """
        return self.marginal(rest)

    def draw(self, key: Array) -> Array:
        """Draw one row whose total is 1."""
        return jax.random.multinomial(key, 1, jnp.asarray(self.probs))

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities below and above each count of `row`, for residuals.

        Each count is binomial, given the total of the row's observed counts.
        """
        probs = self.probs * ~jnp.isnan(row)
        total, probs = jnp.nansum(row), probs / probs.sum()
        # Only the largest probability can be so near 1 that subtracting it from 1 loses the rest.
        is_largest = jnp.arange(len(probs)) == probs.argmax()
        rest = jnp.where(is_largest, jnp.where(is_largest, 0, probs).sum(), 1 - probs)

        def sides(n: Array) -> LogTails:
            """Return the logs of `P(X < n)` and `P(X >= n)` for each column's count `X`.

            They are the tails of `Beta(total - n + 1, n)` at `rest`. For accuracy, that point is
            passed as its log-odds, and as its scaled distance from the beta's mean.
            """
            others = jnp.maximum(total - n + 1, 1)
            log_odds = jnp.where(n > total, jnp.inf, safe_log(rest) - safe_log(probs))
            return beta_log_tails(others, n, log_odds, n * rest - others * probs)

        return Tails.of_counts(row, sides)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield `probs` for `summary`, with intervals that keep between 0 and 1.

        `at` knows the user's names of the columns, which label the entries.
        """
        yield at.table("probability", self.probs, at.columns(self)).within("unit")


def multinomial_log_prob(x: Array, probs: Array, axis: int) -> Array:
    """Return the log-probability of the counts `x` given their total, under `probs` along `axis`.

    The usual formula cancels for large counts. So this scores them as Poisson counts with the rates
    `total * probs`, and subtracts the Poisson score of their total.
    """
    total = x.sum(axis, keepdims=True)
    whole = poisson_log_prob(total, total).squeeze(axis)
    return poisson_log_prob(x, total * probs, is_whole=True).sum(axis) - whole


def unseen_counts(key: Array, totals: Array, odds: Array) -> Array:
    """Draw counts `(rows, d)` for missing entries, given the observed ones' `totals` `(rows,)`.

    `odds` `(rows, d)` is each column's probability over the row's mass. The draw is negative
    multinomial: Poisson counts whose rates are `odds` times a gamma variable of shape `totals`.
    `poisson_offsets` gives a draw less the whole part of its rate. Imputation keeps only the draws
    of the missing entries.
    """
    first, second = jax.random.split(key)
    size = jnp.where(totals > 0, jax.random.gamma(first, jnp.maximum(totals, 1)), 0)
    rates = lax.stop_gradient(size[:, None] * odds)
    return jnp.floor(rates) + poisson_offsets(second, rates)


class MultinomialEStep(EStep):
    """The E-step of `k` multinomials, on dense or sparse rows.

    What `infer` keeps, as `hidden`, is the rows, their totals `(rows,)` and their mass `(k, rows)`.
    Unless values may be `missing`, the mass is ones `(k, 1)`.
    """

    def __init__(self, probs: Array, missing: bool) -> None:
        """Take the logs of `probs`, with the finite `IMPOSSIBLE` for log 0, which products allow.

        `row_cost` is about how many numbers a row needs at once, and sets the size of a block.
        """
        self.probs, self.missing, self.logs = probs, missing, safe_log(probs, IMPOSSIBLE)
        self.row_cost = 4 * sum(probs.shape)

    def infer(self, block: Block) -> tuple[Array, tuple[Any, Array, Array]]:
        """Score each row over its observed columns.

            log p(x) = log(total!) - sum(log(x!)) + x @ log(probs) - total * log(mass)

        Sparse rows take this formula as it stands, and are scored again if its rounding would show.
        Dense rows go to `_of_dense`, which arranges it so that it does not cancel.
        """
        rows = as_counts(block.values)
        if isinstance(rows, Dense):
            return self._of_dense(rows.x)
        totals, mass = rows.totals, jnp.ones_like(self.probs[:, :1])
        mass -= rows.times(self.probs, of_gaps=True) if self.missing else 0
        log_orderings = log_factorial(totals) - rows.log_factorials
        scores = rows.times(self.logs) - totals[None] * safe_log(jnp.maximum(mass, 0), 0)
        scores = rescored_if_coarse(
            scores + log_orderings[None], rows, lambda: self._entry_by_entry(rows, mass)
        )
        return possible(scores), (rows, totals, mass)

    def _entry_by_entry(self, rows: Sparse, mass: Array) -> Array:
        """Score sparse rows slowly but without cancelling, for when large counts would round.

        Each count is scored as a Poisson at the rate `probs * scales`, where `scales` is
        `total / mass`, and the Poisson score of the total is taken off. `stored` sums the scores of
        the positive counts, and `unstored` sums `probs` over the counts of zero.
        """
        totals = rows.totals
        # `mass` was found as if `probs` summed to exactly 1, so their rounding is added back.
        scales = ratio(totals[None], mass + (self.probs.sum(1, keepdims=True) - 1))

        def score(counts: Array, probs: Array, places: Array) -> Array:
            """Score stored `counts` `(segments, size, 1)` as Poissons, at their columns' `probs`.

            `probs` is `(segments, size, k)`. A *segment* is a run of one row's entries, and
            `places` `(segments,)` has the index of that row, which picks its `scales`.
            """
            return poisson_log_prob(counts, probs * scales.T[places][:, None])

        stored, unstored = sums_over_entries(rows, self.probs, score)
        return stored - scales * unstored - poisson_log_prob(totals, totals)[None]

    def _of_dense(self, values: Array) -> tuple[Array, tuple[Any, Array, Array]]:
        """Return the scores and the `hidden` of dense rows `(rows, d)`, for `infer`.

        One product gives `rough` scores, whose differences between components are right. Each row
        is then scored exactly under its best component, and the others are placed relative to that.
        """
        x, observed = split_missing(values)
        totals = x.sum(1)
        mass = matmul(self.probs, observed.T) if self.missing else jnp.ones_like(self.probs[:, :1])
        relative = self.logs - lax.stop_gradient(self.logs.max(0, keepdims=True))
        rough = matmul(relative, x.T) - totals[None] * safe_log(mass, 0)
        best, peak = first_max(lax.stop_gradient(rough), 0)
        probs = lax.stop_gradient(self.probs)[best] * observed
        exact = multinomial_log_prob(x, ratio(probs, probs.sum(1, keepdims=True)), 1)
        return possible((rough - peak[None]) + exact[None]), (values, totals, mass)

    def statistics(self, hidden: tuple[Any, Array, Array], responsibilities: Array) -> Array:
        """Return the expected counts `sum(r * x)` `(k, d)`, where `r` is a row's responsibility.

        A missing entry counts at its expectation, `total * probs / mass`.
        """
        rows, totals, mass = as_counts(hidden[0]), hidden[1], hidden[2]
        counts = rows.summed(responsibilities)
        if not self.missing:
            return counts
        weights = responsibilities * ratio(totals[None], mass)
        return counts + self.probs * rows.summed(weights, of_gaps=True)

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Return the probabilities `(rows, d)` of each row's `component`, in place of a draw.

        The totals are not known here. `verbs/sampling.py` draws the counts, from these and the
        totals.
        """
        return self.probs[component]

    def fill(self, hidden: tuple[Any, Array, Array], responsibilities: Array) -> Array:
        """Impute by the expected counts `total * probs / mass`, averaged over the components."""
        return matmul((responsibilities * ratio(hidden[1][None], hidden[2])).T, self.probs)

    def fill_at_random(self, key: Array, hidden: tuple[Any, Array, Array], component: Array) -> Any:
        """Impute by drawing the missing counts, given each row's observed total and `component`."""
        mass = jnp.take_along_axis(hidden[2], component[None], 0).T
        return unseen_counts(key, hidden[1], ratio(self.probs[component], mass))


@dataclasses.dataclass(frozen=True)
class multinomial(Family[Multinomial]):
    """The family of `Multinomial` models, for counts `(n, d)`, which may be sparse.

    In a mixture with `labels` it is naive Bayes, and learns from the rows without a label too.

    Args:
        pseudocount: added to the count of each column; 1 is Laplace's rule. It may be traced.

    >>> jp.fit(jax.random.key(0), jp.multinomial(1), [[3, 0], [2, 1]]).model.probs.tolist()
    [0.75, 0.25]
    """

    pseudocount: float = 0.0

    numeric_options = ("pseudocount",)

    def __post_init__(self) -> None:
        """Check that `pseudocount` is not negative, and hold it as a float. It may be traced."""
        object.__setattr__(self, "pseudocount", numeric_option("pseudocount", self.pseudocount))

    def data_support(self) -> Support:
        """Describe the data that it takes: any number of columns of counts with a given total."""
        return Support.of_table(ValueSet("count", has_total=True), may_be_sparse=True)

    @staticmethod
    def start_features(block: Block, weights: Array) -> Array:
        """Return the features by which k-means groups the rows, to start a mixture.

        They come from the rows' *profiles*, which are their counts over their total. The rows'
        `weights` are `(rows,)`, and the result is `(rows, features)`.
        """
        return profile_features(block.values, weights)

    def block_start(self, key: Array, sample: Sample) -> Multinomial:
        """Return a first stack: each group's frequencies, drawn toward those of all rows.

        `sample.weights` `(k, rows)` gives each component's group. The frequencies of all rows are
        first drawn toward equal shares in the same way, since EM never leaves a zero. The start
        needs no random `key`.
        """
        counts = as_counts(sample.values).summed(sample.weights)
        probs: Any = 1 / counts.shape[1]
        for tallies in counts.sum(0, keepdims=True), counts:
            frequencies = ratio(tallies, tallies.sum(1, keepdims=True), probs)
            probs = (1 - _START_SMOOTHING) * frequencies + _START_SMOOTHING * probs
        return Multinomial(probs, self.pseudocount)
