"""Counts of transitions, and the uncertainty that they leave."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.loading import load_rows
from jaxprob.core.protocol import Mode
from jaxprob.core.pytree import stack
from jaxprob.core.rows import Rows, across_shards
from jaxprob.markov.arguments import discrete_chain
from jaxprob.models.chains.counting import Layout, as_states
from jaxprob.models.chains.markov_chain import MarkovChain, markov_chain
from jaxprob.numerics.branching import nan_unless
from jaxprob.numerics.logspace import ratio


def counts(x: Any, states: int, *, order: int = 1, homogeneous: bool = True) -> Array:
    """How often each transition is observed whole in `x`: int32, shaped as a chain's `transition`.

    >>> jp.markov.counts([[0, 0, 1], [1, 1]], 2).tolist()
    [[1, 1], [0, 1]]
    """
    family = markov_chain(states, order, homogeneous)
    rows = load_rows(family, x)
    return _counts(rows, family._layout(rows.width))


@partial(jax.jit, static_argnames="layout")
@across_shards()
def _counts(rows: Rows, layout: Layout) -> Array:
    table = rows.add_up(layout.count_whole(rows.values)[1])
    table = table.reshape(*table.shape[:-2], *(layout.states,) * (layout.order + 1))
    return table if rows.is_valid is None else nan_unless(rows.is_valid, table)


def standard_errors(chain: MarkovChain, x: Any, *, weights: Any = None) -> Array:
    """`sqrt(p (1 - p) / n)` for each entry `p` of `transition`, whose state `x` leaves `n` times.

    It is infinite for a state that is never left. Transitions that touch a gap are not counted,
    which errs on the large side.

    >>> chain = jp.MarkovChain([1, 0], [[0.5, 0.5], [0.5, 0.5]])
    >>> jp.markov.standard_errors(chain, [0, 0, 0, 0, 1]).tolist()
    [[0.25, 0.25], [inf, inf]]
    """
    chain = discrete_chain(chain)
    return _standard_errors(chain, load_rows(chain, x, weights))


@jax.jit
@across_shards()
def _standard_errors(chain: MarkovChain, rows: Rows) -> Array:
    def count(block: Array, weights: Array, _: Any) -> Array:
        return chain._layout.count_weighted(as_states(block), weights[None])[1][0]

    size = stack(chain)._kernel(Mode()).block_rows(rows.width)
    probs = chain.transition
    departures = rows.total(count, size).reshape(probs.shape).sum(-1, keepdims=True)
    errors = jnp.sqrt(ratio(probs * (1 - probs), departures, jnp.inf))
    return errors if rows.is_valid is None else nan_unless(rows.is_valid, errors)
