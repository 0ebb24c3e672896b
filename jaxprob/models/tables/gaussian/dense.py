"""The direct quadratic forms, which subtract each component's mean first, so that nothing cancels.

A quadratic form (`quadratic.py`) does the arithmetic of the E-step of `k` Gaussians or t's on `d`
columns. It holds their means `(k, d)`, and a `row_cost` of working values for each row, which sets
the size of a block. Its methods are these:

- `measure` takes a block `(rows, d)`. It returns `Distances`: the squared Mahalanobis distances
  `(k, rows)`, the covariances' log-determinants, the number of entries measured, and the working
  values `hidden`, which the other methods take back.
- `moments` returns the M-step's `Moments`: the totals of the `responsibilities` and of the
  `weights`, and the weighted sums of the deviations and of their products. Both arguments are
  `(k, rows)`, and they differ only for a t, which weighs outliers down.
- `noise` draws centred normal rows, for `sample`. `component` `(rows,)` says whose covariance each
  has.
- `missing_means` and `missing_noise` give `impute` the conditional means of missing values, and
  centred draws about those. Both are `(rows, d)`, and only the missing entries are used.

`FullForm` holds full covariances, with the lower-triangular `factor` that whitens each.
`DiagonalForm` holds `variances` `(k, d)`, and takes NaN if `missing` is set. It then leaves those
values out of its sums (`skips_missing`), unless hard EM counts them as observed at the mean.

`covariance.py` chooses when to use them. They are the reference that the faster forms must agree
with. `fitting/solvers/nearest.py` also measures distances for k-means with `DiagonalForm`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.gaussian.quadratic import Distances, Moments, QuadraticForm
from jaxprob.numerics.algebra.linalg import (
    einsum,
    log_determinant,
    matmul,
    precision_cholesky,
    square_root,
)
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.batching import map_components
from jaxprob.numerics.execution.platform import is_on_cpu

# Up to this many columns, drawing with a gathered matrix for each row costs less than a matrix
# product for each component. Blocks this narrow are also transposed once before they are measured.
_NARROW = 8
# Up to this many columns, the triangular product is faster written out, as one fused kernel.
_WRITTEN_OUT = 4


class FullForm(QuadraticForm):
    """Full covariances `(k, d, d)`, on complete rows.

    `factor` is the lower-triangular matrix that whitens each covariance.
    """

    def __init__(self, mean: Array, covariance: Array) -> None:
        """Keep the means `(k, d)` and covariances `(k, d, d)`, and find each whitening `factor`."""
        self.mean, self.covariance = mean, covariance
        self.factor = precision_cholesky(covariance)
        self.row_cost = 3 * mean.size

    def measure(self, block: Array) -> Distances:
        """Return the distances `|factor @ (x - mean)|**2`.

        The deviations `x - mean` `(k, d, rows)` are kept as `hidden`, for `moments`.
        """
        d = block.shape[1]
        # A narrow block is transposed once, or each kernel that reads it would stride across rows.
        columns = lax.optimization_barrier(block.T) if d <= _NARROW else block.T
        deviations = columns[None] - self.mean[..., None]
        if d <= _WRITTEN_OUT:
            terms = [
                [self.factor[:, i, j, None] * deviations[:, j] for j in range(i + 1)]
                for i in range(d)
            ]
            squared: Any = sum(sum(row) ** 2 for row in terms)
        else:
            squared = (matmul(self.factor, deviations) ** 2).sum(1)
        log_det = log_determinant(self.factor)[:, None]
        return Distances(squared, log_det, block.shape[1], deviations)

    def moments(self, hidden: Array, weights: Array, responsibilities: Array) -> Moments:
        """Sum the deviations `hidden` `(k, d, rows)`, and their outer products, under `weights`."""
        weighted = hidden * weights[:, None]
        return Moments(
            share=responsibilities.sum(1, keepdims=True),
            weight=weights.sum(1, keepdims=True),
            first=weighted.sum(2),
            second=einsum("kir,kjr->kij", weighted, hidden),
        )

    def roots(self) -> Array:
        """Return the Cholesky roots `(k, d, d)`, from `factor` and with no second factorisation."""
        return square_root(self.covariance, self.factor)

    def noise(self, key: Array, component: Array) -> Array:
        """Multiply standard normal rows by the Cholesky root of each row's component.

        Wide rows loop
        over the components, so that no array holds a `(d, d)` matrix for each row.
        """
        k, d = self.mean.shape
        roots = self.roots()
        normal = jax.random.normal(key, (len(component), d), self.mean.dtype)
        if d <= _NARROW:
            return (roots[component] * normal[:, None]).sum(2)

        def color(index: Array, result: Array) -> Array:
            """Give the rows of component `index` its covariance, and keep the rest of `result`."""
            return jnp.where((component == index)[:, None], matmul(normal, roots[index].T), result)

        return loops.fori_loop(0, k, color, normal)


class DiagonalForm(QuadraticForm):
    """Diagonal covariances, given as `variances` `(k, d)`.

    `missing` says that blocks may hold NaN. A missing value is then left out of every sum, which
    integrates it out. If `hard` is set too, it counts as observed at the component's mean.
    """

    def __init__(self, mean: Array, variances: Array, missing: bool, hard: bool) -> None:
        """Keep the parameters. `hard` asks to count each missing value as observed at the mean.

        An accelerator works on all the components at once, so there a row costs more.
        """
        self.mean, self.variances = mean, variances
        self.missing, self.skips_missing = missing, missing and not hard
        self.row_cost = 4 * sum(mean.shape) + (0 if is_on_cpu() else 2 * mean.size)

    def _deviations(self, block: Array, mean: Array) -> Array:
        """Return `block - mean` `(rows, d)` for one component, with zeros for missing values.

        `mean` is `(d,)`. `measure` and `moments` sum these, so a missing value adds nothing to
        either.
        """
        filled = jnp.where(jnp.isnan(block), mean[None], block) if self.missing else block
        return filled - mean[None]

    def measure(self, block: Array) -> Distances:
        """Return the distances `sum((x - mean)**2 / variances)`.

        A CPU takes the components in turn, to stay in cache. So `hidden` is just the block, and
        `moments` finds the deviations again.
        """

        def distances(component: tuple[Array, Array]) -> Array:
            """Return `(rows,)` for one `component`: its mean, and `1 / sqrt(variances)`."""
            mean, scale = component
            return ((self._deviations(block, mean) * scale[None]) ** 2).sum(1)

        squared = map_components(distances, (self.mean, lax.rsqrt(self.variances)), block.size)
        logs = jnp.log(self.variances)
        if not self.skips_missing:
            return Distances(squared, logs.sum(1, keepdims=True), block.shape[1], block)
        observed = (~jnp.isnan(block)).astype(block.dtype)
        return Distances(squared, matmul(logs, observed.T), observed.sum(1)[None], block)

    def moments(self, hidden: Array, weights: Array, responsibilities: Array) -> Moments:
        """Sum the deviations of the block `hidden`, and their squares, under `weights`.

        Every field is `(k, d)`, since each column counts only the rows in which it is observed.
        """

        def of_component(component: tuple[Array, Array]) -> tuple[Array, Array]:
            """Return the two sums `(d,)` of one `component`: its mean, and its rows' weights."""
            mean, row_weights = component
            deviations = self._deviations(hidden, mean)
            return matmul(row_weights, deviations), matmul(row_weights, deviations**2)

        def column_totals(row_weights: Array) -> Array:
            """Total `row_weights` `(k, rows)` over the rows that count in each column.

            The result is `(k, d)`. All rows count, unless missing values are skipped.
            """
            if self.skips_missing:
                return matmul(row_weights, (~jnp.isnan(hidden)).astype(hidden.dtype))
            return jnp.broadcast_to(row_weights.sum(1, keepdims=True), self.mean.shape)

        first, second = map_components(of_component, (self.mean, weights), hidden.size)
        return Moments(column_totals(responsibilities), column_totals(weights), first, second)

    def noise(self, key: Array, component: Array) -> Array:
        """Scale standard normal rows by the standard deviations of each row's `component`."""
        scale = jnp.sqrt(self.variances)[component]
        return scale * jax.random.normal(key, scale.shape, scale.dtype)

    def missing_means(self, hidden: Array, responsibilities: Array) -> Array:
        """Return the components' means, averaged by each row's `responsibilities` `(k, rows)`.

        Within a component the columns are independent, so the observed ones do not move its mean.
        """
        return matmul(responsibilities.T, self.mean)

    def missing_noise(self, key: Array, hidden: Array, component: Array) -> Array:
        """Draw plain noise, since a row's observed columns tell nothing of its missing ones."""
        return self.noise(key, component)
