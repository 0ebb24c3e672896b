"""Checks on the chains and the evidence that the functions of `markov/` are given.

A `MarkovChain` has discrete states, and a `GaussianChain` has vectors as its states. A chain is
*homogeneous* if all its steps have the same transition, and it then has no length of its own.
*Evidence* is what the user knows of the states of one sequence. `plot/matrices.py` also calls
`any_chain`.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.conversion import read_array, unwrap
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.reading.sequences import resolve_length
from jaxprob.data.reading.states import code_states
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.sequences.hmm.model import HMM
from jaxprob.models.sequences.linear_gaussian.gaussian_chain import GaussianChain
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.model import Model
from jaxprob.protocol.validation import checked_model
from jaxprob.runtime.errors import whole_number
from jaxprob.runtime.tracing import namespace, possibly


def any_chain(chain: Any) -> MarkovChain | GaussianChain:
    """Return the checked `chain`, or the hidden chain of an `HMM`. Raise for any other model.

    `checked_model` checks the shapes and values of the arrays, and puts them in the working
    precision. The verbs that query a chain begin with this.
    """
    chain = checked_model(chain)
    if isinstance(chain, HMM):
        return MarkovChain(chain.initial, chain.transition, pseudocount=chain.pseudocount)
    if isinstance(chain, GatedHMM):
        raise ValueError(
            "the transitions of a GatedHMM depend on covariates: use markov.transitions or "
            "markov.stationary with covariates="
        )
    if not isinstance(chain, MarkovChain | GaussianChain):
        hint = "; for a mixture, map over its components" if chain.class_count() else ""
        raise TypeError(f"expected a chain, not a {type(chain).__name__}{hint}")
    return chain


def discrete_chain(chain: Model) -> MarkovChain:
    """Return `any_chain(chain)`, or raise if its states are not discrete.

    `any_chain` checks the model, and gives the hidden chain of an `HMM`.
    """
    chain = any_chain(chain)
    if not isinstance(chain, MarkovChain):
        raise TypeError("this needs a MarkovChain, whose states are discrete")
    return chain


def homogeneous_chain(chain: Model, *, any_order: bool = False) -> MarkovChain:
    """Return a discrete homogeneous chain, of the first order unless `any_order`, or raise.

    Verbs about the long run need this, since they work on a single transition matrix. An `HMM`
    gives its hidden chain. `chain_sizes.steps` is `None` if all steps share one table.
    """
    chain = discrete_chain(chain)
    if chain.chain_sizes.steps is not None:
        raise ValueError("this needs a homogeneous chain, and this one changes with time")
    if chain.order > 1 and not any_order:
        raise ValueError("this needs a first-order chain: use markov.first_order(chain)")
    return chain


def checked_length(chain: MarkovChain | GaussianChain, length: int) -> int:
    """Return `length`, or raise if a distribution for each of so many positions is too large.

    One position takes as many entries as the first state's probabilities, or as its covariance.
    """
    length = whole_number("length", length, 1)
    entries = (
        chain.initial.size if isinstance(chain, MarkovChain) else chain.initial_covariance.size
    )
    advice = "use distribution_at for one far position"
    require_size("the distributions at all positions", length * entries, MOST_ENTRIES, advice)
    return length


def to_one(probs: Array) -> Array:
    """Scale `probs` to sum to 1 on the last axis, since many steps would compound their rounding.

    The sum counts as a constant, so the scaling does not alter gradients.
    """
    return probs / lax.stop_gradient(probs.sum(-1, keepdims=True))


def load_evidence(chain: MarkovChain | GaussianChain, evidence: Any, length: int | None) -> Rows:
    """Return `evidence` as `Rows` that hold one sequence, which is missing where nothing is known.

    `evidence` is a dict from positions to states, or a sequence that may have missing values. The
    result has `length` positions, or more if the evidence goes further. Concrete evidence is
    checked at once, even under the caller's `jit`.

    `Rows` is checked data, as compiled programs take it. `depth` is the size of a Gaussian chain's
    state, or `None` for a discrete one. `resolve_length` raises if a chain that changes with time
    ends too soon.
    """
    depth = chain.data_support().shape.depth
    with jax.ensure_compile_time_eval():
        if isinstance(evidence, Mapping):
            positions = [whole_number("a position", position, 0) for position in evidence]
            values = _read_states(chain, list(evidence.values()))
        else:
            values = _read_states(chain, evidence)
            positions = list(range(len(values))) if values.ndim else [0]
        shape = () if depth is None else (depth,)
        if values.size != len(positions) * (depth or 1) or (depth is None and values.ndim > 1):
            raise ValueError(
                f"evidence must be one sequence of states of shape {shape}, not {values.shape}"
            )
        length = resolve_length(
            chain.data_support(), max(max(positions, default=0) + 1, length or 1)
        )
        length = checked_length(chain, length or 1)
    x = _placed(values.reshape(-1, *shape), np.array(positions, np.int32), length)
    return load_rows(chain, Block(x), name="evidence", pad=False)


def _placed(values: Any, positions: np.ndarray, length: int) -> Any:
    """Return one sequence `(1, length, ...)` with `values` at `positions`, and NaN elsewhere.

    Traced values need JAX's functional update, and concrete ones stay in NumPy.
    """
    xp = namespace(values)
    x = xp.full((1, length, *values.shape[1:]), np.nan, working_dtype())
    if xp is not np:
        return x.at[0, positions].set(values.astype(x.dtype))
    x[0, positions] = values
    return x


def _read_states(chain: MarkovChain | GaussianChain, values: Any) -> Any:
    """Return the user's states as an array. Those of a discrete chain become their codes.

    A state's code is its number from 0, which the user may have given by its name.
    """
    if isinstance(chain, GaussianChain):
        return read_array(values, "evidence")
    return code_states(unwrap(values, "evidence"), chain.data_support(), "evidence")


def require_possible(is_possible: Array) -> None:
    """Raise if the evidence is known to be impossible. A traced flag passes.

    A compiled program cannot raise, so it returns this flag, and its verb checks it afterwards.
    """
    if not possibly(is_possible):
        raise ValueError("the evidence has probability zero under the chain")
