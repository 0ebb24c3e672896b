"""Draws from a user's own functions: `inverse_transform` and `ancestral`, in `jaxprob.montecarlo`.

A new function object compiles a new program. Draws are made a *block* at a time, to bound the
working memory (`numerics/execution/blocks.py`), and each block folds its index into the key.
`map_blocks` calls `draw(None, index)` for each block, which returns `size` draws, and joins the
results into `n`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import draw_plan, map_blocks
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.draws import open_uniforms
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, whole_number
from jaxprob.runtime.programs import program


@verb
def inverse_transform(key: Array, quantile: Callable[[Array], Any], n: int) -> Any:
    """Return `(n,)` draws of `quantile(u)`, each for one uniform `u` that is never exactly 0 or 1.

    Gradients reach whatever `quantile` closes over. `invert` makes one from a CDF.

    >>> jp.montecarlo.inverse_transform(jax.random.key(0), jp.montecarlo.normal_quantile, 5).shape
    (5,)
    """
    return _inverse_transform(
        checked_key(key), jax.tree_util.Partial(quantile), whole_number("n", n, 0)
    )


@program
def _inverse_transform(key: Array, quantile: Callable[[Array], Any], n: int) -> Any:
    """Return `n` draws of `quantile(u)` at uniform `u`, as `inverse_transform`'s compiled part."""
    plan = draw_plan(1, n, stretch=8)
    size = min(plan.size, n)

    def draw(_: None, index: Array) -> Any:
        """Return the `size` draws of the block at `index`.

        Each uniform takes as many random bits as a float has, and is never exactly 0 or 1.
        """
        unsigned = f"uint{8 * working_dtype().itemsize}"
        bits = jax.random.bits(jax.random.fold_in(key, index), (size,), unsigned)
        return jax.vmap(quantile)(open_uniforms(bits))

    return map_blocks(draw, None, n, plan)


@verb
def ancestral(
    key: Array, initial: Any, step: Callable[[Array, Any], Any], n: int, length: int
) -> Any:
    """Draw `n` paths of any process, as a pytree like the state with leading axes `(n, length)`.

    Args:
        key: a random key.
        initial: the first state, or a function from a key to one.
        step: `step(key, state)` draws the next state. To depend on time, keep a clock in the state.
        n: how many paths.
        length: how many states in each, the first included.

    >>> walk = lambda key, x: x + jax.random.normal(key)
    >>> jp.montecarlo.ancestral(jax.random.key(0), 0.0, walk, 100, 20).shape
    (100, 20)
    """
    initial = jax.tree_util.Partial(initial) if callable(initial) else initial
    counts = whole_number("n", n, 0), whole_number("length", length, 1)
    require_size("the paths", counts[0] * counts[1], MOST_ENTRIES, "ask for them in batches")
    return _ancestral(checked_key(key), initial, jax.tree_util.Partial(step), *counts)


@program
def _ancestral(
    key: Array, initial: Any, step: Callable[[Array, Any], Any], n: int, length: int
) -> Any:
    """Return `n` paths of `length` states each, as the compiled part of `ancestral`.

    `initial` is the first state, or a function from a key to one, and `step(key, state)` draws the
    next. The paths of a block go side by side, with a key for each state.
    """
    plan = draw_plan(4 * length, n)
    size = min(plan.size, n)

    def path(keys: Array) -> Any:
        """Return the states of one path, with a leading axis as long as `keys`."""
        first = initial(keys[0]) if callable(initial) else initial
        # A start of 0 is commonly written for a state that is a float. A scan must keep its types,
        # so the first state is promoted to those that `step` returns.
        first = jax.tree.map(
            lambda a, b: jnp.asarray(a, jnp.result_type(a, b)),
            first,
            jax.eval_shape(step, keys[0], first),
        )
        rest = loops.scan(lambda state, key: (step(key, state),) * 2, first, keys[1:])[1]
        return jax.tree.map(lambda one, others: jnp.concatenate([one[None], others]), first, rest)

    def draw(_: None, index: Array) -> Any:
        """Return the `size` paths of the block at `index`."""
        return jax.vmap(path)(jax.random.split(jax.random.fold_in(key, index), (size, length)))

    return map_blocks(draw, None, n, plan)
