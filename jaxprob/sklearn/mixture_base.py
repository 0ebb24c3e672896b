"""Fitting a mixture from several starts, and the methods of scikit-learn's mixtures.

`sklearn/gaussian_mixture.py` and `sklearn/mixtures.py` derive their estimators from these. A fit
runs plain EM from each start, with no acceleration, so that `tol` and `max_iter` count
scikit-learn's kind of step. By default the one start is the model that the *search* of
`jaxprob.fit` finds. With a number as `n_init`, each restart has a fresh start.

`MixtureEstimator` does the fitting. Its subclasses hold `tol`, `max_iter`, `n_init`, `random_state`
and `verbose`, and may override `_start`, `_restarts` and `_searches`. `FittedMixture` has the
methods of scikit-learn's mixtures that use a fit, and `DensityMixture` is both. Those methods read
`model_`, the fitted `Mixture`, mostly through `_apply(verb, X)` (`sklearn/base.py`), which
validates `X` and returns the verb's result on it as NumPy. `sample_weight` weighs the rows, and a
`y` is ignored, as in scikit-learn.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxprob.fitting import options
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.loop.driver import solve
from jaxprob.fitting.loop.em import em_solver
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.starts import starts
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import whole_number
from jaxprob.sklearn.base import (
    Estimator,
    in_precision_of,
    key_from,
    mean_score,
    read_weights,
    to_numpy,
    total_weight,
)
from jaxprob.verbs.sampling import sample
from jaxprob.verbs.scoring import log_prob, posterior, predict
from jaxprob.verbs.selection.criteria import aic, bic, parameter_count

Starter = Callable[[], Mixture]
"""Makes the usual start of one restart. It may run a search, so it is called only if needed."""


class MixtureEstimator(Estimator):
    """An estimator that fits a mixture by EM.

    A subclass has the parameters `tol`, `max_iter`, `n_init`, `random_state` and `verbose`.
    """

    def _start(self, usual: Starter, x: np.ndarray, weights: Any, random: Any) -> Mixture:
        """Return the model that one restart begins at, which here is the one that `usual()` makes.

        An override may change or replace it, using the rows `x`, their `weights` or `None`, and
        NumPy's generator `random`.
        """
        return usual()

    def _restarts(self) -> int:
        """Return how many runs of EM to make: `n_init`, or by default one.

        `_fit_mixture` keeps the best of them.
        """
        return 1 if self.n_init is None else whole_number("n_init", self.n_init, 1)

    def _searches(self) -> bool:
        """Return whether the one start is the best that the search of `jaxprob.fit` finds.

        If not, each restart gets the family's plain initialisation. A `max_iter` or a `tol` of 0
        asks for an exact number of steps, so it rules out the search, as a given `n_init` does.
        """
        return self.n_init is None and self.max_iter > 0 and self.tol > 0

    @verb
    def _fit_mixture(
        self,
        family: Family,
        x: np.ndarray,
        sample_weight: ArrayLike | None,
        labels: np.ndarray | None = None,
        unlabelled_weight: float = 1.0,
    ) -> Mixture:
        """Fit the mixture `family` to `x`, and return the best restart's model with NumPy arrays.

        `labels` `(n,)` are codes of classes, with -1 for none, and `unlabelled_weight` multiplies
        the weights of the rows that have none. It also sets `n_iter_`, `converged_`, `lower_bound_`
        and `lower_bounds_`, of which the last two are the objective over the rows' total weight, at
        the end and after each step. With a `max_iter` of 0 it returns the first start.
        """
        weights, random = read_weights(sample_weight, x), check_random_state(self.random_state)
        steps = whole_number("max_iter", self.max_iter, 0)
        with in_precision_of(x):
            key = key_from(random)
            settings = options.settings(
                max(steps, 1), self.tol, self._restarts(), bool(self.verbose), accelerate=False
            )
            rows = rows_for_start(
                family, Block(x, weights=weights, labels=labels), unlabelled_weight
            )

            @cache
            def usual() -> Callable[[np.int32], Any]:
                """Return a function from the number of a restart to its usual start.

                No search is needed if every row has a label and each class has one component.
                """
                is_decided = labels is not None and (labels >= 0).all()
                if not self._searches() or (
                    is_decided and family.component_count() == family.class_count()
                ):
                    return starts(key, family, rows)
                # A `tol` of `None` is the default one, and `restarts` of `None` asks for a search.
                search = options.settings(steps, None, None, bool(self.verbose))
                return lambda _: fit_data(key, family, rows, search).model

            def init(restart: np.int32) -> Mixture:
                """Return the validated first model of the restart with this number."""
                return checked_model(self._start(lambda: usual()(restart), x, weights, random))

            if not steps:
                self.n_iter_, self.converged_ = 0, False
                self.lower_bounds_, self.lower_bound_ = list[float](), -np.inf
                return to_numpy(init(np.int32(0)))
            fit = to_numpy(solve(partial(em_solver, init), rows, settings))
            self._record(fit, rows)
        self.lower_bounds_ = (fit.history[: fit.steps] / total_weight(weights, x)).tolist()
        self.lower_bound_ = float(fit.history[-1]) / total_weight(weights, x)
        return fit.model


class FittedMixture(DensityMixin, Estimator):
    """A mixture as a density, and as a clustering, however it is fitted."""

    def fit_predict(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit to `X`, and return the likeliest component `(n,)` of each of its rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: the likeliest component of each row."""
        return self._apply(predict, X).astype(int)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return `(n, n_components)`: the probability of each component."""
        return self._apply(posterior, X)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: the log-density of each row's observed entries."""
        return self._apply(log_prob, X)

    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the weighted mean log-density of the rows of `X`."""
        return mean_score(self.score_samples(X), sample_weight)

    @verb
    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return draws `(n_samples, d)` in order of their component, and those components."""
        check_is_fitted(self)
        model, random = self.model_, check_random_state(self.random_state)
        shares = np.asarray(model.weights, float)
        counts = random.multinomial(whole_number("n_samples", n_samples, 1), shares / shares.sum())

        def draw(index: int, count: int) -> np.ndarray:
            """Return `count` rows drawn from the component at `index`, with a fresh key."""
            component = jax.tree.map(lambda array: array[index], model.components)
            return np.asarray(sample(key_from(random), component, count))

        with in_precision_of(model.weights):
            draws = [draw(*pair) for pair in enumerate(counts.tolist())]
        return np.concatenate(draws), np.repeat(np.arange(len(counts)), counts)


class DensityMixture(FittedMixture, MixtureEstimator):
    """A mixture that EM fits, and whose parameters can so be counted."""

    def bic(self, X: ArrayLike) -> float:
        """Return the Bayesian information criterion. Lower is better."""
        return float(self._apply(bic, X))

    def aic(self, X: ArrayLike) -> float:
        """Return Akaike's information criterion. Lower is better."""
        return float(self._apply(aic, X))

    def _n_parameters(self) -> int:
        """Count the fitted model's free parameters, as the BIC and the AIC do.

        The method serves outside code that calls scikit-learn's private one of this name.
        """
        return int(parameter_count(self.model_))
