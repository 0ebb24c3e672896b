"""The E-step of a stack of `k` discrete chains, which `model.py` makes.

A block holds sequences `(rows, length)`, in which -1 is missing once they are codes. Missing values
after the last observed one are padding, and do not need `form.missing`. A *context* is the last
`order` states, as one number (`layout.py`).

`ChainEStep` holds the `chains`, as a `recursions.Chain` with `initial` `(k, contexts)` and `table`
`(k, contexts, states)`, and their `layout`, which codes and counts sequences. `layout.steps` is
`None` if all steps share a table, and otherwise `table` has that many after its first axis.
`form.missing` says that sequences may have gaps, and `hard.missing` that EM fills those with the
likeliest states and does not sum over them.

A pass over the data calls `infer` on each block, for the log-densities `(k, rows)` and a second
result, `hidden`, which `statistics`, `fill` and `fill_at_random` get back. Their `responsibilities`
`(k, rows)` are the weight that each model takes from each row, and `component` `(rows,)` names one
model for each row. The blocks' statistics are added up for the M-step. `impute` calls `fill`, or
with a key `fill_at_random`, and `sample` asks `sampler(length)` for a function of
`(key, component, covariates)`. Here `hidden` is the sequences as int32 codes, and under
`hard.missing` each chain's own filled copy of them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.sequences.discrete_chain import recursions
from jaxprob.models.sequences.discrete_chain.layout import Layout
from jaxprob.models.sequences.discrete_chain.recursions import Chain
from jaxprob.models.tables.discrete.levels import LevelEStep, as_codes
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.logspace import safe_log
from jaxprob.numerics.random.alias import alias_draw, alias_tables
from jaxprob.numerics.random.draws import pick, random_words
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard, Sampler
from jaxprob.protocol.parameters.pytree import stack, unstack


def _for_each_pair(function: Any, chains: Chain, x: Array) -> Any:
    """Return `function(chain, sequence)` for each chain and each row, with axes `(k, rows)`.

    The passes of `recursions.py` take one chain and one sequence, and this runs them on a stack and
    a block.
    """
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(chains, x)


class ChainEStep(EStep):
    """Looks complete sequences up in the tables, and runs the forward recursion on the others.

    Under `hard.missing`, each chain first fills the gaps with its likeliest states, and the
    sequences are then complete.
    """

    def __init__(self, chains: Chain, layout: Layout, form: Form, hard: Hard) -> None:
        """Keep the stack, and set the working memory for each position, which sizes the blocks."""
        self.chains, self.layout, self.form, self.hard = chains, layout, form, hard
        k, contexts = chains.initial.shape
        self.row_cost = 0
        self.entry_cost = k * (4 * contexts if form.missing else 1) + 6

    def infer(self, block: Block) -> tuple[Array, Array]:
        """Return the log-probabilities `(k, rows)`, and the sequences as int32 codes.

        The codes are `(rows, length)`, or `(k, rows, length)` once each chain has filled the gaps.
        """
        x = as_codes(block.values)
        if not self.form.missing:
            return self._look_up(self.chains, x), x
        if not self.hard.missing:
            return _for_each_pair(recursions.log_likelihood, self.chains, x), x
        paths = _for_each_pair(
            lambda chain, row: recursions.viterbi(chain, row, self._extent(row)), self.chains, x
        )
        return jax.vmap(lambda chain, sequences: self._look_up(stack(chain), sequences)[0])(
            self.chains, paths
        ), paths

    def _extent(self, row: Array) -> Array:
        """Return flags `(length,)` for the positions that hard EM fills.

        Those are all before the padding, and the whole first context unless the row is empty.
        """
        is_live = recursions.before_padding(row >= 0)
        return is_live | (is_live[0] & (jnp.arange(len(row)) < self.layout.order))

    def _look_up(self, chains: Chain, x: Array) -> Array:
        """Return `(k, rows)`: `log initial[first context] + sum log table[context, next state]`.

        A context or a transition with a missing state adds nothing, which is right for padding.

        This is the log-probability of sequences `x` with no gaps under each of the `chains`, which
        needs no recursion.
        """
        layout, k = self.layout, len(chains.initial)

        def entries(probs: Array, codes: Array) -> Array:
            """Return each chain's `log probs` at `codes`, or 0 at the code of a missing state."""
            return jnp.take(
                safe_log(probs.reshape(k, -1)), codes, axis=1, mode="fill", fill_value=0
            )

        first, codes = entries(chains.initial, layout.openings(x)), layout.transitions(x)
        if not codes.size:
            return first
        if layout.steps is None:
            return first + long_sum(entries(chains.table, codes))
        # With a table for each step, each step is an independent column whose levels are cells.
        tables = chains.table.reshape(k, layout.steps, -1)[:, : codes.shape[1]]
        return first + LevelEStep(tables.mT, COMPLETE, SOFT).infer(Block(codes))[0]

    def statistics(self, hidden: Array, responsibilities: Array) -> tuple[Array, Array]:
        """Return the expected counts of first contexts and of transitions.

        They have the shapes of `chains.initial` and `chains.table`. With responsibilities `r`:

            first[c]    = sum over rows of r p(the first context is c | x)
            moves[c, s] = sum over rows and steps of r p(context c is followed by state s | x)

        Complete sequences are simply counted. With gaps, each count is the parameter times the
        derivative of `sum(r * log-likelihood)` with respect to it, so differentiating the forward
        recursion takes the place of a backward one.
        """
        count = self.layout.count_weighted
        if not self.form.missing:
            return count(hidden, responsibilities)
        if self.hard.missing:
            return jax.vmap(lambda paths, shares: unstack(count(paths, shares[None])))(
                hidden, responsibilities
            )
        _, pull_back = jax.vjp(
            lambda chains: _for_each_pair(recursions.log_likelihood, chains, hidden), self.chains
        )
        gradient = pull_back(responsibilities)[0]
        return self.chains.initial * gradient.initial, self.chains.table * gradient.table

    def sampler(self, length: int | None) -> Sampler:
        """Return `_draw` with alias tables, from which each state is drawn in constant time."""
        tables = alias_tables(self.chains.initial), alias_tables(self.chains.table)
        return partial(self._draw, tables, length or 0)

    def _draw(
        self,
        tables: tuple[Array, Array],
        length: int,
        key: Array,
        component: Array,
        _: Array | None,
    ) -> Array:
        """Draw sequences `(rows, length)`, each from the chain that `component` `(rows,)` names.

        `tables` holds the alias tables of the first contexts and of the transitions.

        The last argument is the covariates, which a chain ignores.
        """
        chains = self.chains
        contexts, steps = chains.initial.shape[1], self.layout.steps
        bits = random_words(key, (length + 1, len(component)))
        first = alias_draw(tables[0], component, bits[0])
        if length <= chains.order:
            return jnp.asarray(chains.digits.T)[first, :length]

        def step(context: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            """Draw the next state, and output the oldest state of the context that it follows.

            The first context then needs no special case, and the last `order` draws go unused.
            `inputs` holds the number of the step, and a random word for each row.
            """
            turn, words = inputs
            table = component if steps is None else component * steps + jnp.minimum(turn, steps - 1)
            drawn = alias_draw(tables[1], table * contexts + context, words)
            return chains.shift(context, drawn), lax.div(
                context, np.int32(contexts // chains.states)
            )

        return loops.scan(step, first, (jnp.arange(length, dtype=jnp.int32), bits[1:]))[1].T

    def fill(self, hidden: Array, responsibilities: Array) -> Array:
        """Return each position's likeliest state `(rows, length)`, or -1 in an impossible row.

        Each position is judged alone, by its posterior averaged over the chains.
        """
        probs = einsum(
            "kr,krts->rts", responsibilities, _for_each_pair(recursions.smooth, self.chains, hidden)
        )
        return jnp.where(probs.max(2) > 0, probs.argmax(2), -1).astype(probs.dtype)

    def fill_at_random(self, key: Array, hidden: Array, component: Array) -> Array:
        """Return a path `(rows, length)` drawn given each row, or -1 in an impossible row.

        Every chain draws a path for every row, and the row keeps that of its `component`.
        """

        def path(chain: Chain, row: Array) -> Array:
            """Draw one row's states in turn, weighted by the likelihood of what is `ahead`."""
            ahead = recursions.backward_pass(chain, row)
            uniforms = jax.random.uniform(
                jax.random.fold_in(key, lax.axis_index("rows")), ahead.shape[:1], ahead.dtype
            )
            drawn = recursions.walk(chain, row, ahead, pick, uniforms)[: len(row)]
            return jnp.where((chain.start(row) * ahead[0]).sum() > 0, drawn, -1)

        paths = jax.vmap(jax.vmap(path, (None, 0), axis_name="rows"), (0, None))(
            self.chains, hidden
        )
        return paths[component, jnp.arange(len(component))].astype(self.chains.table.dtype)
