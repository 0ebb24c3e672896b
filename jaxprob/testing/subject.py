"""A family with its data, and the fits that the laws share."""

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


@dataclasses.dataclass
class Subject:
    family: Family
    x: Any  # NumPy floats with a leading axis of rows, or a dict of those
    covariates: np.ndarray | None
    key: jax.Array

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.x)[0])

    @property
    def supports(self) -> list[Support]:
        return jax.tree.leaves(self.start.data_support())

    @functools.cached_property
    def start(self) -> Any:
        return init(self.key, self.family, self.x, **self.options())

    @functools.cached_property
    def fit(self) -> Fit:
        return self.em(self.start)

    def options(self, weights: np.ndarray | None = None) -> dict[str, Any]:
        """There are always weights, so that all calls share their programs."""
        weights = np.ones(len(self)) if weights is None else weights
        return {"weights": weights, "covariates": self.covariates}

    def take(self, rows: np.ndarray) -> "Subject":
        x, covariates = jax.tree.map(lambda array: array[rows], (self.x, self.covariates))
        return Subject(self.family, x, covariates, self.key)

    def like_first_row(self, x: DataLike) -> "Subject":
        """Other rows, all with the covariates of the first."""
        first = self.take(np.zeros(len(jax.tree.leaves(x)[0]), int))
        return dataclasses.replace(first, x=x)

    def scores(self, model: Model) -> np.ndarray:
        return np.asarray(log_prob(model, self.x, covariates=self.covariates), float)

    def e_step(self, model: Model, weights: np.ndarray | None = None) -> Statistics:
        return e_step(model, self.x, **self.options(weights))

    def em(self, model: Model) -> Fit:
        return em(model, self.x, **self.options(), max_steps=STEPS, tol=0)


def flat(part: np.ndarray) -> np.ndarray:
    return part.reshape(len(part), -1)
