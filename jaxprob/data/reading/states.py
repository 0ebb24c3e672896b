"""The states of discrete chains: turning their names into codes, and finding those never left.

`data/reading/sequences.py` codes text with `code_states`. `data/layouts/chains.py` notes the
departures from each state while data is validated, since a state that is never left has no
transitions to estimate from. The chain's model and family check their `names` here.

A chain's `Support` has its number of states as `values.levels`, and any names for them as
`values.names`. `name` is what a message calls the data. `Packed` sequences lie end to end in a
`pool`, with their `lengths` beside it.
"""

from typing import Any

import numpy as np

from jaxprob.data.reading.conversion import NO_LABEL
from jaxprob.data.reading.packing import Packed
from jaxprob.protocol.support import Support
from jaxprob.protocol.titles import is_null
from jaxprob.runtime.errors import DataWarning, warn
from jaxprob.runtime.tracing import in_place
from jaxprob.runtime.types import AnyArray

# `note_departures` looks at about this many entries at once, so it can stop early on large data.
_BLOCK_ENTRIES = 2**20


def checked_names(names: Any, states: int) -> tuple[str, ...] | None:
    """Return `names` as a tuple, or `None`. Raise unless they are `states` different strings.

    They name a chain's states in order, so that data may hold those as text.
    """
    if names is None:
        return None
    names = tuple(names)
    if (
        not all(isinstance(state, str) for state in names)
        or not len(set(names)) == len(names) == states
    ):
        raise ValueError(f"names must be {states} different strings, not {names!r}")
    return tuple(map(str, names))


def code_states(array: AnyArray, support: Support, name: str) -> AnyArray:
    """Return an array of text or objects as float codes of the same shape, with NaN if missing.

    An array of numbers comes back as it is. A state that the support names gets its index there.
    Other values are read by the first of these rules that applies:

    1. If all are numbers they are taken as codes, unless some are text and the support has names.
    2. If the support has names, they are refused.
    3. If they are as many as the chain's states, they are numbered in sorted order.

    Otherwise it is not known which state is which, and they are refused.
    """
    if array.dtype.kind not in "OUST":
        return array
    values = array.astype(str if array.dtype.kind == "S" else object).ravel().tolist()
    code_of: dict[Any, Any] = {state: code for code, state in enumerate(support.values.names or ())}
    others = {value for value in set(values) if value not in code_of}
    # Nulls, -1 and the texts of `NO_LABEL` are missing. `words` are the other unnamed values.
    missing = {value for value in others if is_null(value) or value in NO_LABEL}
    words = sorted(map(str, others - missing))
    if all(map(_is_number, words)) and not (
        support.values.names and any(isinstance(value, str) for value in others - missing)
    ):
        code_of |= {value: float(value) for value in others - missing}
    elif support.values.names:
        raise ValueError(
            f"{name} holds the state {words[0]!r}, which is none of {support.values.names}"
        )
    elif len(words) == support.values.levels:
        code_of = {word: code for code, word in enumerate(words)}
        code_of |= {value: code_of[str(value)] for value in others - missing}
    else:
        raise ValueError(
            f"{name} holds {len(words)} different state(s) as text, {str(words[:8])[1:-1]}, and "
            f"the chain has {support.values.levels}: say which is which, as "
            "markov_chain(..., names=[...])"
        )
    return np.array([code_of.get(value, np.nan) for value in values], float).reshape(array.shape)


def _is_number(word: str) -> bool:
    """Return whether `word` spells a number, which `code_states` may take as a state's code."""
    try:
        float(word)
    except ValueError:
        return False
    return True


def note_departures(is_left: np.ndarray, states: Any, weights: np.ndarray | None) -> None:
    """Set `is_left[state]`, in place, for each observed state that its sequence goes on from.

    `states` is `(n, length)` or `Packed`, and sequences whose `weights` `(n, 1)` are zero are
    ignored. A sequence goes on from a position if any later one is observed.
    """
    if isinstance(states, Packed):
        pool, lengths = np.asarray(states.pool)[: states.lengths.sum()], states.lengths
        # A position is followed if more have been observed by the end of its sequence than by it.
        seen_so_far = np.r_[0, np.cumsum(pool >= 0)]
        seen_by_the_end = np.repeat(seen_so_far[np.cumsum(lengths)], lengths)
        is_followed = (pool >= 0) & (seen_so_far[1:] < seen_by_the_end)
        if weights is not None:
            is_followed &= np.repeat(weights[:, 0] > 0, lengths)
        is_left[pool[is_followed].astype(int)] = True
        return
    states = in_place(states)
    # A corner of the data usually shows a departure from every state, so it is looked at first.
    rows = max(_BLOCK_ENTRIES // states.shape[1], 1)
    blocks = [np.s_[start : start + rows, :] for start in range(0, len(states), rows)]
    for block in np.s_[:64, :4096], *blocks:
        if is_left.all():
            return
        some = np.asarray(states[block])
        is_seen = some >= 0
        # Accumulating from the end tells whether any later position is observed.
        is_followed = np.logical_or.accumulate(is_seen[:, :0:-1], 1)[:, ::-1] & is_seen[:, :-1]
        if weights is not None:
            is_followed &= weights[block[0]] > 0
        is_left[some[:, :-1][is_followed].astype(int)] = True


def warn_of_unleft(is_left: np.ndarray, support: Support, name: str) -> None:
    """Warn if any state is not flagged in `is_left` `(states,)`, and name up to ten such.

    The flags say which states the data goes on from. The others have no transitions to estimate.
    """
    if is_left.all():
        return
    states = [
        support.values.names[state] if support.values.names else int(state)
        for state in np.flatnonzero(~is_left)
    ]
    rest = f" and {len(states) - 10:,} more" * (len(states) > 10)
    warn(
        f"{name} never leaves the state(s) {states[:10]}{rest}, so the chain goes anywhere from "
        "there with equal probability: pass unseen='stay' to make them absorbing, or "
        "unseen='uniform' to accept this",
        DataWarning,
    )
