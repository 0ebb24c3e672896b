"""The verbs `counts` and `standard_errors`, for a chain whose states are observed.

Only users call them. A transition counts only if it is observed *whole*: the state that it reaches,
and the `order` states before that. The chain's `Layout`
(`models/sequences/discrete_chain/layout.py`), which is also called its `chain_sizes`, does the
counting.

The verbs read the data into `Rows`, and their option `missing` says whether it may have gaps. The
compiled functions under `@reduces_rows` then sum over those rows. Traced rows cannot raise, so
`rows.unless_invalid` fills a result with NaN, or with -1 in integers, if they prove to hold an
invalid value.
"""

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.counts import fractional_weights
from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.markov.arguments import discrete_chain
from jaxprob.models.sequences.discrete_chain.family import markov_chain
from jaxprob.models.sequences.discrete_chain.layout import Layout
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.hmm.model import HMM
from jaxprob.models.tables.discrete.levels import as_codes
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.verb import verb
from jaxprob.runtime.types import AnyArray, DataLike


@verb
def counts(
    x: DataLike, states: int, *, order: int = 1, homogeneous: bool = True, missing: bool = True
) -> Array:
    """Count each transition that `x` holds whole, in int32 and shaped as a chain's `transition`.

    `x` holds sequences over so many `states`. All steps are counted into one table if
    `homogeneous`, and otherwise the result has a leading axis of steps.

    >>> jp.markov.counts([[0, 0, 1], [1, 1]], 2).tolist()
    [[1, 1], [0, 1]]
    """
    family = markov_chain(states, order, homogeneous)
    rows = load_rows(family, Block(x), missing=missing)
    return _counts(rows, family.chain_sizes(rows.lengths[0]))


@reduces_rows
def _counts(rows: Rows, layout: Layout) -> Array:
    """Return the counts of transitions, with an axis for each of their `order + 1` states.

    This is the compiled part of the verb `counts`. `layout.count_rows` gives the counts of first
    states, which are dropped, and a table in which the `order` earlier states share one axis.
    """
    table = layout.count_rows(rows)[1]
    table = table.reshape(*table.shape[:-2], *(layout.states,) * (layout.order + 1))
    return rows.unless_invalid(table)


@verb
def standard_errors(
    chain: MarkovChain, x: DataLike, *, weights: ArrayLike | None = None, missing: bool = True
) -> Array:
    """Return `sqrt(p (1 - p) / n)` for each entry `p` of the chain's `transition`.

    `n` is how often `x` leaves the state of that entry, so the error is infinite for a state that
    is never left. Transitions that touch a missing value are not counted, which errs on the large
    side. Weights that are not all whole are sampling weights, and `n` is then Kish's effective
    number.

    >>> chain = jp.MarkovChain([1, 0], [[0.5, 0.5], [0.5, 0.5]])
    >>> jp.markov.standard_errors(chain, [0, 0, 0, 0, 1]).tolist()
    [[0.25, 0.25], [inf, inf]]
    """
    if isinstance(chain, HMM):
        raise TypeError("an HMM's states are not observed: use jaxprob.standard_errors")
    chain = discrete_chain(chain)
    return _standard_errors(chain, load_rows(chain, Block(x, weights=weights), missing=missing))


@reduces_rows
def _standard_errors(chain: MarkovChain, rows: Rows) -> Array:
    """Return the binomial standard errors, shaped as `chain.transition`.

    `n` is the total weight of a state's departures. With sampling weights it is the square of that
    total, divided by the total of their squares.
    """

    def count(block: Block) -> tuple[Array, AnyArray]:
        """Count a block's moves by weight and by squared weight, and its fractional weights.

        The moves are `(2, ...)`, with a table for each power. The second result is how many weights
        are not whole numbers. If any is not, they are all sampling weights.
        """
        x, weights = block.values, block.weights
        powers = jnp.stack([weights, weights**2])
        return chain.chain_sizes.count_weighted(as_codes(x), powers)[1], fractional_weights(weights)

    size = stack(chain).block_e_step().block_rows(rows.width)
    probs, (moves, fractions) = chain.transition, rows.total(count, size)
    departures, squares = moves.reshape(2, *probs.shape).sum(-1, keepdims=True)
    departures *= jnp.where(fractions > 0, ratio(departures, squares), 1)
    errors = jnp.sqrt(ratio(probs * (1 - probs), departures, jnp.inf))
    return rows.unless_invalid(errors)
