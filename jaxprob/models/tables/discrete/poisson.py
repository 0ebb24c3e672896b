"""Independent columns of Poisson counts: the model, its E-steps and its family.

The model `Poisson` holds `rates` `(d,)`. Its methods named `block_...` get a stack of `k`
components, with rates `(k, d)`. Those that serve the *verbs* (the public functions) get one
component: the moments of a row, the `marginal` of some `columns`, and the model of the `rest` on
`condition` that `columns` hold `values`. The family `poisson` says what data it takes, and starts a
fit.

An E-step holds `rates` `(k, d)`. For a block of rows, `infer` gives the *scores*, which are
log-probabilities `(k, rows)`, and the pair `hidden` that its other methods take: the counts with
zeros for missing ones, and flags of the observed ones, both `(rows, d)`. Responsibilities are
`(k, rows)`, and `component` `(rows,)` names the one that each row is drawn from. A column's
*exposure* is the total weight of the rows in which it is observed. A missing count is left out,
unless hard EM `fills_missing` ones with the component's `modes`. `_PoissonEStep` is the *direct*
form. `_LogRatioEStep` is the *expanded* one, which is faster but rounds more. An E-step is built
from two sets of flags: `form.missing` says whether blocks may hold NaN, and `hard.missing` whether
hard EM fills those in. The defaults `COMPLETE` and `SOFT` set no flag.

Sparse rows have the products `times(table)`, which is `table @ x.T`, and with `of_gaps` the same
for flags of the missing entries (see `sparse.py`).

The usual formula `x log(rate) - rate - log(x!)` cancels for large counts. So `poisson_log_prob`
takes the score of `x` at the rate `x` (`_log_saturated`), and subtracts a `_deviance`.
`multinomial.py`, `models/tables/regression/` and `models/tables/univariate/` use it too.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.discrete.sparse import (
    IMPOSSIBLE,
    EitherLayout,
    rescored_if_coarse,
    sums_over_entries,
    totals_and_exposure,
)
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.algebra.sparse import Sparse, as_counts, is_sparse
from jaxprob.numerics.columns import common_center, split_missing, standardize
from jaxprob.numerics.constraints.changes import add_to_positive, over_root
from jaxprob.numerics.constraints.domains import NonNegative
from jaxprob.numerics.functions.distribution_functions import gamma_log_tails
from jaxprob.numerics.functions.logspace import ratio, safe_log
from jaxprob.numerics.functions.special import (
    LOG_TWO_PI,
    relative_deviance,
    stirling_remainder,
    stirling_remainder_of_count,
)
from jaxprob.numerics.functions.tails import Tails
from jaxprob.numerics.profiles import profile_features
from jaxprob.numerics.random.draws import poisson_offsets
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import parameter
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import COUNTS, Support

# The least rate that fitting gives, so that a count still scores finitely in a column that held
# only zeros.
_RATE_FLOOR = 2.0**-23
# A start's rate is at least this share of its column's overall mean, or of 1 if that is less. EM
# would hardly move a rate that began near zero.
_START_SMOOTHING = 0.05


class _Rates(NonNegative):
    """The domain of rates. A count's variance is its rate, so changes are measured by the root."""

    def add(self, values: Array, change: Array) -> Array:
        """Return the rates `values` plus an extrapolated `change`, for accelerated EM.

        A rate keeps at least a quarter of its value, and is not taken below `_RATE_FLOOR`, the
        least rate that an M-step gives.
        """
        return add_to_positive(values, change, _RATE_FLOOR)

    def standardize(self, values: Array, change: Array) -> Array:
        """Return a `change` in the rates `values`, over the standard deviation of one count.

        Accelerated EM measures the length of its steps in these units.
        """
        return over_root(change, values)


@pytree
class Poisson(Model, Restrictable):
    """Independent Poisson counts.

    Attributes:
        rates: `(d,)`, the means.

    >>> jp.log_prob(jp.Poisson([2.0]), [0])
    Array([-2.], dtype=float32)
    """

    rates: Array = parameter(_Rates(), "d")

    def data_support(self) -> Support:
        """Describe the data that it takes: `d` columns of counts, dense or sparse."""
        return Support.of_table(COUNTS, self.rates.shape[-1], may_be_sparse=True)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step of this stack, for dense or sparse rows.

        `form.expanded` asks for the expanded form. The request is granted only to several
        components, and not if hard EM is to fill in missing counts. `EitherLayout` sends each block
        to the dense E-step, or to its two methods for sparse rows.
        """
        is_expanded = form.expanded and len(self.rates) > 1 and not (form.missing and hard.missing)
        dense = (_LogRatioEStep if is_expanded else _PoissonEStep)(self.rates, form, hard)
        return EitherLayout(dense, dense.score_sparse, dense.count_sparse)

    def block_m_step(self, statistics: tuple[Array, Array]) -> tuple["Poisson", Diagnostics]:
        """Return the next stack, with `rates = totals / exposure`, and empty diagnostics.

        `statistics` is the weighted totals of the counts and their exposure, each `(k, d)`. A rate
        with no exposure keeps its value. A tiny floor keeps the score of any count finite.
        """
        return Poisson(jnp.maximum(ratio(*statistics, self.rates), _RATE_FLOOR)), Diagnostics()

    def mean_vector(self) -> Array:
        return jnp.asarray(self.rates)

    def covariance_matrix(self) -> Array:
        return jnp.diag(self.rates)

    def marginal(self, columns: Columns) -> "Poisson":
        return Poisson(self.rates[np.array(columns)])

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "Poisson":
        """Return the model of `rest`. The columns are independent, so `values` tell nothing."""
        return self.marginal(rest)

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities below and above each count of `row`, for residuals.

        `Tails.of_counts` makes them from the logs of `P(X < n)` and `P(X >= n)`, which are the
        upper and lower tails, at the rate, of a gamma of shape `n`.
        """
        # Fewer than `n` events have happened if the wait for the `n`th is longer than the rate.
        return Tails.of_counts(row, lambda n: gamma_log_tails(n, self.rates)[::-1])


def _log_saturated(x: Array, is_whole: bool = False) -> Array:
    """Return the log-probability of `x` when the rate is `x`.

    That is `-log(2 pi x) / 2`, less the remainder of Stirling's formula. If `x` `is_whole`, the
    remainders of its small values are looked up, which saves most of the work.
    """
    positive = jnp.maximum(x, 1)
    remainder = (stirling_remainder_of_count if is_whole else stirling_remainder)(positive)
    return jnp.where(x > 0, -(jnp.log(positive) + LOG_TWO_PI) / 2 - remainder, 0)


def _deviance(x: Array, rates: Array) -> Array:
    """Return `rates - x - x log(rates / x)`: how far below `_log_saturated` these rates score.

    It is arranged so that it does not cancel for large `x`. A positive count at a rate of 0 gives
    inf. `relative_deviance(a, b)` is `u - 1 - log u` at `u = a / b`.
    """
    spent = x * relative_deviance(jnp.where((rates == 0) | (x == 0), 1, rates), jnp.maximum(x, 1))
    return jnp.where(x > 0, jnp.where(rates == 0, jnp.inf, spent), rates)


def poisson_log_prob(x: Array, rates: Array, is_whole: bool = False) -> Array:
    """Return the Poisson log-probabilities of the counts `x` at `rates`, entry by entry.

    `is_whole` promises that `x` holds whole numbers, which makes it quicker.
    """
    return _log_saturated(x, is_whole) - _deviance(x, rates)


class _PoissonEStep(EStep):
    """The direct E-step of `k` components, which scores every entry under each of them.

    A missing count is left out. With `hard.missing` it is filled with the component's mode instead.
    """

    def __init__(self, rates: Array, form: Form, hard: Hard) -> None:
        """Note whether counts may be `missing`, and whether hard EM then fills in the modes.

        `row_cost` is about how many numbers a row needs at once, and sets the size of a block.
        """
        self.rates, self.modes = rates, jnp.floor(rates)
        self.missing, self.fills_missing = form.missing, form.missing and hard.missing
        self.row_cost = 4 * sum(rates.shape)

    def infer(self, block: Block) -> tuple[Array, tuple[Array, Array]]:
        """Score dense rows, one component at a time.

        Also return the counts `(rows, d)` with zeros for missing ones, and flags of those observed.
        """
        x, observed = split_missing(block.values)
        deviances = lax.map(lambda rates: (observed * _deviance(x, rates[None])).sum(1), self.rates)
        scores = _log_saturated(x, is_whole=True).sum(1)[None] - deviances
        if self.fills_missing:
            peaks = poisson_log_prob(self.modes, self.rates)
            scores += matmul(peaks, 1 - observed.T)
        return scores, (x, observed)

    def statistics(
        self, hidden: tuple[Array, Array], responsibilities: Array
    ) -> tuple[Array, Array]:
        """Return `totals = sum(r * x)` and `exposure = sum(r)`, each `(k, d)`, for the M-step.

        The sums run over the rows in which a column is observed or filled, and `r` is a row's
        responsibility.
        """
        totals = matmul(responsibilities, hidden[0])
        if not self.missing:
            return totals, jnp.broadcast_to(responsibilities.sum(1, keepdims=True), totals.shape)
        exposure = matmul(responsibilities, hidden[1])
        if self.fills_missing:
            missing = matmul(responsibilities, 1 - hidden[1])
            return totals + missing * self.modes, exposure + missing
        return totals, exposure

    def score_sparse(self, rows: Sparse) -> Array:
        """Score sparse rows by `x @ log(rates) - sum(rates) - sum(log(x!))`, where observed.

        That takes one sparse product. If its rounding would show, `rescored_if_coarse` has `exact`
        score the rows again, entry by entry. A filled count adds the score of the mode.
        `IMPOSSIBLE` is a finite stand-in for log 0, which the caller turns back into -inf.
        """
        scores = rows.times(safe_log(self.rates, IMPOSSIBLE)) - rows.log_factorials[None]
        scores += rows.times(self.rates, of_gaps=True) if self.missing else 0

        def exact() -> Array:
            """Sum the scores of the positive counts, less the rates of the counts that are zero.

            `sums_over_entries` gives those two sums `(k, rows)`, without cancelling.
            """
            stored, unstored = sums_over_entries(
                rows, self.rates, lambda counts, rates, _: poisson_log_prob(counts, rates)
            )
            return stored - unstored

        scores = rescored_if_coarse(scores - self.rates.sum(1, keepdims=True), rows, exact)
        if self.fills_missing:
            scores += rows.times(poisson_log_prob(self.modes, self.rates), of_gaps=True)
        return scores

    def count_sparse(self, rows: Sparse, responsibilities: Array) -> tuple[Array, Array]:
        """Return the weighted totals and the exposure `(k, d)` of sparse rows, for the M-step.

        `filled` is the weight of the missing counts that hard EM sets to their modes.
        """
        totals, exposure = totals_and_exposure(rows, responsibilities, self.missing)
        filled = (responsibilities.sum(1, keepdims=True) - exposure) * self.fills_missing
        return totals + filled * self.modes, exposure + filled

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw counts `(rows, d)` as int32, with -1 for one that is too large.

        A draw is the whole part of its rate plus an offset from `poisson_offsets`. They are added
        as integers, since floats would round a large count. No covariates are used.
        """
        rates = lax.stop_gradient(self.rates)[component]
        whole, offsets = jnp.floor(rates), poisson_offsets(key, rates)
        counts = whole.astype(jnp.int32) + offsets.astype(jnp.int32)
        return jnp.where((whole < 2.0**31) & (counts >= 0), counts, -1)

    def fill(self, hidden: tuple[Array, Array], responsibilities: Array) -> Array:
        """Impute `(rows, d)` by the expected counts: the rates, averaged over the components."""
        return matmul(responsibilities.T, self.rates)

    def fill_at_random(self, key: Array, hidden: tuple[Array, Array], component: Array) -> Array:
        """Impute `(rows, d)` by a draw at the rates of each row's `component`, as floats.

        `poisson_offsets` gives a draw less the whole part of its rate.
        """
        rates = lax.stop_gradient(self.rates)[component]
        return jnp.floor(rates) + poisson_offsets(key, rates)


class _LogRatioEStep(_PoissonEStep):
    """The expanded E-step: it scores each row once, and the components' differences by a product.

    With `center` `(1, d)` for the average of the components' rates,

        log p(x | rates) = log p(x | center) + x @ log(rates / center) - sum(rates - center)
    """

    def __init__(self, rates: Array, form: Form, hard: Hard) -> None:
        """Prepare to score each row once at `center`, and each component relative to that.

        `center` `(1, d)` is an average of the components' rates. A component's score differs from
        it by `x @ logs - sum(excess)`, with `logs = log(rates / center)` and
        `excess = rates - center`.

        `cancellation` is the factor by which this magnifies rounding: the mean size of a column's
        terms, in the worst component. A pass takes the direct form if it is large. It is infinite
        if any rate is zero.
        """
        super().__init__(rates, form, hard)
        positive = jnp.where(rates == 0, 1, rates)
        self.center = common_center(positive)[None]
        self.excess, quotient = positive - self.center, positive / self.center
        self.logs = jnp.where(
            quotient > 0.5, jnp.log1p(self.excess / self.center), jnp.log(quotient)
        )
        size = (positive * jnp.abs(self.logs) + jnp.abs(self.excess)).mean(1).max()
        self.cancellation = jnp.where((rates == 0).any(), jnp.inf, size)

    def infer(self, block: Block) -> tuple[Array, tuple[Array, Array]]:
        """Score dense rows at the average rates `center`, and add each component's difference.

        That difference is `x @ log(rates / center) - sum(rates - center)`, over the observed
        columns. `self.logs` and `self.excess` `(k, d)` hold those two terms.
        """
        x, observed = split_missing(block.values)
        baseline = _log_saturated(x, is_whole=True) - observed * _deviance(x, self.center)
        excess = self.excess.sum(1, keepdims=True)
        excess = matmul(self.excess, observed.T) if self.missing else excess
        return baseline.sum(1)[None] + (matmul(self.logs, x.T) - excess), (x, observed)


@dataclasses.dataclass(frozen=True)
class poisson(Family[Poisson]):
    """The family of `Poisson` models, for counts `(n, d)`.

    >>> jp.fit(jax.random.key(0), jp.poisson(), [1, 4, -1]).model.rates
    Array([2.5], dtype=float32)
    """

    def data_support(self) -> Support:
        """Describe the data that it takes: any number of columns of counts, dense or sparse."""
        return Support.of_table(COUNTS, may_be_sparse=True)

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return the features by which k-means groups the rows, to start a mixture.

        They are the square roots of the counts, standardised under the rows' `weights`. Sparse rows
        give features of their *profiles*, which are their counts over their total.
        """
        if is_sparse(block.values):
            return profile_features(block.values, weights)
        # The square root of a count has about the same noise at every rate.
        return standardize(jnp.sqrt(block.values + 3 / 8), weights)

    def block_start(self, key: Array, sample: Sample) -> Poisson:
        """Return a first stack, with each component at the mean counts of its group of rows.

        `sample.weights` `(k, rows)` gives the groups. An empty one takes the `overall` means. Rates
        are kept away from zero, from which EM would hardly move them. `totals_and_exposure` gives
        each group's weighted sums of the counts and their exposure, `(k, d)` each. The start needs
        no random `key`.
        """
        totals, exposure = totals_and_exposure(
            as_counts(sample.values), sample.weights, missing=True
        )
        overall = ratio(totals.sum(0), exposure.sum(0), 1.0)[None]
        means = ratio(totals, exposure, overall)
        return Poisson(jnp.maximum(means, _START_SMOOTHING * jnp.minimum(overall, 1) + _RATE_FLOOR))
