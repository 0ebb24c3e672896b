"""Putting results back in the shape that the data came in."""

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
"""From padded sequences and the number of their group, to arrays by position and the scores."""

PerBlock = Callable[[Any, Block], tuple[Array, Array]]


def by_length(parts: Any, work: Work) -> tuple[Any, Any]:
    """`work` on `Packed` parts, with a list for each array. Like lengths go together."""
    lengths = jax.tree.leaves(parts)[0].lengths
    groups = Census.rungs_of(lengths) * Census().add(lengths).is_uneven
    pieces: list[Any] = [None] * len(lengths)
    scores = np.zeros(len(lengths))
    for group in np.unique(groups).tolist():
        members = np.flatnonzero(groups == group)
        x = jax.tree.map(lambda part, rows=members: unpacked(part.take(rows)), parts)
        found, of_group = on_host(work(x, group))
        scores[members] = of_group if is_readable(of_group) else 0
        arrays, structure = jax.tree.flatten(found)
        for member, *rows in zip(members, *arrays, strict=True):
            pieces[member] = [row[: lengths[member]] for row in rows]
    return jax.tree.unflatten(structure, map(list, zip(*pieces, strict=True))), scores


def read_emitted(model: Model, given: Block, missing: bool) -> Block:
    """The parts as they were given, once they are found to share their positions."""
    parts = read_unaligned(data_support(model, given, missing), given)
    alike = aligned(parts, "x")
    return parts if is_listed(parts) else alike


def is_listed(parts: Block) -> bool:
    return all(isinstance(part, Packed) for part in jax.tree.leaves(parts))


def over_sequences(model: Model, parts: Block, work: Work) -> tuple[Any, Any]:
    """`work` on what `read_emitted` gave. Lists give lists, and a 1-D array no axis of rows."""
    first = jax.tree.leaves(parts)[0]
    if is_listed(parts) and Census().add(first.lengths).is_uneven:
        # In a group, an error would give a sequence another number.
        load_rows(model, parts)
    names = jax.tree.unflatten(jax.tree.structure(parts), part_names(parts, "x"))
    whole = jax.tree.map(_with_all_axes, parts, data_support(model, parts), names)
    if is_listed(parts):
        return by_length(whole, work)
    found, scores = work(whole, 0)
    kept = np.s_[0, : len(first)] if first.ndim == 1 else np.s_[:, : first.shape[1]]
    return jax.tree.map(partial(rearranged, lambda array: array[kept]), found), scores


def _with_all_axes(array: np.ndarray | Packed, support: Support, name: str) -> np.ndarray | Packed:
    is_whole = not isinstance(array, Packed) and array.ndim == 3
    return array if is_whole else layout_of(support).with_all_axes(array, name)


def load_emitted(model: Model, parts: Block, missing: bool, pad: bool = True) -> Rows:
    """Of sequences that `read_emitted` has checked, and that may since have been padded."""
    rows = load_rows(model, parts, pad=pad)
    return rows if missing else rows.as_complete()


def for_each_class(
    model: Model, given: Block, function: PerBlock, missing: bool
) -> tuple[Any, Any]:
    """Join `function(e_step, block)`, which gives a result for all that has a class, and scores."""
    if model.has_hidden_states:
        return for_each_state(model, read_emitted(model, given, missing), function, missing)
    return for_each_row(model, load_rows(model, given, missing=missing), function)


def for_each_state(
    model: Model, parts: Block, function: PerBlock, missing: bool
) -> tuple[Any, Any]:
    """`for_each_class`, on what `read_emitted` gave."""

    def work(x: Block, _: int) -> tuple[Any, Any]:
        return for_each_row(model, load_emitted(model, x, missing), function)

    return over_sequences(model, parts, work)


def for_each_entry(
    model: Model, given: Block, work: Work, keeps_lengths: bool, missing: bool
) -> tuple[Any, Any]:
    """`work`, which gives values shaped as its input's. Emissions always keep their lengths."""
    supports = data_support(model, given, missing)
    if emissions.is_emitted(supports):
        parts = read_emitted(model, given, missing)
        found, scores = over_sequences(model, parts, work)
        return jax.tree.map(_with_axes_of, parts.values, found), scores
    support = supports.values
    is_chain = isinstance(support, Support) and support.shape.order
    if keeps_lengths and is_chain and (listed := as_list(given.values)):
        return by_length(Block(pack(listed, support, "x")), work)
    return work(jax.tree.map(unpacked, read_parts(supports, given)), 0)


def _with_axes_of(part: AnyArray | Packed, filled: Any) -> Any:
    """Sequences that came without an axis of columns go back without."""
    if isinstance(part, Packed):
        return [sequence[:, 0] for sequence in filled] if part.pool.ndim == 1 else filled
    return rearranged(lambda array: array.reshape(part.shape), filled) if part.ndim < 3 else filled


def draw_states(key: Array, model: Model, given: Block, missing: bool) -> tuple[Any, Any]:
    """A path for each sequence, and the scores. Padding would change the draws, so it has none."""

    def work(x: Block, group: int) -> tuple[Any, Any]:
        return _draw(key, np.uint32(group), model, load_emitted(model, x, missing, pad=False))

    return over_sequences(model, read_emitted(model, given, missing), work)


@maps_rows
def _draw(key: Array, group: Any, model: Model, rows: Rows) -> Any:
    e_step: Any = model.lone_e_step(Form(missing=rows.may_have_missing))
    key = jax.random.fold_in(key, group)

    def draw(block: Block, index: Array) -> Any:
        own_key = jax.random.fold_in(key, rows.first_row + index)
        return e_step.paths(block, own_key)

    return rows.map_exactly(draw, draw_plan(e_step.cost(rows.width), rows.capacity))
