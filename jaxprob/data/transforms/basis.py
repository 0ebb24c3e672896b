"""Centring and whitening the covariates, so that float32 serves whatever their units."""

import copy
import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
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
# The radius is a norm of this order over the rows, which adds as a maximum does not.
_ORDER = 16
# The variance that whitening leaves a redundant covariate is below this.
_REDUNDANT = 1e-4


def in_own_basis(owner: Family | Model, data: _Data) -> _Data:
    """`data`, whose covariates are given in their basis. It reads them three times.

    A covariate that earlier ones explain becomes zero, or a fit would follow its rounding. An
    offset is only centred, so that its coefficient stays 1.
    """
    return with_basis(data, bases_of(owner, data)[0])


def bases_of(owner: Family | Model, data: Data) -> tuple[Basis | None, Basis | None]:
    """That of `in_own_basis`; and the same with the redundant covariates kept."""
    if (support := owner.covariate_support()) is None:
        return None, None
    center, unit = _center_and_unit(data.sum(_sums))
    require_size("the covariates' covariance", len(center) ** 2, MOST_PARAMETERS, "use fewer")
    is_offset = support.is_offset(len(center))
    products = data.sum(lambda rows: _products(rows, center, unit))
    whole = _whitening(center, unit, products, is_offset)
    powers = with_basis(data, whole).sum(lambda rows: _powers(rows, is_offset))
    return _completed(whole, powers, is_offset), whole


def magnifies_rounding(basis: Basis) -> Any:
    """Whether a model's rounding in the user's units may show in its scores."""
    center, matrix, inverse, _ = jax.tree.map(abs, on_host(basis))
    sizes = center + inverse.max(0)
    return (sizes[:, None] * matrix).sum(0).max() > NEGLIGIBLE_CANCELLATION


def with_basis(data: Any, basis: Basis | None) -> Any:
    if isinstance(data, Rows):
        return dataclasses.replace(data, basis=basis)
    data = copy.copy(data)
    data.basis = basis
    return data


def into(basis: Basis | None, origin: _Origin) -> _Origin:
    """A model for covariates in that basis. A family is as it was."""
    return _converted(origin, basis, False) if basis and isinstance(origin, Model) else origin


def out_of(basis: Basis | None, model: _Origin) -> _Origin:
    """Undo `into`."""
    return _converted(model, basis, True) if basis else model


@light_program
def _converted(model: Any, basis: Basis, undo: bool) -> Any:
    map_models(require_linear_in_covariates, model)
    return map_models(
        lambda part: part.in_covariate_basis(basis, undo), model, only=LinearInCovariates
    )


def _total(rows: Rows, function: Any) -> Any:
    """Of `function(covariates, weights)`, for rows or the positions that have covariates."""

    def of_block(block: Block) -> Any:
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
    def sums(covariates: Array, weights: Array) -> tuple[Array, Array, Array]:
        return weights.sum(), matmul(weights, covariates), matmul(weights, abs(covariates))

    return _total(rows, sums)


@light_program
def _center_and_unit(sums: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    return sums[1] / sums[0], unit_of(sums[2] / sums[0])


@reduces_rows
def _products(rows: Rows, center: Array, unit: Array) -> Array:
    def products(covariates: Array, weights: Array) -> Array:
        covariates = jnp.pad(
            (covariates - center[None]) / unit[None], ((0, 0), (1, 0)), constant_values=1
        )
        return matmul(covariates.T * weights[None], covariates)

    return _total(rows, products)


@light_program
def _whitening(center: Array, unit: Array, products: Array, is_offset: Any) -> Basis:
    """A constant or collinear column comes out near zero, which the M-step reports."""
    shift, squares = products[0, 1:] / products[0, 0], products[1:, 1:] / products[0, 0]
    covariance, center = squares - outer(shift, shift), center + shift * unit
    least = rounding_of(diagonal(squares)) + (jnp.finfo(center.dtype).eps * center / unit) ** 2
    is_constant = (diagonal(covariance) <= least) | is_offset
    scale = jnp.sqrt(jnp.where(is_constant, 1, diagonal(covariance)))
    correlation = covariance / outer(scale, scale) * outer(~is_constant, ~is_constant)
    margin = rounding_of(jnp.ones_like(scale)) * len(scale) ** 0.5
    correlation += jnp.diag(jnp.where(is_constant, 1, margin))
    factor = factor_of(correlation)
    scale = jnp.where(is_constant, abs(center) + (center == 0), scale * unit)
    scale = jnp.where(is_offset, 1, scale)
    inverse = square_root(correlation, factor).T * scale[None]
    return Basis(center, factor.T / scale[:, None], inverse, jnp.zeros((), center.dtype))


@reduces_rows
def _powers(rows: Rows, is_offset: Any) -> tuple[Array, Array, Array]:
    def powers(covariates: Array, weights: Array) -> tuple[Array, Array, Array]:
        covariates *= ~is_offset[None]
        terms = jnp.minimum(((covariates**2).sum(1) / _ORDER**2) ** (_ORDER // 2), 1e30)
        copies = jnp.where(weights > 0, jnp.maximum(weights, 1), 0)
        return weights.sum(), matmul(weights, covariates**2), (copies * terms).sum()

    return _total(rows, powers)


@light_program
def _completed(basis: Basis, powers: tuple[Array, Array, Array], is_offset: Any) -> Basis:
    return basis._replace(
        matrix=basis.matrix * ((powers[1] >= _REDUNDANT * powers[0]) | is_offset)[None],
        radius=_ORDER * jnp.minimum(powers[2], 1e38) ** (1 / _ORDER),
    )
