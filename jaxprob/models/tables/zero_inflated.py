"""Extra zeros: beside those of a count, or as a hurdle before a continuous measurement."""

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

_START_SHARES = 0.02, 0.9


class _Statistics(NamedTuple):
    zeros: Array  # (k, d): the weight of the extra ones
    observed: Array
    base: Any  # of counts, once finished, with an axis of columns after that of the components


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
        return self.base.data_support().values.kind == "real"

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        super().check_shapes(batch)
        width, support = self.zeros.shape[-1], self.data_support()
        if width != support.shape.width:
            raise ValueError(
                f"zeros must have an entry for each of the {support.shape.width} column(s)"
            )
        is_apart = isinstance(self.base, Poisson | Regression | Univariate)
        if width > 1 and not (is_apart or (self._is_hurdle and not support.has_whole_rows)):
            raise ValueError(
                f"the columns of a {type(self.base).__name__} cannot each have extra zeros: put "
                "zero_inflated inside any mixture, or give it one column, in a product"
            )

    def data_support(self) -> Support:
        return _with_zeros(self.base)

    def covariate_support(self) -> Support | None:
        return self.base.covariate_support()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        kind = _HurdleEStep if self._is_hurdle else _CountEStep
        return kind(self, form._replace(expanded=False, guarded=False))

    def block_m_step(self, statistics: _Statistics) -> tuple["ZeroInflated", Diagnostics]:
        zeros = ratio(statistics.zeros, statistics.observed, self.zeros)
        zeros = jnp.clip(zeros, PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
        if self._is_hurdle:
            base, diagnostics = self.base.block_m_step(statistics.base)
            return ZeroInflated(zeros, base), diagnostics
        columns, each = jax.vmap(type(self.base).block_m_step)(
            _by_column(self.base), _swapped(statistics.base)
        )
        flags = jnp.bitwise_or.reduce(each.flags)
        diagnostics = Diagnostics(each.floored.sum(), each.empty.sum(), flags)
        return ZeroInflated(zeros, _joined(columns, self.base)), diagnostics

    def weight_of_positions(self, statistics: _Statistics) -> Array | None:
        if self._is_hurdle:
            return None
        each = jax.vmap(type(self.base).weight_of_positions)(
            _by_column(self.base), _swapped(statistics.base)
        )
        return None if each is None else each.min()

    def recentred_statistics(
        self, statistics: _Statistics, previous: "ZeroInflated"
    ) -> _Statistics:
        if self._is_hurdle:
            return super().recentred_statistics(statistics, previous)
        each = _by_column(self.base), _swapped(statistics.base), _by_column(previous.base)
        return statistics._replace(
            base=_swapped(jax.vmap(type(self.base).recentred_statistics)(*each))
        )

    def aligned_with(self, reference: "ZeroInflated", sample: Sample | None) -> "ZeroInflated":
        sample = sample and sample._replace(block=_seen_by_base(sample.block, self._is_hurdle))
        return ZeroInflated(self.zeros, aligned(self.base, reference.base, sample))

    def mean_vector(self) -> Array:
        return (1 - self.zeros) * self.base.mean_vector()

    def covariance_matrix(self) -> Array:
        mean, spread, kept = self.base.mean_vector(), self.base.covariance_matrix(), 1 - self.zeros
        extra = kept * self.zeros * (jnp.diag(spread) + mean**2)
        return outer(kept, kept) * spread + jnp.diag(extra)

    def marginal(self, columns: Columns) -> "ZeroInflated":
        return ZeroInflated(self.zeros[np.array(columns)], self.base.marginal(columns))

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "ZeroInflated":
        values = _seen_by_base(Block(jnp.asarray(values, float)), self._is_hurdle).values
        return ZeroInflated(self.zeros[np.array(rest)], self.base.condition(columns, values, rest))

    def log_tails(self, row: Array) -> Tails:
        """Return the base's tails, with the extra zeros added to each tail that holds zero."""
        extra, kept = safe_log(self.zeros), jnp.log1p(-self.zeros)
        has_zero = row > 0, row >= 0, row < 0, row <= 0
        pairs = zip(self.base.log_tails(row), has_zero, strict=True)
        return Tails(
            *(jnp.logaddexp(kept + a, jnp.where(has, extra, -jnp.inf)) for a, has in pairs)
        )

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        yield at.table("extra zeros", self.zeros, at.columns(self)).within("unit")
        yield from self.base.summary_arrays(at)


def _with_zeros(base: Family | Model) -> Support:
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
    """To the base of a hurdle, a zero is a missing value."""
    values = jnp.where(block.values == 0, jnp.nan, block.values) if is_hurdle else block.values
    return block._replace(values=values, labels=None)


def _column_axes(model: Model) -> dict[str, int]:
    return {each.name: each.axes.index("d") - len(each.axes) for each in model.declared_fields()}


def _by_column(model: Model) -> Any:
    """A stack with independent columns, as stacks of one column along a new first axis."""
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
    """Exchange the axes of the columns and of the components, which come first when finished."""
    return jax.tree.map(lambda array: array.swapaxes(0, 1), statistics)


def _joined(columns: Model, like: Model) -> Model:
    """Undo `_by_column`."""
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
    block: Block
    extra: Array  # (k, d, rows): the probability that an entry is an extra zero
    base: Any


class _HurdleEStep(EStep):
    def __init__(self, model: ZeroInflated, form: Form) -> None:
        self.model, self.form = model, form
        self.inner = model.base.block_e_step(form._replace(missing=True))
        self.row_cost = self.inner.row_cost + 4 * model.zeros.size
        zeros = model.zeros[..., None]
        self.log_extra, self.log_kept = (safe_log(p, IMPOSSIBLE) for p in (zeros, 1 - zeros))

    def _total(self, x: Array, of_zeros: Array, of_others: Array) -> Array:
        return jnp.where(jnp.isnan(x), 0, jnp.where(x == 0, of_zeros, of_others)).sum(1)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        x = block.values.T[None]
        scores, hidden = self.inner.infer(_seen_by_base(block, True))
        scores += self._total(x, self.log_extra, self.log_kept)
        return possible(scores), _Hidden(block, (x == 0).astype(scores.dtype), hidden)

    def _base_statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        is_seen = (abs(hidden.block.values) > 0).any(1)
        return self.inner.statistics(hidden.base, responsibilities * is_seen[None])

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> _Statistics:
        observed = (~jnp.isnan(hidden.block.values)).astype(responsibilities.dtype)
        return _Statistics(
            (responsibilities[:, None] * hidden.extra).sum(2),
            einsum("kr,rd->kd", responsibilities, observed),
            self._base_statistics(hidden, responsibilities),
        )

    def finish(self, statistics: _Statistics) -> _Statistics:
        return statistics._replace(base=self.inner.finish(statistics.base))

    def _thinned(self, key: Array, values: Array, component: Array) -> Array:
        return jnp.where(jax.random.bernoulli(key, self.model.zeros[component]), 0, values)

    def sampler(self, length: int | None) -> Sampler:
        inner = self.model.base.block_e_step(self.form).sampler(length)

        def draw(key: Array, component: Array, covariates: Array | None) -> Array:
            first, second = jax.random.split(key)
            return self._thinned(first, inner(second, component, covariates), component)

        return draw

    def _inferred(self, hidden: _Hidden) -> Any:
        return self.inner.infer(_seen_by_base(hidden.block, self.model._is_hurdle))[1]

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        inferred, k = self._inferred(hidden), len(responsibilities)
        alone = (
            jnp.eye(k, dtype=responsibilities.dtype)[..., None]
            * jnp.ones_like(responsibilities)[None]
        )
        means = jax.vmap(lambda weights: self.inner.fill(inferred, weights))(alone)
        return einsum("kr,kd,krd->rd", responsibilities, 1 - self.model.zeros, means)

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        first, second = jax.random.split(key)
        values = self.inner.fill_at_random(second, self._inferred(hidden), component)
        return self._thinned(first, values, component)


class _CountEStep(_HurdleEStep):
    """Each column has responsibilities of its own, so the base takes them one by one."""

    def _each_column(self, function: Any, *arrays: Any) -> Any:
        def of_column(model: Model, *entries: Any) -> Any:
            return function(model.block_e_step(self.form), *entries)

        return jax.vmap(of_column)(_by_column(self.model.base), *arrays)

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        def infer(e_step: EStep, column: Array) -> tuple[Array, Any]:
            return e_step.infer(block._replace(values=column[:, None], labels=None))

        x = block.values.T[None]
        scores, hidden = self._each_column(infer, x[0])
        kept = self.log_kept + scores.swapaxes(0, 1)
        either = jnp.logaddexp(self.log_extra, jnp.where(x == 0, kept, 0))
        extra = jnp.where(x == 0, jnp.exp(self.log_extra - either), 0)
        return possible(self._total(x, either, kept)), _Hidden(block, extra, hidden)

    def _base_statistics(self, hidden: _Hidden, responsibilities: Array) -> Any:
        weights = (responsibilities[:, None] * (1 - hidden.extra)).swapaxes(0, 1)
        return self._each_column(lambda e_step, *of: e_step.statistics(*of), hidden.base, weights)

    def finish(self, statistics: _Statistics) -> _Statistics:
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
        _with_zeros(checked_em_family(self.family))

    @property
    def _is_hurdle(self) -> bool:
        return self.family.data_support().values.kind == "real"

    def data_support(self) -> Support:
        return _with_zeros(self.family)

    def covariate_support(self) -> Support | None:
        return self.family.covariate_support()

    def component_count(self) -> int:
        return self.family.component_count()

    def needs_column_ranges(self) -> bool:
        return self.family.needs_column_ranges()

    def start_features(self, block: Block, weights: Array) -> Array:
        """Among counts, extra zeros would make a group of their own, so they are left out."""
        features = self.family.start_features(_seen_by_base(block, True), weights)
        flags = jnp.where(jnp.isnan(block.values), jnp.nan, block.values == 0)
        flags = (flags - column_means(flags, weights)[None]) * (1.0 if self._is_hurdle else 0.5)
        return jnp.concatenate([features, flags], 1)

    def block_start(self, key: Array, sample: Sample) -> ZeroInflated:
        flags = jnp.where(jnp.isnan(sample.values), jnp.nan, sample.values == 0)
        shares = group_means(flags.astype(sample.values.dtype), sample.weights)
        zeros = jnp.clip(shares if self._is_hurdle else shares / 2, *_START_SHARES)
        inner = sample._replace(block=_seen_by_base(sample.block, self._is_hurdle))
        model = ZeroInflated(zeros, self.family.block_start(key, inner))
        model.check_shapes((len(zeros),))
        return model
