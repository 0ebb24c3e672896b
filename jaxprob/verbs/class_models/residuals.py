"""The verb `bivariate_residuals`, which finds the pairs of items that a class model fails to fit.

An *item* is a column of flags or of levels. A latent class model takes the items to be independent
within each class. For each pair, the table of their levels is compared with the table that the
model expects. All the tables are the blocks of one matrix, which has a *cell* for each level of
each item along both its axes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.models.tables.discrete.bernoulli import Bernoulli
from jaxprob.models.tables.discrete.categorical import Categorical
from jaxprob.models.wrappers.product import Product
from jaxprob.numerics.algebra.linalg import einsum, matmul, outer
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import posterior_mean
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.class_models.arguments import checked_class_model


@verb
def bivariate_residuals(
    model: Model | Fit,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Array:
    """Return `(d, d)`: Pearson's χ² of each pair of items, over its degrees of freedom.

    A value above about 4 suggests that the two items depend on each other within a class. That is a
    rule of thumb and no test. Each pair takes the rows in which both are observed, and the model's
    table for it has the sizes that the classes have among those rows. The diagonal is zero.

    Args:
        model: a mixture of `bernoulli` or `categorical` items, or its `Fit`. The columns of a
            product come part by part, in order of name, and any that is no item gets NaN.
        x: the data that it was fitted to, as are `weights`, `labels` and `covariates`.

    >>> model = jp.Mixture([1.0], jp.Bernoulli([[0.5, 0.5]]))
    >>> jp.bivariate_residuals(model, [[0, 0], [1, 1]] * 10).tolist()
    [[0.0, 20.0], [20.0, 0.0]]
    """
    checked = posterior_mean(checked_class_model(model, "bivariate_residuals"))
    levels = np.concatenate(list(map(_levels, _parts(checked.components))))
    if np.count_nonzero(levels) < 2:
        raise ValueError(
            "bivariate_residuals needs two or more items, in components that are bernoulli, "
            "categorical or a product with such parts"
        )
    size = checked.class_count() * len(levels) ** 2 + int(levels.sum()) ** 2
    require_size("the tables of all pairs", size, MOST_PARAMETERS, "take a marginal of fewer items")
    given = Block(x, covariates, weights=weights, labels=labels)
    rows = load_rows(checked, given, missing=missing)
    return rows.unless_invalid(_residuals(checked, *_tables(checked, rows)))


def _parts(components: Model) -> list[Any]:
    """Return the models of the parts of the `components`, in the order of the data's parts."""
    if not isinstance(components, Product):
        return [components]
    return [part for name in sorted(components.parts) for part in _parts(components.parts[name])]


def _levels(part: Model) -> np.ndarray:
    """Return how many levels each column of a `part` has, or 0 for one that is no item."""
    supports, is_items = (
        jax.tree.leaves(part.data_support()),
        isinstance(part, Bernoulli | Categorical),
    )
    return np.concatenate(
        [np.resize(each.values.levels if is_items else 0, each.columns or 1) for each in supports]
    )


def _cells(levels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the column and the level of each cell, given the number of `levels` of each column."""
    return np.nonzero(np.arange(levels.max())[None] < levels[:, None])


def _layout(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the levels `(d,)` of all the columns, and the column `(cells,)` of each cell."""
    levels = np.concatenate(list(map(_levels, _parts(model.components))))
    return levels, _cells(levels)[0]


@reduces_rows
def _tables(model: Any, rows: Rows) -> tuple[Array, Array]:
    """Return the observed tables `(cells, cells)`, and each pair's sizes of classes `(k, d, d)`."""
    e_step, (levels, column) = model.lone_e_step(Form(rows.may_have_missing)), _layout(model)
    belongs = column[:, None] == np.arange(len(levels))[None]

    def of_block(block: Block) -> tuple[Array, Array]:
        weights = block.weights
        posterior = jnp.where(weights[:, None] > 0, e_step.classify(block)[0], 0)
        pairs = zip(
            jax.tree.leaves(block.values), jax.tree.leaves(model.data_support()), strict=True
        )
        codes = jnp.concatenate([_as_codes(values, support) for values, support in pairs], 1)
        flags = (codes[:, column] == _cells(levels)[1][None]).astype(weights.dtype)
        observed = matmul(flags, belongs.astype(flags.dtype))
        in_class = (posterior * weights[:, None]).T[..., None] * observed[None]
        return matmul(flags.T * weights[None], flags), einsum("kra,rb->kab", in_class, observed)

    cost = e_step.cost(rows.width) + 2 * len(column) + model.class_count() * len(levels)
    return rows.total(of_block, block_size(cost))


def _as_codes(values: Any, support: Any) -> Array:
    """Return a block's part as `(rows, columns)`. Sequences are no items, so they give blanks."""
    if support.shape.is_sparse or not isinstance(values, jax.Array):
        raise ValueError("bivariate_residuals takes dense rows")
    return jnp.full((len(values), support.columns or 1), -1) if support.shape.order else values


@program
def _residuals(model: Any, seen: Array, sizes: Array) -> Array:
    """Compare the `seen` tables with those of classes of these `sizes`, which `_tables` gives."""
    levels, column = _layout(model)
    probs = jnp.concatenate(
        [_cell_probs(part) for part in _parts(model.components) if _levels(part).any()], 1
    )
    # A class of noise gives every level the same probability.
    noise = jnp.tile(jnp.asarray(1 / levels[column], probs.dtype), (len(sizes) - len(probs), 1))
    probs = jnp.concatenate([probs, noise])
    expected = (sizes[:, column][:, :, column] * outer(probs, probs)).sum(0)
    belongs = jnp.asarray(column[:, None] == np.arange(len(levels))[None], seen.dtype)
    terms = ratio((seen - expected) ** 2, expected)
    totals = matmul(matmul(belongs.T, terms), belongs)
    # A level that no row has, such as one beyond a column's own, adds no degree of freedom.
    spare = matmul((jnp.diag(seen) > 0).astype(seen.dtype), belongs) - 1
    is_known = outer(spare > 0, spare > 0) & (sizes.sum(0) > 0)
    residuals = jnp.where(is_known, (totals + totals.T) / 2 / outer(spare, spare), jnp.nan)
    return jnp.where(np.diag(levels > 0), 0, residuals)


def _cell_probs(part: Any) -> Array:
    """Return `(k, cells)`: the probability of each level of each item of a `part`, by class."""
    probs = (
        jnp.stack([1 - part.probs, part.probs], -1) if isinstance(part, Bernoulli) else part.probs
    )
    return probs[:, *_cells(_levels(part))]
