"""`Inputs`: the arrays of the data as a flat list, on their way from the user to `Rows`.

`load_rows` (`data/reading/loading.py`) reads one for data in memory, and `data/reading/batches.py`
one for each batch of a stream. Each later step returns a copy with other arrays, and `as_rows` ends
the way. The *parts* are the values, or each array of a product's values, then any covariates, and
then any labels of hidden states.

`Inputs` has parallel lists of `arrays`, their `names` in messages, and their `supports`, which say
what each may hold. The parts come first, and the pytree `structure` puts them back into a `Block`.
Any weights and labels of rows follow. `titles` has the names of each part's columns, and once the
rows are padded `used` counts the real ones. An array may also be `Packed` sequences, which lie end
to end, or a sparse matrix: `Compressed` on the host, and `Pooled` on the device. The *owner* is the
family, model or bare `Support` that the data is read for.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.data.containers.ragged import RaggedRows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.shards import Shards
from jaxprob.data.containers.sparse_rows import SparseRows
from jaxprob.data.layouts import emissions, layout_of
from jaxprob.data.reading.arrays import data_support, part_names, read_parts, with_all_axes
from jaxprob.data.reading.blanks import blank_rows, with_blank_rows_filled
from jaxprob.data.reading.compressed import Compressed, Pooled
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.packing import Census, Packed
from jaxprob.data.reading.sequences import unpacked
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import WEIGHTS, Support
from jaxprob.runtime.tracing import is_traced, possibly

Owner = Family | Model | Support
"""What data is read for. It says which data it takes."""


class Inputs(NamedTuple):
    """The parts of the data, then any weights and labels of rows, with names and supports."""

    structure: Any  # the pytree structure of the parts, as a `Block`
    names: list[str]  # what messages call each array, such as "x", "x['size']" or "weights"
    supports: list[Support]  # one for each array
    arrays: list[Any]  # each is an array, `Packed`, `Compressed` or, on the device, `Pooled`
    used: int | None = None  # how many rows are not padding; `None` unless they have been padded
    shards: Shards | None = None  # how the rows are split among devices
    titles: Mapping[str, list[Any]] = MappingProxyType({})  # by part, the names of its columns
    census: Census | None = None  # for a chunk of a stream, the lengths of all its sequences

    @classmethod
    def read(cls, owner: Owner, given: Block, name: str = "x", missing: bool = True) -> "Inputs":
        """Convert what the user has `given` into arrays of numbers, as `owner` takes them.

        `given` holds the user's own objects for the values, covariates, weights and labels.
        Messages call the values `name`. Without `missing`, their supports forbid missing values. If
        `owner` has hidden states, the labels belong to positions, and so become a part. The arrays'
        shapes are left for `shaped` to check, and their values for `Validation`.
        """
        support, weights, labels = data_support(owner, given, missing), given.weights, given.labels
        classes = None if isinstance(owner, Support) else owner.class_count()
        if labels is not None and not isinstance(owner, Support) and owner.has_hidden_states:
            support = support._replace(states=emissions.state_support(classes or 0))
            given, labels = given._replace(states=labels), None
        paths, structure = jax.tree_util.tree_flatten_with_path(support)
        arrays = jax.tree.leaves(read_parts(support, given, name))
        names, supports = part_names(support, name), [_once_read(leaf) for _, leaf in paths]
        # The names of the columns come from the user's own objects, since arrays have lost them.
        originals = (functools.reduce(_child, path, given) for path, _ in paths)
        titled = zip(names, map(layout_of, supports), originals, strict=True)
        titles = {part: layout.titles(original) for part, layout, original in titled}
        if labels is not None and classes is None:
            raise ValueError("labels name the components of a mixture: use mixture(family, k)")
        # These have one number for each row, and are no parts.
        extras = {
            "weights": (weights, Support.of_table(WEIGHTS, 1)),
            "labels": (labels, Support.of_levels(classes or 0, 1)),
        }
        for extra, (value, extra_support) in extras.items():
            if value is not None:
                names.append(extra)
                supports.append(extra_support)
                arrays.append(read_array(value, extra))
        return cls(
            structure=structure, names=names, supports=supports, arrays=arrays, titles=titles
        )

    def each(self) -> list[tuple[Any, Support, str]]:
        """List each array with its support and its name."""
        return list(zip(self.arrays, self.supports, self.names, strict=True))

    def unpacked(self) -> "Inputs":
        """Return a copy in which packed sequences are padded, and sparse matrices are dense.

        Loading does this for sharded data, and for callers that need plain arrays.
        """
        return self._replace(arrays=list(map(unpacked, self.arrays)))

    def shaped(self, convert: Callable[[Any], Any] = np.asarray) -> "Inputs":
        """Return a copy whose arrays have all their axes. Raise unless they have equally many rows.

        Each plain array first goes through `convert`, which by default brings it to the host. A row
        that holds nothing at all gets its missing covariates and weight filled in, so that
        validation passes it (`data/reading/blanks.py`).
        """
        arrays = [
            with_all_axes(
                array if isinstance(array, Packed | Compressed) else convert(array), support, name
            )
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
        """Drop the rows that hold nothing at all, if the first part has no NaN in any other row.

        This lets a model that takes no missing values read a spreadsheet with empty lines. If
        another row has a NaN, or if every row is blank, nothing is dropped, so that an error still
        numbers the rows as the user does.
        """
        shaped = self.shaped()
        is_blank = blank_rows(shaped.each())
        if not is_blank.any() or is_blank.all() or np.isnan(shaped.arrays[0][~is_blank]).any():
            return self
        return self._replace(arrays=[array[~is_blank] for array in shaped.arrays])


def _once_read(support: Support) -> Support:
    """Return the support that a part has after reading, in which sequences may hold NaN.

    A non-empty `complete_for` forbids gaps, and is cleared for a layout whose rows `may_end_early`.
    Such sequences were checked for them as they were read. The missing values that pad their ends
    must not then be refused.
    """
    is_padded = layout_of(support).may_end_early
    return dataclasses.replace(support, complete_for="") if is_padded else support


def _child(node: Any, step: Any) -> Any:
    """Follow one `step` of a pytree's path from `node`: a dict's key, or a `Block`'s field.

    `Inputs.read` walks the path of a part with this to reach the user's own object for it, since
    flattening would take a list apart.
    """
    return node[step.key] if isinstance(step, jax.tree_util.DictKey) else getattr(node, step.name)


def as_rows(chunk: Inputs, has_missing: Any, is_valid: Any = True) -> Rows:
    """Assemble a `chunk` that is on the device into `Rows`, `RaggedRows` or `SparseRows`.

    It is the second if a part is `Packed`, and the third if one is `Pooled`. `has_missing`, whether
    models have values to infer, and `is_valid` are what `Validation` (`data/checking/chunks.py`)
    found. The rows keep either flag as an array if it is traced. The chunk's `shards` say how its
    rows are split among devices, and its `census` counts the lengths of all a stream's sequences,
    so that the chunks share programs.
    """
    part_count = chunk.structure.num_leaves
    named = dict(zip(chunk.names[part_count:], chunk.arrays[part_count:], strict=True))
    block = jax.tree.unflatten(chunk.structure, chunk.arrays[:part_count])
    rows = Rows(
        values=block.values,
        covariates=block.covariates,
        states=block.states,
        weights=named.get("weights"),
        labels=named.get("labels"),
        count=None if chunk.used is None else np.int32(chunk.used),
        traced_missing=has_missing if is_traced(has_missing) else None,
        is_valid=is_valid if is_traced(is_valid) else None,
        supports=tuple(chunk.supports[:part_count]),
        may_have_missing=possibly(has_missing),
        shards=chunk.shards,
    )
    is_packed = any(isinstance(array, Packed) for array in chunk.arrays)
    if not any(isinstance(array, Pooled) for array in chunk.arrays):
        return RaggedRows.of(rows, chunk.census) if is_packed else rows
    if is_packed:
        raise ValueError("sequences of very different lengths need the other parts to be dense")
    return SparseRows.of(rows)
