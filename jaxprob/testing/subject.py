"""A family with its data, and the fits that the laws share.

`check_family` makes one `Subject`, and hands it to each law in `testing/laws.py` and
`testing/integrals.py`. Its methods call the public verbs on its own rows.

A `Subject` holds the `family` under test, its rows `x` as NumPy floats (a dict of those for a
product), any `covariates`, and a random `key`. Its `start` is the family's first model on those
rows, and its `fit` is EM from there. Each is computed once, on first use.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxprob.fitting.fit import e_step, em, init
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.results.fit import Fit, Statistics
from jaxprob.protocol.support import Support
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.scoring import log_prob

STEPS = 300
"""How many steps of EM each fit takes. None stops early, so its whole history can be checked."""


@dataclasses.dataclass
class Subject:
    """The family under test and its rows. Its start and its fit are computed once, on first use."""

    family: Family
    x: Any  # NumPy floats with a leading axis of rows, or a dict of those
    covariates: np.ndarray | None  # with the same leading axis
    key: jax.Array  # for the start, and for draws from the fitted model

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(jax.tree.leaves(self.x)[0])

    @property
    def supports(self) -> list[Support]:
        """The `Support` of each part of the data, in the order of the leaves of `x`.

        A `Support` says what values and shapes a part may hold, so the laws can make up rows for
        it.
        """
        return jax.tree.leaves(self.start.data_support())

    @functools.cached_property
    def start(self) -> Any:
        """The family's first model on these rows, at which the laws test scores and E-steps."""
        return init(self.key, self.family, self.x, **self.options())

    @functools.cached_property
    def fit(self) -> Fit:
        """The result of `STEPS` steps of EM from `start`, for the laws about fitted models."""
        return self.em(self.start)

    def options(self, weights: np.ndarray | None = None) -> dict[str, Any]:
        """Return the `weights` and `covariates` to pass to a verb.

        The weights are ones by default, and never `None`, so that all calls share their programs.
        """
        weights = np.ones(len(self)) if weights is None else weights
        return {"weights": weights, "covariates": self.covariates}

    def take(self, rows: np.ndarray) -> "Subject":
        """Return the subject of the rows at these indices, which may repeat.

        Laws use it to split or to resample the rows, each with its own covariates.
        """
        x, covariates = jax.tree.map(lambda array: array[rows], (self.x, self.covariates))
        return Subject(self.family, x, covariates, self.key)

    def like_first_row(self, x: DataLike) -> "Subject":
        """Return a subject of the other rows `x`, which all get the covariates of the first row.

        Laws use it for rows that they make up or alter, which have no covariates of their own.
        """
        first = self.take(np.zeros(len(jax.tree.leaves(x)[0]), int))
        return dataclasses.replace(first, x=x)

    def scores(self, model: Model) -> np.ndarray:
        """Return the log-density `(n,)` of each row under `model`, as float64."""
        return np.asarray(log_prob(model, self.x, covariates=self.covariates), float)

    def e_step(self, model: Model, weights: np.ndarray | None = None) -> Statistics:
        """Return the statistics of the rows under `model`, with any `weights` `(n,)`."""
        return e_step(model, self.x, **self.options(weights))

    def em(self, model: Model) -> Fit:
        """Return the fit after exactly `STEPS` steps of EM from `model`, with no early stop."""
        return em(model, self.x, **self.options(), max_steps=STEPS, tol=0)


def flat(part: np.ndarray) -> np.ndarray:
    """Return one part of the data as `(rows, entries)`, with any positions side by side.

    The integrals and their proposals treat a row as one vector of all its numbers.
    """
    return part.reshape(len(part), -1)
