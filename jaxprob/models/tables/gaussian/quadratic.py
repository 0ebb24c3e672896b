"""What every quadratic form provides."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from jax import Array

from jaxprob.numerics.algebra.linalg import outer


class Distances(NamedTuple):
    """Over each row's observed entries. The arrays broadcast to `(k, rows)`."""

    squared: Array
    log_det: Array
    dims: Array | int
    hidden: Any


class Moments(NamedTuple):
    """Sums about the current means.

    `share` and `weight` are `(k, 1)` for a full form. A diagonal one leaves missing values out, so
    there they are `(k, d)`.
    """

    share: Array
    weight: Array
    first: Array  # (k, d)
    second: Array  # (k, d, d) or (k, d)

    def about(self, shift: Array) -> "Moments":
        """The same sums about means that have moved by `shift`."""
        first = self.first - self.weight * shift
        if self.second.ndim == first.ndim:
            return self._replace(first=first, second=self.second - (self.first + first) * shift)
        second = self.second - outer(self.first, shift) - outer(shift, first)
        return self._replace(first=first, second=second)


class QuadraticForm(ABC):
    """`k` means and covariances, made ready for blocks `(rows, d)`."""

    mean: Array
    row_cost: int
    cancellation: Array | None = None

    @abstractmethod
    def measure(self, block: Array) -> Distances: ...

    @abstractmethod
    def moments(self, hidden: Any, weights: Array, responsibilities: Array) -> Any:
        """Sums under `weights` `(k, rows)`; conditional covariances go by `responsibilities`."""

    def finish(self, statistics: Any) -> Moments:
        """The total of `moments` over all blocks, about the means."""
        return statistics

    def noise(self, key: Array, component: Array) -> Array:
        """Centred normal draws `(rows, d)` with the covariance of each row's `component`."""
        raise NotImplementedError

    def missing_means(self, hidden: Any, responsibilities: Array) -> Array:
        """`(rows, d)`: the missing values' conditional means, averaged over the components."""
        raise NotImplementedError

    def missing_noise(self, key: Array, hidden: Any, component: Array) -> Array:
        """As `noise`, with the conditional covariance of each row's missing values."""
        raise NotImplementedError
