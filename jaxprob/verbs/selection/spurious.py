"""What a fit owes to components that are narrow around a few rows, or around a repeated value.

`select` compares likelihoods, and such a component inflates its own. The search's prior keeps most
of them from forming, but a fit with given `restarts` has no prior, and a weak one still lets a
component sit on a repeated value. The family's own start from the same rows is wider. A real
cluster keeps most of its gain when it is widened so, and a spurious one does not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.counts import effective_size
from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.passes import log_likelihood
from jaxprob.fitting.search.groups import Groups, with_components
from jaxprob.numerics.columns import column_means, group_means
from jaxprob.numerics.constraints.domains import Fixed
from jaxprob.numerics.functions.logspace import first_max
from jaxprob.numerics.random.draws import scramble
from jaxprob.protocol.blocks import Values
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Submodel
from jaxprob.protocol.support import Support
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import namespace, on_host, switch
from jaxprob.runtime.types import AnyArray, Flag, Number

# A component is thin with fewer rows than so many for each parameter of a column, and so many more.
_ROWS_TO_A_PARAMETER, _SPARE_ROWS = 4, 2
# A column of one value is judged as if it had at least this share of its spread in other groups.
_LEAST_SPREAD = 0.3


class Suspects(NamedTuple):
    """Components that may owe their likelihood to being narrow."""

    flags: AnyArray  # (slots,)
    values: Values  # of the sample, in which no group has a column of one value
    are_all: Flag  # on account of a floor, which widening then lifts


def find_suspects(groups: Groups, model: Model, members: Array, is_floored: Flag) -> Suspects:
    """Flag the components of `model` that have few rows, or that sit on a repeated value."""
    values, supports = groups.rows.sample.values, tuple(jax.tree.leaves(model.data_support()))
    parts = list(zip(jax.tree.leaves(values), supports, strict=True))
    is_used = np.arange(groups.slots) < groups.k
    sizes, flags = on_host(members)[0].sum(1), namespace().zeros(groups.slots, bool)
    if any(support.values.kind == "real" and part.ndim == 2 for part, support in parts):
        columns = sum(part.shape[-1] for part, _ in parts)
        least = _ROWS_TO_A_PARAMETER * _per_column(_component_entries(model), columns) + _SPARE_ROWS
        flags = is_used & (sizes * _size(groups) < least * sizes.sum())
    thin = Suspects(flags, values, namespace().bool_(False))

    def on_floor() -> Suspects:
        found = _with_floor(thin, supports, members, is_floored)
        return found._replace(flags=on_host(found.flags) & is_used)

    return switch(is_floored, [lambda: thin, on_floor])


def _size(groups: Groups) -> Number:
    """How many independent rows, or positions, the sample stands for."""
    data, size = groups.data, on_host(groups.rows.sample.size)
    if not isinstance(data, Rows) or data.shards:
        return size
    if data.weights is None:
        # The sample's weights add up to the rows in which anything is observed.
        observed = on_host(groups.sample.weights).sum() * on_host(groups.sample.unit)
        return size * observed / groups.sample.size if data.may_be_empty() else size
    return size * on_host(_effective_size(data)) / groups.sample.size


def widened(groups: Groups, model: Model, members: Array, suspects: Suspects) -> Model:
    """Return `model` with each suspect started again from its rows."""
    start = groups.start(members, np.int32(0), suspects.values)
    return with_components(model, start, suspects.flags)


def spurious_gain(
    groups: Groups, model: Model, members: Array, suspects: Suspects, total: Number
) -> Number:
    """What `model`, whose log-likelihood is `total`, loses when its suspects are widened."""
    xp, is_any = namespace(), suspects.flags.any()

    def loss() -> Number:
        wide = widened(groups, model, members, suspects)
        found = log_likelihood(wide, groups.data)
        return xp.where(is_any, xp.fmax(total - found, 0), 0)

    return switch(is_any, [lambda: xp.zeros_like(total), loss])


_effective_size = program(effective_size)


def _component_entries(model: Model) -> int:
    """The numbers in one component of a mixture or an HMM, leaving out any prior."""

    def entries(part: Model) -> int:
        return sum(
            entries(values) if isinstance(domain, Submodel) else values.size // len(values)
            for _, values, domain, _ in part.declared_fields()
            if type(domain) is not Fixed
        )

    return entries(_components(model))


def _per_column(entries: float, columns: int) -> float:
    """Parameters, for an array that holds each covariance twice."""
    each = entries / columns
    return each if each < columns + 1 else each - (columns - 1) / 2


@program
def _with_floor(
    thin: Suspects, supports: tuple[Support, ...], members: Array, is_floored: Flag
) -> Suspects:
    """A column constant in all the rows puts every fit on the floor, so it tells nothing."""
    group = first_max(members[0], 0)[0]
    hard = (group[None] == jnp.arange(members.shape[1])[:, None]) * members[0].sum(0)[None]
    parts, structure = jax.tree.flatten(thin.values)
    has_repeats, has_constant = jnp.zeros(len(hard), bool), jnp.bool_(False)
    for place, (part, support) in enumerate(zip(parts, supports, strict=True)):
        if support.values.kind != "real" or part.ndim > 2:
            continue
        is_constant = _gaps(part, hard.sum(0))[0]
        is_repeated, gaps = lax.map(lambda weights, x=part: _gaps(x, weights), hard)
        is_repeated &= ~is_constant[None] & is_floored
        has_repeats, has_constant = (
            has_repeats | is_repeated.any(1),
            has_constant | is_constant.any(),
        )
        if support.values.domain == "real":
            within = column_means((part - group_means(part, hard)[group]) ** 2, hard.sum(0)) ** 0.5
            # A repeated value is spread out to the next, as if it had been rounded.
            reach = jnp.clip(
                gaps, _LEAST_SPREAD * within[None], jnp.where(within > 0, within, jnp.inf)[None]
            )
            bits = scramble(jnp.arange(part.size, dtype=jnp.uint32)).reshape(part.shape)
            parts[place] += jnp.where(is_repeated, reach, 0)[group] * jnp.where(bits % 2, 1, -1)
    are_all = is_floored & ~has_constant
    return Suspects(
        thin.flags | has_repeats | are_all, jax.tree.unflatten(structure, parts), are_all
    )


def _gaps(x: Array, weights: Array) -> tuple[Array, Array]:
    """`(d,)` each: whether the rows that have weight share one value; and how near another lies."""
    is_seen = (weights[:, None] > 0) & ~jnp.isnan(x)
    low, high = x.min(0, initial=jnp.inf, where=is_seen), x.max(0, initial=-jnp.inf, where=is_seen)
    distances = abs(x - low[None])
    return low == high, distances.min(0, initial=jnp.inf, where=distances > 0)


def _components(model: Model) -> Model:
    """Those of a mixture or an HMM, however it is wrapped."""
    (field,) = (field for field in model.declared_fields() if isinstance(field.domain, Submodel))
    return field.values if field.axes else _components(field.values)
