"""Reading the *batches* of a stream, which are pieces of the data in the user's own sizes.

`data/containers/stream.py` and `data/reading/chunker.py` call `read_batches` for each pass. The
*owner* is the family or model that the data is for. A `Support` says what data an owner takes:
`shape.order` is 0 for a table, and `shape.width` is its number of columns, or `None` for any.
`Inputs` lists the arrays that were read from a batch.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxprob.data.reading.inputs import Inputs, Owner
from jaxprob.data.reading.packing import pool_or_array
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import DataWarning, warn
from jaxprob.runtime.tracing import require_concrete

# The end of the messages for a table whose rows may have been passed as the batches.
_ROWS_ADVICE = (
    "Each is a batch of one column: if they are rows, pass them as one 2-D array, and if not, wrap "
    "each in jaxprob.Batch"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Rows of a stream with their weights, labels and covariates. Each is as in `fit`.

    >>> def batches():
    ...     yield jp.Batch([0.0, 4.0], weights=[3, 1])
    >>> jp.fit_stream(jax.random.key(0), jp.gaussian(), batches).model.mean.round(3).tolist()
    [1.0]
    """

    x: Any
    weights: Any = None
    labels: Any = None
    covariates: Any = None


def _is_table(batches: Any, owner: Owner) -> bool:
    """Return whether `batches` is a list of equally long lists of numbers, as a table is.

    `fit` would read each as a row. Here each would silently be a batch of one column, if `owner`
    accepts that.
    """
    if not isinstance(batches, list | tuple) or len(batches) < 2 or not _takes_one_column(owner):
        return False
    is_row = (isinstance(batch, list) and np.ndim(batch[:1]) == 1 for batch in batches)
    return all(is_row) and len(set(map(len, batches))) == 1 and len(batches[0]) > 1


def _takes_one_column(owner: Owner) -> bool:
    """Return whether `owner` takes a table of any width, so that a vector passes as one column.

    Only then could the rows of a table be mistaken for batches without an error.
    """
    support = owner if isinstance(owner, Support) else owner.data_support()
    return isinstance(support, Support) and not support.shape.order and support.shape.width is None


def read_batches(
    owner: Owner, batches: Any, missing: bool, is_first_pass: bool
) -> Iterator[Inputs]:
    """Yield each batch that has rows, as `Inputs` on the host whose arrays have all their axes.

    `batches` is an iterable, a function that returns one, or a single batch. `missing=False`
    forbids missing values. Nothing is padded or sent to the device yet. An error names its batch,
    and only the first pass warns of batches that look like the rows of one table.
    """
    if callable(batches):
        batches = batches()
    elif isinstance(batches, Batch | dict) or hasattr(batches, "shape"):
        batches = [batches]
    elif _is_table(batches, owner):
        raise ValueError(f"batches is a list of {len(batches):,} lists of numbers. {_ROWS_ADVICE}")
    # `shapes` gathers the shape of each bare batch, and `None` for any that is a `Batch`.
    number, shapes = 0, set()
    for number, batch in enumerate(batches):
        if isinstance(batch, tuple):
            raise TypeError(
                f"batch {number} is a tuple: pass weights or labels as "
                "jaxprob.Batch(x, weights=..., labels=...), and rows as an array or a list"
            )
        is_bare = not isinstance(batch, Batch)
        batch = Batch(batch) if is_bare else batch
        try:
            given = Block(batch.x, batch.covariates, weights=batch.weights, labels=batch.labels)
            inputs = Inputs.read(owner, given, missing=missing)
            require_concrete(
                [pool_or_array(array) for array in inputs.arrays],
                "a stream is read in Python, so it cannot go under jit or vmap",
            )
            if any(array.shape[:1] != (0,) for array in inputs.arrays):
                shapes.add(inputs.arrays[0].shape if is_bare else None)
                yield inputs.shaped()
        except ValueError as error:
            raise ValueError(f"in batch {number}, {error}") from error
    shape = shapes.pop() if len(shapes) == 1 else None
    # Bare vectors of one length, which are more in number than that length, look like rows.
    if (
        is_first_pass
        and _takes_one_column(owner)
        and shape
        and len(shape) == 1 < shape[0] <= number
    ):
        warn(
            f"batches gave {number + 1:,} vectors of {shape[0]} numbers. {_ROWS_ADVICE}",
            DataWarning,
        )
