"""The prior that keeps components from collapsing, during a search and if need be after it.

A component can raise the likelihood without bound by narrowing on a few rows. The prior gives each
component some imaginary rows, which it must explain too. Where the model has a covariance, those
rows have the covariance `target`, and they cost the component

    cost = rows * KL(N(0, target) || N(0, covariance))

in nats. Any other model of measurements gets made-up rows (`models/wrappers/imaginary_rows.py`).

Taken as it stands, that cost would also forbid a real cluster that is far tighter than the
others. So the search charges `log(1 + bend * cost) / bend` instead, which grows ever more slowly.
A narrow component then pays off only if many rows support it. EM maximises this objective by
giving each component `rows / (1 + bend * cost)` imaginary rows in its next M-step.

EM often finds a real thin cluster by way of a small component that narrows first. The whole prior
would block that way, so runs step under half of it. The other half counts when they are ranked.

The model that a solver steps holds no prior. A `Shrinkage` is bound to the step, as the data is.
`search/setup.py` makes the search's prior, `loop/em.py` applies it in each M-step, and
`search/release.py` makes the prior that a model keeps.

A *part* here is the innermost model of one part of the data, with leading axes for the components
of the wrappers around it (`protocol/parts.py`). `slots` counts the components of the outermost
wrapper, with any spare ones that `select` has added.

A `Shrinkage` lists a prior for each part, or `None`. A `CovariancePrior` holds the `target`, its
log-determinant, the weight `rows` of the imaginary rows, and the `bend`. `ImaginaryRows` holds
made-up rows, the *probes*, and charges a component for scoring them below their `usual_scores`,
which are log-densities. `used` is 1 for each real component and 0 for a spare one. The *floor* is
the least variance that an M-step allows.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.wrappers.imaginary_rows import (
    ImaginaryRows,
    mean_losses,
    possible_probes,
    probes_of,
    scores_of,
)
from jaxprob.models.wrappers.kept_rows import keeping_imaginary_rows
from jaxprob.numerics.algebra.correlations import without_chance_correlations
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    factor_of,
    log_determinant,
    matmul,
)
from jaxprob.numerics.constraints.domains import Fixed
from jaxprob.numerics.functions.logspace import levelled_off
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import TakesPrior
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parts import map_parts, part_models
from jaxprob.protocol.support import Support
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import namespace, select
from jaxprob.runtime.types import AnyArray, Flag, Number

STEPPED_SHARE = 0.5
"""The steps of a search are charged this share of the cost."""

# A component gets an imaginary row for each column that varies with the others, and this many more.
_SPARE_ROWS = 2
# The cost begins to level off at this many nats for each parameter of a component.
_NATS_FOR_A_PARAMETER = 2.25
# This share of a covariance's cost never levels off, so that no variance reaches zero.
_UNBENT_SHARE = 1e-4
# Made-up rows cost every component something, since most lie in other groups. Their weight is
# set so that the cost levels off at this many times that of a component of the first start.
_USUAL_COSTS_TO_LEVEL_OFF = 4


class CovariancePrior(NamedTuple):
    """The prior on one part of the data. `...` stands for the axes of its covariances."""

    target: Array  # (..., d, d) or (..., d): the covariance of the imaginary rows
    log_volume: Array  # (...): the log-determinant of the target
    rows: Array  # (...): their total weight, in the units of the data's. Zero turns the prior off
    bend: Array  # (): how soon the cost levels off. Zero gives an ordinary prior, as a model holds

    @property
    def is_full(self) -> bool:
        """Whether it acts on full covariances, and not on the variances of independent columns.

        A full `target` `(..., d, d)` has two more axes than `rows` `(...)`, and variances have one.
        """
        return self.target.ndim == self.rows.ndim + 2

    def cost(self, part: Any) -> Array:
        """Return what each component of `part` costs, in nats, before the cost is levelled off.

        The result has the shape of `rows`. For a component whose covariance is `C`, it is

            rows * (trace(C^-1 target) - d + log det C - log det target) / 2
        """
        covariance = part.shrinkable_covariance
        if self.is_full:
            whitening = factor_of(covariance)
            trace = (matmul(whitening, self.target) * whitening).sum((-2, -1))
            log_volume = log_determinant(whitening)
        else:
            trace, log_volume = (self.target / covariance).sum(-1), jnp.log(covariance).sum(-1)
        divergence = (trace - covariance.shape[-1] + log_volume - self.log_volume) / 2
        return jnp.where(self.rows > 0, self.rows * jnp.maximum(divergence, 0), 0)

    def added_to(self, part: Any, rows: Array) -> Model:
        """Return `part` with this many imaginary rows for its next M-step.

        `rows` is their weight for each covariance. The part holds that and the `target` in its own
        fields, where its M-step reads them.
        """
        return part.with_covariance_prior(self.target, rows)

    def only_if(self, is_needed: Flag) -> "CovariancePrior":
        """Return this prior if it is needed, and otherwise one of zeros, which has no effect.

        Zeros keep the structure of the model the same either way, which a traced flag requires.
        """
        return select(is_needed, self, jax.tree.map(namespace().zeros_like, self))


PartPrior = CovariancePrior | ImaginaryRows
"""The prior on one part: on its covariance if it has one, and otherwise by made-up rows."""

Shrinkage = list[PartPrior | None]
"""A prior for each of the `part_models`, or `None` for a part that takes none."""


def under_shrinkage(model: M, shrinkage: Shrinkage) -> tuple[M, Array]:
    """Return `model` with the priors for its next M-step, and what they cost it now, in nats.

    The M-step of `loop/em.py` refits that model, and takes the cost off the objective.
    """
    charges: list[Any] = []

    def shrunk(part: Model, prior: PartPrior) -> Model:
        """Note the levelled cost of `part`, and scale its imaginary rows by that curve's slope."""
        # A tiny share of a covariance's cost never levels off, so that no variance reaches zero.
        cost, unbent = prior.cost(part), _UNBENT_SHARE * isinstance(prior, CovariancePrior)
        levelled, slope = levelled_off(cost, prior.bend)
        charges.append(((1 - unbent) * levelled + unbent * cost).sum())
        return prior.added_to(part, prior.rows * ((1 - unbent) * slope + unbent))

    return map_parts(shrunk, model, shrinkage), sum(charges, jnp.zeros(()))


def holding_shrinkage(model: M, shrinkage: Shrinkage, is_needed: Flag) -> M:
    """Return `model` with these priors in its own fields, for `em` to go on with.

    The priors on covariances must have no bend. Unless the priors are needed, every field is zero.
    `search/release.py` gives its final model this form, so that the model has one structure whether
    or not the prior `is_needed`.
    """
    shrinkage = [prior and prior.only_if(is_needed) for prior in shrinkage]
    of_covariances = [prior if isinstance(prior, CovariancePrior) else None for prior in shrinkage]
    model = map_parts(lambda part, prior: prior.added_to(part, prior.rows), model, of_covariances)
    return keeping_imaginary_rows(model, shrinkage)


@light_program
def search_shrinkage(
    start: Model, sample: Sample, size: Number, is_used: AnyArray, row_weight: Number
) -> Shrinkage:
    """Return the prior of a search, which draws every component toward the spread of `start`.

    Args:
        start: the first start. Its components come from k-means, so they show the spread within
            groups and not that of all the rows.
        sample: the rows that it was made from.
        size: how many of those rows have weight.
        is_used: `(slots,)`, with a zero for each spare component that `select` has added.
        row_weight: the weight of a typical row, which an imaginary row gets too.
    """

    def of_part(part: Model, support: Support, values: Array) -> PartPrior | None:
        """Return the prior on one `part` of the start, or `None` if it needs none.

        `values` are the part's sampled rows. The bend is set so that the cost begins to level off
        at `_NATS_FOR_A_PARAMETER` for each parameter of a component. The rows are `STEPPED_SHARE`
        of the whole prior's, and a spare component gets none.
        """
        covariance = part.shrinkable_covariance if isinstance(part, TakesPrior) else None
        is_plain_row = support.values.kind == "real" and not (
            part.data_support().shape.order or part.covariate_support()
        )
        if covariance is None and not is_plain_row:
            return None
        batch = part.declared_fields()[0].batch
        used = jnp.broadcast_to(jnp.expand_dims(is_used, range(1, len(batch))), batch)
        levelling = _NATS_FOR_A_PARAMETER * _parameters_of_a_component(part, covariance)
        bend = jnp.asarray(1 / (STEPPED_SHARE * levelling * row_weight), used.dtype)
        weight_of_a_row = STEPPED_SHARE * row_weight * used
        if covariance is not None:
            target = _pooled(covariance, used, size)
            return _covariance_prior(target, _rows_for(covariance, weight_of_a_row), bend)
        probes = possible_probes(part, probes_of(values, support, sample))
        usual_scores, rows = _usual_scores_and_rows(part, probes, used, levelling)
        return ImaginaryRows(
            probes=probes, usual_scores=usual_scores, rows=rows * weight_of_a_row, bend=bend
        )

    supports, values = jax.tree.leaves(start.data_support()), jax.tree.leaves(sample.values)
    return list(map(of_part, part_models(start), supports, values))


def _rows_for(covariance: Array, weight_of_a_row: Array) -> Array:
    """Return the weight of the imaginary rows, with an entry for each covariance of each component.

    A full covariance gets `d + _SPARE_ROWS` rows, and independent columns get `1 + _SPARE_ROWS`.
    `weight_of_a_row` is that of one such row, for each component. Any further axes of `covariance`
    show whether it is full. `search_shrinkage` takes the result as the strength of its prior.
    """
    is_full = covariance.ndim > weight_of_a_row.ndim + 1
    rows = ((covariance.shape[-1] if is_full else 1) + _SPARE_ROWS) * weight_of_a_row
    shape = covariance.shape[: -1 - is_full]
    return jnp.broadcast_to(jnp.expand_dims(rows, range(rows.ndim, len(shape))), shape)


def _usual_scores_and_rows(
    part: Model, probes: Array, used: Array, levelling: float
) -> tuple[Array, Array]:
    """Return the baseline `(probes,)` for made-up rows, and how many rows they count as together.

    The baseline of a probe is its best score under any `used` component of `part`. The probes count
    as `1 + _SPARE_ROWS` rows, or fewer if that is needed to keep the cost of an average component
    at `levelling / _USUAL_COSTS_TO_LEVEL_OFF` nats. `levelling` is the cost, in nats, at which the
    charge begins to level off.
    """
    scores = jnp.where(used[..., None] > 0, scores_of(part, probes), -jnp.inf)
    usual_scores = scores.max(tuple(range(used.ndim)))
    usual_loss = mean_losses(part, probes, usual_scores).mean(where=used > 0)
    rows = jnp.minimum(levelling / (_USUAL_COSTS_TO_LEVEL_OFF * usual_loss), 1 + _SPARE_ROWS)
    return usual_scores, rows


def _pooled(covariance: Array, used: Array, size: Number) -> Array:
    """Return the mean `covariance` of the `used` components, repeated for every component.

    A full matrix loses the correlations that chance alone would give in `size` rows. The result is
    the target of the search's prior.
    """
    shares = jnp.expand_dims(used / used.sum(), range(used.ndim, covariance.ndim))
    pooled = (shares * covariance).sum(tuple(range(used.ndim)))
    if pooled.ndim > 1:
        matrices = pooled.reshape(-1, *pooled.shape[-2:])
        matrices = jax.vmap(without_chance_correlations, (0, None))(matrices, size)
        pooled = matrices.reshape(pooled.shape)
    return jnp.broadcast_to(pooled, covariance.shape)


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
        squares: `(slots, d)` for each part, from `typical_squares`. A part that predicts its values
            from covariates or lags has `None`, and takes the variances of the search's target.
    """

    def of_part(part: Any, prior: PartPrior | None, lent: Any) -> PartPrior | None:
        """Return the kept prior on one `part` of the winner, from the search's `prior` on it.

        Made-up rows are only scaled. A prior on a covariance loses its bend, and takes the whole
        number of rows, and not the share that the search stepped under. `lent` holds the squared
        deviations of the one extra row, which counts only if the plain fit `was_floored`.
        """
        if prior is None:
            return None
        if isinstance(prior, ImaginaryRows):
            bend = prior.bend / jnp.where(scale > 0, scale, 1)
            return prior._replace(rows=prior.rows * scale, bend=bend)
        covariance, rows = part.shrinkable_covariance, prior.rows / STEPPED_SHARE * scale
        # The components of a mixture within a component share its row.
        lent = None if lent is None else jnp.expand_dims(lent, range(1, rows.ndim))
        if prior.is_full:
            lent = diagonal(prior.target) if lent is None else lent
            lent = jnp.broadcast_to(lent, covariance.shape[:-1]) * was_floored
            # The row deviates only by the share of each column that the others do not explain.
            # More would swamp the thin directions of columns that are strongly correlated.
            precisions = (factor_of(covariance) ** 2).sum(-2)
            lent *= jnp.fmin(1 / (precisions * diagonal(covariance)), 1)
            target = covariance + diagonal_matrix(lent / (lent.shape[-1] + _SPARE_ROWS))
            return _covariance_prior(target, rows, 0.0)
        lent = prior.target if lent is None else jnp.broadcast_to(lent, covariance.shape)
        target = jnp.where(was_floored & (lent > 0), lent, covariance)
        rows = jnp.where(was_floored, rows / (1 + _SPARE_ROWS), rows)
        return _covariance_prior(target, rows, 0.0)

    return list(map(of_part, part_models(winner), searched, squares))


def _parameters_of_a_component(part: Model, covariance: Array | None) -> int:
    """Return how many parameters one component of `part` has, which sets where its cost levels off.

    They are counted as if nothing were shared, with each symmetric pair of a covariance once. A
    component with several covariances pays for each, so it gets the count for one of them.
    """
    fields, batch = part.declared_fields(), part.declared_fields()[0].batch
    entries = sum(field.values.size for field in fields if not isinstance(field.domain, Fixed))
    if covariance is None or covariance.ndim == len(batch) + 1:
        return max(entries // math.prod(batch), 1)
    d = covariance.shape[-1]
    return max(entries // math.prod(covariance.shape[:-2]) - d * (d - 1) // 2, 1)


def _covariance_prior(target: Array, rows: Array, bend: Number) -> CovariancePrior:
    """Return the prior of imaginary rows with the covariance `target` and the total weight `rows`.

    The search's prior and the kept one are both built here. The log-determinant of `target` is
    worked out once, so that `cost` need not do that at every step. `target` is `(..., d, d)` or
    `(..., d)`, for `rows` `(...)`.
    """
    is_full = target.ndim == rows.ndim + 2
    log_volume = log_determinant(factor_of(target)) if is_full else jnp.log(target).sum(-1)
    dtype = target.dtype
    return CovariancePrior(
        target=target, log_volume=log_volume, rows=rows.astype(dtype), bend=jnp.asarray(bend, dtype)
    )
