"""The verb `oblique`, which rotates a factor model to factors that may correlate.

It works on standardised `loadings` `(rank, d)`, after varimax (`rotation.py`). The new factors are
`axes @ z`, for the independent ones `z` and a matrix `axes` `(rank, rank)` whose rows have length
1. Then

    factor_correlations = axes @ axes.T
    structure = axes @ loadings
    pattern = inverse(axes).T @ loadings

The `structure` holds each factor's correlation with each column, and the `pattern` its coefficient
in each column. `_dual(axes)` is `inverse(axes).T`. `Oblique` is the record of these results, which
`summaries/summary.py` and `plot/matrices.py` show.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.factors.rotation import rotate
from jaxprob.numerics.algebra.linalg import diagonal, gram_precision_cholesky, matmul
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import choose
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.programs import program

# Oblimin stops after this many steps, if it has not converged by then.
_MOST_STEPS = 20_000
# Promax aims at the varimax loadings raised to this power, as R's `promax` does by default.
_PROMAX_POWER = 4


@pytree
class Oblique:
    """What `oblique` returns. All of it is on the scale of correlations.

    `summary`, `plot.loadings`, `transform` and `reconstruct` take it in place of a model.

    Attributes:
        pattern: `(rank, d)`, the coefficients of the factors in each column.
        factor_correlations: `(rank, rank)`.
        structure: `(rank, d)`, the correlation of each factor with each column.
        rotation: `(rank, rank)`, which turns the independent factors of `model` into these.
        model: the model, after varimax.
        method: as it was given.

    >>> jp.oblique(jp.FactorAnalyzer([0.0, 0.0], [[3.0, 0.0]], [16.0, 1.0])).pattern.shape
    (1, 2)
    """

    pattern: Array
    factor_correlations: Array
    structure: Array
    rotation: Any = None
    model: Any = None
    method: str = static(default="oblimin")

    def summary_arrays(
        self, at: Place, columns: list[Any], factors: list[str]
    ) -> Iterator[NamedArray]:
        """Yield the tables that `summary` lists in place of the model's own loadings.

        They are the pattern, and the correlation of each pair of factors, if there are any pairs.
        `columns` and `factors` are lists of names, with which `at` labels the entries. `within`
        keeps a confidence interval in the range of a correlation.
        """
        yield at.table("standardised loading", self.pattern.mT, columns, factors)
        one, other = np.triu_indices(len(factors), 1)
        if pairs := [(factors[a], factors[b]) for a, b in zip(one, other, strict=True)]:
            correlations = self.factor_correlations[..., one, other]
            yield at.array("factor correlation", correlations, pairs).within("correlation")


@verb
def oblique(model: Model, method: Literal["oblimin", "promax"] = "oblimin") -> Oblique:
    """Standardised loadings on factors that may correlate. The strongest factor comes first.

    Args:
        model: a `FactorAnalyzer`, or a product or a mixture that holds one. A mixture's results
            have a leading axis of components.
        method: `"oblimin"`, direct quartimin without Kaiser's normalisation, as in R's psych; or
            `"promax"`, with the power 4, as in R's `promax`.

    >>> model = jp.FactorAnalyzer(np.zeros(4), [[2.0, 2, 1, 1], [0, 0, 3**0.5, 3**0.5]], np.ones(4))
    >>> round(float(jp.oblique(model).factor_correlations[0, 1]), 3)
    0.5
    """
    one_of("method", method, ("oblimin", "promax"))
    nodes = jax.tree.leaves(checked_model(model), lambda node: isinstance(node, FactorAnalyzer))
    if (count := sum(isinstance(node, FactorAnalyzer) for node in nodes)) != 1:
        raise TypeError(f"oblique needs one factor model, and this model holds {count}")
    model = rotate(model)
    nodes = jax.tree.leaves(model, lambda node: isinstance(node, FactorAnalyzer))
    factors = next(node for node in nodes if isinstance(node, FactorAnalyzer))
    return Oblique(*_oblique(factors.loadings, factors.noise, method), model, method)


@program
def _oblique(loadings: Array, noise: Array, method: str) -> tuple[Array, Array, Array, Array]:
    """Return the pattern, the factor correlations, the structure and the axes.

    This is the compiled part of the verb. `loadings` `(..., rank, d)` and `noise` `(..., d)` are
    the model's own after varimax, with any leading axes. `method` is `"oblimin"` or `"promax"`.
    `_oblimin` or `_promax` finds the axes.
    """

    def of_one(loadings: Array, noise: Array) -> tuple[Array, ...]:
        """Standardise one component's loadings by its columns' deviations, and rotate them.

        The factors are then ordered by the variance that each explains, greatest first, and signed
        so that no row of the pattern has a negative sum.
        """
        loadings = loadings * jax.lax.rsqrt(noise + (loadings**2).sum(0))[None]
        axes = (_oblimin if method == "oblimin" else _promax)(loadings)
        pattern, structure = matmul(_dual(axes), loadings), matmul(axes, loadings)
        order = jnp.argsort(-(pattern * structure).sum(1))
        signs = jnp.where(pattern.sum(1, keepdims=True) < 0, -1, 1)
        pattern, axes, structure = (
            (matrix * signs)[order] for matrix in (pattern, axes, structure)
        )
        return pattern, matmul(axes, axes.T), structure, axes

    of_all = jnp.vectorize(of_one, signature="(r,d),(d)->(r,d),(r,r),(r,d),(r,r)")
    return of_all(loadings, noise)


def _dual(rows: Array) -> Array:
    """Return `inverse(rows @ rows.T) @ rows`, the transpose of the pseudo-inverse of `rows`.

    A square matrix gives its inverse, transposed. So this takes the axes to the matrix that makes
    the pattern, and back. `factor` whitens `rows @ rows.T`.
    """
    factor = gram_precision_cholesky(rows[None])[0]
    return matmul(factor.T, matmul(factor, rows))


def _of_length_one(rows: Array) -> Array:
    """Scale each row to length 1, as axes must be for their factors to have unit variance.

    Promax and each step of oblimin make their matrices `(rank, rank)` into valid axes by this.
    """
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


def _promax(varimax: Array) -> Array:
    """Return the axes whose pattern is nearest to a power of the `varimax` loadings, up to scale.

    The power shrinks small loadings toward zero. Least squares gives the matrix that maps the
    loadings to that target, and the axes are its dual. `varimax` is `(rank, d)`, and
    `_dual(varimax).T` is its pseudo-inverse.
    """
    target = varimax * abs(varimax) ** (_PROMAX_POWER - 1)
    return _of_length_one(_dual(_of_length_one(matmul(target, _dual(varimax).T))))


class _Point(NamedTuple):
    """One iterate of oblimin."""

    axes: Array  # (rank, rank): a row of length 1 for each factor
    criterion: Array  # (): the quartimin criterion there
    gradient: Array  # (rank, rank): its gradient, less what would change the rows' lengths


def _oblimin(loadings: Array) -> Array:
    """Return the axes that minimise the quartimin criterion, by Jennrich's gradient projection.

    The criterion sums `pattern[i]**2 * pattern[j]**2 / 4` over the columns and all `i != j`. It is
    small when each column loads on one factor. `size` is its scale, which sets the tolerances.
    """

    def at(axes: Array) -> _Point:
        """Return the iterate at `axes`: those, the criterion there, and its gradient in them.

        The gradient leaves out the part that would change the lengths of the axes.
        """
        dual = _dual(axes)
        pattern = matmul(dual, loadings)
        others = (pattern**2).sum(0, keepdims=True) - pattern**2
        gradient = -matmul(matmul(pattern, (pattern * others).T), dual)
        gradient -= diagonal(matmul(gradient, axes.T))[:, None] * axes
        return _Point(axes, (pattern**2 * others).sum() / 4, gradient)

    def step(state: tuple[Array, _Point, Array]) -> tuple[Array, _Point, Array]:
        """Try one step down the gradient, and raise the rate if it is kept or halve it if not.

        The state is the number of steps, the present iterate and the rate. Rounding can hide a
        step's gain. So it is kept if the criterion rose by no more than rounding, and the gradient
        has not turned back.
        """
        count, now, rate = state
        trial = at(_of_length_one(now.axes - rate * now.gradient))
        is_kept = trial.criterion <= now.criterion + rounding_of(size)
        is_kept &= (trial.gradient * now.gradient).sum() > 0
        return count + 1, choose(is_kept, trial, now), rate * jnp.where(is_kept, 1.25, 0.5)

    def goes_on(state: tuple[Array, _Point, Array]) -> Array:
        """Continue until the gradient is only rounding, or the rate or the steps run out.

        The state is the number of steps, the present iterate and the rate.
        """
        is_steep = abs(state[1].gradient).max() > rounding_of(size) / 8
        return (state[0] < _MOST_STEPS) & is_steep & (state[2] * size > 1e-4)

    size, identity = (loadings**4).sum(), jnp.eye(len(loadings), dtype=loadings.dtype)
    return loops.while_loop(goes_on, step, (jnp.int32(0), at(identity), 1 / size))[1].axes
