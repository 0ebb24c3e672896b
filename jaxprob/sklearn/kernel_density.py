"""scikit-learn's `KernelDensity`, over `jaxprob.KDE`.

The estimator's parameters are scikit-learn's. A `KDE` holds its `points`, their `weights`, the
kernel's covariance as `bandwidth`, and the name of the `kernel`. `_MetricKDE` is one whose
distances are not Euclidean, and adds the `metric`: Minkowski's power, or `"haversine"`.

`sklearn/base.py` has the shared methods. `_read` validates the user's `X` and returns it as `x`,
`_supports` refuses an unknown value of a parameter, and `_apply(verb, X)` returns `verb(model_, x)`
as NumPy, where `model_` is the fitted jaxprob model.
"""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from jaxprob.data.reading.loading import load_rows
from jaxprob.models.kde.family import kde
from jaxprob.models.kde.kernels import KERNELS
from jaxprob.models.kde.model import KDE
from jaxprob.models.kde.sums import KernelSum
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import non_negative
from jaxprob.sklearn.base import Estimator, in_precision_of, key_from, read_weights, to_numpy
from jaxprob.verbs.sampling import sample
from jaxprob.verbs.scoring import log_prob

# Minkowski's power for each of scikit-learn's names of a metric.
_POWERS = {
    **dict.fromkeys(("euclidean", "l2", "minkowski", "p"), 2.0),
    **dict.fromkeys(("manhattan", "cityblock", "l1"), 1.0),
    **dict.fromkeys(("chebyshev", "infinity"), np.inf),
}


@pytree
class _MetricKDE(KDE):
    """A `KDE` whose kernel takes its distances in another metric than the Euclidean.

    As in scikit-learn, it keeps the Euclidean kernel's constant, and so is not normalised.
    """

    metric: float | str = static(default=2.0)  # Minkowski's power, or "haversine"

    @property
    def _sum(self) -> KernelSum:
        """The `KernelSum` by which a `KDE` scores rows, here with this model's metric.

        The `None` is its `count`, and says that none of the points is padding.
        """
        return KernelSum(self.points, self.weights, self.bandwidth, self.kernel, None, self.metric)

    def with_padded_rows(self) -> Self:
        """Return the model unpadded, since the padded form of a `KDE` would lose the metric.

        A plain `KDE` pads its points here, so that models of similar sizes share compiled programs.
        """
        return self


@dataclasses.dataclass(repr=False, eq=False)
class KernelDensity(DensityMixin, Estimator):
    """scikit-learn's `KernelDensity`, with Minkowski's metrics and the haversine.

    Sums are exact and need no tree, so the tree's options and the tolerances change nothing. As in
    scikit-learn, `"scott"` and `"silverman"` assume columns of variance 1, unlike `jaxprob.kde`.

    Attributes:
        bandwidth_: the Gaussian kernel's standard deviation, or another's radius or scale.
        model_: the `KDE`. With another metric than the Euclidean, it only scores rows.

    >>> from jaxprob.sklearn import KernelDensity
    >>> KernelDensity().fit([[0.0], [2.0]]).score_samples([[1.0]]).round(4).tolist()
    [-1.4189]
    """

    _: dataclasses.KW_ONLY
    bandwidth: float | str = 1.0
    algorithm: str = "auto"
    kernel: str = "gaussian"
    metric: str = "euclidean"
    atol: float = 0
    rtol: float = 0
    breadth_first: bool = True
    leaf_size: int = 40
    metric_params: Any = None

    _takes_missing = False

    @verb
    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Put a kernel on each row of `X` `(n, d)`, with any `sample_weight`. `y` is ignored."""
        self._supports("kernel", KERNELS)
        self._supports("algorithm", ("auto", "kd_tree", "ball_tree"))
        x = self._read(X, fitting=True)
        metric = self._metric(x.shape[1])
        (n, d), weights = x.shape, read_weights(sample_weight, x)
        with in_precision_of(x):
            # This only checks the rows and the weights.
            load_rows(kde(), Block(x, weights=weights))
        if isinstance(self.bandwidth, str):
            self._supports("bandwidth", ("scott", "silverman"))
            width = (n if self.bandwidth == "scott" else n * (d + 2) / 4) ** (-1 / (d + 4))
        elif not (width := non_negative("bandwidth", self.bandwidth)):
            raise ValueError("bandwidth must be above 0")
        # A `KDE` holds its kernel's covariance, where scikit-learn gives a radius or a scale.
        variance = width**2 * (1 if self.kernel == "gaussian" else KERNELS[self.kernel].variance(d))
        weights = None if weights is None else weights.flatten()
        self.bandwidth_ = width
        fields = to_numpy(x), to_numpy(variance * np.eye(d)), weights, self.kernel
        self.model_ = KDE(*fields) if metric == 2 else _MetricKDE(*fields, metric)
        return self

    def _metric(self, d: int) -> float | str:
        """Return Minkowski's power for `metric` and `metric_params`, or `"haversine"`.

        Raise if they are not supported, or do not suit `d` columns. `fit` makes a plain `KDE` for
        the power 2, and otherwise a `_MetricKDE`.
        """
        self._supports("metric", (*_POWERS, "haversine"))
        if self.metric in ("minkowski", "p") and set(self.metric_params or ()) == {"p"}:
            if not self.metric_params["p"] >= 1:
                raise ValueError(f"p must be at least 1, not {self.metric_params['p']!r}")
            return float(self.metric_params["p"])
        self._supports("metric_params", (None, {}))
        if self.metric == "haversine" and (d != 2 or self.algorithm == "kd_tree"):
            raise ValueError(
                "haversine is an invalid metric for kd_tree, and for any columns but two: a "
                "latitude and a longitude in radians"
            )
        return _POWERS.get(self.metric, "haversine")

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: the log-density of each row."""
        return self._apply(log_prob, X)

    def score(self, X: ArrayLike, y: ArrayLike | None = None) -> float:
        """Return the total log-density of the rows of `X`. `y` is ignored."""
        return float(self.score_samples(X).sum(dtype=float))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Return `(n_samples, d)` independent draws from the density, seeded by `random_state`."""
        check_is_fitted(self)
        with in_precision_of(self.model_.points):
            return np.array(sample(key_from(random_state), self.model_, n_samples))
