"""Bootstrap samples, as weights on the rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.executables import measure
from jaxprob.core.pytree import working_dtype
from jaxprob.data.counts import copies_of, effective_size
from jaxprob.data.rows import Rows
from jaxprob.numerics.batching import map_in_groups
from jaxprob.numerics.draws import poisson_offsets
from jaxprob.numerics.logspace import ratio
from jaxprob.numerics.platform import is_on_cpu

# Entries of data that a batch of resamples may work on at once.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**17, 2**25
# And entries of its largest working array, which grows with the model. A few such live at once.
_WORKING_ENTRIES = 2**27


def resample(key: Array, rows: Rows) -> Rows:
    """Draw `n` of `n` rows, or with weights a Poisson count of each.

    Whole weights stand for copies, which are drawn one by one. Others go with their rows.
    """
    # A longer draw begins with the shorter, so padding changes nothing.
    if rows.weights is None:
        drawn = jax.random.randint(key, (rows.capacity,), 0, rows.size)
        is_used = (jnp.arange(rows.capacity) < rows.size).astype(jnp.int32)
        counts = jnp.zeros((rows.capacity, 1), jnp.int32).at[drawn, 0].add(is_used)
    else:
        weights = rows.weights.astype(working_dtype())
        copies = jnp.asarray(copies_of(weights))
        counts = (copies + poisson_offsets(key, copies)) * ratio(weights, copies)
    is_valid = (counts > 0).any() & (True if rows.is_valid is None else rows.is_valid)
    return dataclasses.replace(
        rows,
        weights=counts.astype(working_dtype()),
        is_valid=is_valid,
        original_size=effective_size(rows),
    )


def map_resamples(
    function: Callable[[Rows], Any], key: Array, rows: Rows, count: int, batch_size: int | None
) -> Any:
    """Stack `function` of `count` resamples, taking `batch_size` at once to bound the memory."""
    rows.require_one_device("a bootstrap")

    def of_number(number: Array) -> Any:
        return function(resample(jax.random.fold_in(key, number), rows))

    return map_batches(of_number, rows, count, batch_size)


def map_batches(
    function: Callable[[Array], Any], rows: Rows, count: int, batch_size: int | None
) -> Any:
    """Stack `function` of each number below `count`, which works on data like `rows`."""
    of_number = jax.jit(function)
    if batch_size is None:
        entries = _CPU_ENTRIES if is_on_cpu() else _ACCELERATOR_ENTRIES
        largest = measure(of_number.trace(jnp.arange(1)[0]).jaxpr.jaxpr)[1]
        batch_size = max(
            min(entries // (rows.capacity * rows.width), _WORKING_ENTRIES // largest), 1
        )
    return map_in_groups(of_number, count, batch_size)
