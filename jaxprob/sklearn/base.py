"""What the estimators share: scikit-learn's conventions for data, precision and warnings.

Every estimator in `jaxprob.sklearn` derives from `Estimator`, and has its fitted jaxprob model as
`model_`. A subclass says with `_takes_missing` whether `X` may hold NaN, and with `_takes_sparse`
whether it may be a sparse matrix.

Throughout that package `X` is what the user passed, and `x` is the same once `_read` has validated
it. As in scikit-learn, float32 data is fitted in float32 and any other in float64, so models are
fitted and applied inside `in_precision_of`. A *verb* is one of jaxprob's public functions, such as
`log_prob`.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxprob.data.checking.diagnosis import floor_cause
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.conversion import require_plain_columns, unmasked
from jaxprob.data.reading.sparse_formats import standard_form
from jaxprob.numerics.algebra.sparse import is_sparse_matrix
from jaxprob.protocol.results.fit import Fit, warn_about
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import warn
from jaxprob.runtime.programs import program


@verb
def key_from(random_state: Any) -> jax.Array:
    """Return a JAX key from a seed, `None` or a `RandomState`, which it advances by one draw.

    This turns an estimator's `random_state` into the key that the verbs take.
    """
    return _seeded_key(np.int32(check_random_state(random_state).randint(2**31 - 1)))


@program
def _seeded_key(seed: np.int32) -> jax.Array:
    """Return the JAX key of `seed`, for `key_from`, from a program that every seed shares."""
    return jax.random.key(seed)


def in_precision_of(*trees: Any) -> Any:
    """Return a context in which this thread works in float64 if any array does, or else float32."""
    return jax.enable_x64(any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(trees)))


def to_numpy(tree: Any) -> Any:
    """Copy each array of `tree` to NumPy. A view of a JAX array could not be written to.

    Estimators return their results and keep their fitted attributes in this form.
    """
    return jax.tree.map(np.array, tree)


def read_weights(sample_weight: ArrayLike | None, x: np.ndarray) -> np.ndarray | None:
    """Return a weight `(n,)` for each row of `x`, in its dtype, or `None` if none was given.

    `sample_weight` is the user's argument. One number serves every row. The values themselves are
    left for the verbs to check.
    """
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        return np.full(x.shape[0], sample_weight, x.dtype)
    sample_weight = unmasked(sample_weight, "sample_weight")
    return check_array(sample_weight, ensure_2d=False, dtype=x.dtype, input_name="sample_weight")


def total_weight(weights: np.ndarray | None, x: np.ndarray) -> float:
    """Return the sum of the `weights` in float64, or without any the number of rows of `x`.

    It converts between totals over the data and figures for one row.
    """
    return x.shape[0] if weights is None else float(weights.sum(dtype=float))


def mean_score(scores: np.ndarray, sample_weight: Any) -> float:
    """Return the mean of `scores` `(n,)` under the user's `sample_weight`, for a `score` method.

    A row of no weight may score `-inf`.
    """
    weights = read_weights(sample_weight, scores)
    scores = scores if weights is None else np.where(weights > 0, scores, 0)
    return float(np.average(scores.astype(float), weights=weights))


class Estimator(BaseEstimator):
    """An estimator whose fitted jaxprob model is `model_`."""

    _takes_missing: ClassVar[bool] = True  # whether `X` may hold NaN
    model_: Any

    @property
    def _takes_sparse(self) -> bool:
        """Whether `X` may be sparse. It may not, unless a subclass overrides this.

        `_read` and the estimator's tags follow it.
        """
        return False

    def __sklearn_tags__(self) -> Any:
        """Tell scikit-learn whether NaN and sparse `X` are taken, and that dtypes are kept."""
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = self._takes_missing, self._takes_sparse
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read(self, X: Any, fitting: bool = False, least_rows: int = 1) -> np.ndarray:
        """Validate `X`, and return it as floats `(n, d)`, so that -1 is a number and not a gap.

        When `fitting`, scikit-learn records the columns of `X`. Otherwise the estimator must be
        fitted, and to those columns. Sparse rows come back in CSR form, if the estimator takes
        them. Fewer rows than `least_rows` raise.
        """
        if not fitting:
            check_is_fitted(self)
        if self._takes_sparse and is_sparse_matrix(X):
            X = standard_form(X, "X")
        require_plain_columns(X, "X")
        return validate_data(
            self,
            unmasked(X, "X"),
            reset=fitting,
            accept_sparse="csr" if self._takes_sparse else False,
            dtype=[np.float64, np.float32],
            ensure_all_finite="allow-nan" if self._takes_missing else True,
            ensure_min_samples=least_rows,
        )

    @property
    def _fitted_arrays(self) -> Any:
        """Some fitted arrays, whose dtype is that of the fit.

        They go to `in_precision_of`, since a model that needed float64 goes on needing it.
        """
        return jax.tree.leaves(self.model_)[:1]

    def _apply(self, function: Callable[[Any, Any], Any], X: Any) -> np.ndarray:
        """Return the verb `function(model_, x)` as NumPy, in float64 if the fit or `X` is.

        Methods such as `predict` and `transform` go through this, which validates `X` first.
        """
        x = self._read(X)
        with in_precision_of(x, self._fitted_arrays):
            return to_numpy(function(self.model_, x))

    def _supports(self, name: str, choices: Collection[Any]) -> None:
        """Refuse a value of the parameter `name` that is not among `choices`.

        scikit-learn's constructors check nothing, so `fit` checks its options with this.
        """
        value = getattr(self, name)
        if np.ndim(value) or value not in tuple(choices):
            raise ValueError(
                f"{name}={value!r} is not supported by jaxprob's {type(self).__name__}: use "
                + " or ".join(map(repr, choices))
            )

    def _record(self, fit: Fit, rows: Rows) -> None:
        """Keep the `fit`'s `n_iter_` and `converged_`, and warn of its status.

        A fit that did not converge gives scikit-learn's own kind of warning. The `rows` are the
        loaded data. They serve to say why a variance sits on the *floor*, which is the least that a
        fit allows.
        """
        self.n_iter_, self.converged_ = int(fit.steps), bool(fit.converged)
        warn_about(fit.status, wanted_convergence=False, floor_cause=partial(floor_cause, rows))
        if not self.converged_:
            message = f"{type(self).__name__} did not converge: raise max_iter or tol"
            warn(message, ConvergenceWarning)
