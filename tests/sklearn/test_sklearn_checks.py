"""scikit-learn's own checks on estimators."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxprob import sklearn as ours

ESTIMATORS = [getattr(ours, name)() for name in ours.__all__]
EXCEPTIONS = {
    "BernoulliMixture": {
        f"check_estimator_sparse_{kind}": "it takes whatever has predict_proba for a classifier"
        for kind in ("array", "matrix")
    },
    "FastICA": {
        "check_sample_weight_equivalence_on_dense_data": "15 rows of 30 columns settle no sources",
    },
    "KMeans": {
        "check_sample_weight_equivalence_on_dense_data": "the starts differ, as in scikit-learn",
    },
    "MixtureClassifier": {
        "check_classifiers_classes": "-1 means no label, as in sklearn.semi_supervised",
    },
}


# The checks' data is a few rows of noise, on which the fits rightly warn.
@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    ESTIMATORS, expected_failed_checks=lambda own: EXCEPTIONS.get(type(own).__name__, {})
)
def test_the_checks_pass(estimator, check):
    check(estimator)
