"""k-means++ on a small sample, with missing values, weights and partial labels.

A *seeding* chooses the first centres, each from a row that is drawn in proportion to its squared
distance from the earlier ones. A *greedy* seeding draws several *candidates* for each centre, and
keeps the one that leaves the rows closest. `fresh.py` calls this. Arrays have room for `most`
groups, of which the first `k` are used.

`points` holds the rows (`lloyd.py`): their `values` `(features, rows)`, `weights` and any `labels`.
Its method `refined` takes Lloyd's steps from some centres, and `members` turns each row's group
into the weights `(most, rows)` that the groups take from the rows. A *partition* is the grouping of
one mixture: the *tightest* of up to `SEEDINGS` seedings, by the sum of squared distances.

A `Clustering` holds the `centers`, each row's `group` and that sum. `points.unassigned` gives one
that any other `beats`. The code runs in NumPy or in a program, and `namespace()`, `select` and
`for_loop` (`runtime/tracing.py`) serve both.
"""

import math
from typing import Any

import numpy as np

from jaxprob.grouping.lloyd import Clustering, Points
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.random.draws import hashed_uniforms
from jaxprob.runtime.tracing import for_loop, namespace, select

# A refined seeding is followed by up to this many of Lloyd's steps.
_LLOYD_STEPS = 6

SEEDINGS = 4
"""The most seedings that one partition chooses among."""


def seeding_draws(
    key: Any, restart: Any, is_greedy: Any, partitions: int, k: Any, most: int
) -> Any:
    """Return the uniforms `(partitions, SEEDINGS, most, candidates)` that seed `k` groups.

    There is one partition for each mixture. Unless the seeding `is_greedy`, all the candidates for
    a centre get the same uniform. Each uniform is hashed from `key`, its position and `restart`,
    the number of the start, since JAX's own generator is slow to compile. The draws that `k` groups
    use do not depend on `most`.
    """
    # Greedy k-means++ tries `2 + floor(log k)` rows for each centre. The shape has room for `most`.
    xp, shape = namespace(), (partitions * SEEDINGS, most, 2 + int(math.log(most)))
    seeding, group, candidate = xp.indices(shape, np.int32)
    candidates = np.int32(2) + sum(k >= math.exp(power) for power in range(1, shape[2] - 1))
    numbers = ((restart * shape[0] + seeding) * k + group) * candidates
    # Spare candidates repeat the first, and so do all if the seeding is not greedy.
    numbers += xp.where((candidate < candidates) & is_greedy, candidate, 0)
    # The numbers are inverted to count down from the top, since the rows of the subsample are
    # hashed with numbers that count up from 0.
    return hashed_uniforms(key, ~numbers.astype(np.uint32)).reshape(partitions, -1, *shape[1:])


def partition(points: Points, uniforms: Any, k: Any, seedings: Any, is_refined: Any) -> Any:
    """Return the weight `(most, rows)` that each of `k` groups gets, in the tightest of `seedings`.

    `seedings` is how many to try, and `uniforms` `(SEEDINGS, most, candidates)` are their random
    numbers. A seeding that `is_refined` starts each labelled class from its mean, and takes several
    of Lloyd's steps. Any other starts even the labelled classes from single rows, and takes one
    step.
    """
    xp, most = namespace(), uniforms.shape[1]
    steps, is_used = xp.where(is_refined, _LLOYD_STEPS, 1), xp.arange(most) < k
    nothing = points.unassigned(xp.zeros((most, len(points.values)), points.values.dtype))

    def try_seeding(index: Any, best: Clustering) -> Clustering:
        """Seed with the draws numbered `index`, refine, and keep the tighter of that and `best`."""
        tried = points.refined(_seed(points, uniforms[index], k, is_refined), is_used, steps)
        return select(tried.beats(best), tried, best)

    return points.members(for_loop(seedings, try_seeding, nothing).group, most)


def _seed(points: Points, uniforms: Any, k: Any, use_class_means: Any) -> Any:
    """Return centres `(most, features)`: of the labelled classes first, and then by k-means++.

    This is one seeding, of `k` centres, and `uniforms` `(most, candidates)` draw the candidates for
    each. A labelled class starts from its mean if `use_class_means`, and otherwise from one of its
    own rows.
    """
    xp, most = namespace(), len(uniforms)
    slot = order = xp.arange(most)
    if points.labels is not None:
        members = points.members(points.labels, most)
        has_labels = members.sum(1) > 0
        class_means = points.means(members, 0.0)
        order = xp.argsort(~has_labels, stable=True)

    def add_center(turn: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        """Choose the centre of the next group in `order`, as the best of a few drawn rows.

        The state is each row's squared distance to its `nearest` centre so far, and the centres.
        """
        (nearest, centers), group, draws = state, order[turn], uniforms[turn]
        odds = select(turn == 0, points.weights, points.weights * nearest)
        if points.labels is not None:
            odds = select(has_labels[group], members[group], odds)
        # A greedy first centre would always lie near the middle.
        candidates = points.values.T[_draw_rows(odds, xp.where(turn == 0, draws[0], draws))]
        if points.labels is not None:
            is_mean = has_labels[group] & use_class_means
            candidates = xp.where(is_mean, class_means[group, None], candidates)
        closer = xp.minimum(points.distances(candidates), nearest[None])
        winner = matmul(closer, points.weights).argmin()
        return closer[winner], xp.where((slot == group)[:, None], candidates[winner, None], centers)

    blank = xp.zeros((most, len(points.values)), points.values.dtype)
    return for_loop(k, add_center, (xp.full_like(points.norms, np.inf), blank))[1]


def _draw_rows(odds: Any, uniforms: Any) -> Any:
    """Draw rows by the inverse CDF, so that a weighted row is drawn as its copies would be.

    The rows are the candidates for one centre. `odds` `(rows,)` are in proportion to the
    probabilities. The result has the number of a row for each of the `uniforms`, and never that of
    a row with odds of zero, unless all are zero.
    """
    bounds = odds.cumsum()
    return ((bounds[None] >= uniforms[:, None] * bounds[-1]) & (odds[None] > 0)).argmax(1)
