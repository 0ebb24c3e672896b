"""What a fit owes to components that are narrow around a few rows, or around a repeated value.

`select` compares likelihoods, and such a component inflates its own. The search's prior keeps most
of them from forming, but a fit with given `restarts` has no prior, and a weak one still lets a
component sit on a repeated value. The family's own start from the same rows is wider. A real
cluster keeps most of its gain when it is *widened* so, and a spurious one does not.

`verbs/selection/ranking.py` is the caller. All the work is on a subsample of the rows:

- `groups` (`fitting/search/groups.py`) holds the subsample, and starts components from its rows.
- `members` `(1, slots, rows)` is the weight that each component takes from each of those rows.
- `slots` counts the `k` components and any spare ones, which `select` adds to share programs.
- A component is *thin* if it has too few rows for its parameters.
- A fit `is_floored` if a variance sits on the floor, the least allowed, or would without a prior.
- A *part* is one named array of a product's data, or the only array of any other model.
- `Suspects` holds `flags` `(slots,)` for the components that may be spurious, and the sampled
  `values` to widen them from. Its `are_all` says that a floor has put all of them in doubt.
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

# A component is thin with fewer than `4 p + 2` rows, if it has `p` parameters for each column. This
# is the factor in that rule.
_ROWS_TO_A_PARAMETER = 4
# This is the number of rows that the rule adds.
_SPARE_ROWS = 2
# A repeated value is spread by at least this share of its column's deviation within the groups.
_LEAST_SPREAD = 0.3


class Suspects(NamedTuple):
    """Components that may owe their likelihood to being narrow."""

    flags: AnyArray  # (slots,): which components are suspect
    values: Values  # the subsample's values to widen them from, with repeated values spread out
    are_all: Flag  # whether all are flagged, because of a floor that widening can lift


def find_suspects(groups: Groups, model: Model, members: Array, is_floored: Flag) -> Suspects:
    """Flag the components of `model` that have few rows, or that sit on a repeated value.

    Only a model of a table with some measurements can have thin components. Repeated values are
    sought only if the fit `is_floored`. The least number of rows grows with a component's
    parameters for each column. `ranking.py` widens the suspects, to see what the likelihood owes
    them.
    """
    values, supports = groups.rows.sample.values, tuple(jax.tree.leaves(model.data_support()))
    parts = list(zip(jax.tree.leaves(values), supports, strict=True))
    is_used = np.arange(groups.slots) < groups.k
    sizes, flags = on_host(members)[0].sum(1), namespace().zeros(groups.slots, bool)
    if any(support.values.kind == "real" and part.ndim == 2 for part, support in parts):
        columns = sum(part.shape[-1] for part, _ in parts)
        least = (
            _ROWS_TO_A_PARAMETER * _parameters_per_column(_component_entries(model), columns)
            + _SPARE_ROWS
        )
        flags = is_used & (sizes * _independent_rows(groups) < least * sizes.sum())
    thin = Suspects(flags, values, namespace().bool_(False))

    def on_floor() -> Suspects:
        """Add the suspects that a floored fit has beside the thin ones, but no spare component."""
        suspects = _with_floored_suspects(thin, supports, members, is_floored)
        return suspects._replace(flags=on_host(suspects.flags) & is_used)

    return switch(is_floored, [lambda: thin, on_floor])


def _independent_rows(groups: Groups) -> Number:
    """Return how many independent rows the subsample stands for, or for an HMM how many positions.

    The subsample's own figure is scaled down for rows in which nothing is observed, and for
    weighted data to its effective size. For a stream or for sharded rows it is taken as it is.
    `find_suspects` shares this number out among the components, to see which are thin. A weight of
    1 in the sample stands for a weight of `unit` in the data.
    """
    data, size = groups.data, on_host(groups.rows.sample.size)
    if not isinstance(data, Rows) or data.shards:
        return size
    if data.weights is None:
        # The sample's weights add up to the rows in which anything is observed.
        observed = on_host(groups.sample.weights).sum() * on_host(groups.sample.unit)
        return size * observed / groups.sample.size if data.may_be_empty() else size
    return size * on_host(_effective_size(data)) / groups.sample.size


def widened(groups: Groups, model: Model, members: Array, suspects: Suspects) -> Model:
    """Return `model` with each suspect started again from its rows.

    `ranking.py` scores this model, to see how much of the fit's likelihood survives.
    """
    start = groups.start(members, np.int32(0), suspects.values)
    return with_components(model, start, suspects.flags)


def spurious_gain(
    groups: Groups, model: Model, members: Array, suspects: Suspects, total: Number
) -> Number:
    """Return the log-likelihood that `model` loses on all the data when its suspects are widened.

    `total` is its log-likelihood as it stands. The result is at least 0, and is 0 with no suspects.
    """
    xp, is_any = namespace(), suspects.flags.any()

    def loss() -> Number:
        """Score the widened model. Under `vmap` this may run with no suspects, and then gives 0."""
        wide = widened(groups, model, members, suspects)
        widened_total = log_likelihood(wide, groups.data)
        return xp.where(is_any, xp.fmax(total - widened_total, 0), 0)

    return switch(is_any, [lambda: xp.zeros_like(total), loss])


_effective_size = program(effective_size)


def _component_entries(model: Model) -> int:
    """Return the size of the arrays of one component of a mixture or an HMM.

    Fields that fitting leaves fixed, such as a prior, are not counted. `find_suspects` judges by
    this number how many rows a component needs.
    """

    def entries(inner: Model) -> int:
        """Count the entries for one component in `inner`, and in any models inside it."""
        return sum(
            entries(values) if isinstance(domain, Submodel) else values.size // len(values)
            for _, values, domain, _ in inner.declared_fields()
            if type(domain) is not Fixed
        )

    return entries(_components(model))


def _parameters_per_column(entries: float, columns: int) -> float:
    """Return about how many parameters a component with so many `entries` has for each column.

    With `columns + 1` entries or more to a column, it is taken to hold a mean and a full covariance
    matrix. That matrix is symmetric, so `(columns - 1) / 2` entries to a column are only copies. A
    component is thin if it has too few rows for this number.
    """
    per_column = entries / columns
    return per_column if per_column < columns + 1 else per_column - (columns - 1) / 2


@program
def _with_floored_suspects(
    thin: Suspects, supports: tuple[Support, ...], members: Array, is_floored: Flag
) -> Suspects:
    """Add the suspects of a floored fit to the `thin` ones, and spread out their repeated values.

    Each row is put in the group of its likeliest component. A component is suspect if all the rows
    of its group share one value in some column of measurements. Widening it from those rows would
    put it back on the floor, so each such value is moved up or down by a step, with a pseudo-random
    sign. Only columns that may hold any real number are moved.

    A column that is constant in all the rows puts every fit on the floor, so it tells nothing and
    is ignored. If there is no such column, the floor is this fit's own, and every component is
    flagged. `supports` says what each part may hold.
    """
    group = first_max(members[0], 0)[0]
    hard_members = (group[None] == jnp.arange(members.shape[1])[:, None]) * members[0].sum(0)[None]
    parts, structure = jax.tree.flatten(thin.values)
    has_repeats, has_constant = jnp.zeros(len(hard_members), bool), jnp.bool_(False)
    for place, (part, support) in enumerate(zip(parts, supports, strict=True)):
        if support.values.kind != "real" or part.ndim > 2:
            continue
        is_constant = _repeats_and_gaps(part, hard_members.sum(0))[0]
        is_repeated, gaps = lax.map(
            lambda weights, x=part: _repeats_and_gaps(x, weights), hard_members
        )
        is_repeated &= ~is_constant[None] & is_floored
        has_repeats |= is_repeated.any(1)
        has_constant |= is_constant.any()
        if support.values.domain == "real":
            deviation = (
                column_means(
                    (part - group_means(part, hard_members)[group]) ** 2, hard_members.sum(0)
                )
                ** 0.5
            )
            # The step is the distance to the next value, as if the repeated one had been rounded.
            # It is at most the column's standard deviation within the groups, if that is not 0.
            reach = jnp.clip(
                gaps,
                _LEAST_SPREAD * deviation[None],
                jnp.where(deviation > 0, deviation, jnp.inf)[None],
            )
            bits = scramble(jnp.arange(part.size, dtype=jnp.uint32)).reshape(part.shape)
            parts[place] += jnp.where(is_repeated, reach, 0)[group] * jnp.where(bits % 2, 1, -1)
    are_all = is_floored & ~has_constant
    return Suspects(
        thin.flags | has_repeats | are_all, jax.tree.unflatten(structure, parts), are_all
    )


def _repeats_and_gaps(x: Array, weights: Array) -> tuple[Array, Array]:
    """Return two arrays `(d,)` that describe the rows of `x` `(rows, d)` that have `weights`.

    The first says whether those rows all share one value in the column. The second is the distance
    from their least value to the nearest different value in any row, or infinity if there is none.
    A component on such a repeated value is suspect, and the distance says how far to spread that
    value out.
    """
    is_seen = (weights[:, None] > 0) & ~jnp.isnan(x)
    low, high = x.min(0, initial=jnp.inf, where=is_seen), x.max(0, initial=-jnp.inf, where=is_seen)
    distances = abs(x - low[None])
    return low == high, distances.min(0, initial=jnp.inf, where=distances > 0)


def _components(model: Model) -> Model:
    """Return the components of a mixture or the emissions of an HMM, from inside any wrappers.

    The model has one field that holds other models. If that field has no axis of components, the
    model is only a wrapper, and this looks inside it. `_component_entries` counts the parameters of
    the result.
    """
    (field,) = (field for field in model.declared_fields() if isinstance(field.domain, Submodel))
    return field.values if field.axes else _components(field.values)
