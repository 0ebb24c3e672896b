"""k-means++ on a sample small enough to hold whole, with gaps, weights and partial labels."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.branching import choose
from jaxprob.numerics.columns import column_means, split_gaps
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import first_max, ratio

_SEEDINGS = 5
_LLOYD_STEPS = 10
# A few labels can agree by chance, which must not give one feature all the say.
_LEAST_WITHIN_SHARE = 0.1


class _Points(NamedTuple):
    filled: Array  # (rows, features), zero in the gaps
    observed: Array
    norms: Array
    weights: Array
    labels: Array | None

    def distances(self, centers: Array) -> Array:
        """Squared distances `(centers, rows)` over the observed features."""
        terms = matmul(centers**2, self.observed.T) - 2 * matmul(centers, self.filled.T)
        return jnp.maximum(terms + self.norms[None], 0)

    def means(self, members: Array, otherwise: Array | float) -> Array:
        return ratio(matmul(members, self.filled), matmul(members, self.observed), otherwise)


def seeding_draws(key: Array, attempt: Array, partitions: int, k: int) -> Array:
    """The uniforms for so many calls of `partition`, in one call: each is slow to compile."""
    shape = (partitions, _SEEDINGS, k, 2 + int(math.log(k)))
    return jax.random.uniform(jax.random.fold_in(key, attempt), shape)


def partition(
    uniforms: Array, features: Array, weights: Array, labels: Array | None, attempt: Array
) -> Array:
    """Split the rows of centred `features` into `k` groups: the weight `(k, rows)` each gets.

    Attempt 0 keeps the tightest of several greedy seedings, each refined by Lloyd's steps.
    Refining leads most seedings to one place, so later attempts go without it, and every other
    one is not greedy either.
    """
    if uniforms.shape[1] == 1:
        return weights[None]
    emphasis = jnp.ones_like(weights)
    if labels is not None:
        features = _stress_class_differences(features, weights, labels, uniforms.shape[1])
        # However few, the labelled rows pull as hard as the rest, so groups stay with their class.
        emphasis = jnp.where(labels >= 0, ratio(weights.sum(), weights.sum(where=labels >= 0)), 1)
    filled, observed = split_gaps(features)
    points = _Points(filled, observed, (filled**2).sum(1), weights, labels)
    k, is_first = uniforms.shape[1], attempt == 0

    def refine(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centers = state[0]
        distances = points.distances(centers)
        group = first_max(-distances, 0)[0]
        if labels is not None:
            group = jnp.where(labels >= 0, labels, group)
        members = jnp.where(group[None] == jnp.arange(k)[:, None], weights[None], 0)
        return points.means(members * emphasis[None], centers), members, (members * distances).sum()

    def try_seeding(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        draws = uniforms[index]
        centers = _seed(points, jnp.where(attempt % 2 == 0, draws, draws[:, :1]), is_first)
        steps = jnp.where(is_first, _LLOYD_STEPS, 1)
        _, members, inertia = lax.fori_loop(0, steps, refine, (centers, *best))
        # Equal partitions differ by rounding alone, which must not decide their order.
        return choose((index == 0) | (inertia < 0.9999 * best[1]), (members, inertia), best)

    nothing = jnp.zeros((k, len(weights)), weights.dtype), jnp.zeros((), weights.dtype)
    return lax.fori_loop(0, jnp.where(is_first, _SEEDINGS, 1), try_seeding, nothing)[0]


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
        centers = points.filled[_draw_rows(odds, jnp.where(is_opening, draws[0], draws))]
        if points.labels is not None:
            centers = jnp.where(
                has_labels[group] & use_class_means, class_means[group, None], centers
            )
        closer = jnp.minimum(points.distances(centers), nearest[None])
        winner = jnp.argmin(matmul(closer, points.weights))
        return closer[winner], centers[winner]

    centers = lax.scan(add_center, jnp.full_like(points.weights, jnp.inf), (order, uniforms))[1]
    return centers if points.labels is None else centers[jnp.argsort(order)]


def _draw_rows(odds: Array, uniforms: Array) -> Array:
    """A few draws by the inverse CDF, so that a weighted row is drawn as its copies would be."""
    bounds = jnp.cumsum(odds)
    return jnp.argmax((bounds[None] >= uniforms[:, None] * bounds[-1]) & (odds[None] > 0), axis=1)
