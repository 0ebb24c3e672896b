"""The model `ICA`: rows that are linear mixtures of independent sources.

It is not fitted by EM (see `family.py`), so its E-step only scores and draws rows. A source is
*absent* if its row of `unmixing` and its column of `mixing` are zero. A fit under a trace leaves
such sources past the rank of the data.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.ica import densities
from jaxprob.models.ica.entropy import log_cosh
from jaxprob.numerics.algebra.linalg import (
    diagonal_matrix,
    einsum,
    exponential,
    leading_signs,
    log_volume,
    matmul,
    outer,
)
from jaxprob.numerics.algebra.matching import cheapest_pairing
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.requirements import require
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Alignable, HasFactors
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import constant, parameter
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import REALS, Support
from jaxprob.runtime.tracing import rearranged

SUPPORT = Support.of_table(REALS, complete_for="ICA")
"""The data that ICA takes: a table of real numbers, of any width, with no missing value."""


@pytree
class ICA(Model, Alignable, HasFactors):
    """Rows whose `k` sources `(x - mean) @ unmixing.T` are independent.

    Source `s` has the density `1 / (pi b cosh(s / b))` for its scale `b`; a light-tailed one is
    `b` times an even mixture of unit normals at -1 and +1. With fewer sources than columns,
    `log_prob` is the density within the span of `mixing`, of each row's image there.

    Attributes:
        mean: `(d,)`.
        unmixing: `(k, d)`.
        mixing: `(d, k)`, with `unmixing @ mixing` the identity. A source that is zero in both is
            absent.
        scales: `(k,)`; 1 by default.
        light: `(k,)`, 1 for a light-tailed source and 0 for a heavy-tailed one; 0 by default.

    >>> model = jp.ICA([0.0], [[0.5]], [[2.0]])
    >>> round(float(np.exp(jp.log_prob(model, [0.0])[0]) * np.pi), 4)
    0.5
    """

    mean: Array = parameter("real", "d")
    unmixing: Array = parameter("real", "k", "d")
    mixing: Array = constant("real", "d", "k")
    scales: Any = constant("positive", "k", default=None)
    light: Any = constant("real", "k", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, default in (("scales", 1.0), ("light", 0.0)):
            if getattr(self, name) is None:
                object.__setattr__(self, name, np.full(jnp.shape(self.unmixing)[:-1], default))

    def check_values(self) -> None:
        """Check the fields, that `light` holds flags, and that `unmixing @ mixing` is the identity.

        The product must be zero for absent sources. An entry may be off by 1% of the sum of the
        sizes of its terms, or by 0.01 if that is more.
        """
        super().check_values()
        require("light", self.light, np.isin(self.light, (0, 1)), "0 or 1")
        product, size = self.unmixing @ self.mixing, abs(self.unmixing) @ abs(self.mixing)
        identity = np.eye(product.shape[-1]) * self.unmixing.any(-1)[..., None]
        is_close = abs(product - identity) <= 0.01 * np.maximum(size, 1)
        require("unmixing @ mixing", product, is_close, "the identity")

    def data_support(self) -> Support:
        return Support.of_table(REALS, self.mean.shape[-1], complete_for=SUPPORT.complete_for)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _SourceEStep(self)

    def moved_by_free(self, free: Free) -> "ICA":
        """Move the mean along the sources, and multiply `unmixing` by the exponential of a matrix.

        The sources so mix only among themselves, and the span of `mixing` stays. `mixing` is
        multiplied by the inverse, and absent sources stay absent.
        """
        shift = matmul(self.mixing, free("mean", self.scales.shape)[..., None])[..., 0]
        is_present = (self.unmixing != 0).any(-1)
        change = free("unmixing", (*self.scales.shape, self.scales.shape[-1]))
        change = jnp.where(outer(is_present, is_present), change, 0)
        forward, backward = exponential(change), exponential(-change)
        unmixing, mixing = matmul(forward, self.unmixing), matmul(self.mixing, backward)
        return ICA(self.mean + shift, unmixing, mixing, self.scales, self.light)

    def aligned_with(self, reference: "ICA", sample: Sample | None) -> "ICA":
        """Reorder the sources and flip their signs, to match those of `reference`.

        Sources are paired by the sizes of the entries of `unmixing @ reference.mixing`.
        """
        overlaps = matmul(self.unmixing, reference.mixing).T
        order = cheapest_pairing(-abs(overlaps))
        signs = leading_signs(jnp.take_along_axis(overlaps, order[:, None], axis=1))
        unmixing, mixing = self.unmixing[order] * signs, self.mixing[:, order] * signs.T
        return ICA(self.mean, unmixing, mixing, self.scales[order], self.light[order])

    def mean_vector(self) -> Array:
        return jnp.asarray(self.mean)

    @property
    def _root(self) -> Array:
        """A square root `(d, k)` of the covariance: `mixing`, times each source's deviation."""
        return self.mixing * (self.scales * densities.deviation(self.light))[None]

    def covariance_matrix(self) -> Array:
        return matmul(self._root, self._root.T)

    def marginal(self, columns: Columns) -> Model:
        raise ValueError("some columns of an ICA model are no ICA model: draw them with sample")

    def factors_of(self, block: Array, missing: bool) -> Array:
        return matmul(block[None] - self.mean[:, None], self.unmixing.mT)

    def factor_map(self) -> tuple[Array, Array]:
        return self.mean, rearranged(lambda mixing: mixing.mT, self.mixing)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        sources = [f"source {index}" for index in range(self.mixing.shape[-1])]
        yield at.table("mixing", self.mixing, columns, sources)


def log_stretch(mixing: Array) -> Array:
    """Return the log of the factor by which one `mixing` `(d, k)` stretches volumes of sources.

    That is `log det(mixing.T @ mixing) / 2`, over the sources that are present. An absent source is
    given a unit vector along an extra axis, so that it adds nothing.
    """
    is_absent = (mixing == 0).all(0)
    units = jnp.ones_like(mixing[:, :1])
    if mixing.shape[0] == mixing.shape[1]:
        # Columns of data in very different units would drown each other. The volume of a square
        # matrix is a determinant, so each column's unit can be divided out and added back.
        units = jax.lax.stop_gradient(jnp.where(is_absent.any(), 1, abs(mixing).max(1)[:, None]))
    padded = jnp.concatenate([mixing / units, diagonal_matrix(is_absent.astype(mixing.dtype))])
    return log_volume(padded) + jnp.log(units).sum()


class _SourceEStep(EStep):
    """Scores and draws rows under a stack of ICA models. It has no statistics."""

    def __init__(self, model: ICA) -> None:
        self.model = model
        self.row_cost = 2 * (model.mean.size + model.scales.size)

    def infer(self, block: Block) -> tuple[Array, None]:
        """Add the log-densities of the sources that are present, and subtract the `log_stretch`."""
        model = self.model
        unmixing, is_present = model.unmixing / model.scales[..., None], model.unmixing.any(2)
        z = einsum("kid,krd->kir", unmixing, block.values[None] - model.mean[:, None])
        logs = densities.log_density(model.light[..., None], log_cosh(z), z * z)
        stretch = jax.lax.map(log_stretch, model.mixing * model.scales[:, None])
        return jnp.where(is_present[..., None], logs, 0).sum(1) - stretch[:, None], None

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw each row's sources, and mix them by the matrix of its own model in the stack."""
        model = self.model
        sources = densities.draw(key, model.light[component]) * model.scales[component]
        shares = jax.nn.one_hot(component, len(model.mean), dtype=sources.dtype)
        return model.mean[component] + einsum("rk,ri,kdi->rd", shares, sources, model.mixing)
