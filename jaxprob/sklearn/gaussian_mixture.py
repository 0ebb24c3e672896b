"""scikit-learn's `GaussianMixture`: its starts, its `reg_covar` and its attributes.

`sklearn/mixture_base.py` runs EM in `_fit_mixture`, and asks three methods that are overridden
here. `_restarts` gives the number of runs. `_searches` says whether the *usual* start is the best
model that the search of `jaxprob.fit` finds, as by default, or a plain initialisation. `_start`
gives the model that one run begins at, from `usual()`, which makes that start, the rows `x`, their
`weights` and NumPy's generator `random`. A *warm* fit goes on from the last one.

`_Ridged` is a stack of `k` Gaussians whose M-step adds `ridge` `(k,)`, which is `reg_covar`, to the
variances. The estimator's parameters and attributes are scikit-learn's, whose covariances are
`(k, d, d)` if full, `(d, d)` if tied, `(k, d)` if diagonal and `(k,)` if spherical.

From `sklearn/base.py`, `_read` validates the user's `X` and returns it as `x`, and `_supports`
refuses an unknown value of a parameter. `sample_weight` weighs the rows, and a `y` is ignored, as
in scikit-learn.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.numerics.algebra.linalg import diagonal_matrix
from jaxprob.numerics.constraints.requirements import require_shape
from jaxprob.protocol.parameters.fields import constant
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.runtime.errors import non_negative, whole_number
from jaxprob.sklearn.mixture_base import DensityMixture, Starter

FAMILIES = {
    "full": gaussian(),
    "tied": gaussian(tied=True),
    "diag": gaussian("diag"),
    "spherical": gaussian("spherical"),
}
"""The family of one component, for each `covariance_type`."""

INIT_PARAMS = "kmeans", "k-means++", "random", "random_from_data"
"""The kinds of start that scikit-learn's mixtures have."""


def precisions_of(covariances: np.ndarray, are_matrices: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return scikit-learn's `precisions_cholesky_` and `precisions_` for these `covariances`.

    Its factor of a matrix is upper triangular, and times its transpose is the precision.
    """
    if not are_matrices:
        return covariances**-0.5, 1 / covariances
    factor = np.triu(np.linalg.inv(np.linalg.cholesky(covariances)).mT)
    return factor, factor @ factor.mT


@pytree
class _Ridged(Gaussian):
    """Gaussians whose M-step adds `ridge` `(k,)`, which is `reg_covar`, to the variances."""

    ridge: Any = constant("real", default=None)

    def block_m_step(self, sums: Moments) -> tuple["_Ridged", Diagnostics]:
        """Take the Gaussian M-step from the rows' weighted moments `sums`, then add the ridge.

        The ridge goes on the diagonal of a full, diagonal or spherical covariance. The
        `Diagnostics` count the variances that sit on the *floor*, which is the least that a fit
        allows, so that the fit can warn of them.
        """
        plain, diagnostics = Gaussian.block_m_step(self, sums)
        extra: Array = self.ridge
        if plain.covariance.ndim > 1:
            extra = jnp.broadcast_to(extra[:, None], self.mean.shape)
        extra = diagonal_matrix(extra) if plain.covariance.ndim == 3 else extra
        ridged = dataclasses.replace(plain, covariance=plain.covariance + extra)
        # A ridge bounds the likelihood, so a constant column is then no cause to warn.
        return ridged, Diagnostics(jnp.where(self.ridge[0] > 0, 0, diagnostics.floored))


@dataclasses.dataclass(repr=False, eq=False)
class GaussianMixture(DensityMixture):
    """scikit-learn's `GaussianMixture`, which also takes NaN in `X`, and `sample_weight`.

    With the default `n_init` and no start of your own, EM goes on from what the search of
    `jaxprob.fit` finds. Otherwise `init_params` of `"kmeans"` and `"k-means++"` both give the start
    of `jaxprob.init`, and both random ones move its means to random rows. Set `reg_covar=0` for a
    fit that follows the units.

    Attributes:
        weights_, means_, covariances_, precisions_, precisions_cholesky_: as in scikit-learn.
        converged_, n_iter_, lower_bound_, lower_bounds_: likewise.
        model_: the `Mixture` that those describe. They can be set by hand, with either
            `covariances_` or `precisions_cholesky_`.

    >>> from jaxprob.sklearn import GaussianMixture
    >>> X = [[0.0], [2.0], [np.nan], [10.0], [12.0]]
    >>> sorted(GaussianMixture(2, random_state=0).fit(X).means_.round(1).ravel().tolist())
    [1.0, 11.0]
    """

    n_components: int = 1
    _: dataclasses.KW_ONLY
    covariance_type: str = "full"
    tol: float = 1e-3
    reg_covar: float = 1e-6
    max_iter: int = 100
    n_init: int | None = None
    init_params: str = "kmeans"
    weights_init: Any = None
    means_init: Any = None
    precisions_init: Any = None
    random_state: Any = None
    warm_start: bool = False
    verbose: int = 0
    verbose_interval: int = 10

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to the rows `X` `(n, d)` by EM, and set scikit-learn's attributes from the model."""
        self._supports("covariance_type", FAMILIES)
        self._supports("init_params", INIT_PARAMS)
        k = whole_number("n_components", self.n_components, 1)
        x = self._read(X, fitting=not self._is_warm(), least_rows=2)
        # A warm fit stays in float64 if the last one was.
        x = x.astype(np.result_type(x, *self._fitted_arrays)) if self._is_warm() else x
        model = self._fit_mixture(mixture(FAMILIES[self.covariance_type], k), x, sample_weight)
        covariances = model.components.covariance
        self.weights_, self.means_ = model.weights, model.components.mean
        self.covariances_ = covariances[0] if self.covariance_type == "tied" else covariances
        precisions = precisions_of(self.covariances_, covariances.ndim == 3)
        self.precisions_cholesky_, self.precisions_ = precisions
        # With this copy, `model_` can tell whether the user has changed the factor.
        self._fitted_cholesky = self.precisions_cholesky_.copy()
        return self

    @property
    def model_(self) -> Mixture:
        """The `Mixture` that the fitted attributes describe, which users may have set by hand.

        It takes `covariances_`, unless `precisions_cholesky_` differs from what `fit` left. The
        covariances then come from that.
        """
        check_is_fitted(self)
        factor, covariances = (
            getattr(self, attribute, None) for attribute in ("precisions_cholesky_", "covariances_")
        )
        is_new = factor is not None and not np.array_equal(
            factor, getattr(self, "_fitted_cholesky", ())
        )
        if is_new:
            factor = np.asarray(factor, np.result_type(np.asarray(factor), np.float32))
            is_matrix = self.covariance_type in ("full", "tied")
            root = np.linalg.inv(factor) if is_matrix else 1 / factor
            covariances = root.mT @ root if is_matrix else root**2
        return self._mixture(self.weights_, self.means_, covariances)

    def _mixture(self, weights: Any, means: Any, covariances: Any) -> Mixture:
        """Return the `Mixture` of arrays in scikit-learn's shapes, repeating a tied covariance.

        `weights` is `(k,)` and `means` is `(k, d)`. Both `model_` and the starts of EM are made
        here.
        """
        is_tied = self.covariance_type == "tied"
        if is_tied and np.ndim(covariances) == 2:
            covariances = np.stack([covariances] * len(means))
        return Mixture(weights, Gaussian(means, covariances, is_tied))

    def _is_warm(self) -> bool:
        """Return whether `warm_start` is set and there is an earlier fit to go on from.

        Such a fit starts from `model_`, makes one run, and must be given the same columns.
        """
        return bool(self.warm_start) and hasattr(self, "converged_")

    def _restarts(self) -> int:
        """Return how many runs of EM to make: `n_init`, or one by default and for a warm fit."""
        return 1 if self._is_warm() else super()._restarts()

    def _searches(self) -> bool:
        """Return whether the usual start comes from the search of `jaxprob.fit`.

        The base class requires that `n_init` is unset, and `max_iter` and `tol` are above 0. Here
        the user must also have left `init_params` and the start's three arrays at their defaults.
        """
        given = self.weights_init, self.means_init, self.precisions_init
        is_usual = self.init_params == "kmeans" and all(array is None for array in given)
        return is_usual and super()._searches()

    def _start(self, usual: Starter, x: np.ndarray, weights: Any, random: Any) -> Mixture:
        """Return the first model of one restart, whose components add `reg_covar` in each M-step.

        A warm fit starts from the last model. Any other takes the arrays that the user gave, and
        the rest from `_drawn_start`. `usual()` is called only if some are needed.
        """
        if self._is_warm():
            start = self.model_
            require_shape("weights_", start.weights, (), self.n_components)
        else:
            arrays = self._given_start(x.shape[1])
            if any(array is None for array in arrays):
                drawn = self._drawn_start(usual(), x, weights, random)
                arrays = [b if a is None else a for a, b in zip(arrays, drawn, strict=True)]
            start = self._mixture(*arrays)
        components, ridge = start.components, non_negative("reg_covar", self.reg_covar)
        ridged = _Ridged(
            components.mean,
            components.covariance,
            components.tied,
            ridge=np.full(len(components.mean), ridge),
        )
        return Mixture(start.weights, ridged)

    def _given_start(self, d: int) -> list[Any]:
        """Return the user's first weights, means and covariances, with `None` for any not given.

        Their shapes are checked for `d` columns. The covariances are the inverses of
        `precisions_init`.
        """
        k = self.n_components
        covariances = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
        shapes = {"weights_init": (k,), "means_init": (k, d)}
        arrays: list[Any] = []
        for name, shape in (
            shapes | {"precisions_init": covariances[self.covariance_type]}
        ).items():
            given = getattr(self, name)
            if given is not None and np.shape(given) != shape:
                raise ValueError(f"{name} must have shape {shape}, not {np.shape(given)}")
            arrays.append(None if given is None else np.asarray(given, float))
        if arrays[2] is not None:
            is_matrix = self.covariance_type in ("full", "tied")
            arrays[2] = np.linalg.inv(arrays[2]) if is_matrix else 1 / arrays[2]
        return arrays

    def _drawn_start(
        self, usual: Mixture, x: np.ndarray, weights: np.ndarray | None, random: Any
    ) -> list[Any]:
        """Return first weights, means and covariances, as `init_params` asks.

        They are those of the `usual` start. The two random methods instead take equal weights, and
        means at random rows, which keep the usual mean wherever they have NaN. `_start` takes from
        these whichever arrays the user did not give.
        """
        shares, means = np.asarray(usual.weights), np.asarray(usual.components.mean)
        if self.init_params in ("random", "random_from_data"):
            odds = None if weights is None else weights / weights.sum(dtype=float)
            rows = x[random.choice(len(x), len(means), replace=False, p=odds)]
            shares, means = (
                np.full_like(shares, 1 / len(means)),
                np.where(np.isnan(rows), means, rows),
            )
        return [shares, means, np.asarray(usual.components.covariance)]
