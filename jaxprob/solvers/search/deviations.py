"""How far a new row may lie from its group, in columns where the group itself shows no spread.

A pixel that is never on in one group of images will be on in some new image. A prior that keeps
such a variance off the floor gives each component one imaginary row with these squared deviations.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Values
from jaxprob.core.programs import program
from jaxprob.numerics.columns import column_means, group_means, split_missing
from jaxprob.numerics.floors import rounding_of
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import first_max, ratio
from jaxprob.numerics.units import unit_of

# A column shows no scale if under this share of its rows deviate, and fewer than this many.
_RARE_SHARE = 0.01
_RARE_ROWS = 10
# A column is constant in a group whose squares add up to less than this share of the prior.
_CONSTANT = 1e-6
# The imaginary row may be halved up to this many times.
_HALVINGS = 8


@program
def typical_squares(values: Values, members: Any) -> Values:
    """Return `(d,)` for each part: the squared deviations within groups, each weighted by itself.

    That is three variances of a normal column. For one that is nearly always the same, it is the
    size of the exceptions, which a variance understates. Where those are too few to tell, the other
    columns lend theirs.
    """
    members, group = members[0], first_max(members[0], 0)[0]
    weights = members.sum(0)

    def of_part(x: Array) -> Array:
        if x.ndim > 2:
            return jnp.nan_to_num(jnp.nanvar(x.reshape(-1, x.shape[-1]), 0))
        hard = (group[None] == jnp.arange(len(members))[:, None]) * weights[None]
        overall, within = x - group_means(x, weights[None]), x - group_means(x, hard)[group]
        unit = unit_of(column_means(abs(overall), weights))[None]
        is_spread = column_means(abs(within), weights) > 2 * rounding_of(
            column_means(abs(x), weights)
        )
        squares = (jnp.where(is_spread[None], within, overall) / unit) ** 2
        second, fourth = (column_means(squares**power, weights) for power in (1, 2))
        typical, share = ratio(fourth, second) * unit[0] ** 2, ratio(second**2, fourth)
        is_rare = (share < _RARE_SHARE) & (share * (weights > 0).sum() < _RARE_ROWS)
        lent = jnp.nan_to_num(jnp.nanmedian(jnp.where(is_rare, jnp.nan, typical)))
        typical = jnp.where(is_rare, jnp.maximum(typical, lent), typical)
        return typical * _best_share(ratio(within**2, typical[None], 0 * within), hard, group)

    return jax.tree.map(of_part, values)


def _best_share(squares: Array, members: Array, group: Array) -> Array:
    """`(d,)`: the share of the prior that best predicts each row from the rest of its group.

    `squares` `(rows, d)` are in units of the prior. Where groups have many constant columns and few
    lone exceptions, a whole row overstates how often the next will come. Other columns keep it all.
    """
    (squares, observed), weights = split_missing(squares), members.sum(0)[:, None]
    totals, counts = matmul(members, squares), matmul(members, observed)
    is_constant = (totals < _CONSTANT) & (counts > 0)
    needs_prior = is_constant.any(0)
    stretch = ratio(counts[group], counts[group] - weights, 1.0)
    others = jnp.maximum(totals[group] - weights * stretch * squares, 0)

    def loss(share: Array) -> Array:
        variances = (others + share) / (counts[group] + 1 - weights)
        return (weights * (observed * jnp.log(variances) + squares / variances)).sum(
            where=needs_prior[None]
        )

    shares = 0.5 ** jnp.arange(_HALVINGS + 1, dtype=squares.dtype)
    # Some exception is always allowed for.
    is_allowed = (4 * is_constant.sum() * shares > 1) | (shares == 1)
    best = shares[jnp.argmin(jnp.where(is_allowed, jax.lax.map(loss, shares), jnp.inf))]
    return jnp.where(needs_prior, best, 1)
