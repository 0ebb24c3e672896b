"""The interface of a quadratic form, which does the arithmetic of a Gaussian or a t's E-step.

A *quadratic form* holds the means and covariances of `k` components. Its `block` is a plain array
`(rows, d)`, with NaN for missing values. `measure` gives `Distances`: each row's squared
Mahalanobis distance from each mean, the log-determinant and the number of entries that go with it,
and working values `hidden` that the other methods take back.

`moments` and `finish` then give the M-step its `Moments`, which are sums over the rows. A row has a
responsibility `r` and a weight `w`, which are equal but for a t. `share` sums `r`, `weight` sums
`w`, `first` sums `w (x - mean)`, and `second` sums `w` times the products of those deviations. The
other methods serve `sample` and `impute`, where `component` `(rows,)` indexes each row's component.

`Ellipsoids.quadratic`, in `covariance.py`, chooses among these implementations. They give the same
distances and the same M-step, but for rounding:

- `dense.py` subtracts each component's mean from the rows. These are the *direct* forms.
- `missing.py` does so for full covariances on rows with missing values.
- `expanded.py` multiplies the square out, which is faster but can cancel.
- `shared.py` does so for tied and spherical covariances.
- `guarded.py` multiplies it out only where that does not cancel.

The models in `models/sequences/linear_gaussian/` also keep their statistics as `Moments`.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from jax import Array

from jaxprob.numerics.algebra.linalg import outer


class Distances(NamedTuple):
    """What a form measures of each row, over its observed entries.

    The first three fields broadcast to `(k, rows)`.
    """

    squared: Array  # (x - mean) @ inverse(covariance) @ (x - mean)
    log_det: Array  # the log-determinant of the covariance
    dims: Array | int  # how many entries were measured
    hidden: Any  # the form's own working values, which its other methods take back


class Moments(NamedTuple):
    """The sufficient statistics of `k` Gaussians: sums over the rows, about the current means.

    A row has a responsibility `r` and a weight `w`. They are equal for a Gaussian, and a t gives
    outliers a `w` below `r`. With a full covariance, `second` also holds `r` times the conditional
    covariance of each row's missing values.

    `share` and `weight` are `(k, 1)` for a full form. A diagonal one leaves missing values out, so
    there they are `(k, d)`.
    """

    share: Array  # sum of r, by which the M-step divides the scatter
    weight: Array  # sum of w, by which it divides `first`
    first: Array  # (k, d): sum of w (x - mean)
    second: Array  # (k, d, d): sum of w outer(x - mean, x - mean); or its diagonal (k, d)

    def about(self, shift: Array) -> "Moments":
        """Return the same sums, taken about means that have moved by `shift` `(k, d)`.

        Online EM needs this to average sums from different steps. `second` may be full or diagonal.
        """
        first = self.first - self.weight * shift
        if self.second.ndim == first.ndim:
            return self._replace(first=first, second=self.second - (self.first + first) * shift)
        second = self.second - outer(self.first, shift) - outer(shift, first)
        return self._replace(first=first, second=second)


class QuadraticForm(ABC):
    """`k` means and covariances, made ready for blocks `(rows, d)`."""

    mean: Array  # (k, d)
    row_cost: int  # about how many working values a row takes, which sets the size of a block
    cancellation: Array | None = None  # the factor by which an expanded form magnifies rounding

    @abstractmethod
    def measure(self, block: Array) -> Distances:
        """Return the distance of each row of `block` `(rows, d)` from each component."""

    @abstractmethod
    def moments(self, hidden: Any, weights: Array, responsibilities: Array) -> Any:
        """Return sums over one block, in any layout that adds over blocks and that `finish` takes.

        `hidden` comes from `measure`. `weights` and `responsibilities` are the `w` and `r` of
        `Moments`, each `(k, rows)`.
        """

    def finish(self, statistics: Any) -> Moments:
        """Convert the total of `moments` over all blocks to `Moments` about the means.

        The default serves the forms whose sums are `Moments` already.
        """
        return statistics

    def noise(self, key: Array, component: Array) -> Array:
        """Draw centred normal rows `(rows, d)`, with the covariance of each row's `component`.

        Only the forms of `dense.py` can draw. `sample` adds the means to these.
        """
        raise NotImplementedError

    def missing_means(self, hidden: Any, responsibilities: Array) -> Array:
        """Return `(rows, d)`: the missing values' conditional means, averaged over the components.

        `responsibilities` `(k, rows)` weighs them. Callers use only the missing entries. Only
        `DiagonalForm` and `MissingForm` have this.
        """
        raise NotImplementedError

    def missing_noise(self, key: Array, hidden: Any, component: Array) -> Array:
        """Draw centred rows `(rows, d)`, with the conditional covariance of the missing values.

        Each row takes that of its `component`. Callers use only the missing entries. `impute` adds
        these to `missing_means` to fill rows at random. Only `DiagonalForm` and `MissingForm` have
        this.
        """
        raise NotImplementedError
