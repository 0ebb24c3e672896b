"""Jobs on chains and samplers, in which the whole call is timed."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import peak_bytes, timed


class Race(NamedTuple):
    """Two calls, and a summary of their results that must agree to within `agreement`."""

    own: Callable[[], Any]
    peer: Callable[[], Any]
    summary: Callable[[np.ndarray], np.ndarray]
    agreement: float


def _chain(states: int) -> Any:
    import jaxprob as jp

    transition = np.random.default_rng(0).dirichlet(np.ones(states), states).astype(np.float32)
    return jp.MarkovChain(np.eye(1, states, dtype=np.float32)[0], transition)


def _key() -> Any:
    import jax

    return jax.random.key(0)


def _simulate(states: int) -> Race:
    import quantecon

    import jaxprob as jp

    chain, key = _chain(states), _key()
    matrix = chain.transition.astype(float)
    peer = quantecon.MarkovChain(matrix / matrix.sum(1, keepdims=True))
    return Race(
        lambda: jp.sample(key, chain, 20_000, length=500),
        lambda: peer.simulate(500, init=0, num_reps=20_000, random_state=np.random.default_rng(0)),
        lambda x: np.log(chain.transition[x[:, :-1], x[:, 1:]]).mean(dtype=float),
        3e-3,
    )


def _count() -> Race:
    from deeptime.markov import TransitionCountEstimator

    import jaxprob as jp

    key, family = _key(), jp.markov_chain(64)
    x = np.array(jp.sample(key, _chain(64), 1, length=10**7 + 1)[0])
    return Race(
        lambda: jp.fit(key, family, x).model.transition,
        lambda: TransitionCountEstimator(1, "sliding").fit_fetch(x).count_matrix,
        lambda table: table / table.sum(1, keepdims=True),
        1e-6,
    )


def _marginals() -> Race:
    import jaxprob as jp

    chain = _chain(4)

    def loop() -> np.ndarray:
        rows = np.empty((10**5, 4), np.float32)
        chances, matrix = chain.initial, chain.transition
        for step in range(10**5):
            rows[step] = chances
            chances = chances @ matrix
        return rows

    return Race(
        lambda: jp.markov.marginals(chain, 10**5), loop, lambda x: x / x.sum(1, keepdims=True), 1e-5
    )


def _draws(categories: int) -> Race:
    import jaxprob as jp

    rng, key = np.random.default_rng(0), _key()
    probs = rng.dirichlet(np.ones(categories))
    return Race(
        lambda: jp.montecarlo.discrete(key, probs, 10**7),
        lambda: rng.choice(categories, 10**7, p=probs),
        lambda x: np.bincount(x, minlength=categories).cumsum() / len(x),
        2e-3,
    )


# The race, the peer's name and the target.
RACES: dict[str, tuple[Callable[[], Race], str, float]] = {
    "simulate-2": (partial(_simulate, 2), "QuantEcon", 1.3),
    "simulate-64": (partial(_simulate, 64), "QuantEcon", 4),
    "simulate-1024": (partial(_simulate, 1024), "QuantEcon", 12),
    "count": (_count, "deeptime", 1.3),
    "marginals": (_marginals, "a NumPy loop", 40),
    "draws-10": (partial(_draws, 10), "NumPy", 1),
    "draws-10000": (partial(_draws, 10_000), "NumPy", 1),
}


def run_race(name: str, repeats: int) -> tuple[list[str], bool]:
    """The cells of one row, and whether the results agree."""
    make, peer_name, target = RACES[name]
    race = make()
    first, result = timed(race.own)
    peak = peak_bytes()
    agrees = bool(
        np.abs(race.summary(result) - race.summary(timed(race.peer)[1])).max() <= race.agreement
    )
    rounds = [(timed(race.own)[0], timed(race.peer)[0]) for _ in range(repeats)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    ratio = f"{peer / own:.1f}x" if agrees else "DISAGREES"
    cells = f"{1e3 * own:.1f}", f"{peer_name} {1e3 * peer:.0f}", ratio, f"{target:g}x"
    return [*cells, f"{first:.1f}", f"{peak / 1e6:.0f}"], agrees
