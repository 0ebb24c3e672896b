"""Putting the arrays of data in memory on the device, in the dtypes that they are stored in.

This is the second step of `load_rows` (`data/reading/loading.py`). Where it can, it pads the rows
to a *capacity* (`data/containers/padding.py`), so that data of other sizes shares its programs. An
array may also be `Packed` sequences, or a `Compressed` sparse matrix, which becomes `Pooled`.

`Inputs` holds the `arrays`, with their `names` in messages and their `supports`, which say what
each may hold. A support's *layout* handles what differs between tables and sequences. `Shards` says
how the user has split the rows among devices.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.data.checking.scanning import is_invalid
from jaxprob.data.containers.padding import padded, padded_on_device
from jaxprob.data.containers.shards import Shards, chosen_device
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.arrays import stored_dtype
from jaxprob.data.reading.compressed import Compressed
from jaxprob.data.reading.inputs import Inputs
from jaxprob.data.reading.packing import Packed
from jaxprob.protocol.support import Support
from jaxprob.runtime.tracing import in_place, is_off_host, is_tracing

# Padding makes a copy, so a JAX array on the host goes without if it has more entries than this.
_MOST_COPIED_ON_HOST = 2**24
# This is the same limit for an array on an accelerator or another device.
_MOST_COPIED_OFF_HOST = 2**28


def stored_on_device(inputs: Inputs, pad: bool, may_pack: bool) -> Inputs:
    """Return `inputs` with their shapes checked, and with every array on the device.

    Validation then reads them there. With `pad`, the rows are padded unless they are under a trace,
    sharded, or in a huge JAX array. Packed sequences and sparse matrices stay so only if they
    `may_pack` and nothing is sharded.
    """
    shards = Shards.of(inputs.arrays, inputs.names)
    inputs = inputs.unpacked() if shards or not may_pack else inputs
    on_device = [array for array in inputs.arrays if isinstance(array, Array)]
    is_huge = any(map(_is_too_large_to_copy, on_device))
    # A loop over a run-time count has no reverse mode, and a trace fixes its shapes anyway.
    if not pad or is_tracing() or shards or is_huge:
        return _unpadded(inputs, shards)
    of_sparse = (array.device for array in inputs.arrays if isinstance(array, Compressed))
    device = chosen_device(on_device) or next(filter(None, of_sparse), None)
    return _padded(inputs.shaped(in_place), device)


def _is_too_large_to_copy(array: Array) -> bool:
    """Return whether a JAX `array` should go without padding, which would copy it whole.

    The limit on its entries is higher if it lies off the host, as on an accelerator. One such array
    leaves all the data unpadded, which saves memory, at the cost of compiling for its exact size.
    """
    return array.size > (_MOST_COPIED_OFF_HOST if is_off_host(array) else _MOST_COPIED_ON_HOST)


def capacity_of(supports: Iterable[Support], count: int, width: int) -> int:
    """Return the capacity for `count` rows of `width` entries: the least that any part asks for.

    The parts are the arrays with these `supports`. A few long sequences ask for less padding than a
    table does, and their weights and labels must follow them.
    """
    return min(layout_of(support).capacity(count, width) for support in supports)


def _padded(inputs: Inputs, device: Any) -> Inputs:
    """Pad the rows of shaped `inputs` to a capacity, and send them to `device`, or the default one.

    The layouts may first lengthen the sequences too. The result's `used` counts the real rows.
    """
    longer = [layout_of(support).lengthened(array) for array, support, _ in inputs.each()]
    inputs = inputs._replace(arrays=longer)
    count, parts = len(inputs.arrays[0]), inputs.arrays[: inputs.structure.num_leaves]
    capacity = capacity_of(
        inputs.supports, count, max(sum(part.size for part in parts) // count, 1)
    )

    def sent(array: Any, support: Support, name: str) -> Any:
        """Return one array on the device. Its padding is the first row, or for weights zero.

        Packed and sparse parts are padded with empty rows. A JAX array that has the right shape and
        dtype already is not copied.
        """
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
    """Check the shapes of `inputs`, and put them on the device with no more rows than they have.

    Traced arrays stay traced. With `shards`, every array is split among the devices in that way.
    """

    def stored(array: Any, support: Support, name: str) -> Any:
        """Return one array on the device, in its stored dtype.

        A traced sparse matrix gets `is_bad` to mark its invalid rows. `padded` only casts here,
        since it is asked for no more rows.
        """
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
