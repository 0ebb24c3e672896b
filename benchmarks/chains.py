"""Races on chains and samplers."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.races import Entry, Race, first_key


def _chain(states: int) -> Any:
    import jaxprob as jp

    transition = np.random.default_rng(0).dirichlet(np.ones(states), states).astype(np.float32)
    return jp.MarkovChain(np.eye(1, states, dtype=np.float32)[0], transition)


def _simulate(states: int, factor: int) -> Race:
    import quantecon

    import jaxprob as jp

    chain, key = _chain(states), first_key()
    matrix = chain.transition.astype(float)
    peer = quantecon.MarkovChain(matrix / matrix.sum(1, keepdims=True))
    return Race(
        lambda: jp.sample(key, chain, 20_000 * factor, length=500),
        lambda: peer.simulate(
            500, init=0, num_reps=20_000 * factor, random_state=np.random.default_rng(0)
        ),
        lambda x: np.log(chain.transition[x[:, :-1], x[:, 1:]]).mean(dtype=float),
        3e-3,
    )


def _count(factor: int) -> Race:
    from deeptime.markov import TransitionCountEstimator

    import jaxprob as jp

    key, family = first_key(), jp.markov_chain(64)
    x = np.array(jp.sample(key, _chain(64), 1, length=10**7 * factor + 1)[0])
    return Race(
        lambda: jp.fit(key, family, x).model.transition,
        lambda: TransitionCountEstimator(1, "sliding").fit_fetch(x).count_matrix,
        lambda table: table / table.sum(1, keepdims=True),
        1e-6,
    )


def _marginals(factor: int) -> Race:
    import jaxprob as jp

    chain = _chain(4)

    def loop() -> np.ndarray:
        rows = np.empty((10**5 * factor, 4), np.float32)
        probs, matrix = chain.initial, chain.transition
        for step in range(10**5 * factor):
            rows[step] = probs
            probs = probs @ matrix
        return rows

    return Race(
        lambda: jp.markov.marginals(chain, 10**5 * factor),
        loop,
        lambda x: x / x.sum(1, keepdims=True),
        1e-5,
    )


def _draws(categories: int, factor: int) -> Race:
    import jaxprob as jp

    rng, key = np.random.default_rng(0), first_key()
    probs = rng.dirichlet(np.ones(categories))
    return Race(
        lambda: jp.montecarlo.discrete(key, probs, 10**7 * factor),
        lambda: rng.choice(categories, 10**7 * factor, p=probs),
        lambda x: np.bincount(x, minlength=categories).cumsum() / len(x),
        2e-3,
    )


RACES = {
    "simulate-2": Entry(partial(_simulate, 2), "QuantEcon", 1.3),
    "simulate-64": Entry(partial(_simulate, 64), "QuantEcon", 4),
    "simulate-1024": Entry(partial(_simulate, 1024), "QuantEcon", 12),
    "count": Entry(_count, "deeptime", 1.3),
    "marginals": Entry(_marginals, "a NumPy loop", 40),
    "draws-10": Entry(partial(_draws, 10), "NumPy", 1),
    "draws-10000": Entry(partial(_draws, 10_000), "NumPy", 1),
}
