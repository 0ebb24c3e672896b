"""A weak prior: each Gaussian component gets one more row, a typical deviation from its mean."""

from typing import Any, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Values
from jaxprob.core.model import Model, map_models
from jaxprob.core.numeric_options import families_in
from jaxprob.core.programs import program
from jaxprob.core.types import AnyArray
from jaxprob.numerics.columns import column_means, group_means, split_missing
from jaxprob.numerics.floors import rounding_of
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import first_max, ratio
from jaxprob.numerics.units import unit_of

# A column in which a smaller share of the rows deviates, and fewer of them, shows no scale.
_RARE_SHARE, _RARE_ROWS = 0.01, 10
# A column is constant in a group whose squares add up to less than this share of the prior.
_CONSTANT, _HALVINGS = 1e-6, 8


@runtime_checkable
class TakesPrior(Protocol):
    """A model that can be given one more row."""

    def _with_prior(self, squares: AnyArray | None) -> Self:
        """With those squared deviations `(d,)` for each component, or none. Any leading axes."""


@runtime_checkable
class HoldsPrior(Protocol):
    """A model whose family takes `prior=` as a number of rows."""

    @property
    def _prior_target(self) -> Array | None:
        """The covariance of those rows, which all its components share; or `None`."""


@runtime_checkable
class HasPriorOption(Protocol):
    """A family with the option `prior`. A user's own field of that name is no such option."""

    @property
    def _has_prior(self) -> bool:
        """Whether the user asked for one."""

    @property
    def _takes_weak_prior(self) -> bool:
        """Whether its models are `TakesPrior`."""


def lacks_prior(family: Any) -> bool:
    """Return whether some part of `family` could take the weak prior, and no part has a prior."""
    parts = [part for part in families_in(family) if isinstance(part, HasPriorOption)]
    has_one = any(part._has_prior for part in parts)
    return not has_one and any(part._takes_weak_prior for part in parts)


def without_priors(model: Model) -> Model:
    return map_models(lambda part: part._with_prior(None), model, only=TakesPrior)


def with_priors_of(model: Model, other: Model) -> Model:
    def restore(part: Any, like: Any) -> Model:
        return part._with_prior(like.prior)

    return map_models(restore, model, other, only=TakesPrior)


def with_priors(model: Model, squares: Values) -> Model:
    """`squares` has a `(d,)` for each part of the data."""
    if isinstance(model, TakesPrior):
        return model._with_prior(squares)
    return model._map_submodels(with_priors, squares)


@program
def typical_squares(values: Values, members: Array) -> Values:
    """`(d,)` for each part: the squared deviations within groups, each weighted by itself.

    That is three variances of a normal column. For one that is nearly always the same, it is the
    size of the exceptions, which a variance understates. Where those are too few to tell, the other
    columns lend theirs.
    """
    members, group = members[0], first_max(members[0], 0)[0]
    weights = members.sum(0)

    def of_part(x: Array) -> Array:
        if x.ndim > 2 or not jnp.issubdtype(x.dtype, jnp.floating):
            x = x.reshape(-1, x.shape[-1]).astype(weights.dtype)
            return jnp.nan_to_num(jnp.nanvar(x, 0))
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
