"""A prior on covariances: each component gets so many more rows, spread as a fixed target is."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.gaussian.covariance import Ellipsoids, within_groups
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.correlations import without_chance_correlations
from jaxprob.numerics.algebra.linalg import (
    diagonal_matrix,
    factor_of,
    log_determinant,
    matmul,
    outer,
)
from jaxprob.numerics.constraints.domains import Domain, Fixed
from jaxprob.numerics.functions.logspace import has_vanished, ratio
from jaxprob.protocol.capabilities import HasPriorOption, TakesPrior
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model
from jaxprob.runtime.errors import numeric_option
from jaxprob.runtime.numeric_options import is_number


class Prior(NamedTuple):
    target: Array  # (k, d), or (k, d, d)
    rows: Array  # (k,)

    def _target_like(self, spread: Array) -> Array:
        return diagonal_matrix(self.target) if spread.ndim > self.target.ndim else self.target

    def rows_for(self, weights: Array) -> Array:
        """Shaped as `weights` `(k, ...)`. A component that saw nothing is left as it is."""
        rows = jnp.expand_dims(self.rows, range(1, weights.ndim))
        return jnp.where(has_vanished(weights), 0, rows)

    def added_to(self, moments: Moments) -> Moments:
        rows = self.rows_for(moments.share.max(1, keepdims=True))
        scatter = self._target_like(moments.second)
        scatter *= jnp.expand_dims(rows, range(2, scatter.ndim))
        return moments._replace(share=moments.share + rows, second=moments.second + scatter)

    def shrunk(self, variances: Array, weights: Array) -> Array:
        """Estimates `(k, d)` from so many rows, `(k, d)` or `(k, 1)`."""
        rows = self.rows_for(weights)
        return ratio(weights * variances + rows * self.target, weights + rows, variances)

    def log_density(self, spread: Array) -> Array:
        """That of its rows under these stacked covariances, up to a constant."""
        if spread.ndim == 3:
            factor = factor_of(spread)
            terms = matmul(factor, self._target_like(spread)) * factor
            each = log_determinant(factor) + terms.sum((1, 2))
        else:
            variances = Ellipsoids(self.target, spread).variances
            each = (jnp.log(variances) + self.target / variances).sum(1)
        return -(self.rows * each).sum() / 2


class ShrinkingModel(Model, TakesPrior):
    """A model with the fields `prior` and `prior_rows`, which a `ShrinkingFamily` fills."""

    prior: Any
    prior_rows: Any

    @property
    def covariance_prior(self) -> tuple[Array | None, Array | None]:
        return self.prior, self.prior_rows

    def with_covariance_prior(self, target: Array | None, rows: Array | None) -> Self:
        return self.with_parameters({"prior": target, "prior_rows": rows})

    def prior_log_density(self) -> Array | float:
        prior, spread = prior_of(self), self.shrinkable_covariance
        return 0.0 if prior is None or spread is None else prior.log_density(spread)


def by_column(spread: Array, mean: Array) -> Array:
    """Return a covariance or a scale as it is, or a spherical one repeated for each column."""
    return jnp.broadcast_to(spread[..., None], mean.shape) if spread.ndim < mean.ndim else spread


def prior_of(model: Any) -> Prior | None:
    """From a stack with the fields `prior` and `prior_rows`. With no rows given, it has one."""
    if model.prior is None:
        return None
    if model.prior_rows is not None:
        return Prior(model.prior, model.prior_rows)
    is_used = model.prior.reshape(len(model.prior), -1).any(1)
    return Prior(model.prior, is_used.astype(model.prior.dtype))


def prior_domain(model: Any) -> dict[str, Any]:
    """For `refined`, if the `prior` of a model with a `mean` is a matrix."""
    is_matrix = model.prior is not None and model.prior.ndim > model.mean.ndim
    return {"prior": (Fixed(Domain()), ("d", "d"))} if is_matrix else {}


def pooled_covariance(x: Array, weights: Array, is_full: bool) -> Array:
    """Return the covariance `(d, d)`, or the variances `(d,)`, within the groups `(k, rows)`."""
    groups = within_groups(x, ratio(weights, weights.sum()), is_full)
    if not is_full:
        return groups.variances
    counts, is_apart = groups.observed.sum(0), 1 - jnp.eye(x.shape[1], dtype=x.dtype)
    is_constant = has_vanished(counts * groups.variances)
    scales = jnp.where(is_constant, 0, jnp.where(is_constant, 1, counts) ** -0.5)
    between = is_apart * groups.scatter.sum(0) * outer(scales, scales)
    return without_chance_correlations(between + jnp.diag(groups.variances), weights.sum())


class ShrinkingFamily(Family[M], HasPriorOption):
    """A family with the option `prior`, whose models have the fields `prior` and `prior_rows`.

    Each start would find its own target, in its own groups. A fit sets `_target` to the first's.
    """

    prior: Any
    _target: Array | None = None
    numeric_options: ClassVar[tuple[str, ...]] = ("prior", "_target")

    def check_prior_option(self) -> None:
        vars(self)["prior"] = numeric_option("prior", self.prior)

    @property
    def has_prior_rows(self) -> bool:
        return is_number(self.prior)

    @property
    def has_given_prior(self) -> bool:
        return self.has_prior_rows or self.prior is True

    def prior_of_a_start(self, target: Callable[[], Array], count: int) -> dict[str, Array]:
        """For a stack of `count` models. `target()` is that of this start's groups."""
        if not self.has_prior_rows:
            return {}
        shared = target() if self._target is None else self._target
        rows = jnp.full(count, self.prior, shared.dtype)
        return {"prior": jnp.broadcast_to(shared, (count, *shared.shape)), "prior_rows": rows}
