"""Gaussians that hold the lower Cholesky factor of their covariance, as `scale_tril`.

A network's head gives such a factor `L`. Its covariance `L @ L.T` may be too near to singular for
float32 to hold, so nothing here forms it. This file has the domain of the factor, and the
*quadratic forms* (`quadratic.py`) that do the arithmetic of an E-step from it. Arrays are stacked,
with a first axis of `k` components, and a *root* is any `R` with `R @ R.T` for the covariance
(`numerics/algebra/roots.py`).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.gaussian.dense import FullForm
from jaxprob.models.tables.gaussian.quadratic import Distances, Moments, QuadraticForm
from jaxprob.numerics.algebra.linalg import diagonal, einsum, matmul
from jaxprob.numerics.algebra.roots import observe, triangular_inverse, with_positive_diagonal
from jaxprob.numerics.constraints.bijectors import Free, move_roots
from jaxprob.numerics.constraints.domains import Covariances, Domain
from jaxprob.numerics.constraints.masks import mean_of_copies
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.namespaces import namespace_of


class Triangles(Covariances):
    """The domain of lower Cholesky factors, which are tied along their first `shared_axes`."""

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise unless the matrices are zero above their diagonal, and positive on it."""
        row, column = np.indices(values.shape[-2:])
        rule = "finite, and 0 above its diagonal: transpose an upper factor"
        require(name, values, (row >= column) | (values == 0), rule)
        require(name, values, (row != column) | (values > 0), "positive on its diagonal")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Multiply each factor by a free triangle, whose diagonal is positive."""
        return move_roots(free, name, values, self.shared_axes)

    def add(self, values: Array, change: Array) -> Array:
        """Add an extrapolated `change`, and turn any column whose diagonal has become negative."""
        return with_positive_diagonal(values + change)

    def standardize(self, values: Array, change: Array) -> Array:
        """Return the whitened change of the covariance, over the standard error of one row."""
        whitened = matmul(triangular_inverse(values), change)
        return (whitened + whitened.mT) * 0.5**0.5

    def tie(self, values: Any) -> Any:
        """Return `values` with each tied factor replaced by the mean of its copies."""
        return mean_of_copies(values, range(self.shared_axes))

    def restored(self, values: Array, source: Array, mask: Array) -> Array:
        """Put back the fixed entries. The result is a Cholesky factor whatever the others are."""
        return jnp.where(mask, source, values)


class RootLocation(Domain):
    """The domain of a mean, which moves in the standard deviations of the factor `root`."""

    def __init__(self, root: Array) -> None:
        self.root = root

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return the means `values` plus the root times their free parameters."""
        return values + matmul(self.root, free(name, values.shape)[..., None])[..., 0]

    def standardize(self, values: Array, change: Array) -> Array:
        """Whiten a `change` in the mean, so that its length is a Mahalanobis distance."""
        return (triangular_inverse(self.root) * change[..., None, :]).sum(-1)


def covariance_of(model: Any) -> Any:
    """Return `L @ L.T` for the `scale_tril` of a Gaussian, which its `covariance` reads as."""
    root = namespace_of(model.scale_tril).tril(model.scale_tril)
    return matmul(root, root.mT)


def triangular_form(mean: Array, scale_tril: Array, missing: bool, hard: bool) -> QuadraticForm:
    """Return the quadratic form of a stack, for blocks that may hold NaN if `missing`.

    With `hard`, a missing value counts as observed at its conditional mean.
    """
    root = with_positive_diagonal(scale_tril)
    return _MissingRootForm(mean, root, hard) if missing else _RootForm(mean, root)


class _RootForm(FullForm):
    """Full covariances on complete rows, whose whitening `factor` is the inverse of their root."""

    def __init__(self, mean: Array, root: Array) -> None:
        self.mean, self.root, self.factor = mean, root, triangular_inverse(root)
        self.row_cost = 3 * mean.size

    def roots(self) -> Array:
        return self.root


class Conditional(NamedTuple):
    """Each row's distribution under each component, given its observed entries."""

    deviations: Array  # (k, rows, d): x - mean, with conditional means for the missing values
    root: Array  # (k, rows, d, d): of the conditional covariance, which is 0 where x is observed
    squared: Array  # (k, rows): the Mahalanobis distance of the observed entries
    log_det: Array  # (k, rows): that of their covariance


def conditioned(mean: Array, root: Array, block: Array) -> Conditional:
    """Condition the Gaussians on each row of `block` `(rows, d)`, one observed entry at a time."""
    is_seen = ~jnp.isnan(block)
    errors = jnp.where(is_seen[None], jnp.nan_to_num(block)[None] - mean[:, None], 0)

    def take_column(now: Conditional, column: Array) -> tuple[Conditional, None]:
        """Condition on the entry of each row in this `column`, if it is observed."""
        variance, gain, rest = observe(now.root, column)
        is_used = is_seen[None, :, column]
        error = jnp.where(is_used, errors[..., column] - now.deviations[..., column], 0)
        variance = jnp.where(is_used, variance, 1)
        later = Conditional(
            deviations=now.deviations + gain * error[..., None],
            root=jnp.where(is_used[..., None, None], rest, now.root),
            squared=now.squared + error**2 / variance,
            log_det=now.log_det + jnp.log(variance),
        )
        return later, None

    zeros = jnp.zeros_like(errors)
    roots = jnp.broadcast_to(root[:, None], (*errors.shape, root.shape[-1]))
    first = Conditional(deviations=zeros, root=roots, squared=zeros[..., 0], log_det=zeros[..., 0])
    last = loops.scan(take_column, first, jnp.arange(block.shape[1]))[0]
    return last._replace(
        deviations=jnp.where(is_seen[None], errors, last.deviations),
        root=jnp.where(is_seen[None, ..., None], 0, last.root),
    )


class _MissingRootForm(QuadraticForm):
    """Full covariances on rows that may hold NaN. What `measure` keeps is a `Conditional`."""

    def __init__(self, mean: Array, root: Array, hard: bool) -> None:
        self.mean, self.root, self.hard = mean, root, hard
        self.row_cost = 4 * root.size

    def measure(self, block: Array) -> Distances:
        """Return the distances of the observed entries. With `hard`, all the columns count."""
        found = conditioned(self.mean, self.root, block)
        if self.hard:
            log_det = 2 * jnp.log(diagonal(self.root)).sum(1, keepdims=True)
            return Distances(found.squared, log_det, block.shape[1], found)
        dims = (~jnp.isnan(block)).sum(1, dtype=block.dtype)[None]
        return Distances(found.squared, found.log_det, dims, found)

    def moments(self, hidden: Conditional, weights: Array, responsibilities: Array) -> Moments:
        """Sum the filled deviations, and add the missing values' conditional covariances."""
        weighted = hidden.deviations * weights[..., None]
        second = einsum("kri,krj->kij", weighted, hidden.deviations)
        if not self.hard:
            roots = hidden.root * responsibilities[..., None, None]
            second += einsum("krin,krjn->kij", roots, hidden.root)
        totals = responsibilities.sum(1, keepdims=True), weights.sum(1, keepdims=True)
        return Moments(*totals, weighted.sum(1), second)

    def missing_means(self, hidden: Conditional, responsibilities: Array) -> Array:
        """Return the filled rows, averaged over the components by their `responsibilities`."""
        return einsum("kr,krd->rd", responsibilities, self.mean[:, None] + hidden.deviations)

    def missing_noise(self, key: Array, hidden: Conditional, component: Array) -> Array:
        """Draw centred noise with the conditional covariance of each row, under its `component`."""
        roots = hidden.root[component, jnp.arange(len(component))]
        return (roots * jax.random.normal(key, roots.shape[:2], roots.dtype)[:, None]).sum(2)
