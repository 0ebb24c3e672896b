"""What a homogeneous chain does in the long run."""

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

_MOST_CONTEXTS = 2**14


class Classes(NamedTuple):
    """For each state, `(states,)`.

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
    """The first-order chain whose states are the last `order` states, as digits, oldest first.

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
    flat = chain.recursion_arrays
    size = len(flat.initial)
    if size > _MOST_CONTEXTS:
        raise ValueError(
            f"the first-order chain would have {size:,} states; the limit is {_MOST_CONTEXTS:,}"
        )
    contexts = jnp.arange(size)[:, None]
    following = flat.shift(contexts, jnp.arange(flat.states)[None])
    matrix = jnp.zeros((size, size), flat.table.dtype).at[contexts, following].set(flat.table)
    return MarkovChain(flat.initial, matrix)


@verb
def transitions(model: GatedHMM, *, covariates: Any) -> Any:
    """`(n, from, to)`: the probabilities of a `GatedHMM`'s moves, at each row of `covariates`.

    A list of sequences `(length, p)`, as a schema gives, results in a list of `(length, from, to)`,
    with NaN at a position that lacks its covariates.

    >>> rates = jp.Poisson([[1.0], [9.0]])
    >>> model = jp.GatedHMM([1.0, 0.0], np.zeros((2, 2)), np.zeros((1, 2, 2)), rates)
    >>> jp.markov.transitions(model, covariates=[0.0]).tolist()
    [[[0.5, 0.5], [0.5, 0.5]]]
    """
    return _at_covariates(_transitions, model, covariates)


def _at_covariates(of_rows: Callable[[GatedHMM, Any], Array], model: Any, covariates: Any) -> Any:
    """Apply `of_rows` to a table of covariates, or to all the positions of a list of sequences."""
    if not isinstance(model := checked_model(model), GatedHMM):
        raise TypeError(f"only a GatedHMM's moves take covariates, not a {type(model).__name__}'s")
    listed = as_list(covariates)
    if listed is None or np.ndim(listed[0]) != 2:
        return of_rows(model, rows_of_covariates(model, covariates))
    xp = namespace(listed)
    table = xp.concatenate([read_array(each, "covariates") for each in listed])
    is_known = ~xp.isnan(table).any(1)
    found = of_rows(model, rows_of_covariates(model, xp.where(is_known[:, None], table, 0)))
    found, ends = _nan_unless(is_known, found), np.cumsum([0, *map(len, listed)])
    return [rearranged(itemgetter(slice(*pair)), found) for pair in pairwise(ends.tolist())]


@program
def _transitions(model: GatedHMM, rows: Any) -> Array:
    return jax.vmap(lambda row: model.at_covariates(row).transition)(rows)


@program
def _stationary_at(model: GatedHMM, rows: Any) -> Array:
    return stationary_of(_transitions(model, rows))


_nan_unless = program(nan_unless)


@verb
def stationary(chain: MarkovChain | HMMBase, *, covariates: Any = None) -> Any:
    """`(states,)`: the distribution that a step leaves unchanged.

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
    reduction = reduce_chain(first_order(chain).transition)
    probs = reduction.stationary().reshape(-1, chain.chain_sizes.states).sum(0)
    return jnp.where(reduction.is_root.sum() == 1, probs, jnp.nan)


@verb
def classes(chain: MarkovChain) -> Classes:
    """The communicating classes of a first-order chain, and their periods.

    >>> chain = jp.MarkovChain([1.0, 0.0], [[0.5, 0.5], [0.0, 1.0]])
    >>> jp.markov.classes(chain).is_closed.tolist()
    [False, True]
    """
    return _classes(homogeneous_chain(chain).transition > 0)


@program
def _classes(edges: Array) -> Classes:
    size = len(edges)

    def extend(_: Array, reach: Array) -> Array:
        return jnp.minimum(matmul(reach, reach), 1)

    reach = (edges | jnp.eye(size, dtype=bool)).astype(jnp.float32)
    reaches = loops.fori_loop(0, (size - 1).bit_length(), extend, reach) > 0
    together = reaches & reaches.T
    labels, inner = together.argmax(1), edges & together

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        depth, level = state
        is_new = (depth < 0) & (inner & (depth == level)[:, None]).any(0)
        return jnp.where(is_new, level + 1, depth), level + 1

    start = jnp.where(labels == jnp.arange(size), 0, -1), jnp.zeros((), int)
    depth = loops.while_loop(lambda state: (state[0] < 0).any(), spread, start)[0]

    def column_gcds(matrix: Array) -> Array:
        return loops.scan(lambda gcd, row: (jnp.gcd(gcd, row), None), matrix[0] * 0, matrix)[0]

    # The period divides the amount by which any edge of a class departs from the depths.
    into_each = column_gcds(jnp.where(inner, depth[:, None] + 1 - depth[None], 0))
    period = column_gcds(jnp.where(together, into_each[:, None], 0))
    return Classes(labels, (reaches == together).all(1), period)
