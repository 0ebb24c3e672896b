"""Running a verb on sequences, and putting its results back in the shape that the data came in.

Programs take sequences as one padded array `(n, length, d)`. A user may pass a list of sequences of
any lengths, or a 1-D array for a single sequence, and gets results by position in that same form.
The callers are `verbs/scoring.py`, `verbs/imputation.py` and `markov/`.

- The *parts* are the arrays of the data, in a `Block`: the values (a dict of arrays for a product)
  and any covariates. They are *emitted* if they are the observations of an HMM.
- A part that came as a list is `Packed`: its sequences lie end to end, in one array, its `pool`.
- If padding to the longest would waste much memory, the sequences of a list are split into *groups*
  of similar length (`Census`, in `data/reading/packing.py`). Otherwise all are in group 0.
- The *scores* `(n,)` are the log-densities of the rows, by which callers warn of impossible ones.
- `given` is the user's data before it is read, and `missing` is the option that allows gaps in it.
- A `work(parts, group)` takes the padded parts and the number of their group, and gives results
  `(n, length, ...)`, and the scores. A `function(e_step, block)` gives the same pair for one block.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import emissions, layout_of
from jaxprob.data.reading.arrays import (
    aligned,
    data_support,
    part_names,
    read_parts,
    read_unaligned,
)
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.reading.packing import Census, Packed
from jaxprob.data.reading.sequences import as_list, pack, unpacked
from jaxprob.fitting.loop.passes import for_each_row
from jaxprob.numerics.execution.blocks import draw_plan
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import Support
from jaxprob.runtime.tracing import is_readable, on_host, rearranged
from jaxprob.runtime.types import AnyArray

Work = Callable[[Any, int], tuple[Any, Any]]
"""A function from padded sequences and the number of their group, to results and the scores.

The results are any pytree of arrays `(n, length, ...)`. A draw folds the number into its key.
"""

PerBlock = Callable[[Any, Block], tuple[Array, Array]]
"""A function from an E-step and a block of rows, to a result for those rows and their scores."""


def by_length(parts: Any, work: Work) -> tuple[Any, Any]:
    """Apply `work` to each group of the `Packed` sequences, and return the results and the scores.

    Each array of the results becomes a list, with an entry for each sequence, in the original order
    and cut to its own length. Scores that are traced cannot be read, and are given as 0.
    """
    lengths = jax.tree.leaves(parts)[0].lengths
    # A rung is a band of similar lengths. Unless the lengths are very uneven, all go in group 0.
    groups = Census.rungs_of(lengths) * Census().add(lengths).is_uneven
    by_sequence: list[Any] = [None] * len(lengths)
    scores = np.zeros(len(lengths))
    for group in np.unique(groups).tolist():
        members = np.flatnonzero(groups == group)
        x = jax.tree.map(lambda part, rows=members: unpacked(part.take(rows)), parts)
        results, group_scores = on_host(work(x, group))
        scores[members] = group_scores if is_readable(group_scores) else 0
        arrays, structure = jax.tree.flatten(results)
        for member, *rows in zip(members, *arrays, strict=True):
            by_sequence[member] = [row[: lengths[member]] for row in rows]
    return jax.tree.unflatten(structure, map(list, zip(*by_sequence, strict=True))), scores


def read_emitted(model: Model, given: Block, missing: bool) -> Block:
    """Read the data of an HMM, and raise unless all its parts have the same sequences and lengths.

    The parts stay `Packed` if all came as lists. Otherwise all are returned as padded arrays.
    `aligned` makes that check.
    """
    parts = read_unaligned(data_support(model, given, missing), given)
    aligned_parts = aligned(parts, "x")
    return parts if is_listed(parts) else aligned_parts


def is_listed(parts: Block) -> bool:
    """Return whether every part came as a list of sequences.

    The results then go back to the user as lists too.
    """
    return all(isinstance(part, Packed) for part in jax.tree.leaves(parts))


def over_sequences(model: Model, parts: Block, work: Work) -> tuple[Any, Any]:
    """Apply `work` to the `parts` that `read_emitted` gave, and return the results and the scores.

    Lists give lists. Arrays give arrays without any positions that padding added, and a 1-D array,
    which is one sequence, gives results with no axis of rows.
    """
    first = jax.tree.leaves(parts)[0]
    if is_listed(parts) and Census().add(first.lengths).is_uneven:
        # Validate them all first: an error in a group would name a sequence by its place there.
        load_rows(model, parts)
    names = jax.tree.unflatten(jax.tree.structure(parts), part_names(parts, "x"))
    whole = jax.tree.map(_with_all_axes, parts, data_support(model, parts), names)
    if is_listed(parts):
        return by_length(whole, work)
    results, scores = work(whole, 0)
    kept = np.s_[0, : len(first)] if first.ndim == 1 else np.s_[:, : first.shape[1]]
    return jax.tree.map(partial(rearranged, lambda array: array[kept]), results), scores


def _with_all_axes(array: np.ndarray | Packed, support: Support, name: str) -> np.ndarray | Packed:
    """Return the part called `name` as `(n, length, d)`, adding any axes that the user left out.

    A user may leave out the axis of columns, or that of rows for a single sequence, and `work`
    needs both. The layout of the part's `support` adds them, and uses `name` in any error.
    """
    is_whole = not isinstance(array, Packed) and array.ndim == 3
    return array if is_whole else layout_of(support).with_all_axes(array, name)


def load_emitted(model: Model, parts: Block, missing: bool, pad: bool = True) -> Rows:
    """Return the `Rows` of sequences that `read_emitted` has checked.

    They may since have been padded with missing values, so they are loaded as if gaps were allowed,
    and are marked as complete afterwards if not `missing`. `pad` also pads them to a standard size,
    so that other data shares their compiled programs.
    """
    rows = load_rows(model, parts, pad=pad)
    return rows if missing else rows.as_complete()


def for_each_class(
    model: Model, given: Block, function: PerBlock, missing: bool
) -> tuple[Any, Any]:
    """Apply `function(e_step, block)` to all the data, and return its results and the scores.

    There is a result for each thing that has a class: each row of a mixture's data, or each
    position of an HMM's. `posterior` and `predict` classify their data by this.
    """
    if model.has_hidden_states:
        return for_each_state(model, read_emitted(model, given, missing), function, missing)
    return for_each_row(model, load_rows(model, given, missing=missing), function)


def for_each_state(
    model: Model, parts: Block, function: PerBlock, missing: bool
) -> tuple[Any, Any]:
    """Apply `function(e_step, block)` to an HMM's sequences, and return its results and the scores.

    The results are by position, in the form that the data came in. `parts` come from
    `read_emitted`, so a caller that has read the data already need not read it again.
    """

    def work(x: Block, _: int) -> tuple[Any, Any]:
        """Load the padded sequences of one group, and apply `function` to their blocks."""
        return for_each_row(model, load_emitted(model, x, missing), function)

    return over_sequences(model, parts, work)


def for_each_entry(
    model: Model, given: Block, work: Work, keeps_lengths: bool, missing: bool
) -> tuple[Any, Any]:
    """Apply `work`, which has a result for each entry of the values. Return those and the scores.

    The data may be of any kind. A list of an HMM's sequences always gives a list of the same
    lengths. A list of a chain's sequences does so if `keeps_lengths`, and is otherwise padded to
    the longest.
    """
    supports = data_support(model, given, missing)
    if emissions.is_emitted(supports):
        parts = read_emitted(model, given, missing)
        results, scores = over_sequences(model, parts, work)
        return jax.tree.map(_with_axes_of, parts.values, results), scores
    support = supports.values
    # The `order` of a support is 0 for a table, and above 0 for sequences.
    is_chain = isinstance(support, Support) and support.shape.order
    if keeps_lengths and is_chain and (listed := as_list(given.values)):
        values = pack(listed, support, "x")
        inputs = inputs_beside(values, supports.covariates, given.covariates)
        return by_length(Block(values, inputs), work)
    return work(jax.tree.map(unpacked, read_parts(supports, given)), 0)


def inputs_beside(values: Any, support: Support | None, covariates: Any, steps: int = 0) -> Any:
    """Read the `covariates` of the sequences `values`, as `Packed` if those are, or else an array.

    Raise unless they have as many positions. `values` has been lengthened by the `steps` of any
    forecast. The result is `None` for a model that has no `support` for covariates.
    """
    if support is None:
        return None
    read, lengths = layout_of(support).read(covariates, "covariates"), emissions.lengths_of(values)
    try:
        inputs = emissions.aligned([values, read], ["x", "covariates"])[1]
    except ValueError as error:
        if not steps:
            raise
        raise ValueError(
            f"a forecast needs the covariates of each sequence, and then those of the {steps} "
            f"position(s) to come; NaN there keeps the last. With those positions, {error}"
        ) from None
    if isinstance(values, Packed) and not isinstance(inputs, Packed):
        inputs = layout_of(support).with_all_axes(inputs, "covariates")
        own = [sequence[:length] for sequence, length in zip(inputs, lengths, strict=True)]
        return pack(own, support, "covariates")
    return inputs


def _with_axes_of(part: AnyArray | Packed, filled: Any) -> Any:
    """Return the results `filled` without an axis of columns, if the user's `part` had none.

    `for_each_entry` uses this to give each part back in the shape that it came in. A `Packed` part
    has a list of results, and any other an array.
    """
    if isinstance(part, Packed):
        return [sequence[:, 0] for sequence in filled] if part.pool.ndim == 1 else filled
    return rearranged(lambda array: array.reshape(part.shape), filled) if part.ndim < 3 else filled


def draw_states(key: Array, model: Model, given: Block, missing: bool) -> tuple[Any, Any]:
    """Draw a path of an HMM's states for each sequence, and return the paths and the scores.

    The data is not padded to a standard size, since that would change the draws.
    """

    def work(x: Block, group: int) -> tuple[Any, Any]:
        """Load the sequences of one `group`, and draw their paths under that group's key."""
        return _draw(key, np.uint32(group), model, load_emitted(model, x, missing, pad=False))

    return over_sequences(model, read_emitted(model, given, missing), work)


@maps_rows
def _draw(key: Array, group: Any, model: Model, rows: Rows) -> Any:
    """Return paths `(rows, length)` drawn from the posterior of the states, and the scores.

    Each block gets its own key, from the number of the `group` and its own number. Adding
    `first_row` keeps the keys of different devices apart. `draw_plan` sizes the blocks by the
    memory that a row needs, up to the `capacity`, which is all the stored rows.
    """
    e_step: Any = model.lone_e_step(Form(missing=rows.may_have_missing))
    key = jax.random.fold_in(key, group)

    def draw(block: Block, index: Array) -> Any:
        """Return the paths and the scores of the block with this `index`."""
        block_key = jax.random.fold_in(key, rows.first_row + index)
        return e_step.paths(block, block_key)

    return rows.map_exactly(draw, draw_plan(e_step.cost(rows.width), rows.capacity))
