"""`jaxprob.montecarlo.rejection`: exact draws from a target, by accepting some of a sampler's.

Proposals are made a *block* at a time, and those that are accepted go to the next free places of
the result. So the memory is that of the result and one block, however few are accepted. Each block
folds its index into the key, and its size depends only on `n` and on the size of a draw. A key thus
gives the same draws plainly, under `jit` and under `vmap`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import draw_plan
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.draws import open_uniforms
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, non_negative, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete

# A block has at least this many proposals, so that a small `n` does not take many turns of the
# loop.
_FEWEST_PROPOSALS = 256
# The sampler gives up once it is this many draws behind what `least_rate` would have given.
_MOST_BEHIND = 20
# A log-probability of acceptance may exceed zero by this much, which is taken for rounding.
_ROUNDING = 1e-3


class _Progress(NamedTuple):
    """What is kept from one block of proposals to the next."""

    draws: Any  # the result, of which the first `accepted` rows are filled
    accepted: Array
    proposed: Array  # a float, since the count may pass the largest integer
    highest: Array  # the largest value of `log_accept` so far, or NaN if one was
    block: Array  # the index of the next block


@verb
def rejection(
    key: Array,
    sampler: Callable[[Array], Any],
    log_accept: Callable[[Any], Array],
    n: int,
    *,
    least_rate: float = 1e-5,
) -> Any:
    """Return exactly `n` accepted draws, as a pytree like one draw with a leading axis `n`.

    It raises if hardly any proposals are accepted, or if `log_accept` is NaN or above 0, since the
    draws would then not follow the target. Under `jit` and `vmap` it cannot raise, and all the
    draws of that call are NaN, or -1 if they are integers. The draws have no gradient.

    Args:
        key: a random key.
        sampler: maps a key to one proposal.
        log_accept: maps a proposal to the logarithm of its probability of acceptance. For a target
            `p` and a sampler `q` with `p <= M * q`, that is `log p - log q - log M`. It may also
            give `True` to accept and `False` to reject.
        n: how many draws.
        least_rate: it gives up if a smaller share of the proposals than this is accepted.

    >>> tail = jp.montecarlo.rejection(jax.random.key(0), jax.random.normal, lambda z: z > 2, 1000)
    >>> tail.shape, bool(tail.min() > 2), round(float(tail.mean()), 1)
    ((1000,), True, 2.4)
    """
    if not 0 < non_negative("least_rate", least_rate) <= 1:
        raise ValueError(f"least_rate must be above 0 and at most 1, not {least_rate!r}")
    sampler, log_accept = map(jax.tree_util.Partial, (sampler, log_accept))
    n = whole_number("n", n, 0)
    last = _rejection(checked_key(key), sampler, log_accept, n, float(least_rate))
    if_concrete(_require_success, last._replace(draws=None), n)
    return last.draws


@program
def _rejection(
    key: Array,
    sampler: Callable[[Array], Any],
    log_accept: Callable[[Any], Array],
    n: int,
    least_rate: float,
) -> _Progress:
    """Make blocks of proposals until `n` are accepted, or until something has gone wrong."""
    like, dtype = jax.eval_shape(sampler, key), working_dtype()
    entries = max(sum(leaf.size for leaf in jax.tree.leaves(like)), 1)
    require_size("the draws", n * entries, MOST_ENTRIES, "ask for them in batches")
    size = draw_plan(4 * entries, max(2 * n, _FEWEST_PROPOSALS)).size

    def log_chance(proposal: Any) -> Array:
        """Return the user's `log_accept` as a scalar float, also if it gives a flag."""
        value = jnp.asarray(log_accept(proposal))
        if value.size != 1:
            raise ValueError(f"log_accept must give one number for a draw, not shape {value.shape}")
        value = jnp.where(value, 0, -jnp.inf) if value.dtype == bool else value
        return value.reshape(()).astype(dtype)

    def take_block(now: _Progress) -> _Progress:
        """Make one block of proposals, and write those that are accepted after the earlier ones."""
        draw_key, test_key = jax.random.split(jax.random.fold_in(key, now.block))
        proposals = jax.lax.stop_gradient(jax.vmap(sampler)(jax.random.split(draw_key, size)))
        logs = jax.lax.stop_gradient(jax.vmap(log_chance)(proposals))
        uniforms = open_uniforms(jax.random.bits(test_key, (size,), f"uint{8 * dtype.itemsize}"))
        is_accepted = jnp.log(uniforms) < logs
        counts = now.accepted + jnp.cumsum(is_accepted, dtype=jnp.int32)
        places = jnp.where(is_accepted, counts - 1, n)
        draws = jax.tree.map(lambda a, b: a.at[places].set(b, mode="drop"), now.draws, proposals)
        return _Progress(
            draws=draws,
            accepted=counts[-1],
            proposed=now.proposed + size,
            highest=jnp.maximum(now.highest, logs.max()),
            block=now.block + 1,
        )

    def goes_on(now: _Progress) -> Array:
        """Return whether draws are still wanted, and are coming often enough and rightly."""
        is_hopeful = now.proposed * least_rate < now.accepted + _MOST_BEHIND
        return (now.accepted < n) & is_hopeful & (now.highest <= _ROUNDING)

    first = _Progress(
        draws=jax.tree.map(lambda leaf: jnp.zeros((n, *leaf.shape), leaf.dtype), like),
        accepted=jnp.int32(0),
        proposed=jnp.zeros((), dtype),
        highest=jnp.full((), -jnp.inf, dtype),
        block=jnp.int32(0),
    )
    last = loops.while_loop(goes_on, take_block, first) if n else first
    is_sound = (last.accepted >= n) & (last.highest <= _ROUNDING)

    def unless_failed(draws: Array) -> Array:
        """Return `draws`, or the mark of a missing value in their type if the sampling failed."""
        mark = jnp.nan if jnp.issubdtype(draws.dtype, jnp.inexact) else -1
        return jnp.where(is_sound, draws, jnp.asarray(mark).astype(draws.dtype))

    return last._replace(draws=jax.tree.map(unless_failed, last.draws))


def _require_success(last: _Progress, n: int) -> None:
    """Raise, with the cause, unless the loop that ended at `last` made `n` valid draws."""
    if last.highest != last.highest:
        raise ValueError("log_accept gave NaN: give -inf for a proposal that must be rejected")
    if last.highest > _ROUNDING:
        raise ValueError(
            f"log_accept gave {float(last.highest):.3g}, but a probability is at most 1, so the "
            "draws would not follow the target: subtract the largest value that it can take"
        )
    if last.accepted < n:
        raise ValueError(
            f"only {int(last.accepted):,} of {int(last.proposed):,} proposals were accepted: use a "
            "sampler that is nearer to the target, or a tighter bound, or lower least_rate"
        )
