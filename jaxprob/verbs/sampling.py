"""The verb `sample`, which draws whole rows for users, `sklearn/`, `plot/` and `testing/`.

Rows are drawn in *blocks*, each with a key of its own, so the draws depend on the size of a block.
Outside a trace, and without covariates, the output has a *capacity* of at least `n` rows, one of a
few sizes, so that a new `n` rarely compiles anything. It is then cut to `n`.

A *part* is one named array of a product's data, or the only array of any other model. Its `Support`
(`protocol/support.py`) says what it holds. A multinomial part is drawn in two steps: the model
gives the probabilities of each row, its *shares*, and the row's total is then shared out by them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.padding import capacity_for, with_padded_rows
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.arrays import data_support
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.sequences import resolve_length
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.execution.blocks import draw_plan, map_blocks
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.powers import power_of_four
from jaxprob.numerics.precision import largest_exact_integer
from jaxprob.numerics.random.draws import shared_out
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasContinuousStates
from jaxprob.protocol.model import Model
from jaxprob.protocol.parts import with_lags_unrolled
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_distribution
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import (
    SMALL_ENTRIES,
    in_place,
    is_readable,
    is_tracing,
    namespace,
    rearranged,
)
from jaxprob.runtime.types import AnyArray
from jaxprob.verbs.covariates import load_covariates


@verb
def sample(
    key: Array,
    model: Model,
    n: int,
    *,
    length: int | None = None,
    return_states: bool = False,
    covariates: ArrayLike | None = None,
    total: ArrayLike = 1,
) -> Any:
    """Draw `n` independent rows `(n, d)`, or a dict of those for a product.

    Levels and counts are int32.

    A chain gives `(n, length)` or `(n, length, d)`. An inhomogeneous one has a default `length`. An
    `HMM` gives `(n, length, d)`. With `return_states`, the result is a pair: the same rows, and the
    component `(n,)` of a mixture or the states `(n, length)` of an `HMM` that they came from. Those
    of a `StateSpace` are `(n, length, states)`.

    A model with covariates takes a row of them for each draw: `(n, p)`, or for sequences
    `(n, length, p)`, which then gives the length.

    Each row of a multinomial shares out `total`: a number, or `(n,)`, or `(n, length)`.

    >>> jp.sample(jax.random.key(0), jp.Bernoulli([0.0, 1.0]), 2).tolist()
    [[0, 1], [0, 1]]
    """
    model = checked_distribution(model)
    n = whole_number("n", n, 0)
    loaded_covariates, length = _covariates_and_length(model, covariates, n, length)
    length = resolve_length(model.data_support(), length)
    if return_states and model.class_count() is None and not isinstance(model, HasContinuousStates):
        raise ValueError(
            f"return_states needs a Mixture, an HMM or a StateSpace, not a {type(model).__name__}"
        )
    supports, wanted = jax.tree.leaves(model.data_support()), (length, bool(return_states))
    width = sum(layout_of(support).entries(length) for support in supports)
    require_size("the sample", n * width, MOST_ENTRIES, "ask for it in batches")
    totals = (
        _checked_totals(total) if any(support.values.has_total for support in supports) else None
    )
    key = checked_key(key)
    values, states = _draw_exactly(key, model, wanted, n, width, loaded_covariates)
    values = _with_totals(key, model.data_support(), values, totals)
    _require_counts_in_range(supports, values)
    return (values, states) if return_states else values


def _covariates_and_length(
    model: Model, covariates: ArrayLike | None, n: int, length: int | None
) -> tuple[Array | None, int | None]:
    """Return the validated covariates of `n` draws, or `None`; and the length of the sequences.

    Covariates `(n, length, p)` give the length if the user did not. `sample` needs a row of them
    for each draw, and for each position, and this raises otherwise.
    """
    support = data_support(model, Block(None, covariates)).covariates
    if support is None:
        return None, length
    loaded = load_covariates(support, covariates)
    length = loaded.shape[1] if length is None and loaded.ndim == 3 else length
    if loaded.shape[:-1] != (n, length)[: loaded.ndim - 1]:
        raise ValueError(
            f"covariates must have a row for each of the {n} draw(s), and each position: it "
            f"has shape {loaded.shape}"
        )
    return loaded, length


def _draw_exactly(
    key: Array, model: Model, wanted: tuple[Any, bool], n: int, width: int, covariates: Array | None
) -> tuple[Any, Array | None]:
    """Choose a capacity for `n` rows of `width` entries, call `_sample`, and cut its result to `n`.

    `wanted` holds the length of any sequences, and whether to return the classes too. The result is
    the rows, and their components or states, or `None`. `most` bounds the rows of a block.
    `with_padded_rows` pads any rows that the model itself holds, as a KDE does, so that their
    number compiles nothing new.
    """
    # Draws depend on the size of a block, so its bound depends on `n` alone, traced or not.
    most = power_of_four(n)
    # The three sizes that `_sample` takes are that bound, the capacity, and any count of rows that
    # are needed.
    if covariates is not None:
        drawn = _sample(key, model, wanted, n, n, None, covariates)
    elif is_tracing():
        drawn = _sample(key, model, wanted, most, n, None)
    else:
        capacity = most if most * width <= SMALL_ENTRIES else capacity_for(n, width)
        drawn = _sample(key, with_padded_rows(model), wanted, most, capacity, np.int32(n))
    return jax.tree.map(partial(rearranged, lambda array: array[:n]), drawn)


def _require_counts_in_range(supports: list[Support], values: Any) -> None:
    """Raise if a drawn count is negative, which marks one that was too large for int32.

    `values` holds the drawn parts, and `supports` one support for each. `sample` checks its result
    by this. Traced counts cannot be read, and keep the mark.
    """
    for support, part in zip(supports, jax.tree.leaves(values), strict=True):
        if support.values.kind == "count" and is_readable(part) and (in_place(part) < 0).any():
            raise ValueError(
                "a count that was drawn is too large for int32: at such rates, draw from the "
                "Gaussian whose mean and variance are the rates"
            )


def _most_total() -> int:
    """Return the largest total that the working floats share out exactly, and that int32 holds.

    A multinomial row's counts are drawn in floats and returned as int32, so `sample` refuses a
    larger total.
    """
    return min(largest_exact_integer(), np.iinfo(np.int32).max)


def _is_total(totals: AnyArray) -> AnyArray:
    """Return which of the integers or floats `totals` are whole, and from 0 to `_most_total()`.

    Only such a number can be shared out as the counts of a multinomial row. `_checked_totals`
    refuses the others, or if they are traced makes them NaN.
    """
    # Integers are compared as they are, since float32 would round 2**24 + 1 down to the limit.
    is_exact = totals.dtype.kind in "iu" and totals.dtype.itemsize >= 4
    totals = totals if is_exact else totals.astype(float)
    return (totals >= 0) & (totals % 1 == 0) & (totals <= _most_total())


def _checked_totals(total: ArrayLike) -> AnyArray:
    """Return the user's `total`, which each multinomial row shares out, as floats.

    A total that is not a whole number in range is refused, or if it is traced becomes NaN.
    """
    totals = in_place(read_array(total, "total"))
    is_valid = _is_total(totals)
    if is_readable(totals):
        require("total", totals, is_valid, f"a whole number from 0 to {_most_total():,}")
    return namespace(totals).where(is_valid, totals.astype(float), np.nan)


def _with_totals(key: Array, supports: Any, values: Any, totals: Any) -> Any:
    """Return the drawn `values`, with the shares of each multinomial part turned into counts.

    `totals` is a scalar, or has the leading axes of such a part: `(n,)` or `(n, length)`.
    """
    parts, structure = jax.tree.flatten(values)
    for place, support in enumerate(jax.tree.leaves(supports)):
        if not support.values.has_total:
            continue
        shape = parts[place].shape[:-1]
        if totals.shape != shape[: totals.ndim]:
            raise ValueError(f"total must be a number or have shape {shape}, not {totals.shape}")
        parts[place] = _shared_out(key, np.uint32(place), totals, parts[place])
    return jax.tree.unflatten(structure, parts)


@program
def _shared_out(key: Array, place: Any, totals: Any, shares: Array) -> Array:
    """Draw int32 counts that add up to `totals`, by the probabilities `shares` and in their shape.

    A row whose total is NaN gets -1. `place` is the number of the part, which gives it its own key.
    """
    totals = jnp.expand_dims(totals, range(totals.ndim, shares.ndim - 1))
    # The blocks of `_sample` fold their numbers into the same key, and those are all lower.
    key = jax.random.fold_in(key, np.uint32(2**31) + place)
    counts = shared_out(key, jnp.nan_to_num(totals), shares).astype(jnp.int32)
    is_invalid = jnp.broadcast_to(jnp.isnan(totals), shares.shape[:-1])
    return jnp.where(is_invalid[..., None], -1, counts)


@program
def _sample(
    key: Array,
    model: Model,
    wanted: tuple[Any, bool],
    most: int,
    capacity: int,
    count: Any,
    covariates: Any = None,
) -> Any:
    """Draw at least `capacity` rows, and return them with their classes, or with `None`.

    Args:
        key: a random key, into which each block folds its number.
        model: the model, with no leading axis.
        wanted: the length of any sequences, and whether to return the components or states too.
        most: the most rows that a block may have.
        capacity: how many rows the result must have room for.
        count: how many of those are needed, as a run-time value; `None` for all. Blocks past that
            number are not drawn.
        covariates: a row of them for each draw, if the model takes any.
    """
    e_step, supports, (length, with_states) = model.lone_e_step(), model.data_support(), wanted
    entries = (length or 0) * max(support.shape.depth or 1 for support in jax.tree.leaves(supports))
    # The stretch keeps the size off a power of two, where transposing a block thrashes the cache.
    plan = draw_plan(e_step.row_cost + 2 * entries, most, stretch=63 / 64)
    sampler = (e_step.class_sampler if with_states else e_step.sampler)(length)

    def in_result_dtype(support: Support, part: Array) -> Array:
        """Cast levels and counts to int32. Measurements and shares stay floats."""
        return (
            part
            if support.values.kind == "real" or support.values.has_total
            else part.astype(jnp.int32)
        )

    def draw(block_covariates: Array | None, index: Array) -> Any:
        """Draw the block with this `index`, and return its rows and their classes, or `None`.

        The sampler of an autoregression gives only a recipe for each position, which
        `with_lags_unrolled` turns into values, in order.
        """
        # The E-step takes the model as a stack of one, so every row comes from its entry 0.
        component = jnp.zeros(
            plan.size if block_covariates is None else len(block_covariates), jnp.int32
        )
        block_key = jax.random.fold_in(key, index)
        drawn = sampler(block_key, component, block_covariates)
        block, states = drawn if with_states else (drawn, None)
        return jax.tree.map(
            in_result_dtype, supports, with_lags_unrolled(block_key, model, block)
        ), states

    return map_blocks(draw, covariates, capacity, plan, count)
