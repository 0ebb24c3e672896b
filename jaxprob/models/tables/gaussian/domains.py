"""The domains of a mean and of its covariance, which is full, diagonal or spherical.

A `Domain` (`numerics/constraints/domains.py`) says how a parameter is checked, counted and moved.
Its `constrain` moves the values by free parameters, for `unconstrain`. Acceleration uses `add` to
apply a change within the constraints, and `standardize` to measure a change in the standard errors
of one row.

A mean is measured by its covariance, so these domains are built for each model, in its
`declared_fields`. `model.py`, `student_t.py` and the models in `models/sequences/linear_gaussian/`
do that. Here `rank` is the number of axes of one covariance: 2 if full, 1 if diagonal, and 0 if
spherical.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.gaussian.structures import Structure
from jaxprob.numerics.algebra.linalg import factor_of, matmul
from jaxprob.numerics.constraints.bijectors import Free, move_vectors
from jaxprob.numerics.constraints.domains import Covariances, Domain, Variances
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.protocol.parameters.declared import Axes


def normal_domains(
    mean: Array, covariance: Array, tied: bool, structure: Structure | None = None
) -> tuple[Domain, tuple[Domain, Axes]]:
    """Return the domain of `mean` `(..., d)`, and the domain of `covariance` with its axes' names.

    The shapes tell the kind of covariance. If `tied`, it is the same along all the leading axes.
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
        self.covariance, self.rank = covariance, rank

    @functools.cached_property
    def whitening(self) -> Array:
        """The inverse Cholesky factor of a full covariance. `_Whitened` shares it."""
        return factor_of(self.covariance)

    @property
    def _variances(self) -> Array:
        """A diagonal or spherical covariance, shaped to broadcast against the mean."""
        return self.covariance if self.rank else self.covariance[..., None]

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Move the mean by the covariance's root times the free parameters."""
        if self.rank == 2:
            return move_vectors(free, name, values, self.covariance)
        return values + jnp.sqrt(self._variances) * free(name, values.shape)

    def standardize(self, values: Array, change: Array) -> Array:
        """Whiten `change`, so that its length is a Mahalanobis distance."""
        if self.rank == 2:
            return (self.whitening * change[..., None, :]).sum(-1)
        return change * lax.rsqrt(self._variances)


class _Whitened(Covariances):
    """Full covariances, whose changes are measured along their own axes."""

    def __init__(self, location: _Location, shared_axes: int) -> None:
        super().__init__(shared_axes)
        self.location = location

    def standardize(self, values: Array, change: Array) -> Array:
        """Return `W @ change @ W.T / sqrt(2)`, whose squared size is that of Fisher's metric."""
        whitening = self.location.whitening
        return matmul(matmul(whitening, change), whitening.mT) * 0.5**0.5


class _Structured(Domain):
    """Covariances that share a volume, a shape or an orientation, as `structure` says.

    `plain` is the domain of the same covariances without that constraint.
    """

    def __init__(self, plain: Domain, structure: Structure, mean: Array) -> None:
        self.plain, self.structure, self.mean = plain, structure, mean

    def check(self, name: str, values: np.ndarray) -> None:
        self.plain.check(name, values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return self.structure.constrain(free, values, self.mean.shape[:-1])

    def add(self, values: Array, change: Array) -> Array:
        """Add `change` to stacked covariances, and bring the sum back into the structure."""
        # A straight line leaves the structure, and could score better than any model in it.
        equal, floor = jnp.ones_like(self.mean[:, 0]), variance_floor(self.mean**2)
        return self.structure.nearest(self.plain.add(values, change), equal, values, floor)[0]

    def standardize(self, values: Array, change: Array) -> Array:
        return self.plain.standardize(values, change)

    def free_count(self, values: Array) -> int:
        return self.structure.parameter_count(*self.mean.shape)
