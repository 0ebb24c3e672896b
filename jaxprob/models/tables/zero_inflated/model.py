"""`ZeroInflated`, and the base class that it shares with `GatedZeroInflated` (`gated.py`).

`ZeroInflatedBase` does all that concerns the `base`. A subclass gives the probabilities of the
extra zeros, with their statistics and their M-step. Those methods, the E-steps and the M-step get a
*stack*: a model whose arrays have a first axis of `k` components. The moments, `marginal`,
`condition` and `log_tails` get one component.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.discrete.bernoulli import Probabilities
from jaxprob.models.tables.discrete.levels import PROBABILITY_FLOOR
from jaxprob.models.tables.discrete.poisson import Poisson
from jaxprob.models.tables.discrete.sparse import IMPOSSIBLE
from jaxprob.models.tables.regression.model import Regression
from jaxprob.models.tables.univariate.model import Univariate
from jaxprob.models.tables.zero_inflated.columns import by_column, joined, seen_by_base, swapped
from jaxprob.models.tables.zero_inflated.e_step import CountEStep, HurdleEStep, Statistics
from jaxprob.numerics.algebra.linalg import einsum, outer
from jaxprob.numerics.functions.logspace import ratio, safe_log
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Alignable, aligned
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import axis_sizes
from jaxprob.protocol.parameters.fields import parameter, submodel
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support


class ZeroInflatedBase(Model, Alignable):
    """A model in which each entry is an extra zero, or else comes from `base`."""

    base: Any

    def zero_logs(self, covariates: Array | None, form: Form) -> tuple[Array, Array]:
        """Return the log-probabilities that an entry is an extra zero, and that it is not.

        Both are `(k, d, rows)` for these `covariates`, or `(k, d, 1)` if they are constant.
        """
        raise NotImplementedError

    def zero_statistics(
        self, block: Block, extra: Array, responsibilities: Array, form: Form
    ) -> Any:
        """Return the sums over a `block` from which `with_next_zeros` finds the next zeros.

        `extra` `(k, d, rows)` is the posterior probability that each entry is an extra zero, and
        `responsibilities` is `(k, rows)`.
        """
        raise NotImplementedError

    def with_next_zeros(self, statistics: Any) -> tuple[Self, Diagnostics]:
        """Take the M-step of the extra zeros alone, from the total of their `zero_statistics`."""
        raise NotImplementedError

    @property
    def is_hurdle(self) -> bool:
        """Whether the base is of measurements, so that every zero is an extra one.

        The E-step and the M-step then run the base on whole rows, with the zeros missing. Otherwise
        they run it one column at a time.
        """
        return self.base.data_support().values.kind == "real"

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Raise unless the shapes agree, and each column of the base can have its own zeros.

        `batch` is the leading axes that every array must have. Several columns need a base whose
        columns are independent, or a hurdle whose base takes rows that are partly missing.
        """
        super().check_shapes(batch)
        width, support = axis_sizes(self.declared_fields())["d"], self.data_support()
        if width != support.shape.width:
            raise ValueError(
                f"zeros must have an entry for each of the {support.shape.width} column(s)"
            )
        has_independent_columns = isinstance(self.base, Poisson | Regression | Univariate)
        if width > 1 and not (
            has_independent_columns or (self.is_hurdle and not support.has_whole_rows)
        ):
            raise ValueError(
                f"the columns of a {type(self.base).__name__} cannot each have extra zeros: put "
                "zero_inflated inside any mixture, or give it one column, in a product"
            )

    def data_support(self) -> Support:
        """Describe the data that it takes: that of the base, with zeros allowed."""
        return with_zeros(self.base)

    def covariate_support(self) -> Support | None:
        return self.base.covariate_support()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the stack's E-step, for a hurdle or for counts.

        The `form`'s requests for faster arithmetic that rounds more, `expanded` and `guarded`, are
        not passed on to the base. Its default `COMPLETE` sets no flag. `hard`, which says what hard
        EM maximises over, is ignored: the extra zeros and missing values are summed over as usual.
        """
        kind = HurdleEStep if self.is_hurdle else CountEStep
        return kind(self, form._replace(expanded=False, guarded=False))

    def block_m_step(self, statistics: Statistics) -> tuple[Self, Diagnostics]:
        """Step the extra zeros and the base, and return the next stack with its diagnostics.

        A base of counts takes its M-step one column at a time. Their counts of collapsed
        (`floored`) and `empty` components are then added, and their `flags` of status are united.
        """
        following, of_zeros = self.with_next_zeros(statistics.zeros)
        if self.is_hurdle:
            base, of_base = self.base.block_m_step(statistics.base)
        else:
            columns, of_columns = jax.vmap(type(self.base).block_m_step)(
                by_column(self.base), swapped(statistics.base)
            )
            base, flags = joined(columns, self.base), jnp.bitwise_or.reduce(of_columns.flags)
            of_base = Diagnostics(of_columns.floored.sum(), of_columns.empty.sum(), flags)
        return following.with_parameters({"base": base}), of_zeros + of_base

    def weight_of_positions(self, statistics: Statistics) -> Array | None:
        """Return the size of the data that scales the tolerance, or `None` for the rows' weight.

        A regression with rare events gives a smaller size, for a stricter tolerance. A base of
        counts is asked for each column, and the least answer is taken.
        """
        if self.is_hurdle:
            return None
        sizes = jax.vmap(type(self.base).weight_of_positions)(
            by_column(self.base), swapped(statistics.base)
        )
        return None if sizes is None else sizes.min()

    def recentred_statistics(self, statistics: Statistics, previous: Self) -> Statistics:
        """Return `statistics`, which were found under `previous`, as if found under this stack.

        Online EM needs this to average them over steps. Only the base's statistics are converted,
        one column at a time if it is of counts.
        """
        if self.is_hurdle:
            return super().recentred_statistics(statistics, previous)
        columns = by_column(self.base), swapped(statistics.base), by_column(previous.base)
        return statistics._replace(
            base=swapped(jax.vmap(type(self.base).recentred_statistics)(*columns))
        )

    def aligned_with(self, reference: Self, sample: Sample | None) -> Self:
        """Return the same distribution, with the base's arbitrary choices made as in `reference`.

        The bootstrap needs this to compare its refits. Such a choice is an order of components,
        which the rows of `sample` reveal. The base gets those rows as it sees them in a fit.
        """
        sample = sample and sample._replace(block=seen_by_base(sample.block, self.is_hurdle))
        return self.with_parameters({"base": aligned(self.base, reference.base, sample)})


@pytree
class ZeroInflated(ZeroInflatedBase):
    """Each entry is an extra zero, or else comes from `base`.

    Attributes:
        zeros: `(d,)`, the probability of an extra zero in each column.
        base: a model of counts, which has zeros of its own; or of measurements, which has none.

    >>> jp.mean(jp.ZeroInflated([0.25], jp.Poisson([4.0]))).tolist()
    [3.0]
    """

    zeros: Array = parameter(Probabilities(), "d")
    base: Any = submodel()

    def zero_logs(self, covariates: Array | None, form: Form) -> tuple[Array, Array]:
        zeros = self.zeros[..., None]
        return safe_log(zeros, IMPOSSIBLE), safe_log(1 - zeros, IMPOSSIBLE)

    def zero_statistics(
        self, block: Block, extra: Array, responsibilities: Array, form: Form
    ) -> Any:
        """Return the weights `(k, d)` of the extra zeros, and of all the observed entries."""
        observed = (~jnp.isnan(block.values)).astype(responsibilities.dtype)
        extra = (responsibilities[:, None] * extra).sum(2)
        return extra, einsum("kr,rd->kd", responsibilities, observed)

    def with_next_zeros(self, statistics: Any) -> tuple[Self, Diagnostics]:
        """Set `zeros = extra zeros / observed entries`, short of 0 and 1."""
        extra, observed = statistics
        zeros = jnp.clip(
            ratio(extra, observed, self.zeros), PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR
        )
        return self.with_parameters({"zeros": zeros}), Diagnostics()

    def mean_vector(self) -> Array:
        return (1 - self.zeros) * self.base.mean_vector()

    def covariance_matrix(self) -> Array:
        """Scale the base's covariance by the chance that both entries are kept.

        The diagonal also gains the variance of whether an entry is kept, times the base's mean
        square.
        """
        mean, spread, kept = self.base.mean_vector(), self.base.covariance_matrix(), 1 - self.zeros
        extra = kept * self.zeros * (jnp.diag(spread) + mean**2)
        return outer(kept, kept) * spread + jnp.diag(extra)

    def marginal(self, columns: Columns) -> "ZeroInflated":
        return ZeroInflated(self.zeros[np.array(columns)], self.base.marginal(columns))

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "ZeroInflated":
        """Return the model of the columns `rest`, given that `columns` hold `values`.

        Only the base is conditioned, since the extra zeros are independent. To a hurdle's base, a
        zero among the `values` is missing.
        """
        values = seen_by_base(Block(jnp.asarray(values, float)), self.is_hurdle).values
        return ZeroInflated(self.zeros[np.array(rest)], self.base.condition(columns, values, rest))

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities below and above each entry of `row`, for residuals.

        The four tails are of `X < x`, `X <= x`, `X > x` and `X >= x`. Each is the base's times
        `1 - zeros`, plus `zeros` if it holds zero.
        """
        extra, kept = safe_log(self.zeros), jnp.log1p(-self.zeros)
        has_zero = row > 0, row >= 0, row < 0, row <= 0
        pairs = zip(self.base.log_tails(row), has_zero, strict=True)
        return Tails(
            *(jnp.logaddexp(kept + a, jnp.where(has, extra, -jnp.inf)) for a, has in pairs)
        )

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield `zeros` for `summary`, with intervals between 0 and 1, and then the base's arrays.

        `at` knows the user's names of the columns, which label the entries.
        """
        yield at.table("extra zeros", self.zeros, at.columns(self)).within("unit")
        yield from self.base.summary_arrays(at)


def with_zeros(base: Family | Model) -> Support:
    """Return the support of `base` with zero allowed, or raise if it cannot have extra zeros.

    A base is refused if its data has named parts (a dict), is sequences (`shape.order`), holds
    levels, or has a given total. Clearing `has_location` keeps a fit from centring the data, which
    would move the zeros. Nor are sparse rows taken.
    """
    support = base.data_support()
    if (
        isinstance(support, dict)
        or support.shape.order
        or support.values.kind == "level"
        or support.values.has_total
    ):
        raise ValueError(
            f"zero_inflated takes rows of counts or measurements, and not a {type(base).__name__} "
            "of levels, parts, sequences or a given total: put it inside a product or an hmm"
        )
    return support.with_values(may_be_zero=True, has_location=False).with_shape(may_be_sparse=False)
