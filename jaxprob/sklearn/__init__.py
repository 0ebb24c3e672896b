"""scikit-learn estimators over the verbs. They need the `sklearn` extra."""

from jaxprob.sklearn.bayesian_mixture import BayesianGaussianMixture
from jaxprob.sklearn.cluster import KMeans
from jaxprob.sklearn.decomposition import FactorAnalysis, FastICA
from jaxprob.sklearn.gaussian_mixture import GaussianMixture
from jaxprob.sklearn.kernel_density import KernelDensity
from jaxprob.sklearn.mixtures import BernoulliMixture, MixtureClassifier, MixtureImputer
from jaxprob.sklearn.naive_bayes import MultinomialNB

__all__ = [
    "BayesianGaussianMixture",
    "BernoulliMixture",
    "FactorAnalysis",
    "FastICA",
    "GaussianMixture",
    "KMeans",
    "KernelDensity",
    "MixtureClassifier",
    "MixtureImputer",
    "MultinomialNB",
]
