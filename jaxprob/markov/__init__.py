"""Exact inference on Markov chains and on series. This is the public module `jaxprob.markov`.

As a chain, an `HMM` stands for its hidden one.

- `horizon.py` gives the distribution at each position, and `evidence.py` gives whole paths.
- `structure.py` says what a chain does in the long run, and `passage.py` when it reaches a state.
- `counting.py` counts observed transitions, and gives their standard errors.
- `hidden.py` and `series.py` filter, smooth and forecast the states behind observed sequences.
- `pseudo_residuals.py` checks a model of sequences against its data.
- `online.py` filters one row at a time.
- `plain.py` and `kalman.py` run the recursions of an HMM and of a state space on plain arrays.
- `arguments.py` checks the arguments of the others.
"""

from jaxprob.markov.counting import counts, standard_errors
from jaxprob.markov.evidence import most_likely_path, sample_given
from jaxprob.markov.hidden import filter, forecast, sample_paths
from jaxprob.markov.horizon import distribution_at, marginals
from jaxprob.markov.kalman import KalmanSmoother, kalman_smoother
from jaxprob.markov.online import update
from jaxprob.markov.passage import Absorption, absorption, hitting, hitting_time_distribution
from jaxprob.markov.plain import ForwardBackward, forward_backward, viterbi
from jaxprob.markov.pseudo_residuals import residuals
from jaxprob.markov.series import smooth
from jaxprob.markov.structure import Classes, classes, first_order, stationary, transitions
from jaxprob.models.sequences.linear_gaussian.marginals import Belief, Forecast, GaussianMarginals

__all__ = [
    "Absorption",
    "Belief",
    "Classes",
    "Forecast",
    "ForwardBackward",
    "GaussianMarginals",
    "KalmanSmoother",
    "absorption",
    "classes",
    "counts",
    "distribution_at",
    "filter",
    "first_order",
    "forecast",
    "forward_backward",
    "hitting",
    "hitting_time_distribution",
    "kalman_smoother",
    "marginals",
    "most_likely_path",
    "residuals",
    "sample_given",
    "sample_paths",
    "smooth",
    "standard_errors",
    "stationary",
    "transitions",
    "update",
    "viterbi",
]
