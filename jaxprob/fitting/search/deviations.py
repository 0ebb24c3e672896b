"""How far a new row may lie from its group, in columns where the group itself shows no spread.

A pixel that is never on in one group of images will be on in some new image. A prior that keeps
such a variance off the floor gives each component one imaginary row with these squared deviations.

A new row that breaks the rule of its own group costs little, as long as another group can explain
it. So the group with the fewest constant columns always keeps the whole imaginary row, and the
others keep only the share of it that predicts best.

`release.py` calls `typical_squares`, for `kept_shrinkage` in `fitting/shrinkage.py`. `slots` counts
the groups, of which some may be spare and hold no rows. A *group* is the rows of one component, the
*floor* is the least variance that an M-step allows, and a *part* is one named array of a product's
data, or the only array of any other model.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.columns import column_means, group_means, split_missing
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.functions.logspace import first_max, normalize, ratio, safe_log
from jaxprob.numerics.units import unit_of
from jaxprob.runtime.programs import program

# A column's exceptions are too few to show its scale if under this share of its rows deviate.
_RARE_SHARE = 0.01
# They must also be fewer than this many rows.
_RARE_ROWS = 10
# A column is constant in a group whose squares add up to less than this share of the prior.
_CONSTANT = 1e-6
# All groups but the one with the fewest constant columns get one of these shares of the imaginary
# row, in every column that is constant in some group.
_SHARES = 0.25 ** np.arange(8)


@program
def typical_squares(parts: list[Any], members: Any, are_independent: list[bool]) -> list[Any]:
    """Return `(slots, d)` for each part: the squared deviations of each group's imaginary row.

    Args:
        parts: the sampled values of each part, or `None` for a part that needs no result.
        members: `(1, slots, rows)`, the weight that each group takes from each row.
        are_independent: for each part, whether its columns are. A full covariance keeps a prior of
            many more rows beside this one, so it gains nothing from a share, and takes the whole
            row.
    """
    members, group = members[0], first_max(members[0], 0)[0]
    weights = members.sum(0)

    def of_part(x: Array, is_independent: bool) -> Array:
        """Return the result for one part. Sequences get the variances of all their positions.

        A column's *typical* square is the mean of its squared deviations `s` within groups, each
        weighted by itself: `E[s**2] / E[s]`. For a nearly constant column that is the size of the
        exceptions, which a variance understates. If the columns are independent, those that are
        constant in some group are then scaled by one common share, which best predicts left-out
        rows. The group with the fewest constant columns keeps the whole.
        """
        if x.ndim > 2:
            variances = jnp.nan_to_num(jnp.nanvar(x.reshape(-1, x.shape[-1]), 0))
            return jnp.tile(variances, (len(members), 1))
        # Each row gives all its weight to its likeliest group.
        hard = (group[None] == jnp.arange(len(members))[:, None]) * weights[None]
        typical = _typical_in_groups(x, weights, hard, group)
        if not is_independent:
            return jnp.tile(typical, (len(members), 1))
        return typical[None] * _best_shares(ratio(x, jnp.sqrt(typical)[None], 0 * x), hard, group)

    pairs = zip(parts, are_independent, strict=True)
    return [None if x is None else of_part(x, is_independent) for x, is_independent in pairs]


def _typical_in_groups(x: Array, weights: Array, members: Array, group: Array) -> Array:
    """Return `(d,)`: the mean squared deviation `s` within groups, with each weighted by itself.

    That is `E[s^2] / E[s]`, which is three variances of a normal column. For one that is nearly
    always the same, it is the size of the exceptions, which a variance understates. Where those are
    too few to tell, the column gets at least the median of the other columns. A column that is
    constant within every group takes its deviations from the mean of all the rows.

    `x` `(rows, d)` has `weights` `(rows,)`. `group` `(rows,)` names each row's group, and `members`
    `(slots, rows)` holds the row's weight there. The deviations are divided by a `unit` of about
    their size, so that their fourth powers stay within range.
    """
    overall, within = x - group_means(x, weights[None]), x - group_means(x, members)[group]
    unit = unit_of(column_means(abs(overall), weights))[None]
    is_spread = column_means(abs(within), weights) > 2 * rounding_of(column_means(abs(x), weights))
    squares = (jnp.where(is_spread[None], within, overall) / unit) ** 2
    second, fourth = (column_means(squares**power, weights) for power in (1, 2))
    # If some rows deviate by one amount and the rest not at all, `share` is the share that do.
    typical, share = ratio(fourth, second) * unit[0] ** 2, ratio(second**2, fourth)
    is_rare = (share < _RARE_SHARE) & (share * (weights > 0).sum() < _RARE_ROWS)
    lent = jnp.nan_to_num(jnp.nanmedian(jnp.where(is_rare, jnp.nan, typical)))
    return jnp.where(is_rare, jnp.maximum(typical, lent), typical)


def _best_shares(x: Array, members: Array, group: Array) -> Array:
    """Return `(slots, d)`: the share of the imaginary row that best predicts left-out rows.

    `x` `(rows, d)` is in units of that row's deviations. `group` `(rows,)` names each row's group,
    and `members` `(slots, rows)` holds the row's weight there. Only a column that is constant in
    some group gets less than the whole, and one of `_SHARES` serves all such columns. Rows are
    scored by a mixture of normals with independent columns, whose variances are
    `(total of squares + share) / (count + 1)`.
    """
    means, weights = group_means(x, members), members.sum(0)
    squares, observed = split_missing((x - means[group]) ** 2)
    totals, counts = matmul(members, squares), matmul(members, observed)
    is_constant = (totals < _CONSTANT) & (counts > 0)
    sizes, numbers = members.sum(1), jnp.arange(len(members))
    widest = jnp.argmin(jnp.where(sizes > 0, is_constant.sum(1), x.shape[1] + 1))
    takes_share = is_constant.any(0)[None] & (numbers != widest)[:, None]
    # These are what each row's own group would hold without it. The group's mean then moves away
    # from the row, whose deviation grows by the factor `stretch`.
    counts_left = counts[group] - weights[:, None]
    stretch = ratio(counts[group], counts_left, 1.0)
    totals_left = jnp.maximum(totals[group] - weights[:, None] * stretch * squares, 0)

    def scores(squares: Array, variances: Array) -> Array:
        """Return the normal log-densities `(rows,)`, less a constant, of these squared errors."""
        return -(observed * jnp.log(variances) + squares / variances).sum(1) / 2

    def total_score(share: Array) -> Array:
        """Return the mixture's log-likelihood at this `share`, with each row out of its group."""
        shares = jnp.where(takes_share, share, 1)

        def in_group(j: Array) -> Array:
            """Return the log-densities `(rows,)` of all the rows under group `j` as it stands."""
            variances = (totals[j] + shares[j]) / (counts[j] + 1)
            return scores(split_missing((x - means[j][None]) ** 2)[0], variances[None])

        own = scores(stretch**2 * squares, (totals_left + shares[group]) / (counts_left + 1))
        is_own = numbers[:, None] == group[None]
        by_group = jnp.where(is_own, own[None], jax.lax.map(in_group, numbers))
        weighted = weights * normalize(by_group + safe_log(sizes)[:, None], 0)[1]
        return weighted.sum(where=weights > 0)

    shares = jnp.asarray(_SHARES, x.dtype)
    # A few constant columns say little about how rare exceptions are, so they keep a large share.
    is_allowed = (is_constant.sum(dtype=x.dtype) ** 3 * shares >= 1) | (shares == 1)
    best = shares[jnp.argmax(jnp.where(is_allowed, jax.lax.map(total_score, shares), -jnp.inf))]
    return jnp.where(takes_share, best, 1)
