"""Bootstrap resamples, each of which is the same rows with other weights.

No data is copied, and all resamples have one shape, so several can be fitted at once under `vmap`.
`verbs/uncertainty` and `verbs/sources/causes.py` call this file. `data/containers/counts.py` says
which rows count, and when weights stand for *copies* of their rows.

A row *counts* if it has weight and something observed, and is not padding. `capacity` is the number
of rows with their padding, and `width` the entries of one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.counts import copies_of, counted_weights, effective_size
from jaxprob.data.containers.rows import Rows
from jaxprob.numerics.execution.batching import map_in_groups
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.draws import poisson_offsets
from jaxprob.runtime.executables import measure

# A batch of resamples may work on this many entries of data at once, on a CPU.
_CPU_ENTRIES = 2**17
# This is the same limit on an accelerator.
_ACCELERATOR_ENTRIES = 2**25
# A batch's largest working array, which grows with the model, may have this many entries. A few
# such arrays live at once.
_WORKING_ENTRIES = 2**27


def resampler(rows: Rows) -> Callable[[Array], Rows]:
    """Return a function from a random key to a resample, which is `rows` with other weights.

    It draws `n` of the `n` rows, or if they have weights a Poisson count of each. Whole weights
    stand for copies, which are drawn one by one. Other weights go with their rows.

    The rows that count take the first random numbers, in their order. A longer draw begins with the
    shorter one, so padding, empty rows and rows of no weight change no other row's count.

    A resample carries the effective size of `rows` as its `original_size`, so that whatever depends
    on the amount of data, such as a KDE's bandwidth, does not vary with the draw.
    """
    weights, size = counted_weights(rows), effective_size(rows)
    is_counted = weights > 0
    # A row's rank is its number among the rows that count.
    count, ranks = is_counted.sum(dtype=jnp.int32), jnp.cumsum(is_counted, dtype=jnp.int32) - 1

    def draw(key: Array) -> Rows:
        """Return one resample. It is marked invalid if no row was drawn at all."""
        if rows.weights is None:
            drawn = jax.random.randint(key, (rows.capacity,), 0, count)
            is_used = (jnp.arange(rows.capacity) < count).astype(jnp.int32)
            counts = jnp.zeros(rows.capacity, jnp.int32).at[drawn].add(is_used)[ranks]
        else:
            copies = jnp.asarray(copies_of(weights))
            # The copies are whole, so `copies + offsets` is a Poisson draw with that mean.
            offsets = poisson_offsets(key, jnp.zeros_like(copies).at[ranks].add(copies))
            counts = (copies + offsets[ranks]) * ratio(weights, copies)
        counts = jnp.where(is_counted, counts, 0).astype(working_dtype())[:, None]
        is_valid = (counts > 0).any() & (True if rows.is_valid is None else rows.is_valid)
        return dataclasses.replace(rows, weights=counts, is_valid=is_valid, original_size=size)

    return draw


def map_resamples(
    function: Callable[[Rows], Any], key: Array, rows: Rows, count: int, batch_size: int | None
) -> Any:
    """Apply `function` to `count` resamples of `rows`, and stack the results on a first axis.

    A batch has `batch_size` of them, or if that is `None` as many as a bound on the memory allows.
    The rows must lie on one device.
    """
    resample = resampler(rows.require_one_device("a bootstrap"))

    def of_number(number: Array) -> Any:
        """Apply `function` to the resample with this `number`, which has its own key."""
        return function(resample(jax.random.fold_in(key, number)))

    return map_batches(of_number, rows, count, batch_size)


def map_batches(
    function: Callable[[Array], Any], rows: Rows, count: int, batch_size: int | None
) -> Any:
    """Apply `function` to each number below `count`, `batch_size` at once, and stack the results.

    A number stands for one resample or simulated data set. Each call works on data of the size of
    `rows`. By default a batch is as large as the limits on its data and on its largest working
    array allow. `function` is traced to measure that array.
    """
    of_number = jax.jit(function)
    if batch_size is None:
        entries = _CPU_ENTRIES if is_on_cpu() else _ACCELERATOR_ENTRIES
        largest = measure(of_number.trace(jnp.arange(1)[0]).jaxpr.jaxpr)[1]
        batch_size = max(
            min(entries // (rows.capacity * rows.width), _WORKING_ENTRIES // largest), 1
        )
    return map_in_groups(of_number, count, batch_size)
