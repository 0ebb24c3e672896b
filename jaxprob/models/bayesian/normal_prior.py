"""The default prior of Bayesian Gaussians, which `normal.py` takes from a sample of the rows.

The prior needs the covariance that a component is expected to have. That of all the data would be
far too wide if the clusters lie far apart, and close ones would then be merged. So the rows are cut
into a few *cells*, and the covariance within those is pooled. The cuts follow from the rows alone,
and not from a key or from their order, so every start of a fit has the same prior.

A column may also have less spread than any Gaussian can describe. A component could sit on one
value of a rounded column, and a constant column has no spread at all. So the model treats each row
as blurred by noise of a known covariance, the `blur`. It is zero for ordinary measurements.

`x` is `(rows, d)`, with NaN for missing values, and `weights` `(rows,)` count rows of the data.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.gaussian.covariance import within_groups
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    matmul,
    outer,
    precision_cholesky,
)
from jaxprob.numerics.columns import (
    column_ranges,
    column_variances,
    group_means,
    split_missing,
    standardize,
)
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import first_max, ratio
from jaxprob.numerics.random.draws import pick

# The rows are cut into at most this many cells. With many more, a cell would be far narrower than a
# cluster.
_MOST_CELLS = 12
# A cell needs this many rows on average, and one more for each column.
_ROWS_FOR_A_CELL = 10
# Correlations are believed in full only from this many rows for each column.
_ROWS_FOR_A_CORRELATION = 4
# The step of rounding is looked for beside the values of this many rows.
_PROBES = 16
# A column counts as rounded if those values occur this many times on average.
_FEWEST_TIES = 3.0
# Rounding to a step `h` blurs a column by this share of `h**2`. Uniform noise has 1 / 12, under
# which a component on each value of a flag would still beat one that covers both.
_ROUNDING_VARIANCE = 1 / 6
# A constant column is blurred by this share of its value's square, or of 1 if it holds zeros.
_CONSTANT_VARIANCE = 1e-8
# A combination of columns with less than about this share of their variance is taken for constant,
# as that of a total and its parts is. It is blurred by this much.
_COLLINEAR_VARIANCE = 1e-4


class Scales(NamedTuple):
    """What the prior takes from the data. The two spreads are `(d, d)` if full, or else `(d,)`."""

    mean: Array  # (d,): that of all the rows
    variances: Array  # (d,): those of all the rows
    covariance: Array  # that which a component is expected to have, with the blur
    blur: Array
    is_constant: Array  # (d,)


def scales_of(x: Array, weights: Array, k: int, is_full: bool) -> Scales:
    """Measure the `Scales` of the rows, for a mixture of at most `k` components."""
    d, rows = x.shape[1], weights.sum()
    cells = _cells(lax.stop_gradient(x), lax.stop_gradient(weights), min(k, _MOST_CELLS))
    groups, mean = (
        within_groups(x, cells * weights[None], is_full),
        group_means(x, weights[None])[0],
    )
    low, high = column_ranges(weights, x)
    is_constant = ~(high > low)
    of_constants = _CONSTANT_VARIANCE * jnp.where(mean == 0, 1, mean**2)
    blur = jnp.where(is_constant, of_constants, _ROUNDING_VARIANCE * _steps(x, weights) ** 2)
    within = jnp.where(is_constant, 0, groups.variances) + blur
    covariance = within
    if is_full:
        trust = jnp.clip((rows - 1) / (_ROWS_FOR_A_CORRELATION * d), 0, 1)
        is_diagonal, units = jnp.eye(d, dtype=bool), outer(within**0.5, within**0.5)
        correlations = jnp.where(is_diagonal, 1, trust * groups.scatter.sum(0) / rows / units)
        of_collinear = _collinear_blur(correlations) * units
        covariance, blur = correlations * units + of_collinear, diagonal_matrix(blur) + of_collinear
    variances = jnp.maximum(column_variances(x, weights), within)
    return Scales(mean, variances, covariance, blur, is_constant)


def _cells(x: Array, weights: Array, most: int) -> Array:
    """Cut the rows into at most `most` cells, and return flags `(most, rows)` of their members.

    Each turn halves the cell that has the most scatter in any one column, at its mean there. Every
    row then goes to the nearest centre, as in a step of k-means. Missing values count nowhere.
    """
    z, observed = split_missing(standardize(x, weights))
    d, slots = x.shape[1], jnp.arange(most)[:, None]
    features = jnp.concatenate([observed, z, z * z], 1)
    # All columns have the same scatter at first, so this preference keeps rounding from choosing.
    preference = (1 - 0.01 * jnp.arange(d) / d)[None]

    def cut(new: Array, cell: Array) -> Array:
        """Return the cell `(rows,)` of each row, once the cell `new` has been cut from another."""
        seen, sums, squares = jnp.split(
            matmul((cell[None] == slots) * weights[None], features), 3, 1
        )
        centers = ratio(sums, seen)
        scatter = squares - sums * centers
        old, column = jnp.divmod(jnp.argmax(scatter * preference), d)
        reach = jnp.sqrt(jnp.maximum(ratio(scatter, seen)[old, column], 0))
        step = (reach * (jnp.arange(d) == column))[None]
        centers = jnp.where(
            slots == new, centers[old][None] + step, centers - step * (slots == old)
        )
        closeness = matmul(jnp.concatenate([-(centers**2), 2 * centers], 1), features[:, : 2 * d].T)
        is_open = (slots == new) | seen.any(1, keepdims=True)
        following = first_max(jnp.where(is_open, closeness, -jnp.inf), 0)[0]
        return jnp.where((new + 1) * (_ROWS_FOR_A_CELL + d) <= weights.sum(), following, cell)

    cell = loops.fori_loop(1, most, cut, jnp.zeros_like(weights, jnp.int32))
    return cell[None] == slots


def _steps(x: Array, weights: Array) -> Array:
    """Return `(d,)`: the step to which each column is rounded, or 0 if its values seldom repeat.

    The step is the least gap between any probed value and another. A column that is continuous but
    for one common value, such as zero, so gets a step that is too small to matter.
    """
    x, weights = lax.stop_gradient((x, weights))
    levels = (jnp.arange(_PROBES, dtype=weights.dtype) + 0.5) / _PROBES
    probes = jnp.concatenate([x[pick(weights, levels)], column_ranges(weights, x)])

    def compared(probe: Array) -> tuple[Array, Array]:
        """Return, for each column, the weight of the rows that equal `probe`, and the least gap."""
        gaps = jnp.where(weights[:, None] > 0, abs(x - probe[None]), jnp.nan)
        ties = matmul(weights, (gaps == 0).astype(weights.dtype))
        return ties, gaps.min(0, initial=jnp.inf, where=gaps > 0)

    ties, gaps = lax.map(compared, probes)
    is_rounded = ties.mean(0, where=ties > 0) >= _FEWEST_TIES
    return jnp.where(is_rounded & (gaps.min(0) < jnp.inf), gaps.min(0), 0)


def _collinear_blur(correlations: Array) -> Array:
    """Return a blur `(d, d)` of `_COLLINEAR_VARIANCE` in the directions that have no variance.

    With `e` for that constant, it is `e**2 inverse(correlations + e I)`. A direction of variance
    `v` gets `e**2 / (v + e)`, which is lost in rounding unless `v` is near `e`.
    """
    lifted = correlations + diagonal_matrix(_COLLINEAR_VARIANCE * diagonal(correlations))
    factor = _COLLINEAR_VARIANCE * precision_cholesky(lifted[None])[0]
    return matmul(factor.T, factor)
