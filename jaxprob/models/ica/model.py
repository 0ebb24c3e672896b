"""The model `ICA`: rows that are linear mixtures of independent sources.

The `k` sources of a row `x` are `unmixing @ (x - mean)`, and `mixing` `(d, k)` maps them back. Each
has a scale in `scales` `(k,)`, and a flag in `light` `(k,)` that chooses a light-tailed density
over a heavy-tailed one (`densities.py`). A source is *absent* if its row of `unmixing` and its
column of `mixing` are zero. A fit under a trace leaves such sources past the rank of the data.

The model is not fitted by EM (see `family.py`), so its E-step `_SourceEStep` only scores and draws
rows. That holds a `model` which is a *stack*: its arrays have a further first axis of several
models, and in its `einsum`s that axis is `k`. The moments and `marginal` serve the *verbs* (the
public functions), and take one model.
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
    inverse,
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
from jaxprob.protocol.parameters.parametric import Masks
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
        """Fill in the defaults: a scale of 1 and heavy tails for every source."""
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
        """Describe the data that it takes: `d` real columns, with no missing value."""
        return Support.of_table(REALS, self.mean.shape[-1], complete_for=SUPPORT.complete_for)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the object that scores and draws rows under this stack.

        Other models read from `form` whether values may be missing, and from `hard` what hard EM
        maximises over. ICA takes only complete rows and is not fitted by EM, so it ignores both.
        """
        return _SourceEStep(self)

    def moved_by_free(self, free: Free) -> "ICA":
        """Return the model moved by unconstrained parameters, which gradient fits work in.

        `free(name, shape)` gives those. The mean moves along the sources, and `unmixing` is
        multiplied by the exponential of a matrix. The sources so mix only among themselves, and the
        span of `mixing` stays. `mixing` is multiplied by the inverse, and absent sources stay
        absent.
        """
        shift = matmul(self.mixing, free("mean", self.scales.shape)[..., None])[..., 0]
        is_present = (self.unmixing != 0).any(-1)
        change = free("unmixing", (*self.scales.shape, self.scales.shape[-1]))
        change = jnp.where(outer(is_present, is_present), change, 0)
        forward, backward = exponential(change), exponential(-change)
        unmixing, mixing = matmul(forward, self.unmixing), matmul(self.mixing, backward)
        return ICA(self.mean + shift, unmixing, mixing, self.scales, self.light)

    def with_fixed_entries(self, source: "ICA", masks: Masks) -> "ICA":
        """Put back the fixed entries of `source`, and have `mixing` undo the new `unmixing`."""
        model = super().with_fixed_entries(source, masks)
        is_absent = (model.unmixing == 0).all(-1).astype(self.mixing.dtype)
        product = matmul(model.unmixing, self.mixing) + diagonal_matrix(is_absent)
        return model.with_parameters({"mixing": matmul(self.mixing, inverse(product))})

    def aligned_with(self, reference: "ICA", sample: Sample | None) -> "ICA":
        """Reorder the sources and flip their signs, to match those of `reference`.

        The distribution stays the same, and the bootstrap can then compare its refits. Sources are
        paired by the sizes of the entries of `unmixing @ reference.mixing`, so `sample` is unused.
        `cheapest_pairing` solves that assignment, and `leading_signs` gives each pair's sign.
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
        """A root `(d, k)` of the covariance: `mixing`, times each source's standard deviation.

        `covariance_matrix` multiplies it by its transpose. `densities.deviation` is the standard
        deviation of a source's density at a scale of 1.
        """
        return self.mixing * (self.scales * densities.deviation(self.light))[None]

    def covariance_matrix(self) -> Array:
        """Return the covariance `(d, d)` of a row, from its root: `mixing` with scaled columns."""
        return matmul(self._root, self._root.T)

    def marginal(self, columns: Columns) -> Model:
        raise ValueError("some columns of an ICA model are no ICA model: draw them with sample")

    def factors_of(self, block: Array, missing: bool) -> Array:
        """Return the sources `(models, rows, k)` of a `block` `(rows, d)`, under a stack.

        The verb `transform` calls this. ICA takes no missing values, so it ignores the flag
        `missing`.
        """
        return matmul(block[None] - self.mean[:, None], self.unmixing.mT)

    def factor_map(self) -> tuple[Array, Array]:
        """Return the mean and the matrix `(..., k, d)` by which `reconstruct` makes rows.

        `rearranged` transposes by NumPy where it can, so that nothing is compiled. A row is
        `mean + sources @ matrix`.
        """
        return self.mean, rearranged(lambda mixing: mixing.mT, self.mixing)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the mean and the mixing matrix for `summary`.

        `at` knows the user's names of the columns, which label the entries. Sources are numbered.
        """
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        sources = [f"source {index}" for index in range(self.mixing.shape[-1])]
        yield at.table("mixing", self.mixing, columns, sources)


def log_stretch(mixing: Array) -> Array:
    """Return the log of the factor by which one `mixing` `(d, k)` stretches volumes of sources.

    The log-density of a row is that of its sources, less this. It is
    `log det(mixing.T @ mixing) / 2`, over the sources that are present. An absent source is given a
    unit vector along an extra axis, so that it adds nothing.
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
        """Keep the stack `model`, and say how much memory a row takes.

        `row_cost` is about how many numbers a row needs at once, and sets the size of a block.
        """
        self.model = model
        self.row_cost = 2 * (model.mean.size + model.scales.size)

    def infer(self, block: Block) -> tuple[Array, None]:
        """Return the log-densities `(models, rows)` of a block, and nothing for any statistics.

        Each is the sum over the present sources `z`, taken at a scale of 1, less the log of the
        factor by which the scaled `mixing` stretches volumes.
        """
        model = self.model
        unmixing, is_present = model.unmixing / model.scales[..., None], model.unmixing.any(2)
        z = einsum("kid,krd->kir", unmixing, block.values[None] - model.mean[:, None])
        logs = densities.log_density(model.light[..., None], log_cosh(z), z * z)
        stretch = jax.lax.map(log_stretch, model.mixing * model.scales[:, None])
        return jnp.where(is_present[..., None], logs, 0).sum(1) - stretch[:, None], None

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw `(rows, d)`, each row from the model in the stack that its `component` names.

        The sources are drawn and then mixed. No covariates are used.
        """
        model = self.model
        sources = densities.draw(key, model.light[component]) * model.scales[component]
        shares = jax.nn.one_hot(component, len(model.mean), dtype=sources.dtype)
        return model.mean[component] + einsum("rk,ri,kdi->rd", shares, sources, model.mixing)
