"""scikit-learn's `BayesianGaussianMixture`: its priors, its starts, its runs and its attributes.

`variational.py` has the steps, and says what a *spread* is. A *run* takes them from one start until
the lower bound stops rising. By default the one start has the groups that `bayesian_mixture` finds.
Any other start takes scikit-learn's own draws from `random_state`, and so gives its very fit.

`x` is the validated `X`, and `weights` are the rows' `sample_weight` or `None`. A `y` is ignored.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import trange

from jaxprob.data.containers.rows import Rows
from jaxprob.fitting import options
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.pipeline import fit_data
from jaxprob.models.bayesian.family import bayesian_mixture
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.constraints.requirements import require_shape
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import non_negative, warn, whole_number
from jaxprob.sklearn import variational
from jaxprob.sklearn.base import in_precision_of, key_from, read_weights, to_numpy
from jaxprob.sklearn.gaussian_mixture import FAMILIES, INIT_PARAMS, precisions_of
from jaxprob.sklearn.mixture_base import FittedMixture
from jaxprob.sklearn.variational import MATRIX_KINDS, Posterior, Prior

# The parameters that set a prior. The search has priors of its own, so it runs only without these.
_PRIORS = (
    "weight_concentration_prior",
    "mean_precision_prior",
    "mean_prior",
    "degrees_of_freedom_prior",
    "covariance_prior",
)
# Correlations count as singular if an eigenvalue is below the precision of `x` to this power.
_SINGULAR_POWER = 0.6


class _Run(NamedTuple):
    """Where one run ended."""

    posterior: Posterior
    bounds: list[float]  # the lower bound after each step
    converged: bool


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class BayesianGaussianMixture(FittedMixture):
    """scikit-learn's `BayesianGaussianMixture`, which also takes NaN in `X`, and `sample_weight`.

    With the default `n_init` and no prior of your own, it goes on from the groups that
    `jaxprob.bayesian_mixture` finds, with the largest first. With a number as `n_init`, it takes
    scikit-learn's starts and steps, and so gives the same fit for the same `random_state`.

    Attributes:
        weights_, means_, covariances_, precisions_, precisions_cholesky_: as in scikit-learn.
        weight_concentration_, mean_precision_, degrees_of_freedom_: likewise.
        converged_, n_iter_, lower_bound_, lower_bounds_: likewise, as are the priors' attributes.
        model_: the `Mixture` of `weights_`, `means_` and `covariances_`.

    >>> from jaxprob.sklearn import BayesianGaussianMixture
    >>> X = np.random.default_rng(0).normal(np.repeat([0, 9], [300, 100]))[:, None]
    >>> BayesianGaussianMixture(n_components=4, random_state=0).fit(X).weights_.round(2).tolist()
    [0.75, 0.25, 0.0, 0.0]
    """

    n_components: int = 1
    covariance_type: str = "full"
    tol: float = 1e-3
    reg_covar: float = 1e-6
    max_iter: int = 100
    n_init: int | None = None
    init_params: str = "kmeans"
    weight_concentration_prior_type: str = "dirichlet_process"
    weight_concentration_prior: float | None = None
    mean_precision_prior: float | None = None
    mean_prior: Any = None
    degrees_of_freedom_prior: float | None = None
    covariance_prior: Any = None
    random_state: Any = None
    warm_start: bool = False
    verbose: int = 0
    verbose_interval: int = 10

    @verb
    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to the rows `X` `(n, d)` by variational EM, and set scikit-learn's attributes."""
        self._supports("covariance_type", FAMILIES)
        self._supports("init_params", INIT_PARAMS)
        kinds = "dirichlet_process", "dirichlet_distribution"
        self._supports("weight_concentration_prior_type", kinds)
        k = whole_number("n_components", self.n_components, 1)
        restarts = 1 if self.n_init is None else whole_number("n_init", self.n_init, 1)
        whole_number("max_iter", self.max_iter, 0)
        non_negative("tol", self.tol)
        is_warm = bool(self.warm_start) and hasattr(self, "converged_")
        x = self._read(X, fitting=not is_warm, least_rows=2)
        if len(x) < k:
            raise ValueError(
                f"Expected n_samples >= n_components but got n_components = {k}, "
                f"n_samples = {len(x)}"
            )
        x = x.astype(np.result_type(x, *self._fitted_arrays)) if is_warm else x
        weights, random = read_weights(sample_weight, x), check_random_state(self.random_state)
        family = bayesian_mixture(FAMILIES[self.covariance_type], k)
        with in_precision_of(x):
            rows = rows_for_start(family, Block(x, weights=weights))
            self._check_parameters(x, weights)
            if is_warm:
                require_shape("weights_", self.weights_, (), k)
                runs = [self._run(self._posterior, rows, x, self.lower_bound_)]  # type: ignore[has-type]
            elif self._searches():
                runs = [self._run(self._searched_start(family, rows, x, random), rows, x)]
            else:
                starts = (self._drawn_start(x, weights, random) for _ in range(restarts))
                runs = [self._run(start, rows, x) for start in starts]
        best = max(runs, key=lambda run: run.bounds[-1:])
        self._set_attributes(best.posterior, x.dtype)
        self.converged_, self.n_iter_ = best.converged, len(best.bounds)
        self.lower_bounds_, self.lower_bound_ = best.bounds, [-np.inf, *best.bounds][-1]
        if self.max_iter and not self.converged_:
            message = f"{type(self).__name__} did not converge: raise max_iter or tol"
            warn(message, ConvergenceWarning)
        return self

    def _run(self, posterior: Posterior, rows: Rows, x: np.ndarray, bound: float = -np.inf) -> _Run:
        """Take steps from `posterior`, whose lower bound is `bound`, until it moves by under `tol`.

        The bound is a total over the rows, so on many rows its rounding may exceed any small `tol`.
        A change within that rounding ends the run too.
        """
        prior, bounds = self._prior, list[float]()
        for _ in trange(self.max_iter, disable=not self.verbose):
            gaussians = posterior.means, posterior.covariances
            sums = variational.e_step(posterior.logits, *gaussians, rows, x.dtype)
            posterior = variational.m_step(prior, sums)
            previous, bound = bound, posterior.lower_bound(sums.entropy)
            bounds.append(float(bound))
            rounding = np.finfo(x.dtype).eps * sums.counts.sum() * x.shape[1]
            if self.tol > 0 and abs(bound - previous) < max(self.tol, rounding):
                return _Run(posterior, bounds, converged=True)
        return _Run(posterior, bounds, converged=False)

    # Priors.

    def _check_parameters(self, x: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Check the priors, and set their attributes. The defaults are taken from the rows `x`."""
        d, kind = x.shape[1], self.covariance_type

        def positive(name: str, default: Any, shape: tuple[int, ...] = ()) -> Any:
            """Return the parameter `name`, which must be above 0 and of that `shape`, if given."""
            return self._given(
                name, default, shape, "covariance" if len(shape) == 2 else "positive"
            )

        mean, covariance = _moments(x, weights, kind, non_negative("reg_covar", self.reg_covar))
        self.weight_concentration_prior_ = positive(
            "weight_concentration_prior", 1 / self.n_components
        )
        self.mean_precision_prior_ = positive("mean_precision_prior", 1.0)
        self.mean_prior_ = self._given("mean_prior", mean, (d,), "real")
        self.degrees_of_freedom_prior_ = df = positive("degrees_of_freedom_prior", d)
        self.covariance_prior_ = positive("covariance_prior", covariance, np.shape(covariance))
        if df <= d - 1:
            raise ValueError(
                f"The parameter 'degrees_of_freedom_prior' should be greater than {d - 1}, but got "
                f"{df:.3f}."
            )

    def _given(self, name: str, default: Any, shape: tuple[int, ...], domain: str) -> Any:
        """Return the parameter `name` once its `shape` and `domain` are checked, or `default`."""
        if (given := getattr(self, name)) is None:
            return default
        if np.shape(given) != shape:
            raise ValueError(f"{name} must have shape {shape}, not {np.shape(given)}")
        DOMAINS[domain].check(name, values := np.asarray(given, float))
        return values if shape else float(values)

    @property
    def _prior(self) -> Prior:
        return Prior(
            kind=self.covariance_type,
            is_process=self.weight_concentration_prior_type == "dirichlet_process",
            concentration=self.weight_concentration_prior_,
            mean_precision=self.mean_precision_prior_,
            mean=self.mean_prior_,
            df=self.degrees_of_freedom_prior_,
            scatter=self.covariance_prior_,
            ridge=self.reg_covar,
        )

    # Starts.

    def _searches(self) -> bool:
        """Return whether the start comes from the search, as it does if no option decides it."""
        is_usual = self.n_init is None and self.init_params == "kmeans"
        has_priors = any(getattr(self, name) is not None for name in _PRIORS)
        has_choice = self.n_components > 1 and self.max_iter > 0 and self.tol > 0
        return is_usual and has_choice and not has_priors

    def _searched_start(self, family: Any, rows: Rows, x: np.ndarray, random: Any) -> Posterior:
        """Return the posterior of the groups that `bayesian_mixture` finds.

        They go in order of size, since a Dirichlet process expects the first to be the largest.
        """
        settings = options.settings(self.max_iter, None, None, bool(self.verbose))
        found = to_numpy(fit_data(key_from(random), family, rows, settings).model)
        found = found.with_classes(np.argsort(-found.counts, kind="stable"))
        with np.errstate(divide="ignore"):
            logits = np.log(found.counts * (found.counts >= min(0.5, found.counts[0])))
        means, covariances = found.components.mean, found.components.covariance
        sums = variational.e_step(logits, means, _spreads(covariances, means), rows, x.dtype)
        return variational.m_step(self._prior, sums)

    def _drawn_start(self, x: np.ndarray, weights: np.ndarray | None, random: Any) -> Posterior:
        """Return the posterior of the first responsibilities that `init_params` asks for."""
        n, k, complete = len(x), self.n_components, np.where(np.isnan(x), self.mean_prior_, x)
        complete, shares = complete.astype(x.dtype), np.zeros((n, k))
        if self.init_params == "kmeans":
            groups = cluster.KMeans(k, n_init=1, random_state=random)
            shares[np.arange(n), groups.fit(complete, sample_weight=weights).labels_] = 1
        elif self.init_params == "random":
            shares = random.uniform(size=(n, k))
            shares /= shares.sum(1, keepdims=True)
        elif self.init_params == "k-means++":
            _, seeds = cluster.kmeans_plusplus(
                complete, k, sample_weight=weights, random_state=random
            )
            shares[seeds, np.arange(k)] = 1
        else:
            odds = None if weights is None else weights / weights.sum(dtype=float)
            shares[random.choice(n, k, replace=False, p=odds), np.arange(k)] = 1
        shares = shares if weights is None else shares * weights[:, None]
        sums = variational.sums_of(complete, shares, self.covariance_type)
        return variational.m_step(self._prior, sums)

    def _initialize_parameters(self, x: np.ndarray, random: Any) -> None:
        """Set the attributes to a drawn start. scikit-learn's own tests call this by its name."""
        self._set_attributes(self._drawn_start(x, None, random), x.dtype)

    # Attributes.

    def _set_attributes(self, posterior: Posterior, dtype: Any) -> None:
        """Set the fitted attributes in scikit-learn's shapes. The Gaussians' take this `dtype`."""
        concentration, self.mean_precision_, means, df, spreads = posterior
        kind = self.covariance_type
        self.weight_concentration_ = concentration if concentration.ndim == 1 else (*concentration,)
        self.degrees_of_freedom_ = df[0] if kind == "tied" else df
        spreads = (
            spreads[0] if kind == "tied" else spreads[:, 0] if kind == "spherical" else spreads
        )
        arrays = posterior.weights, means, spreads, *precisions_of(spreads, kind in MATRIX_KINDS)
        (
            self.weights_,
            self.means_,
            self.covariances_,
            self.precisions_cholesky_,
            self.precisions_,
        ) = (array.astype(dtype) for array in arrays)

    @property
    def _posterior(self) -> Posterior:
        """The posterior that the fitted attributes describe."""
        covariances, k = self.covariances_, len(self.means_)
        covariances = np.stack([covariances] * k) if self.covariance_type == "tied" else covariances
        df, spreads = np.full(k, self.degrees_of_freedom_), _spreads(covariances, self.means_)
        concentration = np.asarray(self.weight_concentration_)
        return Posterior(concentration, self.mean_precision_, self.means_, df, spreads)

    @property
    def model_(self) -> Mixture:
        """The `Mixture` of `weights_`, `means_` and `covariances_`, from which `sample` draws."""
        check_is_fitted(self)
        is_tied = self.covariance_type == "tied"
        covariances = self._posterior.covariances if is_tied else self.covariances_
        gaussians: Any = self.means_, covariances, is_tied
        return Mixture(cast(Any, self.weights_), Gaussian(*gaussians))

    def _apply(self, function: Callable[[Any, Any], Any], X: Any) -> np.ndarray:
        """Return `function(mixture, x)`, for the mixture that scores rows as the E-step does."""
        x, posterior = self._read(X), self._posterior
        gaussians = posterior.means, posterior.covariances, np.result_type(x, self.means_)
        with in_precision_of(x, self.means_):
            return to_numpy(function(variational.scoring_mixture(posterior.logits, *gaussians), x))

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: as in scikit-learn, a lower bound on each row's predictive log-density."""
        return super().score_samples(X) + float(special.logsumexp(self._posterior.logits))


def _spreads(covariances: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the `covariances` of `k` components, with a spherical one repeated for each column."""
    return covariances if covariances.ndim > 1 else covariances[:, None] * np.ones_like(means)


def _moments(x: np.ndarray, weights: Any, kind: str, ridge: float) -> tuple[np.ndarray, Any]:
    """Return the mean `(d,)` and the unbiased covariance of the rows, shaped for that `kind`.

    These are the default priors. A missing value adds nothing to a covariance. An unused component
    keeps the prior as its covariance, so a singular one is lifted, in part by the `ridge`.
    """
    weights = np.ones(len(x)) if weights is None else weights.astype(float)
    is_seen = ~np.isnan(x)
    seen, total = np.maximum(weights @ is_seen, np.finfo(float).tiny), weights.sum()
    mean = weights @ np.where(is_seen, x, 0) / seen
    deviations = np.where(is_seen, x - mean, 0)
    # Weights that sum to less than two rows still leave a degree of freedom.
    variances = weights @ deviations**2 / np.maximum(seen - 1, seen / 2)
    variances = np.where(variances > 0, variances, ridge) if kind != "spherical" else variances
    if kind not in MATRIX_KINDS:
        return mean, variances if kind == "diag" else variances.mean() or ridge
    covariance = weights * deviations.T @ deviations / max(total - 1, total / 2)
    np.fill_diagonal(covariance, variances)
    least = np.finfo(x.dtype).eps ** _SINGULAR_POWER
    units = np.sqrt(np.where(variances > 0, variances, 1))
    is_singular = np.linalg.eigvalsh(covariance / np.outer(units, units))[0] < least
    return mean, covariance + is_singular * np.diag(least * variances)
