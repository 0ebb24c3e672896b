"""scikit-learn's `MultinomialNB`: naive Bayes for counts.

It fits and predicts in NumPy and SciPy alone. Its `model_` is the same classifier as a `Mixture`,
for the verbs. `_read` (`sklearn/base.py`) validates the user's `X`, and keeps a sparse matrix
sparse since `_takes_sparse` is true.

The parameters and attributes are scikit-learn's. `feature_count_` `(classes, d)` and `class_count_`
`(classes,)` are the weighted totals so far, and `feature_log_prob_` and `class_log_prior_` the
estimates from them. `fit` and `partial_fit` both go through `_add`, which adds one batch to those
totals. `X` holds counts `(n, d)`, `y` their classes `(n,)`, and `sample_weight` any weights of the
rows.
"""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_non_negative

from jaxprob.models.tables.discrete.multinomial import Multinomial
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.runtime.errors import DataWarning, warn
from jaxprob.sklearn.base import Estimator, read_weights

# Unless `force_alpha` is set, a smaller `alpha` is raised to this, as in scikit-learn.
_LEAST_ALPHA = 1e-10


@dataclasses.dataclass(repr=False, eq=False)
class MultinomialNB(ClassifierMixin, Estimator):
    """scikit-learn's `MultinomialNB`, with its arguments and attributes. `X` may be sparse.

    Every label is a class, even -1. To learn from rows without one, use
    `MixtureClassifier(multinomial(alpha))`.

    Attributes:
        model_: the fitted `Mixture` of `Multinomial` models.

    >>> from jaxprob.sklearn import MultinomialNB
    >>> MultinomialNB().fit([[3, 0], [1, 4]], ["ham", "spam"]).predict([[0, 2]]).tolist()
    ['spam']
    """

    _: dataclasses.KW_ONLY
    alpha: Any = 1.0
    force_alpha: bool = True
    fit_prior: bool = True
    class_prior: Any = None

    _takes_missing: ClassVar[bool] = False

    @property
    def _takes_sparse(self) -> bool:
        """Whether `_read` accepts a sparse `X`, which it does, since counts may be sparse."""
        return True

    def __sklearn_tags__(self) -> Any:
        """Tell scikit-learn's checks that `X` must not be negative, and to expect low accuracy."""
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.classifier_tags.poor_score = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to the counts `X` `(n, d)` and their classes `y` `(n,)`."""
        return self._add(X, y, None, sample_weight, is_first=True)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add the counts of one more batch. The first call must name all the `classes`."""
        is_first = not hasattr(self, "classes_")
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        if not (is_first or classes is None or np.array_equal(np.unique(classes), self.classes_)):
            raise ValueError(f"classes differ from those of the first call, {self.classes_}")
        return self._add(X, y, classes if is_first else self.classes_, sample_weight, is_first)

    def _add(self, X: Any, y: Any, classes: Any, sample_weight: Any, is_first: bool) -> Self:
        """Add a batch's totals to those so far, or start from them, and estimate the model again.

        `is_first` says to start afresh. `classes` lists them all, or is `None` to take those in
        `y`. With every label known, the totals are one product of matrices. NumPy or SciPy takes
        it, in float64, which needs no compiling and lets a count or a weight be any number.
        """
        if y is None:
            raise ValueError("MultinomialNB requires y to be passed, but the target y is None")
        x, y = self._read(X, fitting=is_first), column_or_1d(y, warn=True)
        check_non_negative(x, "MultinomialNB (input X)")
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        check_consistent_length(x, y)
        classes = np.unique(y if classes is None else classes)
        members = _memberships(y, classes, read_weights(sample_weight, x))
        counts, sizes = (x.T @ members).T, members.sum(0)
        if not is_first:
            counts, sizes = (
                counts + vars(self)["feature_count_"],
                sizes + vars(self)["class_count_"],
            )
        self._estimate(counts, sizes)
        self.classes_, self.feature_count_, self.class_count_ = classes, counts, sizes
        probs = np.exp(self.feature_log_prob_).astype(x.dtype)
        weights = np.exp(log_softmax(self.class_log_prior_)).astype(x.dtype)
        self.model_ = Mixture(weights, Multinomial(probs))
        return self

    def _estimate(self, counts: np.ndarray, sizes: np.ndarray) -> None:
        """Set `feature_log_prob_` and `class_log_prior_` from the totals of all the batches so far.

        `counts` `(classes, d)` has each class's total in each column, to which `alpha` is added.
        `sizes` `(classes,)` has the weight of each class's rows.
        """
        alpha = np.asarray(self.alpha, float)
        if alpha.shape not in ((), counts.shape[1:]) or not (alpha >= 0).all():
            raise ValueError("alpha must be a number of at least 0, or one for each column")
        priors = sizes / sizes.sum() if self.fit_prior else np.full(len(sizes), 1 / len(sizes))
        priors = priors if self.class_prior is None else np.asarray(self.class_prior, float)
        if priors.shape != sizes.shape:
            raise ValueError(f"class_prior must have an entry for each of {len(sizes)} classes")
        counts = counts + (alpha if self.force_alpha else np.maximum(alpha, _LEAST_ALPHA))
        with np.errstate(divide="ignore", invalid="ignore"):
            self.feature_log_prob_ = np.log(counts / counts.sum(1, keepdims=True))
            self.class_log_prior_ = np.log(priors)

    def predict_joint_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Return `(n, classes)`: the joint log-probability of each class and the row.

        The row's events count as having come in one given order, so there is no multinomial
        coefficient.
        """
        x = self._read(X)
        # With `alpha=0` a column may be impossible in a class, and a count of 0 times -inf is NaN.
        is_impossible = np.isneginf(self.feature_log_prob_)
        scores = x @ np.where(is_impossible, 0, self.feature_log_prob_).T
        if is_impossible.any():
            scores[abs(x) @ is_impossible.T > 0] = -np.inf
        return scores + self.class_log_prior_

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Return `(n, classes)`: the log-probability of each class."""
        return log_softmax(self.predict_joint_log_proba(X), 1)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return `(n, classes)`: the probability of each class."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: the likeliest class."""
        likeliest = self.predict_joint_log_proba(X).argmax(1)
        return self.classes_[likeliest]


def _memberships(y: np.ndarray, classes: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return `(n, classes)`: each row's weight in the column of its class, and 0 in the others.

    The counts `(n, d)`, transposed, times this matrix give each class's totals. A row whose label
    is not among the `classes` gets only zeros, with a warning.
    """
    if len(unknown := np.setdiff1d(y, classes)):
        message = f"y holds {unknown.tolist()[0]!r}, which is not among the classes"
        warn(f"{message}, so those rows are left out", DataWarning)
    members = (y[:, None] == classes[None]).astype(float)
    if weights is None:
        return members
    if weights.shape != y.shape:
        raise ValueError(f"sample_weight must have shape {y.shape}, not {weights.shape}")
    if not weights.any():
        raise ValueError("all sample weights are zero: at least one row needs a weight")
    return members * weights[:, None]
