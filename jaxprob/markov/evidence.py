"""The verbs `most_likely_path` and `sample_given`: paths of a chain, given some of its states.

Only users call them. The *evidence* is what is known of one sequence. The programs get it as
`rows`, which hold that one sequence, with missing values wherever nothing is known
(`markov/arguments.py`). It may go on past the `length` that was asked for, so paths are cut to that
length at the end.

A *program* is a compiled function, and cannot raise. It returns a flag that says whether the
evidence is possible, and if not it fills its paths with NaN, or with -1 for discrete states.

`any_chain` checks a chain, and gives the hidden one of an `HMM`. `given_start` lets a discrete
chain take an observed first state that its `initial` rules out.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.markov.arguments import any_chain, load_evidence, require_possible
from jaxprob.models.sequences.discrete_chain import recursions
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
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
    """Return the likeliest sequence, `(length,)` or `(length, d)`.

    `evidence` is what is known: a dict from positions to states, or one sequence with missing
    values. Evidence that is impossible raises an error.

    >>> cycle = jp.MarkovChain([0.5, 0.5], [[0.1, 0.9], [0.9, 0.1]])
    >>> jp.markov.most_likely_path(cycle, 4, {3: 0}).tolist()
    [1, 0, 1, 0]
    """
    chain, length = any_chain(chain), whole_number("length", length, 1)
    path, is_possible = _likeliest_path(
        given_start(chain), load_evidence(chain, evidence, length), length
    )
    require_possible(is_possible)
    return path


@program
def _likeliest_path(
    model: MarkovChain | GaussianChain, rows: Rows, length: int
) -> tuple[Array, Array]:
    """Return the likeliest path that agrees with the evidence, and whether that is possible.

    A discrete chain takes Viterbi's algorithm. The path of a Gaussian chain is jointly normal, so
    its mode is the smoothed mean.
    """
    x, is_possible = _decoded_evidence(model, rows)
    if isinstance(model, GaussianChain):
        path = model.smoothed_at(x).mean
    else:
        path = recursions.viterbi(model.recursion_arrays, as_codes(x), jnp.ones(len(x), bool))
    return nan_unless(is_possible, path[:length]), is_possible


@verb
def sample_given(
    key: Array, chain: MarkovChain | GaussianChain, n: int, length: int, evidence: Any
) -> Array:
    """Draw sequences `(n, length)` or `(n, length, d)` that agree with `evidence`.

    `evidence` is what is known: a dict from positions to states, or one sequence with missing
    values. Evidence that is impossible raises an error.

    >>> rain = jp.MarkovChain([0.5, 0.5], [[1.0, 0.0], [0.5, 0.5]])
    >>> jp.markov.sample_given(jax.random.key(0), rain, 2, 3, {2: 1}).tolist()
    [[1, 1, 1], [1, 1, 1]]
    """
    chain, length = any_chain(chain), whole_number("length", length, 1)
    rows = load_evidence(chain, evidence, length)
    paths, is_possible = _drawn_paths(
        checked_key(key), given_start(chain), rows, whole_number("n", n, 1), length
    )
    require_possible(is_possible)
    return paths


@program
def _drawn_paths(
    key: Array, model: MarkovChain | GaussianChain, rows: Rows, n: int, length: int
) -> tuple[Array, Array]:
    """Draw `n` paths that agree with the evidence, and return them with whether that is possible.

    For a discrete chain, one backward pass serves all the paths. It gives `ahead`, the probability
    of the later evidence from each state, by which each path weighs its steps as it walks forward.
    A Gaussian chain draws the missing values of the sequence, as it does for `impute`. `INCOMPLETE`
    asks for the E-step that takes gaps, and `draw_plan` sizes the blocks of paths by its working
    memory.
    """
    x, is_possible = _decoded_evidence(model, rows)
    e_step = stack(model).block_e_step(INCOMPLETE)
    plan = draw_plan(e_step.cost(rows.width), n)
    size = plan.size
    ahead = (
        recursions.backward_pass(model.recursion_arrays, as_codes(x))
        if isinstance(model, MarkovChain)
        else x
    )

    def draw(_: None, index: Array) -> Array:
        """Draw the block of `size` paths that has this `index`."""
        block_key = jax.random.fold_in(key, index)
        if isinstance(model, MarkovChain):
            uniforms = jax.random.uniform(block_key, (size, len(ahead)), ahead.dtype)
            return jax.vmap(
                partial(recursions.walk, model.recursion_arrays, as_codes(x), ahead, pick)
            )(uniforms)[:, :length]
        block = jnp.broadcast_to(x, (size, *x.shape))
        drawn = e_step.fill_at_random(block_key, block, jnp.zeros(size, jnp.int32))
        return jnp.where(jnp.isnan(block), drawn, block)[:, :length]

    return nan_unless(is_possible, map_blocks(draw, None, n, plan)), is_possible


def _decoded_evidence(model: MarkovChain | GaussianChain, rows: Rows) -> tuple[Array, Array]:
    """Return the sequence in `rows`, and whether it is valid and has a probability above zero.

    Decoding turns the stored values into floats, with NaN where nothing is known. Any valid
    evidence is possible under a Gaussian chain.
    """
    decoded = rows.decode(rows.parts)
    block, is_possible = decoded.values, rows.valid_rows(decoded)[0]
    if isinstance(model, MarkovChain):
        is_possible &= (
            recursions.log_likelihood(model.recursion_arrays, as_codes(block[0])) > -jnp.inf
        )
    return block[0], is_possible
