"""k-means++ on a small sample, with missing values, weights and partial labels."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.grouping.lloyd import Clustering, Points
from jaxprob.numerics import loops
from jaxprob.numerics.branching import choose
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.draws import hashed_uniforms, pick
from jaxprob.numerics.linalg import matmul, precision_cholesky
from jaxprob.numerics.logspace import ratio

_LLOYD_STEPS = 6
# The most seedings that one partition chooses among.
SEEDINGS = 4
# Sphering adds this share of the mean variance to each, and is skipped for more features.
_RIDGE, _WIDEST_SPHERED = 1e-4, 512
# A row is isolated if so many of the reference rows lie so many times as far as is usual.
_REFERENCES, _NEIGHBOURS, _ISOLATION = 256, 12, 2.5


def sphere(features: Array, weights: Array) -> Array:
    """Centred `features` `(rows, f)` with a unit covariance, and no missing value."""
    if features.shape[1] > _WIDEST_SPHERED:
        return features
    filled = split_missing(features)[0]
    scatter = matmul(filled.T * ratio(weights, weights.sum())[None], filled)
    ridge = _RIDGE * jnp.trace(scatter) / len(scatter)
    scatter += jnp.where(ridge > 0, ridge, 1) * jnp.eye(len(scatter), dtype=scatter.dtype)
    return matmul(filled, precision_cholesky(scatter[None])[0].T)


def stretch_flat_directions(sphered: Array, weights: Array) -> Array:
    """Stretch `sphered` features `(rows, f)` where they have a lower kurtosis than a normal.

    Groups of like size that lie side by side make the rows flat or bimodal along the direction that
    separates them. Sphering makes all directions equally long, so k-means may miss that one.
    """
    width = sphered.shape[1]
    if width > _WIDEST_SPHERED:
        return sphered
    # The eigenvalues of `excess` are the excess kurtoses of any independent directions.
    shares = ratio(weights, weights.sum()) * ((sphered**2).sum(1) - (width + 2))
    excess = matmul(sphered.T * shares[None], sphered)
    # No kurtosis is below -2, and no eigenvalue is above the norm, so the factors lie from 0 to 2.
    factor = jnp.eye(width, dtype=excess.dtype) - excess / jnp.maximum(jnp.linalg.norm(excess), 2)
    factor = matmul(factor, factor)
    return matmul(sphered, matmul(factor, factor))


def isolated_rows(features: Array, weights: Array) -> Array:
    """Which rows must reach far further than most to find a few percent of the others."""
    chosen = pick(weights, (jnp.arange(_REFERENCES, dtype=weights.dtype) + 0.5) / _REFERENCES)
    x, observed = split_missing(features - jnp.nanmedian(features[chosen], 0, keepdims=True))
    others = x[chosen]
    squared = (x**2).sum(1, keepdims=True) - 2 * matmul(x, others.T) + matmul(observed, others.T**2)
    reach = -lax.top_k(-ratio(squared, observed.sum(1, keepdims=True)), _NEIGHBOURS)[0][:, -1]
    usual = jnp.median(reach[chosen])
    return (reach > _ISOLATION**2 * usual) & (usual > 0)


def seeding_draws(
    key: Array, restart: Any, is_greedy: Any, partitions: int, k: Any, most: int
) -> Array:
    """The uniforms for so many partitions into `k` groups, padded to the shape for `most`.

    They are hashed from their positions, since JAX's own generator is slow to compile.
    """
    # Greedy k-means++ tries so many rows for each centre.
    shape = partitions * SEEDINGS, most, 2 + int(math.log(most))
    seeding, group, candidate = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    candidates = 2 + sum(k >= math.exp(power) for power in range(1, shape[2] - 1))
    numbers = ((restart * shape[0] + seeding) * k + group) * candidates
    # Spare candidates repeat the first, and so do all if the seeding is not greedy.
    numbers += jnp.where((candidate < candidates) & is_greedy, candidate, 0)
    # From the top, since the rows of the subsample are numbered from 0.
    return hashed_uniforms(key, ~numbers.astype(jnp.uint32)).reshape(partitions, -1, *shape[1:])


def partition(points: Points, uniforms: Array, k: Any, seedings: Any, is_refined: Any) -> Array:
    """The tightest of so many seedings: the weight `(most, rows)` that each of `k` groups gets.

    One that is not refined starts even the labelled classes from single rows, and takes one step.
    """
    most = uniforms.shape[1]

    def try_seeding(index: Array, best: Clustering) -> Clustering:
        seeds, steps = (
            _seed(points, uniforms[index], is_refined),
            jnp.where(is_refined, _LLOYD_STEPS, 1),
        )
        found = points.refined(seeds, jnp.arange(most) < k, steps)
        return choose(found.beats(best), found, best)

    nothing = points.unassigned(jnp.zeros((most, points.parts.shape[1]), points.weights.dtype))
    return points.members(loops.fori_loop(0, seedings, try_seeding, nothing).group, most)


def _seed(points: Points, uniforms: Array, use_class_means: Array) -> Array:
    """Centres `(k, features)`: from the labelled rows of a class first, else by k-means++."""
    k = len(uniforms)
    order = jnp.arange(k)
    if points.labels is not None:
        members = points.members(points.labels, k)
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
