"""Discrete draws from uniforms."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def pick(weights: Array, uniforms: Array) -> Array:
    """Indices drawn in proportion to `weights` `(m,)`, shaped as `uniforms`, which are in [0, 1).

    An index of weight zero is never drawn, unless all are zero.
    """
    # A parallel float32 cumsum is not monotone; this one is flat across every zero.
    bounds = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    targets = jnp.minimum(uniforms * bounds[-1], jnp.nextafter(bounds[-1], 0))
    index = jnp.searchsorted(bounds, targets, side="right")
    return jnp.minimum(index, len(weights) - 1).astype(jnp.int32)


def pick_in_rows(key: Array, weights: Array) -> Array:
    """One index for each row of `weights` `(..., m)`."""
    flat = lax.stop_gradient(weights.reshape(-1, weights.shape[-1]))
    uniforms = jax.random.uniform(key, (len(flat),), flat.dtype)
    return jax.vmap(pick)(flat, uniforms).reshape(weights.shape[:-1])


def open_uniforms(bits: Array) -> Array:
    """Uniforms strictly between 0 and 1, from unsigned `bits` as wide as the floats."""
    limits = jnp.finfo(f"float{8 * bits.dtype.itemsize}")
    return jnp.minimum((bits.astype(limits.dtype) + 0.5) * 2.0**-limits.bits, 1 - limits.epsneg)
