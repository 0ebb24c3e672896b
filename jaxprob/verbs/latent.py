"""The verbs `transform` and `reconstruct`, which go from rows to their factors and back.

They take any model that is `HasFactors` (`protocol/capabilities.py`), alone or as the components of
a mixture: a factor model, or ICA, whose factors are called sources. `rank` is the number of
factors. Users call them, and so does `sklearn/decomposition.py`.

A `rotation` `(..., rank, rank)` comes from `oblique`. It turns the model's independent factors `z`
into the correlated factors `rotation @ z`, which the user then sees. It is `None` for a plain
model.

A model's `factor_map` gives the mean `(..., d)` and the matrices `(..., rank, d)` that take factors
to rows, where `...` is any axes of components.
"""

import math
from typing import Any, Protocol, runtime_checkable

import jax
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.loading import load_rows
from jaxprob.models.wrappers.mixture.base import MixtureBase
from jaxprob.models.wrappers.product import Product
from jaxprob.numerics.algebra.linalg import einsum, factor_of, matmul
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasFactors
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import merge_axes
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.support import REALS, Support
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.tracing import rearranged
from jaxprob.runtime.types import DataLike


@runtime_checkable
class Rotated(Protocol):
    """What these verbs need of the result of `oblique`, which they take in place of a model."""

    model: Any  # the model, whose own factors are independent
    rotation: Any  # (..., rank, rank): turns those into the correlated factors


def _with_factors(model: Model) -> HasFactors:
    """Return the model that has the factors: `model` itself, or one inside it. Raise if none has.

    For a mixture that is its components, with their leading axis. A product of just one part is
    opened too, since a schema gives one for a frame that holds only measurements.
    """
    if isinstance(model, MixtureBase):
        return _with_factors(model.components)
    if isinstance(model, Product) and len(model.parts) == 1:
        return _with_factors(*model.parts.values())
    if not isinstance(model, HasFactors):
        raise ValueError(
            f"a {type(model).__name__} has no factors or sources: fit ppca, factor_analyzer or ica"
        )
    return model


def _unrotated(model: Model | Rotated) -> tuple[Model, Any]:
    """Return the checked model, and the rotation that came with it, or `None`.

    Both verbs begin with this, since they take either a plain model or the result of `oblique`,
    which is `Rotated` and holds a model beside its rotation.
    """
    if isinstance(model, Rotated) and not isinstance(model, Model):
        return checked_model(model.model), model.rotation
    return checked_model(model), None


@verb
def transform(
    model: Model | Rotated,
    x: DataLike,
    *,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Array:
    """Return `(n, rank)`: the sources of the rows `x` `(n, d)`, or their factors' posterior means.

    A mixture gives `(n, k, rank)`: the factors under each of its components. The result of
    `oblique` gives the scores on its correlated factors.

    >>> model = jp.FactorAnalyzer([0.0, 0.0], [[1.0, 1.0]], [1.0, 1.0])
    >>> jp.transform(model, [[3.0, 3.0], [6.0, np.nan]]).round().tolist()
    [[2.0], [3.0]]
    """
    given = Block(x, covariates)
    model, rotation = _unrotated(model)
    _latent_shape(model)  # Refuse a model without factors before any data is read.
    return _transform(model, rotation, load_rows(model, given, missing=missing))


@maps_rows
def _transform(model: Model, rotation: Array | None, rows: Rows) -> Array:
    """Return the factors `(rows, ..., rank)` of each row, where `...` is any axes of components.

    `factors_of` takes a stack, which has exactly one leading axis. So the axes of the components
    are merged into one for that call, and restored in its result. The E-step is built only to size
    the blocks.
    """
    missing = rows.may_have_missing
    components = merge_axes(stack(_with_factors(model)), len(_latent_shape(model)))

    def encode(block: Block, _: Array) -> Array:
        """Return the factors `(rows, ..., rank)` of one block. Its index is not needed."""
        z = components.factors_of(*jax.tree.leaves(block.values), missing).swapaxes(0, 1)
        z = z.reshape(-1, *_latent_shape(model))
        return z if rotation is None else einsum("...ij,n...j->n...i", rotation, z)

    return rows.map(encode, model.lone_e_step(Form(missing)).block_rows(rows.width))


@verb
def reconstruct(model: Model | Rotated, z: Any, *, missing: bool = True) -> Array:
    """Return the rows `(n, d)` that the factors or sources `z` `(n, rank)` give, without noise.

    A mixture takes `(n, k, rank)` and gives `(n, k, d)`: a row from each of its components.

    >>> jp.reconstruct(jp.FactorAnalyzer([0.0, 1.0], [[1.0, 2.0]], [1.0, 1.0]), [[2.0]]).tolist()
    [[2.0, 5.0]]
    """
    (model, rotation), z = _unrotated(model), read_array(z, "z")
    shape = _latent_shape(model)
    if len(shape) > 1:
        if z.shape[1:] != shape:
            raise ValueError(
                f"z must have shape (n, {str(shape)[1:]} for this mixture, not {z.shape}"
            )
        z = rearranged(lambda factors: factors.reshape(len(factors), -1), z)
    # The factors are loaded as a table of data is, with a mixture's components side by side.
    support = Support.of_table(REALS, math.prod(shape), complete_for="reconstruct")
    return _reconstruct(model, rotation, load_rows(support, Block(z), name="z", missing=missing))


@maps_rows
def _reconstruct(model: Model, rotation: Array | None, rows: Rows) -> Array:
    """Return the rows `(rows, ..., d)` that some factors give, as `z @ matrices + mean`.

    This is the program of `reconstruct`. `rows` holds the user's factors `z`, with a mixture's
    components side by side. Any `rotation` has made those factors correlated, so the matrices undo
    it first.
    """
    mean, matrices = _with_factors(model).factor_map()
    if rotation is not None:
        # Undo the rotation R. The transpose of its inverse is inv(R @ R.T) @ R.
        whitening = factor_of(matmul(rotation, rotation.mT))
        matrices = matmul(matmul(whitening.mT, whitening), matmul(rotation, matrices))
    z = rows.decode(rows.parts).values.reshape(-1, *matrices.shape[:-1])
    return einsum("n...i,...id->n...d", z, matrices) + mean[None]


def _latent_shape(model: Model) -> tuple[int, ...]:
    """Return the shape of one row's factors: any axes of components, and then the rank.

    The verbs check and reshape the factors by this. A model that has none is refused.
    """
    return _with_factors(model).factor_map()[1].shape[:-1]
