"""Centring and whitening the covariates, so that float32 serves whatever their units.

A `Basis` (`protocol/blocks.py`) gives `p` covariates the coordinates
`(covariates - center) @ matrix`, which have about unit covariance. `Rows.decode` applies it to each
block. `fitting/units.py` and the standard errors find one here, and move models `into` it and
`out_of` it. An *offset* is a covariate whose coefficient is fixed at 1, and a covariate is
*redundant* if it is constant or the earlier ones explain it.

A basis also has the `inverse` of its matrix, and a `radius` that bounds the length of any row's
coordinates, by which EM limits its steps. `is_offset` `(p,)` flags the offsets. `Data` is `Rows` in
memory, or a `Stream` of them. The *owner* is the family or model that will take it.
"""

import copy
import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.numerics.algebra.linalg import diagonal, factor_of, matmul, outer, square_root
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.numerics.units import unit_of
from jaxprob.protocol.blocks import Basis, Block
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.e_step import NEGLIGIBLE_CANCELLATION
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model, map_models, require_linear_in_covariates
from jaxprob.protocol.support import NO_EXPOSURE
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import on_host

_Data = TypeVar("_Data", bound=Data)
_Origin = TypeVar("_Origin")
# A basis's radius bounds the rows' distances from the centre by their norm of this order. Unlike
# their maximum, that comes from a sum, and so adds over blocks, chunks and devices.
_ORDER = 16
# The variance that whitening leaves a redundant covariate is below this.
_REDUNDANT = 1e-4


def in_own_basis(owner: Family | Model, data: _Data) -> _Data:
    """Return `data` with a basis for its covariates, if `owner` takes any. It takes three passes.

    A redundant covariate becomes zero, or a fit would follow its rounding. An offset is only
    centred, so that its coefficient stays 1.
    """
    return with_basis(data, bases_of(owner, data)[0])


def bases_of(owner: Family | Model, data: Data) -> tuple[Basis | None, Basis | None]:
    """Return a basis that zeroes the redundant covariates, and one that keeps them.

    A fit works in the first. The standard errors go back through the second, which shows the
    coefficients that the data leaves undecided. Both are `None` if `owner` takes no covariates, and
    only the first has its radius. The three passes find the mean, the covariance, and the sizes of
    the covariates once they are whitened.
    """
    if (support := owner.covariate_support()) is None:
        return None, None
    center, unit = _center_and_unit(data.sum(_sums))
    require_size("the covariates' covariance", len(center) ** 2, MOST_PARAMETERS, "use fewer")
    is_offset = support.is_offset(len(center))
    products = data.sum(lambda rows: _products(rows, center, unit))
    whole = _whitening(center, unit, products, is_offset, support.choices)
    powers = with_basis(data, whole).sum(lambda rows: _powers(rows, is_offset))
    return _completed(whole, powers, is_offset), whole


def magnifies_rounding(basis: Basis) -> Any:
    """Return whether rounding a model's coefficients in the user's units may show in its scores.

    A whitened coordinate has a size of about 1, but in those units it is a sum of terms that
    cancel. The test is on the total size of those terms, for covariates of their usual size. If it
    holds, a fit scores its model again after converting it back.
    """
    center, matrix, inverse, _ = jax.tree.map(abs, on_host(basis))
    sizes = center + inverse.max(0)
    return (sizes[:, None] * matrix).sum(0).max() > NEGLIGIBLE_CANCELLATION


def with_basis(data: Any, basis: Basis | None) -> Any:
    """Return a copy of `Rows` or of a `Stream` that gives its covariates in `basis`, or in none.

    The stored covariates are not changed. A fit passes `None` to score its model again in the
    user's own units.
    """
    if isinstance(data, Rows):
        return dataclasses.replace(data, basis=basis)
    data = copy.copy(data)
    data.basis = basis
    return data


def into(basis: Basis | None, origin: _Origin) -> _Origin:
    """Convert `origin`, if it is a model, to take covariates in `basis`.

    `origin` is the model or the family that a fit begins from. A family has no coefficients, so it
    comes back unchanged, as anything does if `basis` is `None`.
    """
    # The flag is `undo`.
    return _converted(origin, basis, False) if basis and isinstance(origin, Model) else origin


def out_of(basis: Basis | None, model: _Origin) -> _Origin:
    """Convert a model that takes covariates in `basis` back to the user's own, undoing `into`.

    A `basis` of `None` changes nothing.
    """
    # The flag is `undo`.
    return _converted(model, basis, True) if basis else model


@light_program
def _converted(model: Any, basis: Basis, undo: bool) -> Any:
    """Move each model in `model` that has coefficients into `basis`, or with `undo` out of it.

    This is the work of `into` and `out_of`. The distribution stays the same, and only the
    coefficients change. `map_models` reaches the inner models of mixtures and other wrappers. One
    that reads covariates, but is not `LinearInCovariates` and so cannot be converted, raises an
    error.
    """
    map_models(require_linear_in_covariates, model)
    return map_models(
        lambda inner: inner.in_covariate_basis(basis, undo), model, only=LinearInCovariates
    )


def _total(rows: Rows, function: Any) -> Any:
    """Return the sum over the blocks of `function(covariates, weights)`, with no gradient.

    It gets `(m, p)` and `(m,)`, with a line for each row, or for each position of sequences. A line
    with a missing covariate, or an offset of -inf (decoded as `NO_EXPOSURE`), is zeros, and has no
    weight. Each of the three passes of `bases_of` is such a sum.
    """

    def of_block(block: Block) -> Any:
        """Flatten a block's covariates to lines, blank the unusable ones, and apply `function`."""
        covariates = lax.stop_gradient(block.covariates)
        covariates = covariates.reshape(len(covariates), -1, covariates.shape[-1])
        is_known = ~jnp.isnan(covariates).any(2)
        for column in {column for support in rows.supports for column in support.offsets}:
            is_known &= covariates[..., column] != NO_EXPOSURE
        weights = (lax.stop_gradient(block.weights)[:, None] * is_known).ravel()
        return function(
            jnp.where(is_known[..., None], covariates, 0).reshape(len(weights), -1), weights
        )

    return rows.total(of_block, block_size(4 * rows.width))


@reduces_rows
def _sums(rows: Rows) -> tuple[Array, Array, Array]:
    """Return the total weight, and weighted sums `(p,)` of the covariates and of their sizes.

    Sizes are absolute values. This is the first pass of `bases_of`, which gives each covariate's
    mean and scale.
    """

    def sums(covariates: Array, weights: Array) -> tuple[Array, Array, Array]:
        return weights.sum(), matmul(weights, covariates), matmul(weights, abs(covariates))

    return _total(rows, sums)


@light_program
def _center_and_unit(sums: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    """Return, from `_sums`, each covariate's mean and a unit in which it can safely be squared.

    `sums` is the total weight, and the weighted sums `(p,)` of the covariates and of their absolute
    values. The unit is near the mean absolute value, so squares in it neither overflow nor vanish.
    """
    return sums[1] / sums[0], unit_of(sums[2] / sums[0])


@reduces_rows
def _products(rows: Rows, center: Array, unit: Array) -> Array:
    """Return the weighted sum of `outer(z, z)`, where `z` is `[1, (covariates - center) / unit]`.

    It is `(1 + p, 1 + p)`. Its first row holds the total weight, and the sums of the deviations.
    `_whitening` finds the covariance from it. `center` `(p,)` is a first mean, and `unit` `(p,)`
    keeps the squares within range.
    """

    def products(covariates: Array, weights: Array) -> Array:
        covariates = jnp.pad(
            (covariates - center[None]) / unit[None], ((0, 0), (1, 0)), constant_values=1
        )
        return matmul(covariates.T * weights[None], covariates)

    return _total(rows, products)


@light_program
def _whitening(
    center: Array,
    unit: Array,
    products: Array,
    is_offset: Any,
    choices: tuple[tuple[int, ...], ...],
) -> Basis:
    """Return the basis that whitens covariates with these `_products`, as yet with no radius.

    `products` is the weighted sum of `outer(z, z)` for `z = [1, (covariates - center) / unit]`,
    where `center` is a first mean that is corrected here.

    The basis standardises each column, and then applies the inverse Cholesky factor of the
    correlations. So a coordinate is what the earlier covariates leave unexplained of its own. A
    constant or collinear column comes out near zero, which the M-step reports. `is_offset` is
    `(p,)`, and `choices` lists the covariates of each part that uses only some.
    """
    shift, squares = products[0, 1:] / products[0, 0], products[1:, 1:] / products[0, 0]
    covariance, center = squares - outer(shift, shift), center + shift * unit
    # A column is constant if its variance is within the rounding of the sums and of its values.
    # Such columns, and offsets, are left out of the correlations.
    least = rounding_of(diagonal(squares)) + (jnp.finfo(center.dtype).eps * center / unit) ** 2
    is_constant = (diagonal(covariance) <= least) | is_offset
    scale = jnp.sqrt(jnp.where(is_constant, 1, diagonal(covariance)))
    correlation = covariance / outer(scale, scale) * outer(~is_constant, ~is_constant)
    # A margin on the diagonal keeps collinear columns from breaking the factorisation.
    margin = rounding_of(jnp.ones_like(scale)) * len(scale) ** 0.5
    correlation += jnp.diag(jnp.where(is_constant, 1, margin))
    matrix, inverse = _decorrelation(correlation, choices)
    # A constant column is divided by its own size, which leaves its rounding near zero.
    scale = jnp.where(is_constant, abs(center) + (center == 0), scale * unit)
    scale = jnp.where(is_offset, 1, scale)
    return Basis(
        center=center,
        matrix=matrix / scale[:, None],
        inverse=inverse * scale[None],
        radius=jnp.zeros((), center.dtype),
    )


def _decorrelation(correlation: Array, choices: tuple[tuple[int, ...], ...]) -> tuple[Array, Array]:
    """Return a matrix `(p, p)` that decorrelates standardised covariates, and its inverse.

    The coordinates at the positions of each of the `choices` must depend on its covariates alone.
    So a covariate is freed only of those that every part which uses it uses too. Covariates with
    the same users form a group, and those with the most users go first. Without choices there is
    one group, and the matrix is the inverse Cholesky factor.
    """
    count = len(correlation)
    users = [frozenset(c for c in choices if place in c) for place in range(count)]
    identity = jnp.eye(count, dtype=correlation.dtype)
    matrix = inverse = identity
    for group in sorted(dict.fromkeys(users), key=len, reverse=True):
        own = np.flatnonzero([each == group for each in users])
        earlier = np.flatnonzero([each > group for each in users])
        order, first = np.r_[earlier, own], len(earlier)
        among = correlation[np.ix_(order, order)]
        factor = factor_of(among)
        matrix = matrix.at[np.ix_(order, own)].set(factor[first:].T)
        # The group's covariates are its coordinates, less what the earlier covariates put in those.
        rest = identity[:, own] - matmul(inverse[:, earlier], factor[first:, :first].T)
        inverse = inverse.at[:, own].set(matmul(rest, square_root(among, factor)[first:, first:].T))
    return matrix, inverse


@reduces_rows
def _powers(rows: Rows, is_offset: Any) -> tuple[Array, Array, Array]:
    """Return three sums over `rows`, which have a basis, leaving out the offsets.

    They are the total weight, the weighted squares `(p,)` of the whitened covariates `z`, and the
    sum of `(|z| / _ORDER) ** _ORDER`. The squares show which covariates are redundant, and the last
    sum gives the radius, as a norm of high order that bounds the largest `|z|`. In that sum, each
    row with weight counts at least once, so that the radius bounds even a light one.
    """

    def powers(covariates: Array, weights: Array) -> tuple[Array, Array, Array]:
        covariates *= ~is_offset[None]
        terms = jnp.minimum(((covariates**2).sum(1) / _ORDER**2) ** (_ORDER // 2), 1e30)
        copies = jnp.where(weights > 0, jnp.maximum(weights, 1), 0)
        return weights.sum(), matmul(weights, covariates**2), (copies * terms).sum()

    return _total(rows, powers)


@light_program
def _completed(basis: Basis, powers: tuple[Array, Array, Array], is_offset: Any) -> Basis:
    """Return `basis` with its redundant coordinates zeroed and its radius set, from `_powers`.

    `powers` is the total weight, the weighted squares `(p,)` of the whitened covariates `z`, and
    the sum of `(|z| / _ORDER) ** _ORDER`. A coordinate is redundant if its variance came out far
    below 1. The root of the last sum gives a bound on the largest `|z|`.
    """
    return basis._replace(
        matrix=basis.matrix * ((powers[1] >= _REDUNDANT * powers[0]) | is_offset)[None],
        radius=_ORDER * jnp.minimum(powers[2], 1e38) ** (1 / _ORDER),
    )
