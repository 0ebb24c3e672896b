"""The E-steps of zero-inflated models: that of a hurdle, and that of counts.

Both hold a *stack* `model`, whose arrays have a first axis of `k` components, and the base's E-step
`inner`. The model gives the probabilities of the extra zeros, and sums what their M-step needs.

For a block, `infer` gives the *scores*, which are log-densities `(k, rows)`, and a `_Hidden` that
the other methods take. `statistics` weighs that by the responsibilities `(k, rows)`. After a pass,
`finish` turns their total into what the M-step takes. `component` `(rows,)` names the one that each
row is drawn from.

The `form` is the options that the base's E-step is built with. Its flag `missing` says whether
blocks may hold NaN. The log of 0 is held as the finite `IMPOSSIBLE`, and `possible` turns a score
that has it among its terms into -inf.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.discrete.sparse import possible
from jaxprob.models.tables.zero_inflated.columns import by_column, seen_by_base, swapped
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Form, Sampler
from jaxprob.protocol.model import Model


class Statistics(NamedTuple):
    """Sums over the rows, under the responsibilities."""

    zeros: Any  # from the model's `zero_statistics`
    # The base's own statistics. For counts, each array begins `(d, k)`, and once finished `(k, d)`.
    base: Any


class _Hidden(NamedTuple):
    """What `infer` keeps of a block."""

    block: Block  # as it was given, with its zeros
    extra: Array  # (k, d, rows), or (1, d, rows): the probability that an entry is an extra zero
    base: Any  # what the base's `infer` kept; for counts, with a first axis of columns


class HurdleEStep(EStep):
    """The E-step of a hurdle. `inner` is that of the base, to which zeros are missing values."""

    def __init__(self, model: Any, form: Form) -> None:
        """Build `inner` to take missing values, since it is shown the zeros as such.

        `row_cost` is about how many numbers a row needs at once, and sets the size of a block.
        """
        self.model, self.form = model, form
        self.inner = model.base.block_e_step(form._replace(missing=True))
        self.row_cost = self.inner.row_cost + 4 * model.declared_fields()[0].values.size

    def _total(self, x: Array, of_zeros: Array, of_others: Array) -> Array:
        """Sum a term for each observed entry of `x` `(1, d, rows)`, which gives `(k, rows)`.

        A zero takes its term from `of_zeros`, and any other value from `of_others`. Both are
        log-probabilities that broadcast to `(k, d, rows)`, and `infer` makes the scores from their
        sum.
        """
        return jnp.where(jnp.isnan(x), 0, jnp.where(x == 0, of_zeros, of_others)).sum(1)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        """Score each row by the base's score of its non-zero entries, plus a term for each entry.

        That term is `log(zeros)` for a zero, and `log(1 - zeros)` for any other observed value.
        """
        x = block.values.T[None]
        scores, hidden = self.inner.infer(seen_by_base(block, is_hurdle=True))
        scores += self._total(x, *self.model.zero_logs(block.covariates, self.form))
        return possible(scores), _Hidden(block, (x == 0).astype(scores.dtype), hidden)

    def _base_statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        """Return the base's statistics, leaving out the rows in which it sees no value.

        `statistics` keeps them for the base's M-step. A row that has only zeros and missing values
        says nothing of the base, so it gets no weight there.
        """
        is_seen = (abs(hidden.block.values) > 0).any(1)
        return self.inner.statistics(hidden.base, responsibilities * is_seen[None])

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> Statistics:
        zeros = self.model.zero_statistics(hidden.block, hidden.extra, responsibilities, self.form)
        return Statistics(zeros, self._base_statistics(hidden, responsibilities))

    def finish(self, statistics: Statistics) -> Statistics:
        return statistics._replace(base=self.inner.finish(statistics.base))

    def _thinned(self, key: Array, values: Array, component: Array, covariates: Any) -> Array:
        """Put extra zeros into drawn `values` `(rows, d)`, each row by its `component`.

        Drawing and random imputation apply this to the base's draws.
        """
        logs = self.model.zero_logs(covariates, self.form)[0]
        rows = jnp.arange(len(component)) % logs.shape[2]  # constant ones have one entry for all
        return jnp.where(jax.random.bernoulli(key, jnp.exp(logs[component, :, rows])), 0, values)

    def sampler(self, length: int | None) -> Sampler:
        """Return a function that draws rows from the base, and then puts in the extra zeros.

        `length` is that of any sequences to draw, and is passed on to the base.
        """
        inner = self.model.base.block_e_step(self.form).sampler(length)

        def draw(key: Array, component: Array, covariates: Array | None) -> Array:
            """Draw `(rows, d)`, each from its `component`, at any `covariates` `(rows, p)`."""
            first, second = jax.random.split(key)
            return self._thinned(first, inner(second, component, covariates), component, covariates)

        return draw

    def _inferred(self, hidden: _Hidden) -> Any:
        """Return what `inner` infers from all the columns together, which imputation needs.

        It is found again, because for counts `hidden.base` is split by column.
        """
        return self.inner.infer(seen_by_base(hidden.block, self.model.is_hurdle))[1]

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        """Impute by `1 - zeros` times the base's expected entries, averaged over the components.

        `zeros` differs by component, so the base's guesses are found for each component `alone`.
        """
        inferred, k = self._inferred(hidden), len(responsibilities)
        alone = (
            jnp.eye(k, dtype=responsibilities.dtype)[..., None]
            * jnp.ones_like(responsibilities)[None]
        )
        means = jax.vmap(lambda weights: self.inner.fill(inferred, weights))(alone)
        kept = jnp.exp(self.model.zero_logs(hidden.block.covariates, self.form)[1])
        return (responsibilities[..., None] * kept.mT * means).sum(0)

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        """Impute by having the base draw the missing values, and then put in the extra zeros."""
        first, second = jax.random.split(key)
        values = self.inner.fill_at_random(second, self._inferred(hidden), component)
        return self._thinned(first, values, component, hidden.block.covariates)


class CountEStep(HurdleEStep):
    """The E-step for a base of counts. It draws and fills in as a hurdle does.

    Each column has responsibilities of its own, so the base takes the columns one by one.
    """

    def _each_column(self, function: Any, *arrays: Any) -> Any:
        """Map `function(e_step, *entries)` over the columns, which are the first axis of `arrays`.

        `e_step` is that of the base's model of that one column. The results gain a first axis of
        columns. The base scores and counts so, since each column weighs the rows differently.
        """

        def of_column(model: Model, *entries: Any) -> Any:
            """Build the E-step of one column's stack `model`, and call `function` with it."""
            return function(model.block_e_step(self.form), *entries)

        return jax.vmap(of_column)(by_column(self.model.base), *arrays)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        """Score each entry as a mixture of an extra zero and the base, and sum over the columns.

        p(x) = zeros * (x == 0) + (1 - zeros) * base(x)
        extra = zeros / p(0) if x is 0, and otherwise 0
        """

        def infer(e_step: EStep, column: Array) -> tuple[Array, Any]:
            """Score one `column` `(rows,)` under the base's model of it, with any covariates."""
            return e_step.infer(block._replace(values=column[:, None], labels=None))

        x = block.values.T[None]
        scores, hidden = self._each_column(infer, x[0])
        log_extra, log_kept = self.model.zero_logs(block.covariates, self.form)
        kept = log_kept + scores.swapaxes(0, 1)
        # `either` is `log p(0)`. It is used only where `x` is zero.
        either = jnp.logaddexp(log_extra, jnp.where(x == 0, kept, 0))
        extra = jnp.where(x == 0, jnp.exp(log_extra - either), 0)
        return possible(self._total(x, either, kept)), _Hidden(block, extra, hidden)

    def _base_statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        """Return the base's statistics of each column, under the weights `r * (1 - extra)`.

        `r` is a row's responsibility, and `1 - extra` the probability that the entry came from the
        base. `statistics` keeps the result, whose arrays begin `(d, k)`, for the base's M-step.
        """
        weights = (responsibilities[:, None] * (1 - hidden.extra)).swapaxes(0, 1)
        return self._each_column(lambda e_step, *of: e_step.statistics(*of), hidden.base, weights)

    def finish(self, statistics: Statistics) -> Statistics:
        """Finish the base's statistics of each column, and put the axis of components first."""
        finished = self._each_column(lambda e_step, sums: e_step.finish(sums), statistics.base)
        return statistics._replace(base=swapped(finished))
