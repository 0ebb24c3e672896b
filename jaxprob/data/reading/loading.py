"""From what the user passes to validated `Rows`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.checking import validation
from jaxprob.data.checking.exposure import require_exposure, require_logarithms
from jaxprob.data.checking.scanning import Scanned, is_invalid
from jaxprob.data.containers.padding import padded, padded_on_device
from jaxprob.data.containers.ragged import RaggedRows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.shards import Shards, chosen_device
from jaxprob.data.containers.sparse_rows import SparseRows
from jaxprob.data.layouts import emissions, layout_of
from jaxprob.data.reading.arrays import (
    data_support,
    part_names,
    read_parts,
    stored_dtype,
    with_all_axes,
)
from jaxprob.data.reading.blanks import blank_rows, with_blank_rows_filled
from jaxprob.data.reading.compressed import Compressed, Pooled
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.packing import Census, Packed
from jaxprob.data.reading.sequences import unpacked
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import WEIGHTS, Support
from jaxprob.runtime.errors import non_negative
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import in_place, is_off_host, is_traced, is_tracing, possibly
from jaxprob.runtime.types import Flag

# Padding makes a copy, so JAX's arrays of more entries go without: on the host, and off it.
_MOST_COPIED = 2**24, 2**28

_HELD = Packed, Compressed

Owner = Family | Model | Support


class Inputs(NamedTuple):
    """The parts of the data, then any weights and labels, each with its name and support."""

    structure: Any  # of the parts
    names: list[str]
    supports: list[Support]
    arrays: list[Any]
    used: int | None = None  # how many rows are not padding, if any are
    shards: Shards | None = None
    titles: Mapping[str, list[Any]] = MappingProxyType({})  # of the columns that have names
    census: Census | None = None  # of all the data, if these are packed sequences of a stream

    @classmethod
    def read(cls, owner: Owner, given: Block, name: str = "x", missing: bool = True) -> "Inputs":
        support, weights, labels = data_support(owner, given, missing), given.weights, given.labels
        classes = None if isinstance(owner, Support) else owner.class_count()
        if labels is not None and not isinstance(owner, Support) and owner.has_hidden_states:
            support = support._replace(states=emissions.state_support(classes or 0))
            given, labels = given._replace(states=labels), None
        paths, structure = jax.tree_util.tree_flatten_with_path(support)
        arrays = jax.tree.leaves(read_parts(support, given, name))
        names, supports = part_names(support, name), [_once_read(leaf) for _, leaf in paths]
        parts = (functools.reduce(_child, path, given) for path, _ in paths)
        titled = zip(names, map(layout_of, supports), parts, strict=True)
        titles = {name: layout.titles(part) for name, layout, part in titled}
        if labels is not None and classes is None:
            raise ValueError("labels name the components of a mixture: use mixture(family, k)")
        extras = {
            "weights": (weights, Support.of_table(WEIGHTS, 1)),
            "labels": (labels, Support.of_levels(classes or 0, 1)),
        }
        for name, (value, extra_support) in extras.items():
            if value is not None:
                names.append(name)
                supports.append(extra_support)
                arrays.append(read_array(value, name))
        return cls(structure, names, supports, arrays, titles=titles)

    def each(self) -> list[tuple[Any, Support, str]]:
        return list(zip(self.arrays, self.supports, self.names, strict=True))

    def unpacked(self) -> "Inputs":
        return self._replace(arrays=list(map(unpacked, self.arrays)))

    def shaped(self, convert: Callable[[Any], Any] = np.asarray) -> "Inputs":
        """With each array converted and given all its axes. Their lengths must agree."""
        arrays = [
            with_all_axes(array if isinstance(array, _HELD) else convert(array), support, name)
            for array, support, name in self.each()
        ]
        for name, array in zip(self.names, arrays, strict=True):
            if len(array) != len(arrays[0]):
                raise ValueError(
                    f"{name} has {len(array)} rows, but {self.names[0]} has {len(arrays[0])}"
                )
        parts = list(zip(arrays, self.supports, self.names, strict=True))
        return self._replace(arrays=with_blank_rows_filled(parts))

    def without_blank_rows(self) -> "Inputs":
        """If they are the only rows with missing values."""
        shaped = self.shaped()
        is_blank = blank_rows(shaped.each())
        if not is_blank.any() or is_blank.all() or np.isnan(shaped.arrays[0][~is_blank]).any():
            return self
        return self._replace(arrays=[array[~is_blank] for array in shaped.arrays])


def _once_read(support: Support) -> Support:
    """Sequences were checked for gaps as they were read, and may now have padding."""
    is_padded = layout_of(support).may_end_early
    return dataclasses.replace(support, complete_for="") if is_padded else support


def _child(node: Any, step: Any) -> Any:
    return node[step.key] if hasattr(step, "key") else getattr(node, step.name)


def as_rows(chunk: Inputs, has_missing: Any, is_valid: Any = True) -> Rows:
    parts = chunk.structure.num_leaves
    named = dict(zip(chunk.names[parts:], chunk.arrays[parts:], strict=True))
    block = jax.tree.unflatten(chunk.structure, chunk.arrays[:parts])
    rows = Rows(
        block.values,
        block.covariates,
        block.states,
        weights=named.get("weights"),
        labels=named.get("labels"),
        count=None if chunk.used is None else np.int32(chunk.used),
        traced_missing=has_missing if is_traced(has_missing) else None,
        is_valid=is_valid if is_traced(is_valid) else None,
        supports=tuple(chunk.supports[:parts]),
        may_have_missing=possibly(has_missing),
        shards=chunk.shards,
    )
    is_packed = any(isinstance(array, Packed) for array in chunk.arrays)
    if not any(isinstance(array, Pooled) for array in chunk.arrays):
        return RaggedRows.of(rows, chunk.census) if is_packed else rows
    if is_packed:
        raise ValueError("sequences of very different lengths need the other parts to be dense")
    return SparseRows.of(rows)


class Validation:
    """Checks the chunks of one pass, and then what only all of them together show."""

    def __init__(self, for_start: bool) -> None:
        self.count, self.for_start = 0, for_start
        self.has_missing: Flag = False
        self.flags: dict[str, Any] = {}
        self.tallies: dict[str, np.ndarray | None] = {}

    def check(self, chunk: Inputs) -> Rows:
        """Raise on an invalid concrete value, and name its row among all. Flag a traced one."""
        scanned = [
            Scanned.of(name, support, array, chunk.used, chunk.shards)
            for array, support, name in chunk.each()
        ]
        is_valid: Flag = True
        for part in scanned:
            if is_traced(part.flags):
                is_valid &= validation.is_usable(part.support, part.flags)
            else:
                validation.raise_on_invalid(part, self.count, chunk.titles.get(part.name, []))
                self.flags[part.name] = self.flags.get(part.name, 0) | part.flags
        has_missing: Flag = False
        parts = scanned[: chunk.structure.num_leaves]
        for kind in dict.fromkeys(type(layout_of(part.support)) for part in parts):
            alike = [part for part in parts if type(layout_of(part.support)) is kind]
            is_valid &= kind.are_consistent(alike, self.count)
            has_missing |= kind.needs_inference(alike)
        require_exposure(parts, self.count)
        require_logarithms(parts)
        weights = dict(zip(chunk.names, chunk.arrays, strict=True)).get("weights")
        for part in parts if self.for_start else ():
            so_far = self.tallies.get(part.name)
            self.tallies[part.name] = layout_of(part.support).tally(so_far, part, weights)
        self.count += chunk.used or len(chunk.arrays[0])
        self.last, self.titles = scanned, chunk.titles
        self.has_missing = self.has_missing | has_missing
        return as_rows(chunk, has_missing, is_valid)

    def conclude(self) -> None:
        """Refuse, or warn of, what only the flags of all the chunks together show."""
        if self.for_start and len(self.flags) >= len(self.last):
            validation.require_observations(self.last, self.flags)
        for part in self.last:
            if part.name in self.flags:
                whole = part._replace(flags=self.flags[part.name])
                validation.report(whole, self.for_start, self.titles.get(part.name, []))
            if (tally := self.tallies.get(part.name)) is not None:
                layout_of(part.support).warn_of(tally, part)


def load_rows(
    owner: Owner,
    given: Block,
    *,
    unlabelled_weight: Any = 1.0,
    for_start: bool = False,
    name: str = "x",
    pad: bool = True,
    by_row: bool = True,
    missing: bool = True,
    may_pack: bool = True,
) -> Rows:
    """Read and validate data. Outside a trace, rows on one device are padded to a capacity.

    Unless results go `by_row`, a frame may have blank rows even where no value may be missing.
    """
    inputs = Inputs.read(owner, given, name, missing)
    is_frame = len(inputs.titles.get(name, ())) > 1
    if missing and not by_row and is_frame and inputs.supports[0].complete_for:
        inputs = inputs.without_blank_rows()
    shards = Shards.of(inputs.arrays, inputs.names)
    inputs = inputs.unpacked() if shards or not may_pack else inputs
    on_device = [array for array in inputs.arrays if isinstance(array, Array)]
    is_huge = any(array.size > _MOST_COPIED[is_off_host(array)] for array in on_device)
    # A loop over a run-time count has no reverse mode, and a trace fixes its shapes anyway.
    if pad and not (is_tracing() or shards or is_huge):
        of_sparse = (array.device for array in inputs.arrays if isinstance(array, Compressed))
        device = chosen_device(on_device) or next(filter(None, of_sparse), None)
        inputs = _padded(inputs.shaped(in_place), device)
    else:
        inputs = _unpadded(inputs, shards)
    checks = Validation(for_start)
    rows = checks.check(inputs)
    checks.conclude()
    return weigh_unlabelled(rows if missing else rows.as_complete(), unlabelled_weight)


def capacity_of(supports: Iterable[Support], count: int, width: int) -> int:
    """The rows that `count` of these are padded to."""
    return min(layout_of(support).capacity(count, width) for support in supports)


def _padded(inputs: Inputs, device: Any) -> Inputs:
    longer = [layout_of(support).lengthened(array) for array, support, _ in inputs.each()]
    inputs = inputs._replace(arrays=longer)
    count, parts = len(inputs.arrays[0]), inputs.arrays[: inputs.structure.num_leaves]
    capacity = capacity_of(
        inputs.supports, count, max(sum(part.size for part in parts) // count, 1)
    )

    def sent(array: Any, support: Support, name: str) -> Any:
        if isinstance(array, Compressed):
            return array.sent(capacity, device)
        if isinstance(array, Packed):
            return array.sent(capacity, stored_dtype(array.pool, support, name), device)
        fill = 0 if support.values.kind == "weight" else None
        dtype = stored_dtype(array, support, name)
        if isinstance(array, np.ndarray):
            return jax.device_put(padded(array, capacity, dtype, fill), device)
        is_ready = len(array) == capacity and array.dtype == dtype and not array.weak_type
        array = array if is_ready else padded_on_device(array, capacity, dtype, fill)
        return array if device is None else jax.device_put(array, device)

    return inputs._replace(arrays=[sent(*part) for part in inputs.each()], used=count)


def _unpadded(inputs: Inputs, shards: Shards | None) -> Inputs:
    def stored(array: Any, support: Support, name: str) -> Any:
        if isinstance(array, Compressed):
            return array.sent(len(array), is_bad=functools.partial(is_invalid, support=support))
        if isinstance(array, Packed):
            pool = stored(array.pool, support, name)
            return Packed(pool, array.lengths)
        dtype = stored_dtype(array, support, name)
        if isinstance(array, np.ndarray):
            array = jax.device_put(padded(array, len(array), dtype))
        return array.astype(dtype) if shards is None else shards.place(array.astype(dtype))

    # Data that a jitted function closes over is concrete, and gets the same errors as any other.
    with jax.ensure_compile_time_eval():
        inputs = inputs.shaped(lambda array: array)
        return inputs._replace(arrays=[stored(*part) for part in inputs.each()], shards=shards)


def reweigh(rows: Rows, factor: Any) -> Rows:
    """Multiply the weight of the rows that have no label by `factor`."""
    if not is_traced(factor) and (factor := non_negative("unlabelled_weight", factor)) == 1:
        return rows
    if rows.states is not None:
        raise ValueError("unlabelled_weight is for labels of whole rows, and not of positions")
    if rows.labels is None:
        raise ValueError("unlabelled_weight needs labels")
    return dataclasses.replace(rows, weights=_reweighed(rows, factor))


@program
def _reweighed(rows: Rows, factor: Array) -> Array:
    assert rows.labels is not None
    weights = jnp.where(rows.labels >= 0, 1, factor).astype(working_dtype())
    if rows.count is not None:
        weights = jnp.where(jnp.arange(rows.capacity)[:, None] < rows.count, weights, 0)
    return weights if rows.weights is None else weights * rows.weights


def weigh_unlabelled(rows: Rows, factor: Any) -> Rows:
    """`reweigh` all the rows, of which some must keep a weight."""
    with jax.ensure_compile_time_eval():
        weighed = reweigh(rows, factor)
        if weighed is rows or weighed.weights is None:
            return rows
        weights = weighed.weights if rows.shards else in_place(weighed.weights)
        is_valid: Any = (weights > 0).any() & (factor >= 0)
    if is_traced(is_valid):
        is_valid = is_valid if rows.is_valid is None else is_valid & rows.is_valid
        return dataclasses.replace(weighed, is_valid=is_valid)
    require_labelled_weight(bool(is_valid))
    return weighed


def require_labelled_weight(is_any_left: bool) -> None:
    if not is_any_left:
        raise ValueError("unlabelled_weight is 0, and no row of positive weight has a label")


def require_enough_rows(rows: Rows, components: int) -> None:
    """Refuse more components than rows."""
    require_components_fit(components, len(rows))
    if rows.weights is not None and rows.shards is None and not is_traced(rows.weights):
        count = int((in_place(rows.weights) != 0).sum())
        require_components_fit(components, count, "of positive weight ")


def require_components_fit(components: int, count: int, which: str = "") -> None:
    if components > count:
        raise ValueError(
            f"k = {components} components are more than the {count} row(s) {which}in x"
        )
