"""Independent binary columns: the model, its E-steps and its family.

A binary column is a column of two levels, so most of the arithmetic is that of `levels.py`. As
there, a *table* of probabilities or counts is `(k, 2, d)`, for `k` components: first the zeros, and
then the ones.

The model `Bernoulli` holds the probabilities of a one, `probs` `(d,)`, or else their `logits`, and
a `pseudocount` that smooths its fit. `_table` gives the probabilities of both levels, and `_logs`
their logarithms, but only if it holds logits. The methods named `block_...` and `prior_log_density`
get a stack of `k` components. The moments, `marginal`, `condition` and `log_tails` get one
component, and serve the *verbs* (the public functions). `Probabilities` is the *domain* of `probs`,
which checks and moves the `values` of such a parameter. The family `bernoulli` says what data it
takes, and starts a fit.

For a block of rows, an E-step's `infer` gives the *scores*, which are log-probabilities
`(k, rows)`, and what is `hidden`, which `statistics` weighs by the responsibilities `(k, rows)`.
The sums of all the blocks give the table of counts that the M-step takes.

- `_BinaryEStep` is the *direct* form, and holds the tables `probs` and `logs`. A *gap*, or missing
  value, is left out, unless hard EM `fills_missing` ones with the likelier level. On sparse rows,
  `times(table)` is `table @ x.T`, and with `of_gaps` the same for flags of the gaps.
- `_LogOddsEStep` is the *expanded* form, which is faster but rounds more. A column's *usual* level
  is the likelier on average over the components, and the other is *rare*. A row is scored as the
  `baseline` of the all-usual row, plus the `log_odds` of each *departure* to a rare level.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.discrete import levels
from jaxprob.models.tables.discrete.sparse import IMPOSSIBLE, EitherLayout, totals_and_exposure
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.algebra.sparse import Sparse, as_counts, is_sparse
from jaxprob.numerics.columns import column_means
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.changes import add_to_positive, over_root
from jaxprob.numerics.constraints.domains import Domain, FlagLogits
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import safe_log
from jaxprob.numerics.functions.tails import Tails
from jaxprob.numerics.profiles import profile_features
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard, Sampler
from jaxprob.protocol.family import Family
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import replaceable, stand_in, strength
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support, ValueSet
from jaxprob.runtime.errors import numeric_option

# The `is_valid` that the functions of `levels.py` take: every column has both levels.
_BOTH_LEVELS = np.ones((1, 2, 1), bool)


class Probabilities(Domain):
    """The domain from 0 to 1, with both ends. `models/tables/zero_inflated.py` uses it too."""

    rule = "between 0 and 1"
    is_unbounded = False

    def excludes(self, values: Any) -> Any:
        """Flag the `values` that lie outside the domain.

        The check of a model refuses those.
        """
        return (values < 0) | (values > 1)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return `values` moved by unconstrained parameters, which gradient fits work in.

        `free(name, shape)` gives those for the field `name`, and they are added to the log-odds.
        `unit` is a scale for parameters that have units, and is ignored.
        """
        odds = safe_log(values) - safe_log(1 - values) + free(name, values.shape)
        # Rounding must not make a possible level impossible.
        return jnp.minimum(jax.nn.sigmoid(odds), jnp.maximum(values, 1 - levels.PROBABILITY_FLOOR))

    def add(self, values: Array, change: Array) -> Array:
        """Add to `values` a `change` that accelerated EM extrapolated, but stop short of 0 and 1.

        `add_to_positive` lets the distance to either end shrink only to a share of itself, and not
        below the least probability that an M-step gives.
        """
        lower = add_to_positive(values, change, levels.PROBABILITY_FLOOR)
        higher = 1 - add_to_positive(1 - values, -change, levels.PROBABILITY_FLOOR)
        return jnp.where(change > 0, higher, lower)

    def standardize(self, values: Array, change: Array) -> Array:
        """Return a `change` in the probabilities, over the standard deviation of one flag.

        Accelerated EM measures the length of its steps in these units.
        """
        return over_root(change, values * (1 - values))


@pytree
class Bernoulli(Model, Restrictable):
    """Independent zeros and ones.

    Attributes:
        probs: `(d,)`, the probability of a one.
        logits: its log-odds, if they were given in its place. Scores are then exact however
            extreme they are.
        pseudocount: what fitting adds to the count of the ones, and of the zeros.

    >>> round(float(np.exp(jp.log_prob(jp.Bernoulli([0.5, 0.8]), [[1, 0]])[0])), 4)
    0.1
    >>> jp.log_prob(jp.Bernoulli(logits=[100.0]), [0]).tolist()
    [-100.0]
    """

    probs: Array = replaceable(
        Probabilities(), "d", by="logits", shown_from=lambda model: jax.nn.sigmoid(model.logits)
    )
    logits: Any = stand_in(FlagLogits(), "d", default=None, kw_only=True)
    pseudocount: Any = strength()

    @property
    def _logs(self) -> Array | None:
        """The log-probabilities of 0 and 1, on axis 1, from the logits. `None` if it has none.

        Scores and tails use these, since the probabilities of extreme logits would round to 0 or 1.
        """
        if self.logits is None:
            return None
        return jax.nn.log_sigmoid(jnp.stack([-self.logits, self.logits], axis=1))

    @property
    def _table(self) -> Array:
        """The probabilities of 0 and of 1: `(k, 2, d)` for a stack, and `(d, 2)` for one model.

        The E-step, the M-step and the prior work on both levels, as `levels.py` does. The tails of
        one model do too.
        """
        logs = self._logs
        return jnp.stack([1 - self.probs, self.probs], axis=1) if logs is None else jnp.exp(logs)

    def data_support(self) -> Support:
        """Describe the data that it takes: `d` columns of two levels, dense or sparse.

        The first declared field is `probs` or `logits`, whichever the model holds.
        """
        return Support.of_table(
            ValueSet("level", 2), self.declared_fields()[0].values.shape[-1], may_be_sparse=True
        )

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step of this stack, for dense or sparse rows.

        `form.missing` says whether values may be missing, and `hard.missing` whether hard EM fills
        them in. `form.expanded` asks for the expanded form, which serves only dense, complete rows.
        The defaults `COMPLETE` and `SOFT` set none of these flags. `EitherLayout` sends each block
        to the dense E-step, or to the direct form's two methods for sparse rows.
        """
        direct = _BinaryEStep(self._table, form, hard, self._logs)
        is_expanded = form.expanded and not form.missing
        dense = _LogOddsEStep(self._table, self._logs) if is_expanded else direct
        return EitherLayout(dense, direct.score_sparse, direct.count_sparse)

    def block_m_step(self, statistics: Array) -> tuple["Bernoulli", Diagnostics]:
        """Set `probs = (ones + pseudocount) / (zeros + ones + 2 * pseudocount)`, short of 0 and 1.

        `statistics` is the table of weighted counts. A model that holds logits gets new logits. The
        result is the next stack, and empty diagnostics.
        """
        table = levels.estimate(statistics, self.pseudocount, _BOTH_LEVELS, self._table)
        if self.logits is not None:
            logits = jnp.log(table[:, 1]) - jnp.log(table[:, 0])
            return self.with_parameters({"logits": logits}), Diagnostics()
        probs = jnp.clip(table[:, 1], levels.PROBABILITY_FLOOR, 1 - levels.PROBABILITY_FLOOR)
        return self.with_parameters({"probs": probs}), Diagnostics()

    def prior_log_density(self) -> Array | float:
        """Return `pseudocount * sum(log p)`, over both levels of each column and component.

        Fits add this to the log-likelihood, so that the smoothed M-step maximises their objective.
        """
        return levels.log_prior(self._table, self.pseudocount, _BOTH_LEVELS)

    def mean_vector(self) -> Array:
        return jnp.asarray(self.probs)

    def covariance_matrix(self) -> Array:
        return jnp.diag(self.probs * (1 - self.probs))

    def marginal(self, columns: Columns) -> "Bernoulli":
        """Return the model of `columns`, by slicing `probs` or `logits`, whichever it holds."""
        name, values, *_ = self.declared_fields()[0]
        return self.with_parameters({name: values[np.array(columns)]})

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "Bernoulli":
        """Return the model of `rest` given the `values` of `columns`, which are independent."""
        return self.marginal(rest)

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities below and above each entry of `row`, for residuals."""
        logs: Any = safe_log(self._table) if self.logits is None else self._logs
        return Tails.of_levels(logs, row)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the probabilities for `summary`, with intervals that keep between 0 and 1.

        `at` knows the user's names. Each entry is labelled by its column, and by its level 1.
        """
        pairs = zip(at.columns(self), at.levels(self), strict=True)
        entries = [(column, levels[1]) for column, levels in pairs]
        yield at.array("probability", self.probs, entries).within("unit")


class _BinaryEStep(levels.LevelEStep):
    """The direct E-step of two levels, which can also take sparse rows."""

    def score_sparse(self, rows: Sparse) -> Array:
        """Score sparse rows as a row of zeros, plus the log-odds of each stored one.

        A row that has a zero where a one is certain scores -inf. `self.logs` holds the log of such
        a zero as the huge, finite `IMPOSSIBLE`. `self.missing` says whether rows may have gaps.
        """
        zeros, ones = self.logs[:, 0], self.logs[:, 1]

        def total(of_zeros: Array, of_ones: Array, of_gaps: Array) -> Array:
            """Return `(k, rows)`: each row's sum of a term `(k, d)` for each zero, one and gap.

            Every entry first takes the term of a zero, and the stored ones and gaps then exchange
            it for their own.
            """
            scores = of_zeros.sum(1, keepdims=True) + rows.times(of_ones - of_zeros)
            return scores + rows.times(of_gaps - of_zeros, of_gaps=True) if self.missing else scores

        # Adding the huge logarithm of an impossible zero and subtracting it again would wipe out
        # the other terms. So it counts as 0 here, and a second sum counts each row's such zeros.
        is_certain = zeros <= IMPOSSIBLE
        scores = total(jnp.where(is_certain, 0, zeros), ones, self.logs.max(1) * self.fills_missing)
        none = jnp.zeros_like(zeros)
        count = partial(total, is_certain.astype(zeros.dtype), none, none)
        # The second branch only gives flags of the right shape that are all false.
        is_broken = loops.cond(is_certain.any(), lambda: count() > 0, lambda: scores > jnp.inf)
        return jnp.where(is_broken, -jnp.inf, scores)

    def count_sparse(self, rows: Sparse, responsibilities: Array) -> Array:
        """Return the table of weighted counts of sparse rows, for the M-step.

        The zeros are the `exposure`, which is the weight of the observed entries, less the ones.
        Under hard EM, the weight `filled` of the gaps goes to each component's likelier level.
        """
        ones, exposure = totals_and_exposure(rows, responsibilities, self.missing)
        counts = jnp.stack([exposure - ones, ones], 1)
        if not self.fills_missing:
            return counts
        filled = responsibilities.sum(1, keepdims=True) - exposure
        return counts + filled[:, None] * levels.indicators(self.probs.argmax(1), 2)

    def sampler(self, length: int | None) -> Sampler:
        """Return the function that draws rows. `length` is for sequences, and is unused."""

        def draw(key: Array, component: Array, _: Array | None) -> Array:
            """Draw `(rows, d)`, each from its `component` `(rows,)`, ignoring any covariates."""
            return jax.random.bernoulli(key, self.probs[component, 1]).astype(jnp.int32)

        return draw


class _LogOddsEStep(EStep):
    """The expanded E-step, for complete rows. It needs one indicator for a column, and not two.

    Each column has a *usual* level, which is the likelier on average over the components. Only
    *departures* from it are counted. A score is `baseline + log_odds @ departures`, where
    `baseline` is the score of the row of usual levels.
    """

    def __init__(self, table: Array, logs: Array | None) -> None:
        """Find the `baseline` `(k, 1)` and the `log_odds` `(k, d)` of a `table` of probabilities.

        `logs` are its logarithms, if the model holds those more exactly. `cancellation` is the
        factor by which this form magnifies rounding, and a pass takes the direct form if it is
        large. It compares the size of the baseline with that of a typical score, which is the
        entropy, and is infinite if any probability is zero. `row_cost` is about how many numbers a
        row needs at once, and sets the size of a block.
        """
        k, _, d = table.shape
        self.is_one_usual = table[:, 1].mean(0, keepdims=True) > 0.5
        is_certain = (table == 0).any()
        logs = safe_log(table, 0) if logs is None else jnp.where(table == 0, 0, logs)
        usual, rare = self._by_rarity(logs[:, 0], logs[:, 1])
        self.log_odds, self.baseline = rare - usual, usual.sum(1, keepdims=True)
        entropy = -(table * logs).sum((1, 2))
        self.cancellation = jnp.where(is_certain, jnp.inf, (-usual.sum(1) / (1 + entropy)).max())
        self.row_cost = d + 4 * k

    def _by_rarity(self, zeros: Array, ones: Array) -> tuple[Array, Array]:
        """Turn values for (zeros, ones) into values for (usual, rare) levels, or back again.

        The two arrays `(k, d)` are swapped in the columns that `is_one_usual` flags. The scores
        need their logarithms in the order of rarity, and the M-step needs its counts in that of the
        levels.
        """
        return jnp.where(self.is_one_usual, ones, zeros), jnp.where(self.is_one_usual, zeros, ones)

    def infer(self, block: Block) -> tuple[Array, Array]:
        """Score complete rows, and keep as hidden the flags `(rows, d)` of their departures.

        `is_one_usual` `(1, d)` flags the columns whose usual level is 1, where a zero departs.
        """
        departures = jnp.abs(block.values - self.is_one_usual)
        return matmul(self.log_odds, departures.T) + self.baseline, departures

    def statistics(self, hidden: Array, responsibilities: Array) -> tuple[Array, Array]:
        """Return the summed responsibilities `(k, 1)`, and the weighted departures `(k, d)`.

        `hidden` `(rows, d)` flags the departures. `finish` turns the totals into a table of counts.
        """
        return responsibilities.sum(1, keepdims=True), matmul(responsibilities, hidden)

    def finish(self, statistics: tuple[Array, Array]) -> Array:
        """Return the table of weighted counts that the M-step takes, once a pass is over.

        `statistics` is the total responsibility `(k, 1)`, and the weight `(k, d)` of the rare
        levels. The usual levels have the rest, and `_by_rarity` puts each column's pair back in the
        order of zeros and ones.
        """
        total, rare = statistics
        return jnp.stack(self._by_rarity(total - rare, rare), axis=1)


@dataclasses.dataclass(frozen=True)
class bernoulli(Family[Bernoulli]):
    """The family of `Bernoulli` models, for zeros and ones `(n, d)`.

    Args:
        pseudocount: added to the count of the ones, and of the zeros; 1 is Laplace's rule.

    >>> jp.fit(jax.random.key(0), jp.bernoulli(pseudocount=1), [1, 1]).model.probs
    Array([0.75], dtype=float32)
    """

    pseudocount: float = 0.0

    numeric_options = ("pseudocount",)

    def __post_init__(self) -> None:
        """Check that `pseudocount` is not negative, and hold it as a float. It may be traced."""
        object.__setattr__(self, "pseudocount", numeric_option("pseudocount", self.pseudocount))

    def data_support(self) -> Support:
        """Describe the data that it takes: any number of columns of two levels, dense or sparse."""
        return Support.of_table(ValueSet("level", 2), may_be_sparse=True)

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return the features by which k-means groups the rows, to start a mixture.

        They are the columns, centred under the rows' `weights`. Sparse rows give features of their
        *profiles*, which are their entries over their total.
        """
        if is_sparse(block.values):
            return profile_features(block.values, weights)
        # The factor puts 0 and 1 as far apart as two levels of a categorical column are.
        return 2**0.5 * (block.values - column_means(block.values, weights)[None])

    def block_start(self, key: Array, sample: Sample) -> Bernoulli:
        """Return a first stack, from the frequencies of ones in each component's group of rows.

        `sample.weights` `(k, rows)` gives the groups. Their frequencies are drawn toward those of
        all rows, since EM never leaves a zero. `levels.start` does that for dense rows, and
        `levels.smoothed` for the counts of sparse ones, in which `exposure` is the weight of a
        column's observed entries. The start needs no random `key`.
        """
        if not is_sparse(sample.values):
            table = levels.start(sample.values, sample.weights, _BOTH_LEVELS)
            return Bernoulli(table[:, 1], self.pseudocount)
        ones, exposure = totals_and_exposure(as_counts(sample.values), sample.weights, missing=True)
        # Dense rows are also drawn toward a half. That would let the many rare columns of sparse
        # rows outweigh the rest, so they are drawn toward the overall rate of ones.
        rate = (ones.sum() + 1) / (exposure.sum() + 2)
        usual = jnp.stack([1 - rate, rate])[None, :, None]
        table = levels.smoothed(jnp.stack([exposure - ones, ones], 1), _BOTH_LEVELS, usual)
        return Bernoulli(table[:, 1], self.pseudocount)
