"""The verbs `filter`, `sample_paths` and `forecast`: the states behind and after sequences.

Only users call them. A forecast is inference on a sequence that has been *extended* by missing
positions, of which it keeps the last `steps`.

The *parts* are the arrays of the data, in a `Block`: the values and any covariates. A part that
came as a list of sequences is `Packed`, with its sequences end to end in its `pool`.
`verbs/positions.py` gives results the form that the data came in. They come with *scores* `(n,)`,
which are -inf for a sequence that the model could not have made, and lead to a warning.

`given` is the user's data before it is read, and `missing` is the option that allows gaps in it. A
model that is `HasContinuousStates` or `Forecasts`, such as a state-space model, has methods for one
sequence, which `along_sequences` applies to each. `for_each_class` and `for_each_state` apply a
method of an HMM's E-step to all the sequences, and `read_emitted` reads and aligns the parts of its
data.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading import sequences
from jaxprob.data.reading.arrays import data_support, read_unaligned
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.reading.packing import Packed
from jaxprob.markov.arguments import discrete_chain
from jaxprob.markov.series import along_sequences
from jaxprob.models.sequences.discrete_chain import recursions
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.hmm.e_step import HMMEStep
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.models.tables.discrete.levels import as_codes
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import Forecasts, HasContinuousStates
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, whole_number
from jaxprob.runtime.tracing import namespace, possibly, rearranged
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.positions import (
    by_length,
    draw_states,
    for_each_class,
    for_each_state,
    read_emitted,
)
from jaxprob.verbs.scoring import warn_if_impossible


@verb
def filter(
    model: Model,
    x: DataLike,
    *,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """Return the probabilities of the states at each position, given `x` up to there.

    The shapes are those of `posterior`, which also looks at later positions. A `StateSpace` gives
    `GaussianMarginals`, shaped as those of `markov.smooth`.

    >>> model = jp.HMM([0.5, 0.5], [[0.5, 0.5], [0.0, 1.0]], jp.Bernoulli([[0.25], [0.75]]))
    >>> np.round(jp.markov.filter(model, [0, -1]).tolist(), 3).tolist()
    [[0.75, 0.25], [0.375, 0.625]]
    """
    given = Block(x, covariates)
    if isinstance(model, HasContinuousStates):
        return along_sequences(checked_model(model), given, type(model).filtered_states, missing)
    model = _checked_hmm(model, "filter")
    return warn_if_impossible(*for_each_class(model, given, HMMEStep.filtered, missing))


@verb
def sample_paths(
    key: Array,
    model: Model,
    x: DataLike,
    *,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """Draw a path of states for each sequence of `x`, given all of it, shaped as in `predict`.

    A `StateSpace` gives paths shaped as the `mean` of `markov.smooth`. For several draws, map over
    keys.

    >>> model = jp.HMM([0.5, 0.5], [[0.5, 0.5], [0.0, 1.0]], jp.Bernoulli([[0.0], [1.0]]))
    >>> jp.markov.sample_paths(jax.random.key(0), model, [0, 1, -1]).tolist()
    [0, 1, 1]
    """
    given = Block(x, covariates)
    key = checked_key(key)
    if isinstance(model, HasContinuousStates):
        model, draw = checked_model(model), type(model).drawn_states
        return along_sequences(model, given, draw, missing, key=key)
    model = _checked_hmm(model, "sample_paths")
    return warn_if_impossible(*draw_states(key, model, given, missing))


@verb
def forecast(
    model: Model,
    x: DataLike,
    steps: int,
    *,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """Return `(n, steps, states)`: the states' probabilities at the `steps` positions after `x`.

    A 1-D array is one sequence, and gives `(steps, states)`. Missing values at the end of a
    sequence count as time that has passed, so pass sequences of different lengths as a list.

    A `GatedHMM`, or a `StateSpace` with inputs, needs `covariates` for the positions of `x` and for
    the `steps` after them. A `StateSpace` or an `Autoregression` gives a `Forecast`, or for a list
    of sequences a list.

    >>> rain = jp.MarkovChain([0.5, 0.5], [[0.75, 0.25], [0.5, 0.5]])
    >>> jp.markov.forecast(rain, [1, 1, 0], 2).tolist()
    [[0.75, 0.25], [0.6875, 0.3125]]
    """
    given = Block(x, covariates)
    steps = whole_number("steps", steps, 1)
    extended = partial(_extended, steps, _entries_per_position(checked_model(model)))
    if isinstance(model, Forecasts):
        model, predictions = checked_model(model), type(model).predictions
        return along_sequences(model, given, predictions, missing, extended=extended, steps=steps)
    if isinstance(model, HMMBase):
        model = checked_model(model)
        parts = _with_future(model, given, steps, missing)
        probs, scores = for_each_state(model, parts, HMMEStep.filtered, missing)
    else:
        chain = discrete_chain(model).given_first_states()
        support = data_support(chain, given, missing).values
        probs, scores = _chain_states(chain, support, x, extended)
    if isinstance(probs, list):
        last = namespace(probs).stack([sequence[-steps:] for sequence in probs])
        return warn_if_impossible(jax.device_put(last), scores)
    return warn_if_impossible(rearranged(lambda array: array[..., -steps:, :], probs), scores)


def _checked_hmm(model: Any, caller: str) -> HMMBase:
    """Return the checked `model`, or raise in the name of the verb `caller` if it is no HMM.

    `checked_model` checks the arrays' shapes and values. The verbs `filter` and `sample_paths` need
    this, since their recursions run over discrete hidden states.
    """
    if not isinstance(model := checked_model(model), HMMBase):
        raise TypeError(
            f"markov.{caller} needs an HMM or a StateSpace, not a {type(model).__name__}"
        )
    return model


def _with_future(model: HMMBase, given: Block, steps: int, missing: bool) -> Block:
    """Read the data `given` to an HMM, and return its parts with `steps` more positions each.

    If the covariates are longer than the values, they are taken to cover those positions already,
    and only the values are extended. A `GatedHMM` must be given such covariates, since its
    transitions depend on them. For any other HMM they may be left out, and are then missing.
    """
    extended = partial(jax.tree.map, partial(_extended, steps, _entries_per_position(model)))
    parts = read_unaligned(supports := data_support(model, given, missing), given)
    values, covariates = jax.tree.leaves(parts.values)[0], parts.covariates
    positions = values.size // jax.tree.leaves(supports.values)[0].columns
    if covariates is not None and covariates.size > positions * supports.covariates.columns:
        # The new positions are missing, whatever the user's option says of the data.
        return read_emitted(model, parts._replace(values=extended(parts.values)), missing=True)
    if isinstance(model, GatedHMM):
        raise ValueError(
            f"the transitions follow the covariates, so pass those of the {steps} position(s) to "
            "come too, after each sequence's own; NaN there keeps the last"
        )
    return extended(read_emitted(model, given, missing))


def _entries_per_position(model: Model) -> int:
    """Return the size of the largest array that a forecast holds for each position.

    `_extended` refuses a forecast that would be too large by it. An HMM holds a probability for
    each state, and a plain chain one for each combination of its last `order` states.
    """
    if isinstance(model, Forecasts):
        return model.entries_of_a_prediction
    return model.class_count() or discrete_chain(model).initial.size


def _extended(steps: int, entries: int, part: Any) -> Any:
    """Return the sequences `part` with `steps` missing positions after each.

    It first raises if a forecast with so many `entries` at each position would be too large.
    """
    array = part.pool if isinstance(part, Packed) else part
    count = len(part) if isinstance(part, Packed) or part.ndim > 1 else 1
    require_size("the forecast", count * steps * entries, MOST_ENTRIES, "ask for fewer steps")
    xp = namespace(array)
    array = xp.asarray(array)
    # Integers that already mark their gaps with -1 go on doing so. All else becomes floats and NaN.
    is_marked = array.dtype.kind == "i" and possibly((array == -1).any())
    array, blank = (array, -1) if is_marked else (array * 1.0, np.nan)
    if isinstance(part, Packed):
        ends = np.repeat(np.cumsum(part.lengths), steps)
        return Packed(xp.insert(array, ends, blank, 0), part.lengths + steps)
    # The positions lie on axis 1, or on axis 0 of a lone 1-D sequence.
    margins = [(0, steps * (axis == (array.ndim > 1))) for axis in range(array.ndim)]
    return xp.pad(array, margins, constant_values=blank)


def _chain_states(chain: MarkovChain, support: Support, x: Any, extended: Any) -> tuple[Any, Any]:
    """Return the probabilities of a plain chain's states along `extended(x)`, and the scores.

    They are `(n, length, states)` for an array, with no `n` for a 1-D one, and a list for a list.
    `support` describes the chain's data, and `extended` adds the positions to come. `forecast`
    keeps those last positions. `by_length` pads a list in groups of similar length, and calls
    `work` on each.
    """

    def work(values: Any, _: int) -> tuple[Any, Any]:
        """Smooth one padded array of sequences. The number of its group is not needed."""
        return _smoothed(chain, load_rows(chain, Block(values)))

    if (listed := sequences.as_list(x)) is not None:
        return by_length(extended(sequences.pack(listed, support, "x")), work)
    x = layout_of(support).read(x, "x")
    probs, scores = work(extended(x), 0)
    return rearranged(lambda array: array[0], probs) if x.ndim == 1 else probs, scores


@maps_rows
def _smoothed(chain: MarkovChain, rows: Rows) -> tuple[Array, Array]:
    """Return `(rows, length, states)`: each position's probabilities, given all of its sequence.

    The scores that come with them are only flags: 0 for a possible sequence, and -inf for an
    impossible one, whose probabilities are NaN.

    The positions that `forecast` has appended are missing, so their probabilities are the forecast.
    `rows.map` takes the sequences a block at a time. The E-step of `chain` for data with gaps is
    built only to size those blocks.
    """

    def of_block(block: Block, _: Array) -> tuple[Array, Array]:
        """Smooth a block of sequences. An impossible one comes out as zeros throughout."""
        probs = jax.vmap(partial(recursions.smooth, chain.recursion_arrays))(as_codes(block.values))
        is_possible = probs[:, -1].sum(1) > 0
        return nan_unless(is_possible, probs), jnp.where(is_possible, 0, -jnp.inf)

    return rows.map(of_block, chain.lone_e_step(INCOMPLETE).block_rows(rows.width))
