"""When and where a homogeneous first-order chain first reaches some target states.

Only users call these verbs. A state is *absorbing* if the chain never leaves it, and such states
are the default targets. Inside this file the targets are a mask `is_target` `(states,)`.
`transition` is the chain's matrix `[from, to]`, and `to_one` rescales its rows to sum to 1, so that
rounding does not compound.

An `Absorption` holds, for each state to start from, the mean and the variance of the steps to a
target, and the probability of each target being the first reached.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.reading.states import code_states
from jaxprob.markov.arguments import checked_length, homogeneous_chain, to_one
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.numerics.algebra.elimination import reduce_chain
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution import loops
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete, namespace, on_host, possibly


class Absorption(NamedTuple):
    """The time and the place at which the chain first stands on a target, from each state.

    Attributes:
        expected_steps, variance: `(states,)`; infinite where it may never get there.
        probabilities: `[from, to]`, the probability that the target is `to`; 0 for other states.

    >>> jp.markov.absorption(jp.MarkovChain([1, 0], [[0.75, 0.25], [0, 1]])).variance.tolist()
    [12.0, 0.0]
    """

    expected_steps: Array
    variance: Array
    probabilities: Array


@verb
def absorption(chain: MarkovChain) -> Absorption:
    """Return the result of `hitting`, with the absorbing states as the targets.

    The result says how long the chain takes to be absorbed from each state, and where.

    >>> chain = jp.MarkovChain([1, 0], [[0.75, 0.25], [0, 1]])
    >>> jp.markov.absorption(chain).expected_steps.tolist()
    [4.0, 0.0]
    """
    return hitting(chain, None)


@verb
def hitting(chain: MarkovChain, targets: Any) -> Absorption:
    """Return the time to reach `targets`: a state, a sequence of them, or a mask `(states,)`.

    A state is given by its number, or by its name if the chain has names.

    >>> jp.markov.hitting(jp.MarkovChain([1, 0], np.full((2, 2), 0.5)), 0).expected_steps.tolist()
    [0.0, 2.0]
    """
    chain = homogeneous_chain(chain)
    return _hitting(chain.transition, _target_mask(chain, targets))


@program
def _hitting(transition: Array, is_target: Array) -> Absorption:
    """Return the mean and the variance of the steps to a target, and which target is reached.

    The targets are made absorbing, and `reduce_chain` (`numerics/algebra/elimination.py`)
    eliminates the other states. Its `total(rewards)` is the expected sum of `rewards` over the
    states that are visited before the chain is caught. So the mean `m` is the total of 1, and the
    variance is the total of `sum_j P[i, j] (1 + m[j] - m[i])**2`.
    """
    transition = to_one(transition)
    reduction = reduce_chain(jnp.where(is_target[:, None], 0, transition))
    destinations = reduction.destinations()
    steps = reduction.total(jnp.ones_like(transition[0]))
    # This is the law of total variance. The second moment less `m**2` would cancel.
    variance = reduction.total((transition * (1 + (steps[None] - steps[:, None])) ** 2).sum(1))
    # The chain is lost if it ends in a closed class that is no target.
    may_be_lost = (jnp.where(is_target[None], 0, destinations) > 0).any(1)
    steps, variance = (jnp.where(may_be_lost, jnp.inf, moment) for moment in (steps, variance))
    probabilities = jnp.where(is_target[None], destinations, 0)
    return Absorption(expected_steps=steps, variance=variance, probabilities=probabilities)


@verb
def hitting_time_distribution(chain: MarkovChain, length: int, targets: Any = None) -> Array:
    """Return `(length,)`: the probability of first reaching `targets` after 0, 1, 2... steps.

    The chain starts from `initial`. The default targets are the absorbing states, which gives the
    length of a game.

    >>> chain = jp.MarkovChain([1, 0], [[0.5, 0.5], [0, 1]])
    >>> jp.markov.hitting_time_distribution(chain, 4).tolist()
    [0.0, 0.5, 0.25, 0.125]
    """
    chain = homogeneous_chain(chain)
    return _arrivals(chain, _target_mask(chain, targets), checked_length(chain, length))


@program
def _arrivals(chain: MarkovChain, is_target: Array, length: int) -> Array:
    """Return `(length,)`: the probability that the chain first stands on a target at each step.

    Each step records the probability that lies on the targets, and carries only the rest forward.
    """
    transition = to_one(chain.transition)

    def step(probs: Array, _: None) -> tuple[Array, Array]:
        """Output the mass of `probs` on the targets, and take the rest one step on."""
        return matmul(jnp.where(is_target, 0, probs), transition), probs.sum(where=is_target)

    return loops.scan(step, chain.initial, length=length)[1]


def _target_mask(chain: MarkovChain, targets: Any) -> Array:
    """Return a mask `(states,)` of `targets`, which may be states, their names or a mask.

    `None` stands for the absorbing states, and raises if there is none.
    """
    size = len(chain.initial)
    if targets is None:
        mask = ((on_host(chain.transition) == 0) | np.eye(size, dtype=bool)).all(1)
        if not possibly(mask.any()):
            raise ValueError("the chain has no absorbing state: name the targets, as in hitting")
        return mask
    targets = namespace(targets).asarray(targets).ravel()
    if targets.dtype.kind in "OU":
        targets = np.asarray(code_states(targets, chain.data_support(), "targets")).astype(int)
    if targets.dtype == bool and len(targets) == size:
        return targets
    is_outside = if_concrete(lambda states: not np.isin(states, range(size)).all(), targets)
    if targets.dtype.kind not in "iu" or is_outside:
        raise ValueError(f"targets must be states from 0 to {size - 1}, or a mask of them")
    return (targets[:, None] == np.arange(size)[None]).any(0)
