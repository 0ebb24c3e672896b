"""Whole paths, given what is known of them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.markov.arguments import any_chain, load_evidence, require_possible
from jaxprob.models.sequences.discrete_chain import recursions
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.linear_gaussian import kalman
from jaxprob.models.sequences.linear_gaussian.gaussian_chain import GaussianChain
from jaxprob.models.tables.discrete.levels import as_codes
from jaxprob.numerics.execution.blocks import draw_plan, map_blocks
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.random.draws import pick
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, whole_number
from jaxprob.runtime.programs import program
from jaxprob.verbs.adjustments import given_start


@verb
def most_likely_path(chain: MarkovChain | GaussianChain, length: int, evidence: Any = ()) -> Array:
    """`(length,)` or `(length, d)`: the likeliest sequence. `evidence` is as in `marginals`.

    >>> cycle = jp.MarkovChain([0.5, 0.5], [[0.1, 0.9], [0.9, 0.1]])
    >>> jp.markov.most_likely_path(cycle, 4, {3: 0}).tolist()
    [1, 0, 1, 0]
    """
    chain, length = any_chain(chain), whole_number("length", length, 1)
    path, is_possible = _best(given_start(chain), load_evidence(chain, evidence, length), length)
    require_possible(is_possible)
    return path


@program
def _best(model: MarkovChain | GaussianChain, rows: Rows, length: int) -> tuple[Array, Array]:
    x, is_possible = _sequence(model, rows)
    if isinstance(model, GaussianChain):
        path = kalman.smooth(model.dynamics, x)[0]
    else:
        path = recursions.viterbi(model.recursion_arrays, as_codes(x), jnp.ones(len(x), bool))
    return nan_unless(is_possible, path[:length]), is_possible


@verb
def sample_given(
    key: Array, chain: MarkovChain | GaussianChain, n: int, length: int, evidence: Any
) -> Array:
    """`(n, length)` or `(n, length, d)`: draws that agree with `evidence`, as in `marginals`.

    >>> rain = jp.MarkovChain([0.5, 0.5], [[1.0, 0.0], [0.5, 0.5]])
    >>> jp.markov.sample_given(jax.random.key(0), rain, 2, 3, {2: 1}).tolist()
    [[1, 1, 1], [1, 1, 1]]
    """
    chain, length = any_chain(chain), whole_number("length", length, 1)
    rows = load_evidence(chain, evidence, length)
    paths, is_possible = _draw(
        checked_key(key), given_start(chain), rows, whole_number("n", n, 1), length
    )
    require_possible(is_possible)
    return paths


@program
def _draw(
    key: Array, model: MarkovChain | GaussianChain, rows: Rows, n: int, length: int
) -> tuple[Array, Array]:
    x, is_possible = _sequence(model, rows)
    e_step = stack(model).block_e_step(INCOMPLETE)
    plan = draw_plan(e_step.cost(rows.width), n)
    size = plan.size
    ahead = (
        recursions.backward_pass(model.recursion_arrays, as_codes(x))
        if isinstance(model, MarkovChain)
        else x
    )

    def draw(_: None, index: Array) -> Array:
        own_key = jax.random.fold_in(key, index)
        if isinstance(model, MarkovChain):
            uniforms = jax.random.uniform(own_key, (size, len(ahead)), ahead.dtype)
            return jax.vmap(
                partial(recursions.walk, model.recursion_arrays, as_codes(x), ahead, pick)
            )(uniforms)[:, :length]
        block = jnp.broadcast_to(x, (size, *x.shape))
        drawn = e_step.fill_at_random(own_key, block, jnp.zeros(size, jnp.int32))
        return jnp.where(jnp.isnan(block), drawn, block)[:, :length]

    return nan_unless(is_possible, map_blocks(draw, None, n, plan)), is_possible


def _sequence(model: MarkovChain | GaussianChain, rows: Rows) -> tuple[Array, Array]:
    """The evidence, and whether it can happen."""
    decoded = rows.decode(rows.parts)
    block, is_possible = decoded.values, rows.valid_rows(decoded)[0]
    if isinstance(model, MarkovChain):
        is_possible &= (
            recursions.log_likelihood(model.recursion_arrays, as_codes(block[0])) > -jnp.inf
        )
    return block[0], is_possible
