"""Decorators that compile a function of `Rows`, so that it also serves sharded rows.

Solvers and verbs put them on functions that walk over the rows. If the rows are split among devices
(`data/containers/shards.py`), each device runs the function on its own shard. The decorated
function takes its arguments by position, and the first `Rows` among them is the one that is split.
`program` is the package's `jit`. `Rows` are padded to a fixed number, and `rows.holding` makes a
copy with other arrays. `rows.shards` is `None` on one device, and `is_one_shard` says that the
arrays are already those of a single device.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.protocol.blocks import Block
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_traced, is_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])


def reduces_rows(function: _Function) -> _Function:
    """Compile a function that takes `Rows` and returns totals over them.

    The function must give every device the same result, as `Rows.total` and `Rows.add_up` do.
    """
    return _over_rows(function, gives_rows=False)


def maps_rows(function: _Function) -> _Function:
    """Compile a function that takes `Rows` and returns arrays with an entry for each row.

    Outside a trace, the entries of the padding are cut off.
    """
    return _over_rows(function, gives_rows=True)


def _over_rows(function: Any, gives_rows: bool) -> Any:
    """Wrap `function` for `maps_rows` if it `gives_rows`, and otherwise for `reduces_rows`.

    The wrapper is compiled, and runs `function` on each device's shard if the rows are sharded. Its
    result has an entry for each row if it `gives_rows`, and is otherwise totals.
    """

    @program
    @functools.wraps(function)
    def compiled(before: tuple[Any, ...], rows: Rows, after: tuple[Any, ...]) -> Any:
        """Call `function(*before, rows, *after)`, on each device if the rows are sharded.

        Only the rows' arrays are split. Every other traced value, such as the model or the rows'
        basis, goes whole to each device, and static values are closed over.
        """
        if rows.shards is None or rows.is_one_shard:
            return function(*before, rows, *after)
        # The shell is the rows without their arrays, which each device fills with its own.
        shell = dataclasses.replace(rows.holding(Block(None)), is_one_shard=True)
        leaves, structure = jax.tree.flatten((before, shell, after))
        shared = {index: leaf for index, leaf in enumerate(leaves) if is_traced(leaf)}

        def on_device(arrays: Block, shared: dict[int, Array]) -> Any:
            """Rebuild the arguments from one device's `arrays` and the `shared` traced leaves."""
            local = [shared.get(index, leaf) for index, leaf in enumerate(leaves)]
            before, shell, after = jax.tree.unflatten(structure, local)
            return function(*before, shell.holding(arrays), *after)

        # Of the two arguments, the arrays are split by rows and the shared values are not.
        return rows.shards.run(on_device, (True, False), gives_rows)(rows.arrays, shared)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        """Find the `Rows` among `args`, run the program, and tidy its result for the host.

        Outside a trace, results for each row lose the entries of the padding, and totals leave the
        mesh.
        """
        place, rows = next(pair for pair in enumerate(args) if isinstance(pair[1], Rows))
        result = compiled(args[:place], rows, args[place + 1 :])
        if is_tracing():
            return result
        if gives_rows:
            return rows.without_padding(result)
        # Totals are moved off the mesh, so that they go on through the same programs as the totals
        # of rows on one device.
        return result if rows.shards is None else jax.device_put(jax.device_get(result))

    return call
