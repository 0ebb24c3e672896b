"""Divergences and normalisers of gamma and Dirichlet distributions, for `models/bayesian/`.

A posterior's shape parameter `a` is about as large as the number of rows. The textbook formulas
subtract terms of the size `a log a`, and in float32 that leaves an error of whole nats. So these
functions cancel those terms by hand, with Stirling's series, and compute only what is left.

The last axis of a Dirichlet's `concentration` is its levels. An entry of zero marks a level that a
column does not have, and is left out.
"""

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.functions.special import (
    log_minus_digamma,
    relative_deviance,
    stirling_remainder,
)


def shape_divergence(shape: Array, other: Array) -> Array:
    """Return `KL(p || q)` of two gammas with one mean, and the shapes `shape` and `other`.

    If their means differ by the factor `u`, the divergence gains `other * (u - 1 - log u)`.
    """
    remainders = stirling_remainder(other) - stirling_remainder(shape)
    return jnp.log(shape / other) / 2 - (shape - other) * log_minus_digamma(shape) + remainders


def reduced_log_gamma(x: Array) -> Array:
    """Return `lgamma(x) - x log x + x`, up to a constant. It grows only as `log x` does."""
    return stirling_remainder(x) - jnp.log(x) / 2


def _levels(concentration: Array) -> tuple[Array, Array, Array]:
    """Return flags of the levels that exist, the entries with 1 for any other, and their total."""
    exists = concentration > 0
    return exists, jnp.where(exists, concentration, 1), concentration.sum(-1, keepdims=True)


def expected_logs(concentration: Array) -> Array:
    """Return `E[log p]` for each level under a Dirichlet, with `-inf` for one that is absent."""
    exists, entries, total = _levels(concentration)
    logs = jnp.log(entries / total) - (log_minus_digamma(entries) - log_minus_digamma(total))
    return jnp.where(exists, logs, -jnp.inf)


def dirichlet_divergence(concentration: Array, prior: Array) -> Array:
    """Return `KL(Dirichlet(concentration) || Dirichlet(prior))`, without the axis of levels."""
    (exists, ours, total), (_, theirs, prior_total) = _levels(concentration), _levels(prior)
    terms = shape_divergence(ours, theirs)
    terms += theirs * relative_deviance(ours / total, theirs / prior_total)
    return jnp.where(exists, terms, 0).sum(-1) - shape_divergence(total, prior_total)[..., 0]


def log_gamma_terms(concentration: Array, unit: Array) -> Array:
    """Return `lgamma(concentration)`, less terms that are linear in it, and 0 where it is 0.

    The result is near `concentration * log(concentration / unit)`, so a `unit` of about the same
    size keeps it small. Linear terms cancel when the evidence of a merge is compared with that of
    its members.
    """
    exists, entries, _ = _levels(concentration)
    return jnp.where(exists, reduced_log_gamma(entries) + entries * jnp.log(entries / unit), 0)
