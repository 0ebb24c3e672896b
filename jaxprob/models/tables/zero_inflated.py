"""Extra zeros: beside those of a count, or as a hurdle before a continuous measurement.

Each entry is an *extra* zero with the probability `zeros`, and otherwise comes from a *base* model.
There are two cases, each with its own E-step:

- A base of measurements gives no zeros, so every zero is extra. This is a *hurdle*. The base sees
  the zeros as missing values, and may have dependent columns.
- A base of counts has zeros of its own, so whether a zero is extra is hidden. Each entry then has
  its own weight in the base's statistics, and the base is run one column at a time.

The model `ZeroInflated` holds `zeros` `(d,)` and `base`, and the family `zero_inflated` holds the
base's `family`. Both pass to the base the questions of what data and covariates they take (their
`Support`). The moments, `marginal`, `condition` and `log_tails` get one component, and serve the
*verbs* (the public functions). The E-steps and the methods that serve the M-step get a *stack*: a
model whose arrays have a first axis of `k` components. `_by_column` splits a stack into one for
each column, for `vmap`, and `_joined` undoes that. `_swapped` exchanges the axes of columns and
components in statistics. `_seen_by_base` gives a block as the base sees it: without labels, and for
a hurdle with NaN for the zeros.

`_HurdleEStep` and its subclass `_CountEStep` hold the `model`, the base's E-step `inner`, and the
logs `log_extra` and `log_kept` `(k, d, 1)` of `zeros` and `1 - zeros`. For a block, `infer` gives
the *scores*, which are log-densities `(k, rows)`, and a `_Hidden` that the other methods take. That
has the `block`, the probability `extra` that each entry is an extra zero, and what the `base`
inferred. `statistics` weighs it by the responsibilities `(k, rows)`, and gives `_Statistics`: the
weights `(k, d)` of the extra `zeros` and of the `observed` entries, and the statistics of the
`base`. After a pass, `finish` turns their total into what the M-step takes. `component` `(rows,)`
names the one that each row is drawn from.

The E-steps also hold the `form`, which is the options that the base's E-step is built with. Its
flag `missing` says whether blocks may hold NaN. `_total` sums a term for each observed entry of a
row. The log of 0 is held as the finite `IMPOSSIBLE`, and `possible` turns a score that has it among
its terms into -inf.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.discrete.bernoulli import Probabilities
from jaxprob.models.tables.discrete.levels import PROBABILITY_FLOOR
from jaxprob.models.tables.discrete.poisson import Poisson
from jaxprob.models.tables.discrete.sparse import IMPOSSIBLE, possible
from jaxprob.models.tables.regression.model import Regression
from jaxprob.models.tables.univariate.model import Univariate
from jaxprob.numerics.algebra.linalg import einsum, outer
from jaxprob.numerics.columns import column_means, group_means
from jaxprob.numerics.functions.logspace import ratio, safe_log
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Alignable, aligned
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard, Sampler
from jaxprob.protocol.family import Family
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import parameter, submodel
from jaxprob.protocol.parameters.pytree import pytree, stack, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_em_family

# The least and the greatest probability of an extra zero in a start. EM is slow to leave 0 or 1.
_START_SHARES = 0.02, 0.9


class _Statistics(NamedTuple):
    """Sums over the rows, under the responsibilities."""

    zeros: Array  # (k, d): the expected weight of the extra zeros
    observed: Array  # (k, d): the weight of the observed entries
    # The base's own statistics. For counts, each array begins `(d, k)`, and once finished `(k, d)`.
    base: Any


@pytree
class ZeroInflated(Model, Alignable):
    """Each entry is an extra zero, or else comes from `base`.

    Attributes:
        zeros: `(d,)`, the probability of an extra zero in each column.
        base: a model of counts, which has zeros of its own; or of measurements, which has none.

    >>> jp.mean(jp.ZeroInflated([0.25], jp.Poisson([4.0]))).tolist()
    [3.0]
    """

    zeros: Array = parameter(Probabilities(), "d")
    base: Any = submodel()

    @property
    def _is_hurdle(self) -> bool:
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
        width, support = self.zeros.shape[-1], self.data_support()
        if width != support.shape.width:
            raise ValueError(
                f"zeros must have an entry for each of the {support.shape.width} column(s)"
            )
        has_independent_columns = isinstance(self.base, Poisson | Regression | Univariate)
        if width > 1 and not (
            has_independent_columns or (self._is_hurdle and not support.has_whole_rows)
        ):
            raise ValueError(
                f"the columns of a {type(self.base).__name__} cannot each have extra zeros: put "
                "zero_inflated inside any mixture, or give it one column, in a product"
            )

    def data_support(self) -> Support:
        """Describe the data that it takes: that of the base, with zeros allowed."""
        return _with_zeros(self.base)

    def covariate_support(self) -> Support | None:
        return self.base.covariate_support()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the stack's E-step, for a hurdle or for counts.

        The `form`'s requests for faster arithmetic that rounds more, `expanded` and `guarded`, are
        not passed on to the base. Its default `COMPLETE` sets no flag. `hard`, which says what hard
        EM maximises over, is ignored: the extra zeros and missing values are summed over as usual.
        """
        kind = _HurdleEStep if self._is_hurdle else _CountEStep
        return kind(self, form._replace(expanded=False, guarded=False))

    def block_m_step(self, statistics: _Statistics) -> tuple["ZeroInflated", Diagnostics]:
        """Set `zeros = extra zeros / observed entries`, short of 0 and 1, and step the base.

        The result is the next stack, and the base's diagnostics. A base of counts takes its M-step
        one column at a time. Their counts of collapsed (`floored`) and `empty` components are then
        added, and their `flags` of status are united.
        """
        zeros = ratio(statistics.zeros, statistics.observed, self.zeros)
        zeros = jnp.clip(zeros, PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
        if self._is_hurdle:
            base, diagnostics = self.base.block_m_step(statistics.base)
            return ZeroInflated(zeros, base), diagnostics
        columns, by_column = jax.vmap(type(self.base).block_m_step)(
            _by_column(self.base), _swapped(statistics.base)
        )
        flags = jnp.bitwise_or.reduce(by_column.flags)
        diagnostics = Diagnostics(
            floored=by_column.floored.sum(), empty=by_column.empty.sum(), flags=flags
        )
        return ZeroInflated(zeros, _joined(columns, self.base)), diagnostics

    def weight_of_positions(self, statistics: _Statistics) -> Array | None:
        """Return the size of the data that scales the tolerance, or `None` for the rows' weight.

        A regression with rare events gives a smaller size, for a stricter tolerance. A base of
        counts is asked for each column, and the least answer is taken.
        """
        if self._is_hurdle:
            return None
        by_column = jax.vmap(type(self.base).weight_of_positions)(
            _by_column(self.base), _swapped(statistics.base)
        )
        return None if by_column is None else by_column.min()

    def recentred_statistics(
        self, statistics: _Statistics, previous: "ZeroInflated"
    ) -> _Statistics:
        """Return `statistics`, which were found under `previous`, as if found under this stack.

        Online EM needs this to average them over steps. Only the base's statistics are converted,
        one column at a time if it is of counts.
        """
        if self._is_hurdle:
            return super().recentred_statistics(statistics, previous)
        by_column = _by_column(self.base), _swapped(statistics.base), _by_column(previous.base)
        return statistics._replace(
            base=_swapped(jax.vmap(type(self.base).recentred_statistics)(*by_column))
        )

    def aligned_with(self, reference: "ZeroInflated", sample: Sample | None) -> "ZeroInflated":
        """Return the same distribution, with the base's arbitrary choices made as in `reference`.

        The bootstrap needs this to compare its refits. Such a choice is an order of components,
        which the rows of `sample` reveal. The base gets those rows as it sees them in a fit.
        """
        sample = sample and sample._replace(block=_seen_by_base(sample.block, self._is_hurdle))
        return ZeroInflated(self.zeros, aligned(self.base, reference.base, sample))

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
        values = _seen_by_base(Block(jnp.asarray(values, float)), self._is_hurdle).values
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


def _with_zeros(base: Family | Model) -> Support:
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


def _seen_by_base(block: Block, is_hurdle: bool) -> Block:
    """Return `block` as the base sees it: with no labels, and for a hurdle with zeros missing.

    Labels name the classes of a model around this one, and not any of the base's.
    """
    values = jnp.where(block.values == 0, jnp.nan, block.values) if is_hurdle else block.values
    return block._replace(values=values, labels=None)


def _column_axes(model: Model) -> dict[str, int]:
    """Return the axis of the columns in each of the model's fields, counted from the end.

    A declared field has named `axes`, among which `"d"` is the columns. `_by_column` splits on it.
    """
    return {
        field.name: field.axes.index("d") - len(field.axes) for field in model.declared_fields()
    }


def _by_column(model: Model) -> Any:
    """Split a stack with independent columns into stacks of one column, on a new first axis.

    An array `(k, d)` becomes `(d, k, 1)`, so that `vmap` can run the model on each column.
    """
    if model.data_support().shape.width == 1:
        return stack(model)
    axes = _column_axes(model)
    return model.with_parameters(
        {
            name: jnp.expand_dims(jnp.moveaxis(values, axes[name], 0), axes[name])
            for name, values, *_ in model.declared_fields()
        }
    )


def _swapped(statistics: Any) -> Any:
    """Exchange the first two axes of each array, which are those of the columns and components.

    `vmap` over the columns needs them first, and finished statistics need the components first.
    """
    return jax.tree.map(lambda array: array.swapaxes(0, 1), statistics)


def _joined(columns: Model, like: Model) -> Model:
    """Undo `_by_column`: join the stacks of one column each, so that `(d, k, 1)` becomes `(k, d)`.

    `columns` holds them along a first axis, and `like` is a stack of the original shape.
    """
    if like.data_support().shape.width == 1:
        return unstack(columns)
    axes = _column_axes(like)
    return like.with_parameters(
        {
            name: jnp.moveaxis(values.squeeze(axes[name]), 0, axes[name])
            for name, values, *_ in columns.declared_fields()
        }
    )


class _Hidden(NamedTuple):
    """What `infer` keeps of a block."""

    block: Block  # as it was given, with its zeros
    extra: Array  # (k, d, rows), or (1, d, rows): the probability that an entry is an extra zero
    base: Any  # what the base's `infer` kept; for counts, with a first axis of columns


class _HurdleEStep(EStep):
    """The E-step of a hurdle. `inner` is that of the base, to which zeros are missing values."""

    def __init__(self, model: ZeroInflated, form: Form) -> None:
        """Build `inner` to take missing values, since it is shown the zeros as such.

        `row_cost` is about how many numbers a row needs at once, and sets the size of a block.
        """
        self.model, self.form = model, form
        self.inner = model.base.block_e_step(form._replace(missing=True))
        self.row_cost = self.inner.row_cost + 4 * model.zeros.size
        zeros = model.zeros[..., None]
        self.log_extra, self.log_kept = (safe_log(p, IMPOSSIBLE) for p in (zeros, 1 - zeros))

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
        scores, hidden = self.inner.infer(_seen_by_base(block, is_hurdle=True))
        scores += self._total(x, self.log_extra, self.log_kept)
        return possible(scores), _Hidden(block, (x == 0).astype(scores.dtype), hidden)

    def _base_statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        """Return the base's statistics, leaving out the rows in which it sees no value.

        `statistics` keeps them for the base's M-step. A row that has only zeros and missing values
        says nothing of the base, so it gets no weight there.
        """
        is_seen = (abs(hidden.block.values) > 0).any(1)
        return self.inner.statistics(hidden.base, responsibilities * is_seen[None])

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> _Statistics:
        """Sum `r * extra` and `r * observed` by column, where `r` is a row's responsibility."""
        observed = (~jnp.isnan(hidden.block.values)).astype(responsibilities.dtype)
        return _Statistics(
            zeros=(responsibilities[:, None] * hidden.extra).sum(2),
            observed=einsum("kr,rd->kd", responsibilities, observed),
            base=self._base_statistics(hidden, responsibilities),
        )

    def finish(self, statistics: _Statistics) -> _Statistics:
        return statistics._replace(base=self.inner.finish(statistics.base))

    def _thinned(self, key: Array, values: Array, component: Array) -> Array:
        """Put extra zeros into drawn `values` `(rows, d)`, by the `zeros` of each `component`.

        Each entry becomes 0 with its probability in `zeros`. Drawing and random imputation apply
        this to the base's draws.
        """
        return jnp.where(jax.random.bernoulli(key, self.model.zeros[component]), 0, values)

    def sampler(self, length: int | None) -> Sampler:
        """Return a function that draws rows from the base, and then puts in the extra zeros.

        `length` is that of any sequences to draw, and is passed on to the base.
        """
        inner = self.model.base.block_e_step(self.form).sampler(length)

        def draw(key: Array, component: Array, covariates: Array | None) -> Array:
            """Draw `(rows, d)`, each from its `component`, at any `covariates` `(rows, p)`."""
            first, second = jax.random.split(key)
            return self._thinned(first, inner(second, component, covariates), component)

        return draw

    def _inferred(self, hidden: _Hidden) -> Any:
        """Return what `inner` infers from all the columns together, which imputation needs.

        It is found again, because for counts `hidden.base` is split by column.
        """
        return self.inner.infer(_seen_by_base(hidden.block, self.model._is_hurdle))[1]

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
        return einsum("kr,kd,krd->rd", responsibilities, 1 - self.model.zeros, means)

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        """Impute by having the base draw the missing values, and then put in the extra zeros."""
        first, second = jax.random.split(key)
        values = self.inner.fill_at_random(second, self._inferred(hidden), component)
        return self._thinned(first, values, component)


class _CountEStep(_HurdleEStep):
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

        return jax.vmap(of_column)(_by_column(self.model.base), *arrays)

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
        kept = self.log_kept + scores.swapaxes(0, 1)
        # `either` is `log p(0)`. It is used only where `x` is zero.
        either = jnp.logaddexp(self.log_extra, jnp.where(x == 0, kept, 0))
        extra = jnp.where(x == 0, jnp.exp(self.log_extra - either), 0)
        return possible(self._total(x, either, kept)), _Hidden(block, extra, hidden)

    def _base_statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        """Return the base's statistics of each column, under the weights `r * (1 - extra)`.

        `r` is a row's responsibility, and `1 - extra` the probability that the entry came from the
        base. `statistics` keeps the result, whose arrays begin `(d, k)`, for the base's M-step.
        """
        weights = (responsibilities[:, None] * (1 - hidden.extra)).swapaxes(0, 1)
        return self._each_column(lambda e_step, *of: e_step.statistics(*of), hidden.base, weights)

    def finish(self, statistics: _Statistics) -> _Statistics:
        """Finish the base's statistics of each column, and put the axis of components first."""
        finished = self._each_column(lambda e_step, sums: e_step.finish(sums), statistics.base)
        return statistics._replace(base=_swapped(finished))


@dataclasses.dataclass(frozen=True)
class zero_inflated(Family[ZeroInflated]):
    """The family of `ZeroInflated` models, in which each column has more zeros than `family` gives.

    Around counts, or a regression of them, a zero may be an extra one or the family's own. Around
    measurements it is a hurdle: all zeros are extra, and the family is fitted to the rest.

    >>> fit = jp.fit(jax.random.key(0), jp.zero_inflated(jp.exponential()), [0.0, 0.0, 1.0, 3.0])
    >>> fit.model.zeros.tolist(), jp.mean(fit.model.base).tolist()
    ([0.5], [2.0])
    """

    family: Family

    def __post_init__(self) -> None:
        """Raise unless `family` is fitted by EM, and takes data that can have extra zeros."""
        _with_zeros(checked_em_family(self.family))

    @property
    def _is_hurdle(self) -> bool:
        """Whether the inner family is of measurements, so that every zero is an extra one.

        A start then hides the zeros from that family, and takes them all as extra. Among counts it
        takes only half of them so.
        """
        return self.family.data_support().values.kind == "real"

    def data_support(self) -> Support:
        """Describe the data that it takes: that of the inner family, with zeros allowed."""
        return _with_zeros(self.family)

    def covariate_support(self) -> Support | None:
        return self.family.covariate_support()

    def component_count(self) -> int:
        """Return the components of any mixture inside, since a fit needs a row for each."""
        return self.family.component_count()

    def needs_column_ranges(self) -> bool:
        """Return whether the inner family's start needs each column's least and greatest value."""
        return self.family.needs_column_ranges()

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return the features by which k-means groups the rows, to start a mixture.

        They are the inner family's features, and flags of the zeros, centred under the rows'
        `weights`. The family is shown the zeros as missing even among counts, where extra zeros
        would otherwise make a group of their own. The flags count for half there, and in full for a
        hurdle.
        """
        features = self.family.start_features(_seen_by_base(block, is_hurdle=True), weights)
        flags = jnp.where(jnp.isnan(block.values), jnp.nan, block.values == 0)
        flags = (flags - column_means(flags, weights)[None]) * (1.0 if self._is_hurdle else 0.5)
        return jnp.concatenate([features, flags], 1)

    def block_start(self, key: Array, sample: Sample) -> ZeroInflated:
        """Return a first stack: the family's own start, and each group's share of zeros.

        `sample.weights` `(k, rows)` gives each component's group of rows. For counts, half of their
        zeros are taken to be extra. The result is kept away from 0 and 1, which EM is slow to
        leave. `key` goes to the inner family's start.
        """
        flags = jnp.where(jnp.isnan(sample.values), jnp.nan, sample.values == 0)
        shares = group_means(flags.astype(sample.values.dtype), sample.weights)
        zeros = jnp.clip(shares if self._is_hurdle else shares / 2, *_START_SHARES)
        inner = sample._replace(block=_seen_by_base(sample.block, self._is_hurdle))
        model = ZeroInflated(zeros, self.family.block_start(key, inner))
        model.check_shapes((len(zeros),))
        return model
