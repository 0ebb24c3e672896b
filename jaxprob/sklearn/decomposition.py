"""scikit-learn's `FastICA` and `FactorAnalysis`."""

import dataclasses
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from jaxprob.core.errors import non_negative, warn, whole_number
from jaxprob.core.protocol import Family
from jaxprob.core.result import Fit
from jaxprob.core.verbs import verb
from jaxprob.data.containers import unmasked
from jaxprob.families.factors.families import factor_analyzer
from jaxprob.families.factors.model import FactorAnalyzer
from jaxprob.families.factors.rotation import orthogonal, orthomax
from jaxprob.families.gaussian.model import gaussian
from jaxprob.inference.latent import reconstruct, transform
from jaxprob.inference.scoring import log_prob
from jaxprob.sklearn.base import (
    Estimator,
    in_precision_of,
    key_from,
    mean_score,
    read_weights,
    to_numpy,
    total_weight,
)
from jaxprob.solvers import options
from jaxprob.solvers.em import fit_data
from jaxprob.solvers.fitting import rows_for_start
from jaxprob.sources.family import ica
from jaxprob.sources.model import ICA

_CONTRASTS = {"logcosh": "logcosh", "exp": "exp", "cube": "kurtosis"}
_ORTHOMAX_WEIGHTS = {"varimax": 1.0, "quartimax": 0.0}


class _Decomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Has the parameters `n_components`, `max_iter` and `random_state`."""

    components_: Any

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _count(self, least: int = 1) -> int | None:
        count = self.n_components
        return None if count is None else whole_number("n_components", count, least)

    def _solve(self, family: Family, x: np.ndarray, weights: Any, tol: float) -> Fit:
        with in_precision_of(x):
            settings = options.settings(whole_number("max_iter", self.max_iter, 1), tol)
            rows = rows_for_start(family, x, weights, None)
            fit = to_numpy(fit_data(key_from(self.random_state), family, rows, settings))
            self._record(fit, rows)
        return fit


@dataclasses.dataclass(repr=False, eq=False)
class FastICA(_Decomposition):
    """scikit-learn's `FastICA`, which also takes `sample_weight`.

    Sources come in the order and sign of `jaxprob.ica`. By default there are as many as the rank.
    One whitening serves either `whiten_solver`.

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
    whiten: str = "unit-variance"
    fun: str = "logcosh"
    fun_args: Any = None
    max_iter: int = 200
    tol: float = 1e-4
    w_init: Any = None
    whiten_solver: str = "svd"
    random_state: Any = None

    _takes_missing = False

    @verb
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows `X` `(n, d)`."""
        self._supports("algorithm", ("parallel", "deflation"))
        self._supports("whiten", ("unit-variance", "arbitrary-variance"))
        self._supports("fun", _CONTRASTS)
        self._supports("fun_args", (None, {}, {"alpha": 1.0}))
        self._supports("w_init", (None,))
        self._supports("whiten_solver", ("svd", "eigh"))
        x, count = self._read(X, fitting=True, least_rows=2), self._count()
        weights, most = read_weights(sample_weight, x), min(len(x) - 1, x.shape[1])
        if count is not None and count > most:
            warn(f"n_components is too large, and is taken as {most}", UserWarning)
        if count is not None:
            count = min(count, most)
        elif most < x.shape[1]:
            count = max(int(np.linalg.matrix_rank(x - x[0])), 1)
        family = ica(count, contrast=_CONTRASTS[self.fun], deflation=self.algorithm == "deflation")
        model = self._solve(family, x, weights, self.tol).model
        # scikit-learn's whitening gives columns of length 1, not of variance 1.
        length = total_weight(weights, x) ** 0.5
        axes, deviations, _ = np.linalg.svd(model.mixing, full_matrices=False)
        self.whitening_ = (np.where(axes[0] < 0, -axes, axes) / (deviations * length)).T
        unit = 1 if self.whiten == "unit-variance" else 1 / length
        self.mean_ = model.mean
        self.components_, self.mixing_ = model.unmixing * unit, model.mixing / unit
        self.model_ = ICA(
            self.mean_, self.components_, self.mixing_, model.scales * unit, model.light
        )
        return self

    def transform(self, X: Any, copy: bool = True) -> np.ndarray:
        """`(n, n_components)`: the sources. `X` is never written to."""
        return self._apply(transform, X)

    def inverse_transform(self, X: Any, copy: bool = True) -> np.ndarray:
        """`(n, d)`: the signal that the sources `X` give."""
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
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows `X` `(n, d)`."""
        self._supports("noise_variance_init", (None,))
        self._supports("svd_method", ("randomized", "lapack"))
        self._supports("rotation", (None, *_ORTHOMAX_WEIGHTS))
        x = self._read(X, fitting=True)
        weights, d = read_weights(sample_weight, x), x.shape[1]
        count = d if (given := self._count(least=0)) is None else min(given, d)
        rank, tol = min(count, d - 1), non_negative("tol", self.tol)
        family = factor_analyzer(rank) if rank else gaussian("diag")
        fit = self._solve(family, x, weights, tol / max(total_weight(weights, x), 1))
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

    def _rotated(self, model: FactorAnalyzer) -> Any:
        """As in scikit-learn: orthogonal in units of the noise, or by a rule in those of `X`."""
        deviations = np.sqrt(model.noise)[None]
        loadings = orthogonal(model.loadings / deviations) * deviations
        if self.rotation is None:
            return loadings
        return orthomax(loadings, _ORTHOMAX_WEIGHTS[self.rotation]) @ np.asarray(loadings)

    def transform(self, X: Any) -> np.ndarray:
        """`(n, n_components)`: the posterior means of the factors."""
        return self._apply(transform, X)[:, : len(self.components_)]

    def get_covariance(self) -> np.ndarray:
        """`(d, d)`: the covariance under the model."""
        check_is_fitted(self)
        return self.components_.T @ self.components_ + np.diag(self.noise_variance_)

    def get_precision(self) -> np.ndarray:
        """`(d, d)`: its inverse."""
        return np.linalg.inv(self.get_covariance())

    def score_samples(self, X: Any) -> np.ndarray:
        """`(n,)`: the log-density of each row's observed entries."""
        return self._apply(log_prob, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean of `score_samples`."""
        return mean_score(self.score_samples(X), sample_weight)
