"""The prior that keeps components from collapsing, during a search and if need be after it.

A component can raise the likelihood without bound by narrowing on a few rows. The prior gives each
component some imaginary rows whose covariance is a `target`. It costs a component

    cost = rows * KL(N(0, target) || N(0, covariance))

in nats. Taken as it stands, that would also forbid a real cluster that is far tighter than the
others. So the search charges `log(1 + bend * cost) / bend` instead, which grows ever more slowly.
A narrow component then pays off only if many rows support it. EM maximises this objective by
giving each component `rows / (1 + bend * cost)` imaginary rows in its next M-step.

EM often finds a real thin cluster by way of a small component that narrows first. The whole prior
would block that way, so runs step under half of it. The other half counts when they are ranked.

The model that a solver steps holds no prior. A `Shrinkage` is bound to the step, as the data is.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.core.model import M, Model
from jaxprob.core.programs import light_program
from jaxprob.core.types import AnyArray, Flag, Number
from jaxprob.numerics.correlations import without_chance_correlations
from jaxprob.numerics.domains import Fixed
from jaxprob.numerics.linalg import diagonal_matrix, factor_of, log_determinant, matmul
from jaxprob.solvers.priors import TakesPrior, part_models, with_priors

# A component gets an imaginary row for each column that varies with the others, and this many more.
_SPARE_ROWS = 2
# The cost begins to level off at this many nats for each parameter of a component.
_NATS_FOR_A_PARAMETER = 2.25
# The steps of a search are charged this share of the cost.
_STEPPED_SHARE = 0.5
# This share of the cost never levels off, so that no variance reaches zero.
_UNBENT_SHARE = 1e-4


class PartPrior(NamedTuple):
    """The prior on one part of the data. `...` stands for the axes of its components."""

    target: Array  # (..., d, d) or (..., d)
    log_volume: Array  # (...): the log-determinant of the target
    rows: Array  # (...): in the units of the rows' weights. Zero turns the prior off
    bend: Array  # (): zero makes it an ordinary prior, which a model can hold

    def cost(self, covariance: Array) -> Array:
        """Return what each component's `covariance` costs, in nats, before any bending."""
        if covariance.ndim == self.rows.ndim + 2:
            whitening = factor_of(covariance)
            trace = (matmul(whitening, self.target) * whitening).sum((-2, -1))
            log_volume = log_determinant(whitening)
        else:
            trace, log_volume = (self.target / covariance).sum(-1), jnp.log(covariance).sum(-1)
        divergence = (trace - covariance.shape[-1] + log_volume - self.log_volume) / 2
        return jnp.where(self.rows > 0, self.rows * jnp.maximum(divergence, 0), 0)


Shrinkage = list[PartPrior | None]
"""A prior for each of the `part_models`, or `None` for a part that takes none."""


def under_shrinkage(model: M, shrinkage: Shrinkage) -> tuple[M, Array]:
    """Return `model` with the priors for its next M-step, and what they cost it now, in nats."""
    priors: list[Any] = []
    total: Any = 0.0
    for part, prior in zip(part_models(model), shrinkage, strict=True):
        if prior is None:
            priors.append(None)
            continue
        cost = prior.cost(_covariance_of(part))
        is_bent, bend = prior.bend > 0, jnp.where(prior.bend > 0, prior.bend, 1)
        levelled = jnp.where(is_bent, jnp.log1p(bend * cost) / bend, cost)
        total += ((1 - _UNBENT_SHARE) * levelled + _UNBENT_SHARE * cost).sum()
        slope = (1 - _UNBENT_SHARE) / (1 + prior.bend * cost) + _UNBENT_SHARE
        priors.append((prior.target, prior.rows * slope))
    return with_priors(model, priors), total


@light_program
def spared_cost(model: Model, shrinkage: Shrinkage) -> Array:
    """Return the part of the cost of `model`, in nats, that a search's steps leave out."""
    return under_shrinkage(model, shrinkage)[1] * (1 / _STEPPED_SHARE - 1)


def holding_shrinkage(model: M, shrinkage: Shrinkage) -> M:
    """Return `model` with priors that have no bend as its own fields, for `em` to go on with."""
    return with_priors(model, [prior and (prior.target, prior.rows) for prior in shrinkage])


@light_program
def search_shrinkage(
    start: Model, is_used: AnyArray, row_weight: Number, size: Number
) -> Shrinkage:
    """Return the prior of a search, which draws every component toward their mean in `start`.

    Args:
        start: the first start. Its components come from k-means, so they show the spread within
            groups and not that of all the rows.
        is_used: `(slots,)`, with a zero for each spare component that `select` has added.
        row_weight: the weight of a typical row, which an imaginary row gets too.
        size: how many rows the start was made from.
    """

    def of_part(part: Model) -> PartPrior | None:
        if not isinstance(part, TakesPrior) or (covariance := part._shrinkable) is None:
            return None
        batch = part._declared()[0].batch
        is_full = covariance.ndim == len(batch) + 2
        used = jnp.broadcast_to(jnp.expand_dims(is_used, range(1, len(batch))), batch)
        shares = jnp.expand_dims(used / used.sum(), range(len(batch), covariance.ndim))
        pooled = (shares * covariance).sum(tuple(range(len(batch))))
        pooled = without_chance_correlations(pooled, size) if is_full else pooled
        rows: Any = (covariance.shape[-1] if is_full else 1) + _SPARE_ROWS
        nats = _NATS_FOR_A_PARAMETER * _numbers_in_a_component(part, is_full) * row_weight
        target = jnp.broadcast_to(pooled, covariance.shape)
        rows *= _STEPPED_SHARE * row_weight * used
        return _part_prior(target, rows, 1 / (_STEPPED_SHARE * nats))

    return list(map(of_part, part_models(start)))


@light_program
def kept_shrinkage(
    winner: Model, searched: Shrinkage, scale: Number, was_floored: Flag, squares: list[Any]
) -> Shrinkage:
    """Return the ordinary prior that a model keeps. Its target is its covariance in `winner`.

    Args:
        winner: the best model of the search.
        searched: the prior of that search.
        scale: a factor on the search's number of rows. Zero gives plain maximum likelihood.
        was_floored: whether plain EM ended on the floor. Some directions then have no spread of
            their own, so each component gets one more row, which deviates by `squares`. For
            independent columns that row is the whole prior, since any more would blur the columns
            that are rightly constant.
        squares: `(d,)` for each part that has a prior, from `typical_squares`.
    """

    def of_part(part: Model, prior: PartPrior | None, lent: Any) -> PartPrior | None:
        if prior is None:
            return None
        covariance, rows = _covariance_of(part), prior.rows / _STEPPED_SHARE * scale
        if covariance.ndim == prior.rows.ndim + 2:
            lent = jnp.broadcast_to(lent, covariance.shape[:-1]) * was_floored
            return _part_prior(
                covariance + diagonal_matrix(lent / (lent.shape[-1] + _SPARE_ROWS)), rows, 0.0
            )
        # The deviations of a response are about its mean, and say nothing of its residuals.
        lent = prior.target if part._covariates() else jnp.broadcast_to(lent, covariance.shape)
        target = jnp.where(was_floored & (lent > 0), lent, covariance)
        return _part_prior(target, jnp.where(was_floored, rows / (1 + _SPARE_ROWS), rows), 0.0)

    return list(map(of_part, part_models(winner), searched, squares))


def _numbers_in_a_component(part: Any, is_full: bool) -> int:
    """Count them as if nothing were shared, and each symmetric pair of a covariance once."""
    d, components = part._shrinkable.shape[-1], math.prod(part._declared()[0].batch)
    entries = sum(
        field.values.size for field in part._declared() if type(field.domain) is not Fixed
    )
    return entries // components - is_full * d * (d - 1) // 2


def _part_prior(target: Array, rows: Array, bend: Number) -> PartPrior:
    is_full = target.ndim == rows.ndim + 2
    log_volume = log_determinant(factor_of(target)) if is_full else jnp.log(target).sum(-1)
    return PartPrior(target, log_volume, rows.astype(target.dtype), jnp.asarray(bend, target.dtype))


def _covariance_of(part: Any) -> Array:
    return part._shrinkable
