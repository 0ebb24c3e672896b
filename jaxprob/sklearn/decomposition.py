"""scikit-learn's `FastICA` and `FactorAnalysis`, over `jaxprob.ica` and `jaxprob.factor_analyzer`.

Their parameters and fitted attributes are scikit-learn's, so `components_` `(n_components, d)` is
the unmixing matrix or the loadings. Their base `_Decomposition` runs the fit, in `_solve`.
`sample_weight` weighs the rows, and a `y` is ignored, as in scikit-learn. `sklearn/custom_ica.py`
has the options of `FastICA` that `jaxprob.ica` lacks.

`sklearn/base.py` has the shared methods. `_read` validates the user's `X` and returns it as `x`,
`_supports` refuses an unknown value of a parameter, and `_apply(verb, X)` returns `verb(model_, x)`
as NumPy, where `model_` is the fitted jaxprob model.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from jaxprob.data.reading.conversion import unmasked
from jaxprob.fitting import options
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.loop.driver import solve
from jaxprob.fitting.pipeline import fit_data
from jaxprob.models.ica.family import ica
from jaxprob.models.ica.model import ICA
from jaxprob.models.tables.factors.families import factor_analyzer
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.factors.rotation import orthogonal, orthomax
from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.numerics.constraints.requirements import require, require_shape
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import non_negative, warn, whole_number
from jaxprob.sklearn.base import (
    Estimator,
    in_precision_of,
    key_from,
    mean_score,
    read_weights,
    to_numpy,
    total_weight,
)
from jaxprob.sklearn.custom_ica import Tabulated, custom_solver, principal_whitening
from jaxprob.verbs.latent import reconstruct, transform
from jaxprob.verbs.scoring import log_prob

# The package's name for each of scikit-learn's values of `fun`.
_CONTRASTS = {"logcosh": "logcosh", "exp": "exp", "cube": "kurtosis"}
# The weight in the orthomax criterion that gives each value of `rotation`.
_ORTHOMAX_WEIGHTS = {"varimax": 1.0, "quartimax": 0.0}


class _Decomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """The base of both estimators, which have `n_components`, `max_iter` and `random_state`."""

    components_: Any

    @property
    def _n_features_out(self) -> int:
        """The number of columns of `transform`, which `get_feature_names_out` names."""
        return len(self.components_)

    def _count(self, least: int = 1) -> int | None:
        """Return `n_components`, checked to be a whole number from `least`, or `None`.

        This is how many sources or factors `fit` is asked for. `None` leaves that to the data.
        """
        count = self.n_components
        return None if count is None else whole_number("n_components", count, least)

    def _solve(
        self,
        family: Family,
        x: np.ndarray,
        weights: np.ndarray | None,
        tol: float,
        run: Callable[..., Fit] | None,
    ) -> Fit:
        """Fit `family` to `x`, record how that went, and return the `Fit` with NumPy arrays.

        `weights` `(n,)` may be `None`, and `tol` is the tolerance at which the fit stops. Recording
        sets `n_iter_` and `converged_`, and gives any warnings. If `run` is given,
        `run(key, rows, settings)` takes the place of the family's own fit. The family then only
        says how to load the rows.
        """
        with in_precision_of(x):
            settings = options.settings(whole_number("max_iter", self.max_iter, 1), tol)
            key = key_from(self.random_state)
            rows = rows_for_start(family, Block(x, weights=weights))
            fit = to_numpy(
                run(key, rows, settings) if run else fit_data(key, family, rows, settings)
            )
            # Too many factors give no warning, since scikit-learn's default is one for each column.
            self._record(fit._replace(status=fit.status & ~int(Status.OVERPARAMETERIZED)), rows)
        return fit


@dataclasses.dataclass(repr=False, eq=False)
class FastICA(_Decomposition):
    """scikit-learn's `FastICA`, which also takes `sample_weight`.

    Sources come in the order and sign of `jaxprob.ica`. By default there are as many as the rank.
    One whitening serves either `whiten_solver`. A callable `fun` is read once, into a fine table.

    Attributes:
        components_, mixing_, mean_, whitening_, n_iter_: as in scikit-learn.
        model_: the fitted `ICA`.

    >>> from jaxprob.sklearn import FastICA
    >>> X = np.random.default_rng(0).laplace(size=(2000, 2)) @ [[1.0, 1.0], [0.0, 2.0]]
    >>> FastICA(random_state=0).fit_transform(X).std(0).round(3).tolist()
    [1.0, 1.0]
    """

    n_components: int | None = None
    _: dataclasses.KW_ONLY
    algorithm: str = "parallel"
    whiten: str | bool = "unit-variance"
    fun: str | Callable[..., Any] = "logcosh"
    fun_args: Any = None
    max_iter: int = 200
    tol: float = 1e-4
    w_init: Any = None
    whiten_solver: str = "svd"
    random_state: Any = None

    _takes_missing = False

    @verb
    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the unmixing matrix to the rows `X` `(n, d)`, and set scikit-learn's attributes."""
        self._supports("algorithm", ("parallel", "deflation"))
        self._supports("whiten", ("unit-variance", "arbitrary-variance", False))
        self._supports("whiten_solver", ("svd", "eigh"))
        x, count = self._read(X, fitting=True, least_rows=2), self._count()
        weights = read_weights(sample_weight, x)
        count = self._source_count(x, count)
        deflation, contrast = self.algorithm == "deflation", self._contrast()

        def run(key: Array, rows: Any, settings: Any) -> Fit:
            """Fit the loaded `rows` with a NumPy contrast, a `w_init` or no whitening.

            `jaxprob.ica` lacks those options. `settings` has the tolerance and the most steps.
            """
            chosen = contrast if isinstance(contrast, str) else Tabulated.of(contrast)
            make = partial(
                custom_solver, key, count, chosen, deflation, self.w_init, not self.whiten
            )
            return solve(make, rows, settings)

        is_usual = isinstance(contrast, str) and self.whiten and self.w_init is None
        family = ica(count, contrast=contrast, deflation=deflation) if is_usual else ica()
        model = self._solve(family, x, weights, self.tol, None if is_usual else run).model
        # scikit-learn's whitening gives columns of length 1, not of variance 1.
        length = total_weight(weights, x) ** 0.5
        if self.whiten:
            self.whitening_ = principal_whitening(model.mixing) / length
        # Under "arbitrary-variance" the sources keep that length of 1 too.
        unit = 1 / length if self.whiten == "arbitrary-variance" else 1
        self.mean_ = model.mean
        self.components_, self.mixing_ = model.unmixing * unit, model.mixing / unit
        self.model_ = ICA(
            self.mean_, self.components_, self.mixing_, model.scales * unit, model.light
        )
        return self

    def _source_count(self, x: np.ndarray, count: int | None) -> int | None:
        """Return how many sources to fit to `x`, when `n_components` asks for `count`.

        Without whitening there is one for each column. Otherwise `count` is capped at the rank that
        centred rows can have. `None` leaves the number to the fit, except that rows which are too
        few to span the columns have their rank measured here.
        """
        most = min(len(x) - 1, x.shape[1])
        if not self.whiten:
            if count is not None:
                warn("Ignoring n_components with whiten=False.", UserWarning)
            count = most = x.shape[1]
        if count is not None and count > most:
            warn(f"n_components is too large, and is taken as {most}", UserWarning)
        if count is not None:
            count = min(count, most)
        elif most < x.shape[1]:
            count = max(int(np.linalg.matrix_rank(x - x[0])), 1)
        return count

    def _contrast(self) -> Any:
        """Return the name of the package's contrast for `fun`, or else a NumPy function.

        A contrast measures how far a source is from Gaussian. The function is in scikit-learn's
        form, and returns the contrast's first two derivatives. `"logcosh"` needs one too if its
        `alpha` is not 1.
        """
        if callable(self.fun):
            return partial(self.fun, **(self.fun_args or {}))
        self._supports("fun", _CONTRASTS)
        if not 1 <= (alpha := (self.fun_args or {}).get("alpha", 1)) <= 2:
            raise ValueError(f"alpha must be in [1,2], not {alpha!r}")
        if alpha == 1 or self.fun != "logcosh":
            return _CONTRASTS[self.fun]
        return lambda y: (np.tanh(alpha * y), alpha * (1 - np.tanh(alpha * y) ** 2))

    def transform(self, X: ArrayLike, copy: bool = True) -> np.ndarray:
        """Return the sources `(n, n_components)`. `X` is never written to, whatever `copy` says."""
        return self._apply(transform, X)

    def inverse_transform(self, X: ArrayLike, copy: bool = True) -> np.ndarray:
        """Return the signal `(n, d)` that the sources `X` give. `copy` changes nothing."""
        check_is_fitted(self)
        sources = check_array(unmasked(X, "X"), dtype=[np.float64, np.float32])
        with in_precision_of(sources, self._fitted_arrays):
            return np.array(reconstruct(self.model_, sources))


@dataclasses.dataclass(repr=False, eq=False)
class FactorAnalysis(_Decomposition):
    """scikit-learn's `FactorAnalysis`, which also takes NaN in `X`, and `sample_weight`.

    It is fitted by EM, so `svd_method`, `iterated_power` and `copy` change nothing. `d - 1` factors
    can give any covariance, and those past that many are zero.

    Attributes:
        components_, noise_variance_, mean_, loglike_, n_iter_: as in scikit-learn.
        model_: the fitted `FactorAnalyzer`.

    >>> from jaxprob.sklearn import FactorAnalysis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(2000, 1)) * [3, 2, 2] + rng.normal(size=(2000, 3))
    >>> FactorAnalysis(1).fit(X).components_.round().tolist()
    [[3.0, 2.0, 2.0]]
    """

    n_components: int | None = None
    _: dataclasses.KW_ONLY
    tol: float = 1e-2
    copy: bool = True
    max_iter: int = 1000
    noise_variance_init: Any = None
    svd_method: str = "randomized"
    iterated_power: int = 3
    rotation: str | None = None
    random_state: Any = 0

    @verb
    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the loadings and the noise to the rows `X` `(n, d)`, by EM."""
        self._supports("svd_method", ("randomized", "lapack"))
        self._supports("rotation", (None, *_ORTHOMAX_WEIGHTS))
        x = self._read(X, fitting=True)
        weights, d = read_weights(sample_weight, x), x.shape[1]
        count = d if (given := self._count(least=0)) is None else min(given, d)
        # `d - 1` factors can give any covariance, so any further ones stay zero. With none, the
        # model is a diagonal Gaussian.
        rank, tol = min(count, d - 1), non_negative("tol", self.tol)
        family = factor_analyzer(rank) if rank else gaussian("diag")
        start = None if self.noise_variance_init is None else self._start(x, weights, rank)

        def run(_: Array, rows: Any, settings: Any) -> Fit:
            """Run EM on the loaded `rows`, from the start that `noise_variance_init` gives.

            `settings` has the tolerance and the most steps. The key that `_solve` passes is unused.
            """
            return fit_data(None, checked_model(start), rows, settings)  # type: ignore[type-var]

        # scikit-learn's `tol` is on the total log-likelihood, and ours on that of one row.
        tol /= max(total_weight(weights, x), 1)
        fit = self._solve(family, x, weights, tol, run if start and rank else None)
        self.loglike_, self.mean_ = fit.history[: fit.steps].tolist(), fit.model.mean
        self.noise_variance_ = fit.model.noise if rank else fit.model.covariance
        self.components_ = np.zeros((count, d), x.dtype)
        if rank:
            with in_precision_of(x):
                self.components_[:rank] = self._rotated(fit.model)
        # A model has at least one factor, which may be zero.
        loadings: Any = self.components_ if count else np.zeros((1, d), x.dtype)
        self.model_ = FactorAnalyzer(self.mean_, loadings, self.noise_variance_)
        return self

    def _start(self, x: np.ndarray, weights: Any, rank: int) -> FactorAnalyzer:
        """Return the model with `noise_variance_init` as its noise, and the best loadings for that.

        `fit` starts EM from it, on the rows `x` with their `weights` or `None`. In units of the
        noise, they are the `rank` leading principal axes, each as long as `sqrt(variance - 1)`.
        Missing values are put at their columns' means.
        """
        noise: Any = np.asarray(self.noise_variance_init, float)
        require_shape("noise_variance_init", noise, (), x.shape[1])
        require("noise_variance_init", noise, noise > 0, "positive")
        shares = np.ones(len(x)) if weights is None else weights
        require_shape("sample_weight", shares, (), len(x))
        mean: Any = np.ma.filled(np.ma.average(np.ma.masked_invalid(x), 0, shares), 0)
        scaled = np.nan_to_num(x - mean) * np.sqrt(abs(shares)[:, None] / abs(shares).sum() / noise)
        # Rows of zeros ensure that there are `rank` axes, however few the real rows are.
        _, values, axes = np.linalg.svd(np.pad(scaled, ((0, rank), (0, 0))), full_matrices=False)
        # EM never moves a factor of zeros, so each has a length of at least 0.1.
        lengths = np.sqrt(np.maximum(values[:rank, None] ** 2 - 1, 0.01))
        return FactorAnalyzer(mean, lengths * axes[:rank] * np.sqrt(noise), noise)

    def _rotated(self, model: FactorAnalyzer) -> np.ndarray:
        """Return the loadings `(rank, d)` of `model`, rotated as scikit-learn's are.

        They are first made orthogonal in units of the noise. Any `rotation` then turns them in the
        units of `X`. They become `components_`. `orthomax` gives the matrix of a varimax or
        quartimax rotation.
        """
        deviations = np.sqrt(model.noise)[None]
        loadings = np.asarray(orthogonal(np.asarray(model.loadings) / deviations)) * deviations
        if self.rotation is None:
            return loadings
        return np.asarray(orthomax(loadings, _ORTHOMAX_WEIGHTS[self.rotation])) @ loadings

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return `(n, n_components)`: the posterior means of the factors."""
        # With `n_components=0` the model still has one factor, which is cut off here.
        return self._apply(transform, X)[:, : len(self.components_)]

    def get_covariance(self) -> np.ndarray:
        """Return the covariance `(d, d)` under the model."""
        check_is_fitted(self)
        return self.components_.T @ self.components_ + np.diag(self.noise_variance_)

    def get_precision(self) -> np.ndarray:
        """Return the inverse `(d, d)` of the covariance under the model."""
        return np.linalg.inv(self.get_covariance())

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: the log-density of each row's observed entries."""
        return self._apply(log_prob, X)

    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the weighted mean log-density of the rows of `X`."""
        return mean_score(self.score_samples(X), sample_weight)
