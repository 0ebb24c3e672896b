"""Run scikit-learn's own installed test modules, with jaxprob's estimators in place of its own.

`python -m benchmarks.sklearn_suite` passes any further arguments to pytest.
"""

import os
import sys

import pytest
from sklearn import decomposition, mixture, neighbors

from jaxprob import sklearn as ours

_MODULES = (
    "mixture.tests.test_gaussian_mixture",
    "mixture.tests.test_bayesian_mixture",
    "decomposition.tests.test_fastica",
    "decomposition.tests.test_factor_analysis",
    "neighbors.tests.test_kde",
)

if __name__ == "__main__":
    mixture.GaussianMixture, neighbors.KernelDensity = ours.GaussianMixture, ours.KernelDensity
    mixture.BayesianGaussianMixture = ours.BayesianGaussianMixture
    decomposition.FastICA, decomposition.FactorAnalysis = ours.FastICA, ours.FactorAnalysis
    options = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", *sys.argv[1:], "--pyargs"]
    sys.exit(pytest.main([*options, *(f"sklearn.{name}" for name in _MODULES)]))
