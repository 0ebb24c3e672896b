"""Pictures of models and results. They need the `plot` extra.

Each function draws on the matplotlib axes `ax`, by default the current ones, and returns them. Only
`residuals` differs: it takes a pair of axes, by default on a new figure.
"""

from jaxprob.plot.class_profiles import profiles
from jaxprob.plot.classification import classes
from jaxprob.plot.counts import rootogram
from jaxprob.plot.curves import estimate, history, marginals, sources
from jaxprob.plot.densities import density
from jaxprob.plot.diagnostics import residuals
from jaxprob.plot.matrices import images, loadings, transition
from jaxprob.plot.ranking import selection
from jaxprob.plot.series import states
from jaxprob.plot.shares import class_probabilities, stationary

__all__ = [
    "class_probabilities",
    "classes",
    "density",
    "estimate",
    "history",
    "images",
    "loadings",
    "marginals",
    "profiles",
    "residuals",
    "rootogram",
    "selection",
    "sources",
    "states",
    "stationary",
    "transition",
]
