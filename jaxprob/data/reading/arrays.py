"""Reading all the parts of the data into arrays, and choosing the dtypes that store them.

`data/reading/inputs.py` and `data/reading/storing.py` call this file as they load data, and so do
verbs that need the arrays before they are padded, such as `verbs/positions.py`. Each *part* is an
array with a `Support`: the values or one array of a product's, the covariates, or the labels of
hidden states. Its layout (`data/layouts`) reads it.

A part is *emitted* if it holds the sequences of an HMM. Such parts share their positions, so after
they are read they are *aligned*: their lengths are compared, and they are packed or padded alike.

A `Support` says what a part may hold, such as *levels*, the codes of categories. A product model's
values, and their supports, are dicts. A `Block` is a record of the values, the covariates and the
labels of states, and here holds the user's objects, the arrays read from them, or their supports.
The *owner* is the family, model or bare `Support` that the data is read for, and `name` is what
messages call the data. `Packed` sequences lie end to end, with no padding. The *working* floats are
float32, or float64 if that is enabled.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxprob.data.checking.scanning import is_invalid
from jaxprob.data.layouts import emissions, layout_of
from jaxprob.data.reading.packing import Packed
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import Support, Supports
from jaxprob.protocol.titles import is_dict_of_parts
from jaxprob.runtime.errors import DataWarning, one_of, warn
from jaxprob.runtime.types import AnyArray, DataLike

# A column whose values span fewer than this many steps between floats is visibly coarsened.
_FEWEST_STEPS = 64
# Once a step exceeds 1, whole units such as seconds are lost, and so this many are asked for.
_FEWEST_WIDE_STEPS = 4096


def data_support(owner: Family | Model | Support, given: Block, missing: bool = True) -> Block:
    """Return a `Block` of the supports of the values and the covariates that `owner` takes.

    Raise if the block `given` has covariates and a family or model takes none, or the other way
    round. A bare `Support` describes only values, so for one the covariates are not checked, and
    the result has no support for them. Without `missing`, the values' supports forbid missing
    values.
    """
    one_of("missing", missing, (False, True))
    values = owner if isinstance(owner, Support) else owner.data_support()
    values = values if missing else jax.tree.map(Support.without_missing, values)
    if isinstance(owner, Support):
        return Block(values)
    wanted, kind = owner.covariate_support(), type(owner).__name__
    if wanted is None and given.covariates is not None:
        raise ValueError(
            f"this {kind} takes no covariates: leave them out, or use regression(), "
            "mixture(..., gating=True) or state_space(..., inputs=True)"
        )
    if wanted is not None and given.covariates is None:
        raise ValueError(f"this {kind} depends on covariates: pass covariates=")
    if wanted is not None:
        wanted.require_positions()
    return Block(values, wanted)


def read_parts(supports: Block, given: Block, name: str = "x") -> Block:
    """Read each of the user's objects in `given` for which `supports` has a support.

    A part comes back as an array, as `Packed` sequences, or as a `Compressed` sparse matrix. If all
    the parts are emitted, or are a series and its inputs, they are aligned too. Their shapes and
    values are checked later.
    """
    if emissions.is_emitted(supports) or has_inputs(supports):
        return aligned(read_unaligned(supports, given, name), name)
    return _read_fields(read_values, supports, given, name)


def has_inputs(supports: Block) -> bool:
    """Return whether the data is one series, with covariates for each of its positions."""
    return isinstance(supports.values, Support) and bool(
        supports.covariates and supports.covariates.shape.is_input
    )


def read_values(support: Supports, x: DataLike, name: str = "x") -> Values:
    """Read the values `x` into the structure of `support`: one array, or for a product a dict.

    Each part's layout reads it, and emitted parts are aligned with each other.
    """
    if emissions.is_emitted(support):
        return aligned(_read_emitted(support, x, name), name)
    if isinstance(support, Support):
        return layout_of(support).read(x, name)
    return _read_each(read_values, support, x, name)


def read_unaligned(supports: Block, given: Block, name: str = "x") -> Block:
    """Read the emitted parts that are `given`, by their `supports`, without aligning them.

    A list of sequences comes back `Packed`. Verbs that give a result for each position use this,
    since aligning may pad the sequences and so lose their own lengths.
    """
    return _read_fields(_read_emitted, supports, given, name)


def aligned(parts: Block | Values, name: str) -> Any:
    """Return a `Block` or dict of emitted `parts`, all packed or all padded.

    Raise if they disagree in their number of sequences or in their lengths.
    """
    arrays, structure = jax.tree.flatten(parts)
    return jax.tree.unflatten(structure, emissions.aligned(arrays, part_names(parts, name)))


def part_names(parts: Block | Values, name: str) -> list[str]:
    """List what messages call each leaf of a block's parts, or of its values alone.

    The values are called `name`, or in a product for example `x['size']`.
    """
    values, covariates, states, *_ = parts if isinstance(parts, Block) else Block(parts)
    paths = jax.tree_util.tree_flatten_with_path(values)[0]
    names = [name + jax.tree_util.keystr(path) for path, _ in paths]
    return names + ["covariates"] * (covariates is not None) + ["labels"] * (states is not None)


def _read_emitted(support: Supports, x: DataLike, name: str) -> Values:
    """Read the emitted values `x` as one array, or for a product a dict, without aligning them.

    The caller aligns them once, together with any other parts that share their positions.
    """
    if isinstance(support, Support):
        return layout_of(support).read(x, name)
    return _read_each(_read_emitted, support, x, name)


def _read_fields(read: Callable[..., Any], supports: Block, given: Block, name: str) -> Block:
    """Apply `read(support, x, name)` to the values, and to any covariates and labels of states.

    Each `x` is a field of the user's block `given`. The result is a `Block` of what was read, with
    `None` wherever `supports` has none.
    """
    fields = zip(supports, given, (name, "covariates", "labels"), strict=False)
    return Block(*(None if field[0] is None else read(*field) for field in fields))


def _read_each(read: Callable[..., Any], support: dict[str, Any], x: DataLike, name: str) -> Any:
    """Apply `read(support, x, name)` to each entry of a product's dict, whose keys must match.

    `x` is the user's dict, and `support` has a support, or a further dict, for each key. The result
    is a dict of what was read, and messages call each entry `name[key]`.
    """
    if not is_dict_of_parts(x) or set(x) != set(support):
        found = f"keys {list(x)}" if is_dict_of_parts(x) else f"a {type(x).__name__}"
        advice = "; pass table.encode(frame), with the model's own schema" * hasattr(x, "columns")
        raise ValueError(f"{name} must be a dict with keys {list(support)}, not {found}{advice}")
    return {key: read(part, x[key], f"{name}[{key!r}]") for key, part in support.items()}


def with_all_axes(array: Any, support: Support, name: str) -> AnyArray | Packed:
    """Return `array` with a row for each example, or raise if its shape does not suit `support`.

    The layout adds the axes that are lacking. Covariates must also have every column that `support`
    names as an offset, whose coefficient is fixed at 1. Levels that floats would round become int32
    here.
    """
    array = layout_of(support).with_all_axes(array, name)
    support.require_positions(array.shape[-1])
    return _as_codes(array, support, name) if support.values.needs_integers else array


def _as_codes(array: Any, support: Support, name: str) -> Any:
    """Return levels as int32, with -1 if missing, and raise on any that is invalid.

    This serves levels that the working floats would round. They are checked here because the cast
    would hide a fraction or an overflow. `Packed` sequences are converted in their pool, the array
    of all their entries. A JAX array is left for the usual validation.
    """
    if isinstance(array, jax.Array):
        return array
    if isinstance(array, Packed):
        return Packed(_as_codes(array.pool, support, name), array.lengths)
    if array.ndim == 3:
        return _as_codes(array.reshape(-1, array.shape[2]), support, name).reshape(array.shape)
    codes = np.where(array != array, -1, array)
    for row, column in np.argwhere(is_invalid(codes.astype(float), support))[:1]:
        raise ValueError(
            f"{name} holds {array[row, column]} in row {row}, column {column}: a level must be a "
            "whole number from 0 to one less than the column's levels, or NaN or -1 if missing"
        )
    return codes.astype(np.int32)


def stored_dtype(array: AnyArray, support: Support, name: str) -> np.dtype:
    """Return the dtype in which the device should hold `array`.

    Integers stay integers, and NumPy's take as few bytes as their levels need. Floats, and NumPy's
    integers that outgrow int32, become working floats, with a warning or an error if the rounding
    does harm. An array too large to index in 32 bits is refused.
    """
    if len(array) > MOST_ENTRIES or (support.shape.order and array.size > MOST_ENTRIES):
        require_size(name, array.size, MOST_ENTRIES, "use fit_stream, or work in batches")
    dtype = array.dtype
    if support.values.needs_integers and (dtype.kind in "iu" or isinstance(array, np.ndarray)):
        return np.dtype(np.int32)
    if dtype.kind in "biu" and dtype.itemsize <= 2 and dtype.isnative:
        return dtype
    if isinstance(array, jax.Array):
        return dtype if dtype.kind in "iu" else working_dtype()
    _require_inside_once_rounded(array, support, name)
    warn_if_coarsened(array, support, name)
    if dtype.kind in "iu":
        # Checked before the cast, which would wrap a bad value round into a good one.
        low, high, most = int(array.min()), int(array.max()), int(np.max(support.values.levels))
        if low >= -1 and high < most:
            # This is the narrowest signed type that holds every level, and -1 for a missing one.
            return np.min_scalar_type(-max(most, 1))
        if low > -(2**31) and high < 2**31:
            return np.dtype(np.int32)
    return working_dtype()


def _require_inside_once_rounded(array: np.ndarray, support: Support, name: str) -> None:
    """Raise if rounding to the working floats takes a valid value out of its domain.

    A proportion of 1 - 1e-9 is valid, and would otherwise be refused with the claim that it is 1.
    Only positive values and proportions are at risk, in a dtype wider than the working floats.
    """
    if (
        support.values.domain not in ("positive", "unit")
        or array.dtype.itemsize <= working_dtype().itemsize
    ):
        return
    domain = DOMAINS[support.values.domain]
    with np.errstate(over="ignore"):
        rounded = array.astype(working_dtype())
    is_lost = domain.excludes(rounded) & ~domain.excludes(array * 1.0)
    for index in np.argwhere(is_lost)[:1]:
        raise ValueError(
            f"{name} holds {float(array[*index])!r} in row {index[0]}, which {working_dtype()} "
            f"rounds to {round(rounded[*index])}, and it must be {domain.rule}: enable float64 "
            "with jax.config.update('jax_enable_x64', True), or "
            + ("fit 1 - x" if rounded[*index] >= 1 else "rescale it")
        )


def extremes(array: np.ndarray) -> np.ndarray:
    """Return `(2, d)`: the least and greatest value of each column, in up to 1,024 of the rows.

    A stream keeps these over its batches, to judge whether float32 can tell a column's values
    apart.
    """
    table = array.reshape(-1, array.shape[-1])
    rows = table[:: len(table) // 1024 + 1].astype(float)
    return np.stack([np.fmin.reduce(rows), np.fmax.reduce(rows)])


def warn_if_coarsened(array: np.ndarray, support: Support, name: str) -> bool:
    """Warn if the working floats blur the values of a column, and return whether it warned.

    That is so if rounding changes the column, and its span is only a few steps between floats of
    its size, as for timestamps. Up to 1,024 evenly spaced rows are looked at.
    """
    if array.dtype == working_dtype() or support.values.kind not in ("real", "count"):
        return False
    table = array.reshape(-1, array.shape[-1])
    rows = table[:: len(table) // 1024 + 1].astype(float)
    with np.errstate(all="ignore"):
        rounded = rows.astype(working_dtype())
        span = np.fmax.reduce(rows) - np.fmin.reduce(rows)
        step = np.fmax.reduce(np.abs(np.spacing(rounded)))
        is_changed = np.fmax.reduce(np.abs(rounded - rows)) > 0
        enough = step * np.where(step > 1, _FEWEST_WIDE_STEPS, _FEWEST_STEPS)
        # A span at the level of float64's own rounding is a constant column.
        is_lost = is_changed & (span > 1e-7 * step) & (span < enough)
    if is_lost.any():
        column = int(is_lost.argmax())
        warn(
            f"column {column} of {name} spans {span[column]:.3g} at a size where float32 moves "
            f"in steps of {step[column]:.3g}, so float32 loses its differences: subtract an "
            "offset first, or enable float64 with jax.config.update('jax_enable_x64', True)",
            DataWarning,
        )
    return bool(is_lost.any())
