"""scikit-learn's `KMeans`, over `jaxprob.kmeans`.

The estimator's parameters and fitted attributes are scikit-learn's. The *inertia* is the weighted
sum of the squared distances from the rows to their nearest centres. Distances leave out any NaN.
`sample_weight` weighs the rows, and a `y` is ignored, as in scikit-learn.

`sklearn/base.py` has the shared methods. `_read` validates the user's `X` and returns it as `x`,
`_supports` refuses an unknown value of a parameter, and `_apply(verb, X)` returns `verb(model_, x)`
as NumPy, where `model_` is the fitted jaxprob model.
"""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxprob.fitting.solvers.kmeans import kmeans, nearest_centers
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.runtime.errors import non_negative, whole_number
from jaxprob.sklearn.base import (
    Estimator,
    in_precision_of,
    key_from,
    read_weights,
    to_numpy,
    total_weight,
)

# The starts that `n_init="auto"` gives a random or callable `init`, as in scikit-learn.
_RANDOM_STARTS = 10


@dataclasses.dataclass(repr=False, eq=False)
class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """scikit-learn's `KMeans`, which also takes NaN in `X`. Distances leave those out.

    It stops when a step lowers the inertia by less than the share `tol / 100`.

    Attributes:
        cluster_centers_, labels_, inertia_, n_iter_: as in scikit-learn.
        model_: the `Mixture` of equal spherical Gaussians that has the same classes.

    >>> from jaxprob.sklearn import KMeans
    >>> KMeans(2, init=[[0.0], [9.0]]).fit_predict([[0.0], [2.0], [10.0]]).tolist()
    [0, 0, 1]
    """

    n_clusters: int = 8
    _: dataclasses.KW_ONLY
    init: Any = "k-means++"
    n_init: int | str = "auto"
    max_iter: int = 300
    tol: float = 1e-4
    verbose: int = 0
    random_state: Any = None
    copy_x: bool = True
    algorithm: str = "lloyd"

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to the rows `X` `(n, d)`, and keep the start that ends with the least inertia."""
        self._supports("algorithm", ("lloyd", "elkan"))
        k, x = whole_number("n_clusters", self.n_clusters, 1), self._read(X, fitting=True)
        if k > len(x):
            raise ValueError(f"n_samples={len(x)} is fewer than n_clusters={k}")
        weights, random = read_weights(sample_weight, x), check_random_state(self.random_state)
        starts, restarts = self._starts(x, weights, random)
        options: dict[str, Any] = {
            "weights": weights,
            "restarts": restarts,
            "max_steps": whole_number("max_iter", self.max_iter, 1),
            # As in scikit-learn, a `tol` of 0 still stops when no row moves.
            "tol": max(non_negative("tol", self.tol) / 100, 1e-30),
            "progress": bool(self.verbose),
        }
        with in_precision_of(x):
            results = [
                to_numpy(kmeans(key_from(random), x, k, start=start, **options)) for start in starts
            ]
        best = min(results, key=lambda result: result.inertia)
        self.cluster_centers_, self.labels_ = best.centers, best.labels
        self.inertia_, self.n_iter_ = float(best.inertia), int(best.steps)
        # The variance of one column about its centre, which `model_` needs to be positive.
        self._variance = max(self.inertia_ / total_weight(weights, x) / x.shape[1], 1e-30)
        return self

    def _starts(
        self, x: np.ndarray, weights: np.ndarray | None, random: Any
    ) -> tuple[list[Any], int]:
        """Return the `start` for each call of `kmeans`, and the number of restarts in each call.

        A start is centres `(k, d)`. For k-means++ it is `None`, and one call makes all the
        restarts. A random or callable `init` is drawn here, with a call for each draw. `x` and
        `weights` are the rows and their weights or `None`, and `random` is NumPy's generator.
        """
        if not (isinstance(self.init, str) or callable(self.init)):
            return [self.init], 1
        count = None if self.n_init == "auto" else whole_number("n_init", self.n_init, 1)
        if self.init == "k-means++":
            return [None], count or 1
        if not callable(self.init):
            self._supports("init", ("k-means++", "random"))
        odds = None if weights is None else weights / weights.sum(dtype=float)

        def draw() -> np.ndarray:
            """Return centres from a callable `init`, or random rows with column means for NaN."""
            if callable(self.init):
                return self.init(x, self.n_clusters, random_state=random)
            rows = x[random.choice(len(x), self.n_clusters, replace=False, p=odds)]
            return np.where(np.isnan(rows), np.ma.masked_invalid(x).mean(0).filled(0), rows)

        return [draw() for _ in range(count or _RANDOM_STARTS)], 1

    @property
    def model_(self) -> Mixture:
        """The mixture of equal spherical Gaussians at the centres, which has the same classes.

        It lets jaxprob's verbs take the clustering. The components share `_variance`, which is the
        fit's inertia for one row and one column.
        """
        check_is_fitted(self)
        ones = np.ones_like(self.cluster_centers_[:, 0])
        return Mixture(
            ones / len(ones), Gaussian(self.cluster_centers_, ones * self._variance, tied=True)
        )

    @property
    def _n_features_out(self) -> int:
        """The number of columns of `transform`, which `get_feature_names_out` names."""
        return len(self.cluster_centers_)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: the index of the nearest centre."""
        return self._apply(lambda _, x: nearest_centers(self.cluster_centers_, x), X)

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return `(n, n_clusters)`: the distance to each centre."""
        x = self._read(X)
        squares = [np.nansum((x - center) ** 2, 1) for center in self.cluster_centers_]
        return np.sqrt(np.column_stack(squares))

    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return minus the inertia of `X`, so that higher is better."""
        x = self._read(X)
        squares = np.nansum((x - self.cluster_centers_[self.predict(X)]) ** 2, 1, float)
        weights = read_weights(sample_weight, x)
        return -float(squares.sum() if weights is None else weights @ squares)
