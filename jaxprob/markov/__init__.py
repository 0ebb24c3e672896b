"""Exact inference on Markov chains."""

from jaxprob.markov.counting import counts, standard_errors
from jaxprob.markov.evidence import most_likely_path, sample_given
from jaxprob.markov.horizon import GaussianMarginals, distribution_at, marginals
from jaxprob.markov.passage import Absorption, absorption, hitting, hitting_time_distribution
from jaxprob.markov.structure import Classes, classes, first_order, stationary

__all__ = [
    "Absorption",
    "Classes",
    "GaussianMarginals",
    "absorption",
    "classes",
    "counts",
    "distribution_at",
    "first_order",
    "hitting",
    "hitting_time_distribution",
    "marginals",
    "most_likely_path",
    "sample_given",
    "standard_errors",
    "stationary",
]
