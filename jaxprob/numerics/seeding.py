"""k-means++ on a small sample, with missing values, weights and partial labels."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics import loops
from jaxprob.numerics.branching import choose
from jaxprob.numerics.columns import column_means, split_missing
from jaxprob.numerics.draws import hashed_uniforms
from jaxprob.numerics.linalg import einsum, matmul
from jaxprob.numerics.logspace import first_max, ratio

_SEEDINGS = 5
# Lloyd's steps for each seeding, and then for the tightest.
_TRIAL_STEPS, _FINAL_STEPS = 3, 8
# Up to this many features, differences written out fuse into one kernel, and beat a product.
_NARROW = 8
# A few labelled rows can agree by accident, so no feature is stretched without bound.
_LEAST_WITHIN_SHARE = 0.1


class _Points(NamedTuple):
    parts: Array  # (2, features, rows): the values, zero if missing; and what is observed
    norms: Array
    weights: Array
    labels: Array | None

    def distances(self, centers: Array) -> Array:
        """Squared distances `(centers, rows)` over the observed features."""
        _, width, rows = self.parts.shape
        if width <= _NARROW:
            columns = zip(*self.parts, centers.T, strict=True)
            squares = [seen[None] * (x[None] - own[:, None]) ** 2 for x, seen, own in columns]
            return sum(squares[1:], squares[0])
        terms = matmul(jnp.hstack([-2 * centers, centers**2]), self.parts.reshape(-1, rows))
        return jnp.maximum(terms + self.norms[None], 0)

    def means(self, members: Array, otherwise: Array | float) -> Array:
        totals, counts = einsum("kr,pfr->pkf", members, self.parts)
        return ratio(totals, counts, otherwise)


def seeding_draws(key: Array, restart: Any, partitions: int, k: Any, most: int) -> Array:
    """The uniforms for so many partitions into `k` groups, padded to the shape for `most`.

    They are hashed from their positions, since JAX's own generator is slow to compile.
    """
    shape = partitions * _SEEDINGS, most, _candidates(most)
    seeding, group, candidate = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    candidates = 2 + sum(k >= math.exp(power) for power in range(1, shape[2] - 1))
    numbers = ((restart * shape[0] + seeding) * k + group) * candidates
    # Spare candidates repeat the first, and so does every one of every other restart.
    numbers += jnp.where((candidate < candidates) & (restart % 2 == 0), candidate, 0)
    # From the top, since the rows of the subsample are numbered from 0.
    return hashed_uniforms(key, ~numbers.astype(jnp.uint32)).reshape(partitions, -1, *shape[1:])


def _candidates(k: int) -> int:
    """How many rows greedy k-means++ tries for each centre."""
    return 2 + int(math.log(k))


def partition(
    uniforms: Array, features: Array, weights: Array, labels: Array | None, restart: Any, k: Any
) -> Array:
    """Split the rows of centred `features` into `k` groups: the weight `(most, rows)` each gets.

    Restart 0 keeps the tightest of several greedy seedings, refined by Lloyd's steps.
    Refining leads most seedings to one place, so later restarts go without it, and every other
    one is not greedy either.
    """
    if uniforms.shape[1] == 1:
        return weights[None]
    emphasis = jnp.ones_like(weights)
    if labels is not None:
        features = _stress_class_differences(features, weights, labels, uniforms.shape[1])
        # However few, the labelled rows pull as hard as the rest, so groups stay with their class.
        emphasis = jnp.where(labels >= 0, ratio(weights.sum(), weights.sum(where=labels >= 0)), 1)
    filled, observed = split_missing(features)
    points = _Points(jnp.stack([filled.T, observed.T]), (filled**2).sum(1), weights, labels)
    most, is_first = uniforms.shape[1], restart == 0
    groups = jnp.arange(most)[:, None]

    def refine(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centers = state[0]
        distances = points.distances(centers)
        group = first_max(jnp.where(groups < k, -distances, -jnp.inf), 0)[0]
        if labels is not None:
            group = jnp.where(labels >= 0, labels, group)
        members = jnp.where(group[None] == groups, weights[None], 0)
        return points.means(members * emphasis[None], centers), members, (members * distances).sum()

    def try_seeding(index: Array, best: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        draws, is_final = uniforms[index], index == _SEEDINGS
        centers = loops.cond(is_final, lambda: best[0], lambda: _seed(points, draws, is_first))
        steps = jnp.where(is_first, jnp.where(is_final, _FINAL_STEPS, _TRIAL_STEPS), 1)
        found = loops.fori_loop(0, steps, refine, (centers, *best[1:]))
        # Equal partitions differ by rounding alone, which must not decide their order.
        return choose((index == 0) | is_final | (found[2] < 0.9999 * best[2]), found, best)

    shapes = (most, features.shape[1]), (most, len(weights)), ()
    nothing = tuple(jnp.zeros(shape, weights.dtype) for shape in shapes)
    return loops.fori_loop(0, jnp.where(is_first, _SEEDINGS + 1, 1), try_seeding, nothing)[1]


def _stress_class_differences(features: Array, weights: Array, labels: Array, k: int) -> Array:
    """Stretch the features that vary little within a labelled class, so others cannot mislead."""
    members = jnp.where(labels[None] == jnp.arange(k)[:, None], weights[None], 0)
    residuals = features - column_means(features, members)[labels]
    total = column_means(features**2, weights)
    within = column_means(residuals**2, members.sum(0), total)
    return features * lax.rsqrt(ratio(within, total, 1.0) + _LEAST_WITHIN_SHARE)[None]


def _seed(points: _Points, uniforms: Array, use_class_means: Array) -> Array:
    """Centres `(k, features)`: from the labelled rows of a class first, else by k-means++."""
    k = len(uniforms)
    order = jnp.arange(k)
    if points.labels is not None:
        members = jnp.where(points.labels[None] == order[:, None], points.weights[None], 0)
        has_labels = members.sum(1) > 0
        class_means = points.means(members, 0.0)
        order = jnp.argsort(~has_labels)

    def add_center(nearest: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        group, draws = step
        is_opening = jnp.isinf(nearest[0])
        odds = points.weights * jnp.where(is_opening, 1, nearest)
        if points.labels is not None:
            odds = jnp.where(has_labels[group], members[group], odds)
        # A greedy first centre would always lie near the middle.
        centers = points.parts[0].T[_draw_rows(odds, jnp.where(is_opening, draws[0], draws))]
        if points.labels is not None:
            centers = jnp.where(
                has_labels[group] & use_class_means, class_means[group, None], centers
            )
        closer = jnp.minimum(points.distances(centers), nearest[None])
        winner = jnp.argmin(matmul(closer, points.weights))
        return closer[winner], centers[winner]

    centers = loops.scan(add_center, jnp.full_like(points.weights, jnp.inf), (order, uniforms))[1]
    return centers if points.labels is None else centers[jnp.argsort(order)]


def _draw_rows(odds: Array, uniforms: Array) -> Array:
    """A few draws by the inverse CDF, so that a weighted row is drawn as its copies would be."""
    bounds = jnp.cumsum(odds)
    return jnp.argmax((bounds[None] >= uniforms[:, None] * bounds[-1]) & (odds[None] > 0), axis=1)
