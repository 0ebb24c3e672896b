"""Naive Bayes for counts."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_non_negative

from jaxprob.compose.mixture import Mixture
from jaxprob.compose.mixture_family import mixture
from jaxprob.core.blocks import Block
from jaxprob.core.support import Support
from jaxprob.core.verbs import verb
from jaxprob.data.loading import load_rows
from jaxprob.data.portions import adds_rows
from jaxprob.data.row_programs import maps_rows
from jaxprob.data.rows import Rows
from jaxprob.families.discrete.multinomial import Multinomial, multinomial
from jaxprob.families.discrete.sparse import IMPOSSIBLE, possible
from jaxprob.numerics.blocks import block_size
from jaxprob.numerics.sparse import as_counts
from jaxprob.sklearn.base import Estimator, in_precision_of, read_weights

_LEAST_ALPHA = 1e-10


class _frequencies(multinomial):
    """As scikit-learn has it, a count need not be whole."""

    def _support(self) -> Support:
        return Support("real", domain="nonnegative", may_be_sparse=True)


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
        return True

    def __sklearn_tags__(self) -> Any:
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

    @verb
    def _add(self, X: Any, y: Any, classes: Any, sample_weight: Any, is_first: bool) -> Self:
        if y is None:
            raise ValueError("MultinomialNB requires y to be passed, but the target y is None")
        x, y = self._read(X, fitting=is_first), column_or_1d(y, warn=True)
        check_non_negative(x, "MultinomialNB (input X)")
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        check_consistent_length(x, y)
        classes, weights = (
            np.unique(y if classes is None else classes),
            read_weights(sample_weight, x),
        )
        if len(unknown := np.setdiff1d(y, classes)):
            raise ValueError(f"y holds {unknown.tolist()[0]!r}, which is not among the classes")
        labels = np.searchsorted(classes, y)
        with in_precision_of(x):
            given = Block(x, weights=weights, labels=labels)
            rows = load_rows(mixture(_frequencies(), len(classes)), given)
            counts = np.asarray(_class_totals(rows, len(classes)), float)
        sizes = np.bincount(labels, weights, len(classes)).astype(float)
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

    @verb
    def predict_joint_log_proba(self, X: ArrayLike) -> np.ndarray:
        """`(n, classes)`: the log-probability of each class with one order of the row's events."""
        x = self._read(X)
        check_non_negative(x, "MultinomialNB (input X)")
        with in_precision_of(x, self._fitted_arrays):
            logs = np.maximum(self.feature_log_prob_, IMPOSSIBLE)
            scores = _scores(logs, load_rows(_frequencies(), Block(x)))
        return np.asarray(scores, float) + self.class_log_prior_

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """`(n, classes)`: the log-probability of each class."""
        return log_softmax(self.predict_joint_log_proba(X), 1)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """`(n, classes)`: the probability of each class."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """`(n,)`: the likeliest class."""
        likeliest = self.predict_joint_log_proba(X).argmax(1)
        return self.classes_[likeliest]


@adds_rows
def _class_totals(rows: Rows, classes: int) -> Array:
    def of_block(block: Block) -> Array:
        is_member = block.labels[None] == jnp.arange(classes)[:, None]
        return as_counts(block.values).summed(is_member * block.weights[None])

    return rows.total(of_block, block_size(rows.width + classes))


@maps_rows
def _scores(logs: Array, rows: Rows) -> Array:
    def of_block(block: Block, _: Array) -> Array:
        return possible(as_counts(block.values).times(logs)).T

    return rows.map(of_block, block_size(rows.width + len(logs)))
