"""The domains of a mean and its covariance, which is full, diagonal or spherical."""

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
    """That of the mean; and that of the covariance, with its axes. Any leading axes."""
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
        return factor_of(self.covariance)

    @property
    def _variances(self) -> Array:
        return self.covariance if self.rank else self.covariance[..., None]

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        if self.rank == 2:
            return move_vectors(free, name, values, self.covariance)
        return values + jnp.sqrt(self._variances) * free(name, values.shape)

    def standardize(self, values: Array, change: Array) -> Array:
        if self.rank == 2:
            return (self.whitening * change[..., None, :]).sum(-1)
        return change * lax.rsqrt(self._variances)


class _Whitened(Covariances):
    """Full covariances, whose changes are measured along their own axes."""

    def __init__(self, location: _Location, shared_axes: int) -> None:
        super().__init__(shared_axes)
        self.location = location

    def standardize(self, values: Array, change: Array) -> Array:
        whitening = self.location.whitening
        return matmul(matmul(whitening, change), whitening.mT) * 0.5**0.5


class _Structured(Domain):
    """Covariances within `plain` that share a volume, a shape or an orientation."""

    def __init__(self, plain: Domain, structure: Structure, mean: Array) -> None:
        self.plain, self.structure, self.mean = plain, structure, mean

    def check(self, name: str, values: np.ndarray) -> None:
        self.plain.check(name, values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return self.structure.constrain(free, values, self.mean.shape[:-1])

    def add(self, values: Array, change: Array) -> Array:
        # A straight line leaves the structure, and could score better than any model in it.
        equal, floor = jnp.ones_like(self.mean[:, 0]), variance_floor(self.mean**2)
        return self.structure.nearest(self.plain.add(values, change), equal, values, floor)[0]

    def standardize(self, values: Array, change: Array) -> Array:
        return self.plain.standardize(values, change)

    def free_count(self, values: Array) -> int:
        return self.structure.parameter_count(*self.mean.shape)
