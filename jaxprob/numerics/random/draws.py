"""Random draws that JAX's own samplers make too slowly or too roughly.

The first functions draw from a few distributions, for the families' samplers. The later ones make
uniforms from random *words*, which are uint32. `hashed_uniforms` needs no generator: it hashes the
number of each draw with a key. So it also runs in NumPy, and a row gets the same draw however the
data is cut up. Subsamples, dithering and `grouping/` depend on that.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.namespaces import is_numpy, is_tracing, namespace_of

# JAX's rejection sampler loses its float32 accuracy at rates above this.
_LARGE_RATE = 1e4


def poisson_offsets(key: Array, rates: Array) -> Array:
    """Return Poisson draws at these `rates`, less `floor(rates)`, as floats.

    The offsets stay exact at rates where the floats could no longer hold the draws themselves.
    """
    small_key, large_key = jax.random.split(key)
    whole = jnp.floor(rates)
    small = jax.random.poisson(small_key, jnp.minimum(rates, _LARGE_RATE)).astype(rates.dtype)
    # A large rate takes a normal corrected for skew, whose error in probability is of order 1 /
    # rate.
    normal = jax.random.normal(large_key, rates.shape, rates.dtype)
    large = jnp.round((rates - whole) + (jnp.sqrt(rates) * normal + (normal**2 - 1) / 6))
    return jnp.where(rates <= _LARGE_RATE, small - whole, large)


def shared_out(key: Array, totals: Array, weights: Array) -> Array:
    """Return multinomial counts, as floats, which share out `totals` along the last axis.

    `weights` are in proportion to the probabilities, and the counts have their shape. Verbs draw
    rows of counts in this way when the total of each row is given.
    """
    weights = lax.stop_gradient(weights)
    totals = jnp.broadcast_to(totals, weights.shape[:-1]).astype(weights.dtype)
    return jax.random.multinomial(key, totals, weights, dtype=weights.dtype)


def von_mises_offset(key: Array, concentration: Array) -> Array:
    """Draw one angle from the von Mises distribution about 0, by rejection from a wrapped Cauchy.

    The family adds its location to this angle. `width` is the squared scale of the Cauchy, which is
    that of the tangent of half the angle. The test is written in half-angles, in which nothing
    cancels at a high `concentration`.
    """
    width = 1 / (2 * concentration + jnp.hypot(2 * concentration, 1))

    def propose(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Return the next key, a proposed angle, and whether that angle is rejected.

        The state has the same three entries. It begins as rejected, with a stand-in for the angle.
        """
        key, trial_key = jax.random.split(state[0])
        place, height = jax.random.uniform(trial_key, (2,), width.dtype)
        half = jnp.arctan(jnp.sqrt(width) * jnp.tan(math.pi * (place - 0.5)))
        level = 2 * concentration * jnp.sin(half) ** 2 + (1 + width) / 2
        return key, 2 * half, height > level * jnp.exp(1 - level)

    return loops.while_loop(lambda state: state[2], propose, (key, width, jnp.bool_(True)))[1]


def pick(weights: Array, uniforms: Array) -> Array:
    """Return indices drawn in proportion to `weights` `(m,)`, one for each of `uniforms` in [0, 1).

    It inverts the running sum of the weights. An index of weight zero is never drawn, unless all
    are zero.
    """
    xp, bounds = namespace_of(weights, uniforms), weights.cumsum()
    if not is_numpy(weights):
        # A parallel float32 cumsum is not monotone; this one is flat across every zero.
        bounds = lax.cummax(jnp.where(weights > 0, bounds, 0))
    targets = xp.minimum(uniforms * bounds[-1], xp.nextafter(bounds[-1], 0))
    index = xp.searchsorted(bounds, targets, side="right")
    return xp.minimum(index, len(weights) - 1).astype(jnp.int32)


def pick_in_rows(key: Array, weights: Array) -> Array:
    """Return indices `(...)`, each drawn in proportion to its own row of `weights` `(..., m)`.

    Samplers draw each row's class, state or level with it, where every row has probabilities of its
    own. `pick` inverts the running sum of one row.
    """
    flat = lax.stop_gradient(weights.reshape(-1, weights.shape[-1]))
    uniforms = jax.random.uniform(key, (len(flat),), flat.dtype)
    return jax.vmap(pick)(flat, uniforms).reshape(weights.shape[:-1])


def open_uniforms(bits: Array) -> Array:
    """Return uniforms strictly between 0 and 1, from unsigned `bits` as wide as the floats.

    An inverse distribution function or a logarithm then stays finite on every draw.
    """
    limits = jnp.finfo(f"float{8 * bits.dtype.itemsize}")
    uniforms = (bits.astype(limits.dtype) + 0.5) * 2.0**-limits.bits
    return namespace_of(bits).minimum(uniforms, 1 - limits.epsneg)


def random_words(key: Array, shape: tuple[int, ...]) -> Array:
    """Return random uint32 of this `shape`, which must hold fewer than `2**32`.

    Alias tables draw from these words. They come from Threefry-2x32, as JAX's own do, and the
    constants are that cipher's. JAX runs the rounds as a loop over memory on a CPU. Written out,
    they fuse into one kernel.
    """
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    schedule = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    left, right = first, second + lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            left = left + right
            right = left ^ (right << turn | right >> 32 - turn)
        left, right = left + schedule[group % 3], right + (schedule[(group + 1) % 3] + group)
    return lax.optimization_barrier(left ^ right)


def key_words(key: Any) -> Any:
    """Return the uint32 words of a random `key`, or `key` itself if it is those already.

    Outside a trace the words of a typed key are returned as NumPy's. `hashed_uniforms` takes them
    in place of the key.
    """
    if is_numpy(key) or key.dtype == np.uint32:
        return key
    words = jax.random.key_data(key)
    return words if is_tracing() else np.asarray(words)


def hashed_uniforms(key: Array, numbers: Array) -> Array:
    """Return a float32 uniform for each of the uint32 `numbers`, by hashing it with `key`.

    A number gets the same uniform whichever others come with it. `key` may be a key or its words.
    Two rounds of the hash `scramble` are random enough to pick a sample, and quick to compile.
    """
    words = key_words(key)
    # `scramble` leaves 0 as it is, so the constant keeps a key of zeros from hashing 0 to 0.
    return open_uniforms(
        scramble(scramble(numbers + (words[0] ^ np.uint32(0x9E3779B9))) + words[-1])
    )


def scramble(words: Array) -> Array:
    """Hash uint32 `words` by MurmurHash3's finaliser: one to one, and each bit sways all.

    `hashed_uniforms` makes its draws from this, and code that has no key takes it for bits that
    look random.
    """
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ (words >> shift)) * np.uint32(multiplier)
    return words
