"""Mixture estimators that scikit-learn lacks: of flags, for classifying, and for imputing.

`BernoulliMixture` finds latent classes of binary rows, with `alpha` as a pseudocount.
`MixtureClassifier` gives each class `n_components` components of its `family`, and also learns from
rows without a label. `MixtureImputer` fills each NaN from a mixture of its `family`, given the rest
of the row. A `family` of `None` means Gaussians.

Each chooses a family, and `_fit_mixture` (`sklearn/mixture_base.py`) fits it by EM, to give the
`Mixture` that is kept as `model_`. From `sklearn/base.py`, `_read` validates the user's `X`, which
may be a sparse matrix if `_takes_sparse` is true, and `_apply(verb, X)` returns the verb's result
for `model_` on it as NumPy. `sample_weight` weighs the rows, and only the classifier reads `y`.
"""

import dataclasses
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from jaxprob.data.reading.conversion import NO_LABEL
from jaxprob.models.tables.discrete.bernoulli import bernoulli
from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.protocol.family import Family
from jaxprob.protocol.support import Support
from jaxprob.protocol.titles import is_null
from jaxprob.runtime.errors import DataWarning, warn, whole_number
from jaxprob.sklearn.base import key_from
from jaxprob.sklearn.mixture_base import DensityMixture, MixtureEstimator
from jaxprob.verbs.imputation import impute
from jaxprob.verbs.scoring import posterior


def _components(family: Family | None, count: int) -> mixture:
    """Return the family of mixtures of `count` components of `family`, by default Gaussians.

    `count` is the estimator's `n_components`. The result is its whole family, or for the classifier
    that of one class.
    """
    return mixture(gaussian() if family is None else family, whole_number("n_components", count, 1))


@dataclasses.dataclass(repr=False, eq=False)
class BernoulliMixture(DensityMixture):
    """Latent classes of binary rows, with the methods of `GaussianMixture`. NaN is a missing value.

    `X` may be sparse.

    Args:
        alpha: a pseudocount, added to the ones and to the zeros.
        binarize: values above this are ones. With `None`, `X` must be binary already.

    The other arguments are as in `GaussianMixture`.

    Attributes:
        weights_: `(n_components,)`.
        means_: `(n_components, d)`, the probability of a one.
        model_: the fitted `Mixture`.

    >>> from jaxprob.sklearn import BernoulliMixture
    >>> BernoulliMixture().fit([[1, 0], [1, 1], [1, np.nan]]).means_.round(2).tolist()
    [[1.0, 0.5]]
    """

    n_components: int = 1
    _: dataclasses.KW_ONLY
    alpha: float = 0.0
    binarize: float | None = 0.0
    tol: float = 1e-3
    max_iter: int = 100
    n_init: int | None = None
    random_state: Any = None
    verbose: int = 0

    @property
    def _takes_sparse(self) -> bool:
        """Whether `_read` accepts a sparse `X`, which it does, since flags may be sparse."""
        return True

    def _read(self, X: Any, fitting: bool = False, least_rows: int = 1) -> Any:
        """Validate `X`, and turn it into flags by the threshold `binarize`. NaN stays NaN.

        Values above the threshold become 1, and with `None` the data is left as it is. `fitting`
        says whether to record the columns or to check them, and `least_rows` is the fewest rows
        allowed.
        """
        x: Any = super()._read(X, fitting, least_rows)
        if self.binarize is None:
            return x
        if isinstance(x, np.ndarray):
            return np.where(np.isnan(x), x, x > self.binarize)
        if self.binarize < 0:
            raise ValueError(
                "binarize is below 0, which would turn a sparse X into nearly all ones"
            )
        # Entries at one place add up, so they must be summed before they meet the threshold.
        x = x.copy()
        x.sum_duplicates()
        x.data = np.where(np.isnan(x.data), x.data, x.data > self.binarize)
        return x

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the latent classes to the rows `X` `(n, d)`, and set `weights_` and `means_`."""
        family = _components(bernoulli(self.alpha), self.n_components)
        self.model_ = self._fit_mixture(family, self._read(X, fitting=True), sample_weight)
        self.weights_, self.means_ = self.model_.weights, self.model_.components.probs
        return self


@dataclasses.dataclass(repr=False, eq=False)
class MixtureClassifier(ClassifierMixin, MixtureEstimator):
    """A generative classifier that also learns from rows without a label. `X` may hold NaN.

    A label of -1, `None` or NaN is missing, also when NumPy has turned it into text.

    Args:
        family: the EM family of one component; by default `gaussian()`. With `multinomial`,
            `bernoulli` or `poisson`, `X` may be sparse.
        n_components: how many components each class has.
        unlabelled_weight: a factor on the weight of the rows without a label.

    The other arguments are as in `GaussianMixture`.

    Attributes:
        classes_, class_prior_: the classes, and the share of each.
        transduction_: `(n,)`, the labels that it was given, with the missing ones predicted.
        model_: the fitted `Mixture`, with a component for each class.

    >>> from jaxprob.sklearn import MixtureClassifier
    >>> X, y = [[0.0], [1.0], [2.0], [10.0], [11.0], [12.0]], ["low", -1, -1, -1, -1, "high"]
    >>> MixtureClassifier().fit(X, np.array(y, object)).predict([[3.0]]).tolist()
    ['low']
    """

    family: Family | None = None
    _: dataclasses.KW_ONLY
    n_components: int = 1
    unlabelled_weight: float = 1.0
    tol: float = 1e-6
    max_iter: int = 1000
    n_init: int | None = None
    random_state: Any = None
    verbose: int = 0

    @property
    def _takes_sparse(self) -> bool:
        """Whether `X` may be sparse, which it may if the chosen `family` takes sparse rows."""
        support = self.family.data_support() if isinstance(self.family, Family) else None
        return isinstance(support, Support) and support.shape.may_be_sparse

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to the rows `X` `(n, d)` and their labels `y` `(n,)`.

        A label of -1, `None` or NaN is missing, and the estimator's `unlabelled_weight` multiplies
        the weight of such a row. `transduction_` gets the labels with the missing ones predicted.
        """
        if y is None:
            raise ValueError("MixtureClassifier requires y to be passed, but the target y is None")
        x, (known, is_known) = self._read(X, fitting=True), _known_labels(y)
        check_consistent_length(x, is_known)
        classes, labels = np.unique(known), np.full(len(is_known), -1)
        if len(classes) < 2:
            raise ValueError(f"y names {len(classes)} class, and two are needed; -1 means no label")
        labels[is_known] = np.searchsorted(classes, known)
        # A class with several components is a mixture of its own, inside the mixture of classes.
        one_class = _components(self.family, self.n_components)
        family = mixture(one_class if one_class.k > 1 else one_class.family, len(classes))
        self.model_ = self._fit_mixture(family, x, sample_weight, labels, self.unlabelled_weight)
        self.classes_, self.class_prior_ = classes, self.model_.weights
        self.transduction_ = classes[np.where(is_known, labels, self.predict_proba(X).argmax(1))]
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return `(n, classes)`: the probability of each class."""
        return self._apply(posterior, X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return `(n,)`: the likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on the rows that have a label."""
        known, is_known = _known_labels(y)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_known]
        return accuracy_score(known, self.predict(X)[is_known], sample_weight=weights)


def _known_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels that `y` does hold, and `(n,)` whether each row has one.

    A label is missing if it is -1, `None`, NaN, masked or a null of pandas', or the text that NumPy
    makes of -1 or NaN. The known labels get a plain dtype again, and must be valid classes.
    """
    if hasattr(y, "isna") and np.any(y.isna()):
        y = np.where(y.isna(), -1, np.asarray(y, object))
    if isinstance(y, np.ma.MaskedArray):
        y = np.where(np.ma.getmaskarray(y), -1, y.data.astype(object))
    # A list becomes objects, so that NumPy does not turn a -1 among text into text.
    y = column_or_1d(np.array(y, object) if isinstance(y, list) else y, warn=True)
    if y.dtype.kind in "OU":
        is_known = np.array(
            [not (is_null(label) or label in NO_LABEL) for label in y.tolist()], bool
        )
        if y.dtype == "U1" and "-" in y and "+" not in y:
            warn(
                "y has the class '-': if that is -1 cut short, give y the dtype object", DataWarning
            )
    else:
        is_known = (y == y) & (y != -1)
    known = np.array(y[is_known].tolist()) if y.dtype == object else y[is_known]
    assert_all_finite(known, input_name="y")
    check_classification_targets(known)
    return known, is_known


@dataclasses.dataclass(repr=False, eq=False)
class MixtureImputer(OneToOneFeatureMixin, TransformerMixin, MixtureEstimator):
    """Fills each NaN from a mixture, given the rest of its row.

    Args:
        n_components: how many components.
        family: the EM family of one component; by default `gaussian()`.
        sample_posterior: draw the missing values, instead of giving them their conditional means.

    The other arguments are as in `GaussianMixture`.

    Attributes:
        model_: the fitted `Mixture`.

    >>> from jaxprob.sklearn import MixtureImputer
    >>> X = [[0.0, 0.0], [1.0, 3.0], [2.0, 3.0], [3.0, 6.0], [4.0, np.nan]]
    >>> MixtureImputer().fit_transform(X)[4].round(1).tolist()
    [4.0, 7.5]
    """

    n_components: int = 1
    _: dataclasses.KW_ONLY
    family: Family | None = None
    sample_posterior: bool = False
    tol: float = 1e-6
    max_iter: int = 1000
    n_init: int | None = None
    random_state: Any = None
    verbose: int = 0

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the mixture from which `transform` fills in NaN, to the rows `X` `(n, d)`."""
        family = _components(self.family, self.n_components)
        self.model_ = self._fit_mixture(family, self._read(X, fitting=True), sample_weight)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return `X` `(n, d)` with each NaN filled in.

        A value is its mean given the rest of its row, or with `sample_posterior` a draw.
        """
        key = key_from(self.random_state) if self.sample_posterior else None
        return self._apply(partial(impute, key=key), X)
