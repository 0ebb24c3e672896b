"""The domains of a mean and of its covariance, which is full, diagonal or spherical.

A `Domain` (`numerics/constraints/domains.py`) says how the `values` of the parameter called `name`
are checked, counted and moved:

- `check` raises if a user's values are not valid.
- `constrain` returns the values moved by *free parameters*, which may be any real numbers, so that
  gradient methods and standard errors need no constraints. `free(name, shape)` supplies an array of
  them, and zeros change nothing. `unit` is the step that a free parameter of 1 stands for. The
  domains here have a scale of their own, and ignore it.
- `add` applies a `change`, a difference in the values' own units, within the constraints.
  `standardize` measures one in the standard errors of one row. Acceleration of EM uses both.
- `free_count` counts the free parameters of a stack of components, for criteria such as BIC.

`_Location` is the domain of a mean. It holds the model's `covariance`, whose `rank` is its number
of axes: 2 if full, 1 if diagonal, and 0 if spherical. `_Whitened` is the domain of full
covariances. `_Structured` wraps the `plain` domain of covariances that share a volume, a shape or
an orientation, as their `Structure` says, and reads their sizes and floors from the model's `mean`.

These domains hold a model's own arrays, so they are built for each model, in its `declared_fields`.
`model.py`, `student_t.py` and the models in `models/sequences/linear_gaussian/` do that.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.gaussian.structures import Structure
from jaxprob.numerics.algebra.linalg import factor_of, matmul
from jaxprob.numerics.constraints.bijectors import Free, move_vectors
from jaxprob.numerics.constraints.domains import Covariances, Domain, Variances
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.protocol.parameters.declared import Axes
from jaxprob.runtime.tracing import certainly


def normal_domains(
    mean: Array, covariance: Array, tied: bool, structure: Structure | None = None
) -> tuple[Domain, tuple[Domain, Axes]]:
    """Return the domain of `mean` `(..., d)`, and the domain of `covariance` with its axes' names.

    The shapes tell the kind of covariance. If `tied`, it is the same along all the leading axes,
    which are then its `shared_axes`. A spherical variance is told how many columns it serves, since
    each of them adds to what a row tells of it. A `structure`, if any, is a further constraint on
    what the covariances share. `Variances` is the domain of positive variances.
    """
    rank = min(max(covariance.ndim - mean.ndim + 1, 0), 2)
    location, shared_axes = _Location(covariance, rank), (mean.ndim - 1) * tied
    spread: Domain = _Whitened(location, shared_axes)
    if rank < 2:
        spread = Variances(shared_axes, 1 if rank else sum(mean.shape[-1:]))
    if structure is not None:
        spread = _Structured(spread, structure, mean)
    return location, (spread, ("d",) * rank)


class _Location(Domain):
    """A mean, which moves in standard deviations. Its covariance has `rank` axes."""

    def __init__(self, covariance: Array, rank: int) -> None:
        """Keep the model's `covariance`, whose standard deviations are the units of a move."""
        self.covariance, self.rank = covariance, rank

    @functools.cached_property
    def whitening(self) -> Array:
        """The matrix `W` with `W @ covariance @ W.T = I`, for a full covariance.

        Changes in the mean and in the covariance are both measured by it, so it is found only once.
        """
        return factor_of(self.covariance)

    @property
    def _variances(self) -> Array:
        """A diagonal or spherical covariance, shaped to broadcast against the mean.

        Its root is the unit in which `constrain` moves the mean, and `standardize` measures a
        change.
        """
        return self.covariance if self.rank else self.covariance[..., None]

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return the means `values` plus the covariance's root times their free parameters.

        `free(name, shape)` gives those, one for each entry. So a free parameter of 1 moves the mean
        by one standard deviation, whatever the data's units, and `unit` is not needed.
        `move_vectors` does this for a full covariance, with its Cholesky root.
        """
        if self.rank == 2:
            return move_vectors(free, name, values, self.covariance)
        return values + jnp.sqrt(self._variances) * free(name, values.shape)

    def standardize(self, values: Array, change: Array) -> Array:
        """Whiten a `change` in the mean, so that its length is a Mahalanobis distance."""
        if self.rank == 2:
            return (self.whitening * change[..., None, :]).sum(-1)
        return change * lax.rsqrt(self._variances)


class _Whitened(Covariances):
    """Full covariances, whose changes are measured along their own axes."""

    def __init__(self, location: _Location, shared_axes: int) -> None:
        """Keep the mean's domain `location`, for its whitening of these covariances.

        The covariances are tied, and so move together, along their first `shared_axes`.
        """
        super().__init__(shared_axes)
        self.location = location

    def standardize(self, values: Array, change: Array) -> Array:
        """Return `W @ change @ W.T / sqrt(2)`, where `W` whitens the present covariance.

        Its sum of squares is the squared length of `change` in the Fisher information of one row.
        """
        whitening = self.location.whitening
        return matmul(matmul(whitening, change), whitening.mT) * 0.5**0.5


class _Structured(Domain):
    """Covariances that share a volume, a shape or an orientation, as `structure` says.

    `plain` is the domain of the same covariances without that constraint.
    """

    is_unbounded = False

    def __init__(self, plain: Domain, structure: Structure, mean: Array) -> None:
        """Keep the domain `plain`, the `structure`, and the model's `mean` `(..., d)`."""
        self.plain, self.structure, self.mean = plain, structure, mean

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise unless `values` are valid covariances. Their structure is not checked."""
        self.plain.check(name, values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Move the volumes, shapes and axes of the covariances, so that they keep the structure.

        The structure names its own three sets of free parameters, so `name` is not used.
        """
        return self.structure.constrain(free, values, self.mean.shape[:-1])

    def add(self, values: Array, change: Array) -> Array:
        """Add `change` to stacked covariances, and return the structure's nearest to the sum.

        All the components count equally in that, and the search for it begins from `values`. No
        variance counts as less than `floor`, the least that floating point resolves beside the
        mean.
        """
        # A straight line leaves the structure, and could score better than any model in it.
        return self._nearest(self.plain.add(values, change), values)

    def _nearest(self, targets: Array, current: Array) -> Array:
        """Return the covariances of this structure that are nearest to `targets`, from `current`.

        Both may have any leading axes, which are those of the mean.
        """
        mean = jnp.reshape(self.mean, (-1, self.mean.shape[-1]))
        shape = (len(mean), *current.shape[self.mean.ndim - 1 :])
        targets, stacked = jnp.reshape(targets, shape), jnp.reshape(current, shape)
        equal, floor = jnp.ones_like(mean[:, 0]), variance_floor(mean**2)
        return self.structure.nearest(targets, equal, stacked, floor)[0].reshape(current.shape)

    def tie(self, values: Any) -> Array:
        """Return the covariances of this structure that are nearest to `values`."""
        return self._nearest(values, values)

    def linked(self, name: str, values: Any, mask: Any) -> Any:
        """Return a mask of all the covariances, or raise if the user's `mask` leaves some out."""
        if not certainly(mask.all()):
            raise ValueError(
                f"the entries of {name} share a volume, a shape or an orientation, so they can be "
                f"fixed only all together: pass fixed=[{name!r}], or use a plain covariance"
            )
        return self.plain.linked(name, values, mask)

    def fixed_count(self, values: Array, mask: Array) -> int:
        """Count all the parameters of the structure, since it can only be fixed as a whole."""
        return self.free_count(values)

    def standardize(self, values: Array, change: Array) -> Array:
        """Measure `change` as the `plain` domain does, with no regard to the structure."""
        return self.plain.standardize(values, change)

    def free_count(self, values: Array) -> int:
        """Count the parameters that the structure leaves free in `k` covariances of `d` columns.

        The stacked `mean` `(k, d)` gives both sizes, so `values` is not read.
        """
        return self.structure.parameter_count(*self.mean.shape)
