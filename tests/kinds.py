"""A small fit of every kind of model, for the tests of batches, streams, devices and files.

A product holds the families that have no case of their own, which saves compiling each alone.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

import jaxprob as jp
from tests import cases
from tests.support import KEY, assert_close, grouped, with_missing

ROWS = 400


def table(rng, group):
    makers = {
        "flags": cases.flags,
        "cells": cases.flags,
        "kind": cases.levels,
        "visits": cases.counts,
    }
    return {name: make(rng, group) for name, make in makers.items()}


def latent(rng, group):
    makers = {"items": cases.one_factor, "axes": cases.one_factor, "tails": cases.heavy_tails}
    return {name: make(rng, group) for name, make in makers.items()}


def sequences(rng, group):
    moves = rng.random((len(group), 5)) < np.array([0.15, 0.7])[group, None]
    walk = rng.standard_normal((len(group), 4, 2)).cumsum(1) + 6 * group[:, None, None]
    return {"states": moves.cumsum(1) % 2.0, "walk": walk}


def signals(rng, group):
    sources = [rng.laplace(size=len(group)), rng.uniform(-1, 1, len(group))]
    return np.column_stack(sources) @ [[1.0, 1.0], [0.5, 2.0]]


_TABLE = jp.product(
    flags=jp.bernoulli(),
    cells=jp.joint_table(2),
    kind=jp.categorical([3, 2, 4], 0.5),
    visits=jp.poisson(),
)
_LATENT = jp.product(items=jp.factor_analyzer(1), axes=jp.ppca(1), tails=jp.student_t(scale="diag"))
_CHAINS = jp.product(states=jp.markov_chain(2), walk=jp.gaussian_chain())
KINDS = {
    "gaussians": (jp.mixture(jp.gaussian(), 2), cases.reals),
    "table": (jp.mixture(_TABLE, 2), table),
    "latent": (jp.mixture(_LATENT, 2), latent),
    "chains": (jp.mixture(_CHAINS, 2), sequences),
    "ica": (jp.ica(), signals),
    "likelihood": (jp.ica(method="likelihood"), signals),
    "kde": (jp.kde(), signals),
}
EM_KINDS = "gaussians", "table", "latent", "chains"


def kinds(*names, quick=("gaussians", "ica", "kde")):
    return grouped(names or KINDS, quick)


@dataclasses.dataclass(frozen=True)
class Kind:
    family: Any
    x: Any
    weights: np.ndarray
    labels: np.ndarray | None

    def fit(self, key=KEY, **changes):
        options = {"x": self.x, "weights": self.weights, "labels": self.labels}
        return jp.fit(key, self.family, **options | {"max_steps": 100, "tol": 0} | changes)

    @functools.cached_property
    def fitted(self):
        return self.fit()

    def batches(self, edges):
        def batch(start, stop):
            return jp.Batch(
                *jax.tree.map(lambda a: a[start:stop], (self.x, self.weights, self.labels))
            )

        return list(map(batch, [0, *edges], [*edges, None]))


@functools.cache
def kind_of(name, rows=ROWS):
    (family, make), rng = KINDS[name], np.random.default_rng(0)
    group = rng.integers(2, size=rows)
    x, weights = make(rng, group), rng.uniform(1, 3, rows)
    if name not in EM_KINDS:
        return Kind(family, x, weights, None)
    return Kind(family, with_missing(x, 0.1), weights, np.where(rng.random(rows) < 0.3, group, -1))


def assert_same_fit(actual, expected, x):
    assert_close(actual.log_likelihood, expected.log_likelihood, 1e-5)
    assert_close(jp.log_prob(jax.device_get(actual.model), x), jp.log_prob(expected.model, x), 1e-3)
    assert actual.status == expected.status
