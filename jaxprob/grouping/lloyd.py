"""Lloyd's steps on a small sample, with missing values, weights and partial labels."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics import loops
from jaxprob.numerics.columns import column_means, split_missing
from jaxprob.numerics.linalg import einsum, matmul
from jaxprob.numerics.logspace import first_max, ratio

# Up to this many features, differences written out fuse into one kernel, and beat a product.
_NARROW = 8
# A few labelled rows can agree by accident, so no feature is stretched without bound.
_LEAST_WITHIN_SHARE = 0.1


class Clustering(NamedTuple):
    centers: Array  # (groups, features)
    group: Array  # of each row
    inertia: Array

    def beats(self, other: "Clustering") -> Array:
        """Equal partitions differ by rounding alone, which must not decide their order."""
        return (self.inertia < 0.9999 * other.inertia) | (other.inertia == jnp.inf)


class Points(NamedTuple):
    parts: Array  # (2, features, rows): the values, zero if missing; and what is observed
    norms: Array
    weights: Array
    labels: Array | None
    emphasis: Array  # a further factor on the weights, for the centres alone

    @classmethod
    def of(cls, features: Array, weights: Array, labels: Array | None, k: int) -> "Points":
        """From centred `features` `(rows, f)`, for at most `k` groups."""
        emphasis = jnp.ones_like(weights)
        if labels is not None:
            features = _stress_class_differences(features, weights, labels, k)
            # However few, labelled rows pull as hard as the rest, so groups stay with their class.
            share = ratio(weights.sum(), weights.sum(where=labels >= 0))
            emphasis = jnp.where(labels >= 0, share, 1)
        filled, observed = split_missing(features)
        return cls(jnp.stack([filled.T, observed.T]), (filled**2).sum(1), weights, labels, emphasis)

    def distances(self, centers: Array) -> Array:
        """Squared distances `(centers, rows)` over the observed features."""
        _, width, rows = self.parts.shape
        if width <= _NARROW:
            columns = zip(*self.parts, centers.T, strict=True)
            squares = [
                seen[None] * (x[None] - centers[:, None]) ** 2 for x, seen, centers in columns
            ]
            return sum(squares[1:], squares[0])
        terms = matmul(jnp.hstack([-2 * centers, centers**2]), self.parts.reshape(-1, rows))
        return jnp.maximum(terms + self.norms[None], 0)

    def means(self, members: Array, otherwise: Array | float) -> Array:
        totals, counts = einsum("kr,pfr->pkf", members, self.parts)
        return ratio(totals, counts, otherwise)

    def members(self, group: Array, k: int) -> Array:
        """The weight `(k, rows)` that each group takes from each row."""
        return jnp.where(group[None] == jnp.arange(k)[:, None], self.weights[None], 0)

    def refined(self, centers: Array, is_used: Array, steps: Any) -> Clustering:
        """After so many of Lloyd's steps, with the centres that are in use."""

        def refine(_: Array, now: Clustering) -> Clustering:
            distances = self.distances(now.centers)
            group = first_max(jnp.where(is_used[:, None], -distances, -jnp.inf), 0)[0]
            group = (
                group if self.labels is None else jnp.where(self.labels >= 0, self.labels, group)
            )
            members = self.members(group, len(centers))
            centers_now = self.means(members * self.emphasis[None], now.centers)
            return Clustering(centers_now, group, (members * distances).sum())

        return loops.fori_loop(0, steps, refine, self.unassigned(centers))

    def unassigned(self, centers: Array) -> Clustering:
        group = jnp.zeros(len(self.weights), jnp.int32)
        return Clustering(centers, group, jnp.full((), jnp.inf, centers.dtype))


def _stress_class_differences(features: Array, weights: Array, labels: Array, k: int) -> Array:
    """Stretch the features that vary little within a labelled class, so others cannot mislead."""
    members = jnp.where(labels[None] == jnp.arange(k)[:, None], weights[None], 0)
    residuals = features - column_means(features, members)[labels]
    total = column_means(features**2, weights)
    within = column_means(residuals**2, members.sum(0), total)
    return features * lax.rsqrt(ratio(within, total, 1.0) + _LEAST_WITHIN_SHARE)[None]
