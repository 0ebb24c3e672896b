"""Linear predictors: an intercept `(..., m)`, and coefficients `(..., p, m)` for `m` outputs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Basis
from jaxprob.core.requirements import require, require_shape
from jaxprob.core.result import Diagnostics, Status
from jaxprob.numerics.linalg import einsum
from jaxprob.numerics.newton import Newton


class Linear(NamedTuple):
    intercept: Array
    coefficients: Array

    @classmethod
    def of(cls, table: Array) -> "Linear":
        """Undo `table`."""
        return cls(table[..., 0], table[..., 1:].mT)

    @property
    def table(self) -> Array:
        """`(..., m, 1 + p)`."""
        return jnp.concatenate([self.intercept[..., None], self.coefficients.mT], -1)

    def check(self, batch: tuple[int, ...], outputs: str) -> None:
        require_shape("intercept", self.intercept, batch, outputs)
        require_shape("coefficients", self.coefficients, batch, "p", self.intercept.shape[-1])

    def check_values(self) -> None:
        for name, array in self._asdict().items():
            require(name, array, True, "finite")

    def at(self, covariates: Array) -> Array:
        """`(..., m)` for one row `(p,)`, and `(..., m, rows)` for `(rows, p)`."""
        if covariates.ndim == 1:
            return self.intercept + einsum("...pm,p->...m", self.coefficients, covariates)
        return self.intercept[..., None] + einsum("...pm,rp->...mr", self.coefficients, covariates)

    def in_basis(self, basis: Basis, undo: bool) -> "Linear":
        matrix = basis.matrix if undo else basis.inverse
        turned = einsum("ij,...jm->...im", matrix, self.coefficients)
        if undo:
            return Linear(Linear(self.intercept, turned).at(-basis.center), turned)
        return Linear(self.at(basis.center), turned)

    def bounds(self, radius: Array) -> tuple[Array, Array]:
        """The least and the greatest of each output, within that radius."""
        spread = radius * jnp.sqrt((self.coefficients**2).sum(-2))
        return self.intercept - spread, self.intercept + spread


def predictors(covariates: Array) -> Array:
    """`(1 + p, rows)`: ones, and then the columns of `(rows, p)`."""
    return jnp.pad(covariates.T, ((1, 0), (0, 0)), constant_values=1)


def weighted_gram(weights: Array, columns: Array) -> Array:
    """`(..., 1 + p, 1 + p)`, from weights `(..., rows)` and `predictors`."""
    weighted = weights[..., None, :] * jnp.expand_dims(columns, range(weights.ndim - 1))
    return einsum("...ir,jr->...ij", weighted, columns)


def diagnose(found: Newton) -> Diagnostics:
    flags = int(Status.COLLINEAR) * found.is_collinear.any()
    return Diagnostics(flags=flags + int(Status.SEPARATED) * found.is_separated.any())
