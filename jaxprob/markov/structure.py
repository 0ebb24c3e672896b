"""The long run of a homogeneous chain: its classes, periods and stationary distribution.

Users call these verbs, as do `plot/` and `markov/horizon.py`. A chain of any order is a first-order
chain over *contexts*, which are its last `order` states as the digits of one number. Here a *class*
is a set of states that can all reach one another, and it is *closed* if the chain never leaves it.
`homogeneous_chain` checks that a model is such a chain, and gives the hidden one of an `HMM`.

The transitions of a `GatedHMM` depend on covariates, so it has a homogeneous chain for each row of
them.
"""

from collections.abc import Callable
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.sequences import as_list
from jaxprob.markov.arguments import homogeneous_chain
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.models.sequences.hmm.stationary import stationary_of
from jaxprob.numerics.algebra.elimination import reduce_chain
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import has_nan, if_concrete, namespace, rearranged
from jaxprob.verbs.covariates import rows_of_covariates

# The most states that `first_order` may give. Its dense matrix then takes 1 GiB in float32.
_MOST_CONTEXTS = 2**14


class Classes(NamedTuple):
    """What `classes` returns. Each array is `(states,)`, with an entry for each state.

    Attributes:
        labels: the lowest state of its communicating class.
        is_closed: whether that class is never left.
        period: that of the class; 0 for a state that is never returned to.

    >>> jp.markov.classes(jp.MarkovChain([1.0, 0.0], [[0.0, 1.0], [1.0, 0.0]])).period.tolist()
    [2, 2]
    """

    labels: Array
    is_closed: Array
    period: Array


@verb
def first_order(chain: MarkovChain) -> MarkovChain:
    """Return the first-order chain over the last `order` states, as digits, oldest first.

    >>> chain = jp.MarkovChain(np.full((2, 2), 0.25), np.full((2, 2, 2), 0.5), order=2)
    >>> jp.markov.first_order(chain).transition[1].tolist()
    [0.0, 0.0, 0.5, 0.5]
    """
    chain = homogeneous_chain(chain, any_order=True)
    if chain.order == 1:
        return chain
    return _over_contexts(chain)


@program
def _over_contexts(chain: MarkovChain) -> MarkovChain:
    """Return the chain over contexts, with a dense transition matrix `(contexts, contexts)`.

    A context can only move to those that drop its oldest state and add a new one, so all its other
    entries are 0. This is the compiled part of `first_order`. `recursion_arrays` holds the chain's
    `table` `(contexts, states)`, and `shift` gives the context after a move.
    """
    arrays = chain.recursion_arrays
    size = len(arrays.initial)
    if size > _MOST_CONTEXTS:
        raise ValueError(
            f"the first-order chain would have {size:,} states; the limit is {_MOST_CONTEXTS:,}"
        )
    contexts = jnp.arange(size)[:, None]
    following = arrays.shift(contexts, jnp.arange(arrays.states)[None])
    matrix = jnp.zeros((size, size), arrays.table.dtype).at[contexts, following].set(arrays.table)
    return MarkovChain(arrays.initial, matrix)


@verb
def transitions(model: GatedHMM, *, covariates: Any) -> Any:
    """Return `(n, from, to)`: a `GatedHMM`'s probabilities of moves at each row of `covariates`.

    A list of sequences `(length, p)`, as a schema gives, results in a list of `(length, from, to)`,
    with NaN at a position that lacks its covariates.

    >>> rates = jp.Poisson([[1.0], [9.0]])
    >>> model = jp.GatedHMM([1.0, 0.0], np.zeros((2, 2)), np.zeros((1, 2, 2)), rates)
    >>> jp.markov.transitions(model, covariates=[0.0]).tolist()
    [[[0.5, 0.5], [0.5, 0.5]]]
    """
    return _at_covariates(_transitions, model, covariates)


def _at_covariates(of_rows: Callable[[GatedHMM, Any], Array], model: Any, covariates: Any) -> Any:
    """Apply `of_rows(model, table)` to a table of covariates, or to a list of sequences of them.

    The positions of a list are joined into one table, and the result is split into a list again. A
    position whose covariates hold NaN is computed at zeros, and then gets NaN. `rows_of_covariates`
    checks a table `(n, p)` against the model. The verbs `transitions` and `stationary` share this.
    """
    if not isinstance(model := checked_model(model), GatedHMM):
        raise TypeError(f"only a GatedHMM's moves take covariates, not a {type(model).__name__}'s")
    listed = as_list(covariates)
    if listed is None or np.ndim(listed[0]) != 2:
        return of_rows(model, rows_of_covariates(model, covariates))
    xp = namespace(listed)
    table = xp.concatenate([read_array(sequence, "covariates") for sequence in listed])
    is_known = ~xp.isnan(table).any(1)
    results = of_rows(model, rows_of_covariates(model, xp.where(is_known[:, None], table, 0)))
    results, ends = _nan_unless(is_known, results), np.cumsum([0, *map(len, listed)])
    return [rearranged(itemgetter(slice(*pair)), results) for pair in pairwise(ends.tolist())]


@program
def _transitions(model: GatedHMM, rows: Any) -> Array:
    """Return the transition matrices `(n, states, states)` at the `rows` `(n, p)` of covariates.

    This is the compiled part of the verb `transitions`. `at_covariates` gives the plain HMM at one
    row.
    """
    return jax.vmap(lambda row: model.at_covariates(row).transition)(rows)


@program
def _stationary_at(model: GatedHMM, rows: Any) -> Array:
    """Return the stationary distributions `(n, states)` at the `rows` `(n, p)` of covariates.

    The verb `stationary` gives these for a `GatedHMM`. Each is where its chain would settle if the
    covariates stayed at that row.
    """
    return stationary_of(_transitions(model, rows))


_nan_unless = program(nan_unless)


@verb
def stationary(chain: MarkovChain | HMMBase, *, covariates: Any = None) -> Any:
    """Return `(states,)`: the distribution that a step leaves unchanged.

    With several closed classes it is not unique: that raises, or gives NaN when traced.

    A `GatedHMM` gives `(n, states)`: for each row of `covariates` `(n, p)`, were they to stay so.
    A list of sequences `(length, p)` gives a list, as in `transitions`.

    >>> jp.markov.stationary(jp.MarkovChain([1.0, 0.0], [[0.0, 1.0], [1.0, 0.0]])).tolist()
    [0.5, 0.5]
    """
    if covariates is not None:
        return _at_covariates(_stationary_at, chain, covariates)
    chain = homogeneous_chain(chain, any_order=True)
    probs = _stationary(chain)
    if if_concrete(has_nan, probs):
        labels, is_closed, _ = map(np.asarray, classes(first_order(chain)))
        closed = [
            np.flatnonzero(labels == label).tolist() for label in np.unique(labels[is_closed])
        ]
        raise ValueError(
            f"the stationary distribution is not unique: the chain has {len(closed)} closed "
            f"classes, {str(closed)[1:-1][:200]}"
        )
    return probs


@program
def _stationary(chain: MarkovChain) -> Array:
    """Return the stationary distribution `(states,)`, or NaN if there are several closed classes.

    It finds that of the contexts by elimination, which leaves one *root* state for each closed
    class, and then sums out all but the newest state of each context.
    """
    reduction = reduce_chain(first_order(chain).transition)
    probs = reduction.stationary().reshape(-1, chain.chain_sizes.states).sum(0)
    return jnp.where(reduction.is_root.sum() == 1, probs, jnp.nan)


@verb
def classes(chain: MarkovChain) -> Classes:
    """Return the communicating classes of a first-order chain, and their periods.

    >>> chain = jp.MarkovChain([1.0, 0.0], [[0.5, 0.5], [0.0, 1.0]])
    >>> jp.markov.classes(chain).is_closed.tolist()
    [False, True]
    """
    return _classes(homogeneous_chain(chain).transition > 0)


@program
def _classes(edges: Array) -> Classes:
    """Return the classes of a chain whose possible moves are the flags `edges` `(from, to)`.

    This is the compiled part of the verb `classes`. Each array is `(states,)`: the lowest state of
    a state's class, whether that class is closed, and its period.
    """
    reaches = _reachable(edges)
    together = reaches & reaches.T
    labels = together.argmax(1)
    period = _periods(edges & together, together, labels)
    # A class is closed if its states reach no others.
    return Classes(labels=labels, is_closed=(reaches == together).all(1), period=period)


def _reachable(edges: Array) -> Array:
    """Return `(from, to)`: whether one state leads to the other, in any number of steps or none.

    `edges` `(from, to)` flags the possible moves. Each squaring of the matrix doubles the number of
    steps that it covers. Two states share a class if each leads to the other.
    """
    size = len(edges)

    def extend(_: Array, reach: Array) -> Array:
        """Square the 0-or-1 matrix `reach`, which then covers paths of twice the length."""
        return jnp.minimum(matmul(reach, reach), 1)

    reach = (edges | jnp.eye(size, dtype=bool)).astype(jnp.float32)
    return loops.fori_loop(0, (size - 1).bit_length(), extend, reach) > 0


def _periods(inner: Array, together: Array, labels: Array) -> Array:
    """Return the period `(states,)` of each state's class, or 0 if the class has no cycle.

    `inner` `(from, to)` flags the moves within a class, `together` flags the pairs of states that
    share a class, and `labels` gives the lowest state of each one's class. A breadth-first search
    from that state gives every state a depth. The period is then the greatest common divisor of
    `depth[from] + 1 - depth[to]`, over the moves within the class.
    """

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Give the next depth to the states that follow those at `level`, and still have -1."""
        depth, level = state
        is_new = (depth < 0) & (inner & (depth == level)[:, None]).any(0)
        return jnp.where(is_new, level + 1, depth), level + 1

    start = jnp.where(labels == jnp.arange(len(labels)), 0, -1), jnp.zeros((), int)
    depth = loops.while_loop(lambda state: (state[0] < 0).any(), spread, start)[0]

    def column_gcds(matrix: Array) -> Array:
        """Return the greatest common divisor of each column, in which zeros do not count."""
        return loops.scan(lambda gcd, row: (jnp.gcd(gcd, row), None), matrix[0] * 0, matrix)[0]

    into_each = column_gcds(jnp.where(inner, depth[:, None] + 1 - depth[None], 0))
    return column_gcds(jnp.where(together, into_each[:, None], 0))
