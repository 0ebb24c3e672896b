"""A prior on covariances, which adds imaginary rows to each component in the M-step.

The imaginary rows lie about the component's own mean, and their covariance is the prior's *target*.
So they draw the component's covariance toward the target, and leave its mean alone:

    covariance = (scatter + rows * target) / (weight + rows)

A user asks for this with a family's option `prior`. The *search*, which races many starts of a fit,
adds one of its own through `TakesPrior`, to keep components from collapsing. Gaussians, t's, factor
models, regressions and the models in `models/sequences/linear_gaussian/` all use this file. A
*stack* is a model whose arrays have a first axis of `k` components.

- `Prior` holds a stack's `target`, as variances `(k, d)` or matrices `(k, d, d)`, and its numbers
  of `rows` `(k,)`. It does the arithmetic.
- `ShrinkingModel` is the base of the models. They keep the target in the field `prior`, and the
  number in `prior_rows`. Their `shrinkable_covariance` is what the prior acts on, if anything.
- `ShrinkingFamily` is the base of their families, whose option `prior` is the number of rows. The
  target is then found from the data, and `_target` holds it if all starts are to share one.

`has_vanished` flags weights that are zero or near underflow. `ratio(a, b, otherwise)` is `a / b`,
or `otherwise`, by default 0, where `b` is zero.
"""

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
    """The imaginary rows of a stack of `k` components."""

    target: Array  # (k, d) or (k, d, d): their variances, or their covariance
    rows: Array  # (k,): how many there are

    def _target_like(self, spread: Array) -> Array:
        """Return the target in a shape that combines with the stacked covariances `spread`.

        Variances become diagonal matrices if `spread` is full, and otherwise nothing changes.
        """
        return diagonal_matrix(self.target) if spread.ndim > self.target.ndim else self.target

    def rows_for(self, weights: Array) -> Array:
        """Return the number of imaginary rows, in the shape of the real rows' `weights` `(k, ...)`.

        Where the weight is zero there are none, so a component that saw nothing is left as it is.
        """
        rows = jnp.expand_dims(self.rows, range(1, weights.ndim))
        return jnp.where(has_vanished(weights), 0, rows)

    def added_to(self, moments: Moments) -> Moments:
        """Return the statistics of a Gaussian's M-step, with the imaginary rows added.

        `moments.second` is the real rows' summed products of deviations, and gains `rows * target`.
        `moments.share` is the weight by which the M-step divides those, and gains `rows`. The sums
        that set the mean are left alone.
        """
        rows = self.rows_for(moments.share.max(1, keepdims=True))
        scatter = self._target_like(moments.second)
        scatter *= jnp.expand_dims(rows, range(2, scatter.ndim))
        return moments._replace(share=moments.share + rows, second=moments.second + scatter)

    def shrunk(self, variances: Array, weights: Array) -> Array:
        """Average estimated `variances` `(k, d)` with the target, each by its number of rows.

        `weights` is that of the real rows behind the estimates, `(k, d)` or `(k, 1)`.

        Factor models and regressions apply their prior in this way, after an M-step without it.
        """
        rows = self.rows_for(weights)
        return ratio(weights * variances + rows * self.target, weights + rows, variances)

    def log_density(self, spread: Array) -> Array:
        """Return the log-likelihood of the imaginary rows under the stacked covariances `spread`.

        Up to a constant, that is `-rows / 2 * (log det spread + trace(inverse(spread) @ target))`.

        `spread` is `(k, d, d)`, `(k, d)` or `(k,)`. `factor_of` gives the matrices that whiten it,
        and `Ellipsoids` only repeats a spherical one for each column. The result is one total for
        the stack. It joins the objective, which the M-step then never lowers.
        """
        if spread.ndim == 3:
            factor = factor_of(spread)
            terms = matmul(factor, self._target_like(spread)) * factor
            costs = log_determinant(factor) + terms.sum((1, 2))
        else:
            variances = Ellipsoids(self.target, spread).variances
            costs = (jnp.log(variances) + self.target / variances).sum(1)
        return -(self.rows * costs).sum() / 2


class ShrinkingModel(Model, TakesPrior):
    """A model with the fields `prior` and `prior_rows`, which a `ShrinkingFamily` fills."""

    prior: Any  # the target, or `None` for no prior
    prior_rows: Any  # the number of imaginary rows, or `None` for one

    @property
    def covariance_prior(self) -> tuple[Array | None, Array | None]:
        """The target, or `None` for no prior, and the number of rows, or `None` for one.

        A fit reads the first start's target by this, to give it to all the starts. A model that is
        rebuilt from another copies the prior by it.
        """
        return self.prior, self.prior_rows

    def with_covariance_prior(self, target: Array | None, rows: Array | None) -> Self:
        """Return a copy with this prior. The search puts its own on, and takes it off, by this.

        `target` is the covariance of the imaginary rows, and `rows` their number. `None` for both
        removes the prior.
        """
        return self.with_parameters({"prior": target, "prior_rows": rows})

    def prior_log_density(self) -> Array | float:
        """Return what a stack's prior adds to the log-likelihood in EM's objective, or 0.

        The term is the log-likelihood of the imaginary rows, up to a constant. `prior_of` gives
        their `Prior`, or `None`.
        """
        prior, spread = prior_of(self), self.shrinkable_covariance
        return 0.0 if prior is None or spread is None else prior.log_density(spread)


def by_column(spread: Array, mean: Array) -> Array:
    """Return a covariance or a t's scale in the form that a prior acts on.

    A full or diagonal `spread` is returned as it is. A spherical one has fewer axes than `mean`
    `(..., d)`, and is repeated for each column.
    """
    return jnp.broadcast_to(spread[..., None], mean.shape) if spread.ndim < mean.ndim else spread


def prior_of(model: Any) -> Prior | None:
    """Return the `Prior` of a stacked `ShrinkingModel`, or `None` if it has none.

    Without `prior_rows`, each component has one imaginary row, or none if its target is all zeros.
    """
    if model.prior is None:
        return None
    if model.prior_rows is not None:
        return Prior(model.prior, model.prior_rows)
    is_used = model.prior.reshape(len(model.prior), -1).any(1)
    return Prior(model.prior, is_used.astype(model.prior.dtype))


def prior_domain(model: Any) -> dict[str, Any]:
    """Return the change to a model's declared fields that a target of full matrices needs.

    The field `prior` is declared as variances `(d,)`, so a matrix would fail its checks. The result
    then gives it the axes `(d, d)` and any real values, which fitting leaves fixed. Otherwise it is
    empty. `declared_fields` passes it to `refined` as keywords. The model must have a `mean`.
    """
    is_matrix = model.prior is not None and model.prior.ndim > model.mean.ndim
    return {"prior": (Fixed(Domain()), ("d", "d"))} if is_matrix else {}


def pooled_covariance(x: Array, weights: Array, is_full: bool) -> Array:
    """Return the covariance `(d, d)`, or the variances `(d,)`, of `x` within its groups.

    This is the target of a prior that the user gives as a number of rows. `weights` `(k, rows)`
    gives the groups. If `is_full`, their total must be the number of rows in the data, since the
    correlations are shrunk by as much as chance would give so many rows. Columns may have missing
    values, so each sum of products is divided by the geometric mean of its two columns' observed
    weights. `within_groups` gives those sums and weights, and the pooled variances.
    """
    groups = within_groups(x, ratio(weights, weights.sum()), is_full)
    if not is_full:
        return groups.variances
    counts, is_off_diagonal = groups.observed.sum(0), 1 - jnp.eye(x.shape[1], dtype=x.dtype)
    is_constant = has_vanished(counts * groups.variances)
    scales = jnp.where(is_constant, 0, jnp.where(is_constant, 1, counts) ** -0.5)
    covariances = is_off_diagonal * groups.scatter.sum(0) * outer(scales, scales)
    return without_chance_correlations(covariances + jnp.diag(groups.variances), weights.sum())


class ShrinkingFamily(Family[M], HasPriorOption):
    """A family with the option `prior`, whose models have the fields `prior` and `prior_rows`.

    Each start would find its own target, in its own groups, and their objectives could not be
    compared. So `fitting/starts.py` sets `_target` to that of the first start.
    """

    prior: Any  # the number of imaginary rows; `gaussian` also takes `True`, for a weak prior
    _target: Array | None = None  # (d,) or (d, d), if all starts are to share it
    numeric_options: ClassVar[tuple[str, ...]] = ("prior", "_target")

    def check_prior_option(self) -> None:
        """Raise unless `prior` is a number of at least 0, and store it as a float or a tracer.

        Families call this as they are built. They are frozen, so it writes through `vars`.
        """
        vars(self)["prior"] = numeric_option("prior", self.prior)

    @property
    def has_prior_rows(self) -> bool:
        """Whether `prior` is a number of rows, which may be traced, and not a flag or 0.0.

        Only then does a start need the pooled covariance as a target. A solver that cannot take a
        prior checks this too, and leaves the fit to EM.
        """
        return is_number(self.prior)

    @property
    def has_given_prior(self) -> bool:
        """Whether the user asked for a prior. The search then adds none of its own.

        `True` asks for the weak prior that only `gaussian` offers.
        """
        return self.has_prior_rows or self.prior is True

    def prior_of_a_start(self, target: Callable[[], Array], count: int) -> dict[str, Array]:
        """Return the fields `prior` and `prior_rows` for a stack of `count` components, if any.

        `target()` finds the target from this start's groups. It is called only if `_target` is
        unset.
        """
        if not self.has_prior_rows:
            return {}
        shared = target() if self._target is None else self._target
        rows = jnp.full(count, self.prior, shared.dtype)
        return {"prior": jnp.broadcast_to(shared, (count, *shared.shape)), "prior_rows": rows}
