"""Jobs in which a whole call is timed, turn about with a peer's."""

import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import peak_bytes, timed


class Race(NamedTuple):
    """Two calls, and a summary of their results that must agree to within `agreement`."""

    own: Callable[[], Any]
    peer: Callable[[], Any]
    summary: Callable[[np.ndarray], Any]
    agreement: float


class Entry(NamedTuple):
    make: Callable[[int], Race]  # from a factor on the number of rows
    peer: str
    target: float | None


def first_key() -> Any:
    import jax

    return jax.random.key(0)


def run_alone(entry: Entry, factor: int) -> tuple[float, int]:
    """The seconds of jaxprob's call on `factor` times the rows, and the peak memory."""
    warnings.simplefilter("ignore")
    race = entry.make(factor)
    return min(timed(race.own)[0] for _ in range(3)), peak_bytes()


def run_race(entry: Entry, repeats: int) -> tuple[list[str], bool]:
    """The cells of one row, and whether the results agree."""
    warnings.simplefilter("ignore")
    race = entry.make(1)
    first, result = timed(race.own)
    peak = peak_bytes()
    error = np.abs(race.summary(result) - race.summary(timed(race.peer)[1])).max()
    agrees = bool(error <= race.agreement)
    rounds = [(timed(race.own)[0], timed(race.peer)[0]) for _ in range(repeats)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    return [
        f"{1e3 * own:.1f}",
        f"{entry.peer} {1e3 * peer:.0f}",
        f"{peer / own:.1f}x" if agrees else f"DISAGREES by {error:.2g}",
        f"{entry.target:g}x" if entry.target else "",
        f"{first:.1f}",
        f"{peak / 1e6:.0f}",
    ], agrees
