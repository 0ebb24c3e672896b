"""Programs over `Rows`, which each device runs on its own shard."""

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
    """A program that takes `Rows` and gives totals. Each device runs it on its own shard."""
    return _over_rows(function, gives_rows=False)


def maps_rows(function: _Function) -> _Function:
    """As `reduces_rows`, with a result for each row. Those of the padding are cut off."""
    return _over_rows(function, gives_rows=True)


def _over_rows(function: Any, gives_rows: bool) -> Any:
    @program
    @functools.wraps(function)
    def compiled(before: tuple[Any, ...], rows: Rows, after: tuple[Any, ...]) -> Any:
        if rows.shards is None or rows.is_one_shard:
            return function(*before, rows, *after)
        shell = dataclasses.replace(rows.holding(Block(None)), is_one_shard=True)
        leaves, structure = jax.tree.flatten((before, shell, after))
        shared = {index: leaf for index, leaf in enumerate(leaves) if is_traced(leaf)}

        def on_device(arrays: Block, shared: dict[int, Array]) -> Any:
            local = [shared.get(index, leaf) for index, leaf in enumerate(leaves)]
            before, shell, after = jax.tree.unflatten(structure, local)
            return function(*before, shell.holding(arrays), *after)

        return rows.shards.run(on_device, (True, False), gives_rows)(rows.arrays, shared)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        place, rows = next(pair for pair in enumerate(args) if isinstance(pair[1], Rows))
        result = compiled(args[:place], rows, args[place + 1 :])
        if is_tracing():
            return result
        if gives_rows:
            return rows.without_padding(result)
        # Off the mesh, totals go on through the same programs as those of rows on one device.
        return result if rows.shards is None else jax.device_put(jax.device_get(result))

    return call
