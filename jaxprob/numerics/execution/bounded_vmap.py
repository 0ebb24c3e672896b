"""Keeping the working memory of a function bounded when a caller maps it over a batch.

`vmap` gives every intermediate array a batch axis, so memory that suits one problem is multiplied
by their number. A function wrapped here reads how much the whole batch would take when a `vmap`
reaches it, and if that is too much, loops over groups of batch elements instead. Memory is counted
in *working values*, the entries of intermediate arrays (`working_memory.py`).

`runtime/programs.py` wraps the programs that a user's trace calls. The helpers work on a *flat*
function, which takes arrays and returns a list of them. A *batch element* is one index along the
mapped axis, and `is_batched` flags the arguments that have that axis, as their first.
`_call_bounded` gives the function a rule for `vmap`, in which `_batched` chooses between the whole
batch and groups. `_sparse_jvp` is its rule for derivatives. `peak_entries(jaxpr)` estimates the
most working values that are alive at once.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxprob.numerics.execution.batching import batch_element, is_on_mesh, map_batch_in_groups
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.execution.working_memory import count_entries, peak_entries

# The working values that one group of batch elements may have on a CPU.
_CPU_ENTRIES = 2**24
# The working values that one group of batch elements may have on an accelerator.
_ACCELERATOR_ENTRIES = 2**29
# A function with fewer working values than this is not worth the time that wrapping takes to trace.
_NEGLIGIBLE_ENTRIES = 2**10

_Flat = Callable[..., list[Array]]
"""A function from arrays to a list of arrays, which closes over no traced value."""


def with_bounded_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `jax.jit(function)`, made to take a large batch in groups under any `vmap`.

    Its arguments and results are pytrees of arrays. Without a `vmap`, or with a small batch, the
    compiled code is that of `function`, and so are its derivatives in every case.
    """

    def call(*args: Any) -> Any:
        """Trace `function` to a flat one, and call that with the bounded rule if it needs it.

        A function that has side effects, or hardly any working values, is called plainly.
        """
        closed, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*args)
        jaxpr, count = closed.jaxpr, len(closed.consts)

        # What a user's function closes over becomes an argument, since it may be traced too.
        def flat(*arrays: Array) -> list[Array]:
            """Run the traced function on its `count` constants, followed by its arguments."""
            return jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])

        arrays = [*closed.consts, *jax.tree.leaves(args)]
        if jaxpr.effects or peak_entries(jaxpr) < _NEGLIGIBLE_ENTRIES:
            results = flat(*arrays)
        else:
            budget = _CPU_ENTRIES if is_on_cpu() else _ACCELERATOR_ENTRIES
            results = _call_bounded(flat, budget, arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    call.__name__ = function.__name__
    return jax.jit(call)


def _call_bounded(function: _Flat, budget: int, arrays: Sequence[Array]) -> list[Array]:
    """Return `function(*arrays)`, with a rule for `vmap` that keeps to `budget` working values.

    A loop over a batch that is spread over devices would gather it, so a mesh gets no such rule.
    """
    if is_on_mesh(arrays):
        return function(*arrays)
    batchable = jax.custom_batching.custom_vmap(function)

    @batchable.def_vmap
    def _(elements: int, is_batched: list[bool], *batch: Array) -> tuple[list[Array], list[bool]]:
        """Return the results for a `batch` of so many `elements`, and which have a batch axis."""
        batched, are_batched = _batched(function, budget, elements, is_batched, batch)
        # The call is wrapped again for any further `vmap` around this one.
        return _call_bounded(batched, budget, batch), are_batched

    # `custom_vmap` has no reverse mode, so derivatives go round it to the function itself.
    differentiable = jax.custom_jvp(_with_batch_axis_first(batchable))
    differentiable.defjvp(
        partial(_sparse_jvp, _with_batch_axis_first(function)), symbolic_zeros=True
    )
    return differentiable(*arrays)


def _with_batch_axis_first(function: _Flat) -> _Flat:
    """Return `function`, with results whose hidden batch axis is the first under any `vmap`.

    JAX takes for granted that a `custom_jvp` and its rule put that axis in the same place. A
    reshape moves it to the front, and this pair of them compiles to nothing else.
    """
    return lambda *arrays: [
        lax.reshape(lax.reshape(result, (1, *result.shape)), result.shape)
        for result in function(*arrays)
    ]


def _batched(
    function: _Flat, budget: int, elements: int, is_batched: list[bool], batch: Sequence[Array]
) -> tuple[_Flat, list[bool]]:
    """Return `function` for this `batch`, and which of its results then have a batch axis.

    The arrays that `is_batched` marks have a leading axis of `elements`. The function that comes
    back is a plain `vmap` if that adds at most about `budget` working values, and otherwise a loop
    over groups that each do. `_noting_batched` finds which results have a batch axis.
    """
    in_axes = [0 if flag else None for flag in is_batched]
    are_batched: list[bool] = []

    def at_once(*arrays: Array) -> list[Array]:
        """Map `function` over the whole batch with a plain `vmap`."""
        return jax.vmap(function, in_axes, [0 if flag else None for flag in are_batched])(*arrays)

    def own_results(*one: Array) -> list[Array]:
        """Return those results of one batch element that it does not share with the others."""
        return list(itertools.compress(function(*one), are_batched))

    def in_groups(most: int, *arrays: Array) -> list[Array]:
        """Return what `at_once` does, taking at most `most` batch elements at a time."""
        own = iter(map_batch_in_groups(own_results, arrays, is_batched, elements, most))
        # The compiler drops all of `at_once` but what the shared results need.
        shared = [] if all(are_batched) else at_once(*arrays)
        return [next(own) if flag else shared[place] for place, flag in enumerate(are_batched)]

    # A result that the whole batch shares stays single, as it does under a plain `vmap`.
    noting = jax.vmap(lambda *one: _noting_batched(function(*one), are_batched), in_axes)
    jax.eval_shape(noting, *batch)
    whole = jax.make_jaxpr(at_once)(*batch)
    if elements < 2 or not any(are_batched) or is_on_mesh(batch):
        return at_once, are_batched
    one = jax.eval_shape(lambda *arrays: batch_element(arrays, is_batched, 0), *batch)
    single = peak_entries(jax.make_jaxpr(function)(*one).jaxpr)
    # Work that the batch shares, such as factorising one model, is done again for each group. So
    # only the growth over one element counts, and a group may always take as much as one does.
    growth = peak_entries(whole.jaxpr) - single
    allowed = max(budget, single)
    # The results must be held in any case, and joining those of groups may copy them.
    if growth <= allowed + 2 * count_entries(whole.out_avals):
        return at_once, are_batched
    return partial(in_groups, max(elements * allowed // growth, 1)), are_batched


def _noting_batched(arrays: list[Array], flags: list[bool]) -> list[Array]:
    """Return `arrays`, and set `flags` to say which of them the enclosing `vmap` has batched.

    JAX tells that only to a rule for `vmap`, so the arrays are passed to an identity that has one.
    `_batched` needs to know, so that a result which the whole batch shares stays single.
    """
    flags[:] = [False] * len(arrays)
    probe = jax.custom_batching.custom_vmap(lambda *same: list(same))

    @probe.def_vmap
    def _(_: int, is_batched: list[bool], *same: Array) -> tuple[list[Array], list[bool]]:
        """Copy JAX's `is_batched` into `flags`, and pass the arrays on unchanged."""
        flags[:] = is_batched
        return list(same), is_batched

    probe(*arrays)
    return arrays


def _sparse_jvp(
    function: _Flat, primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[list[Array], list[Any]]:
    """Return what `jax.jvp` does, but keep the tangents that are known to be zero symbolic.

    As arrays they would cost work, and give NaN where they meet an infinite derivative. This is the
    rule for derivatives of a bounded call, and `function` is the plain one inside it. `primals` are
    its arguments, and `_noting_moving` finds which of its results have a tangent.
    """
    moving = [place for place, each in enumerate(tangents) if not isinstance(each, SymbolicZero)]
    are_moving: list[bool] = []

    def of_moving(*values: Array) -> list[Array]:
        """Call `function` with these `values` for the arguments that have a tangent."""
        changed = dict(zip(moving, values, strict=True))
        arrays = (changed.get(place, primal) for place, primal in enumerate(primals))
        return _noting_moving(function(*arrays), are_moving)

    point, direction = ([each[place] for place in moving] for each in (primals, tangents))
    results, slopes = jax.jvp(of_moving, point, direction)
    return results, [
        slope if is_moving else SymbolicZero(jax.typeof(result).to_tangent_aval())
        for result, slope, is_moving in zip(results, slopes, are_moving, strict=True)
    ]


def _noting_moving(arrays: list[Array], flags: list[bool]) -> list[Array]:
    """Return `arrays`, and set `flags` to say which of them the enclosing `jvp` gives a tangent.

    JAX tells that only to a rule for derivatives, so the arrays are passed to an identity that has
    one. `_sparse_jvp` keeps the tangents of the others symbolic.
    """
    flags[:] = [False] * len(arrays)
    probe = jax.custom_jvp(lambda *same: list(same))

    def note(same: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        """Note which `tangents` are not symbolic zeros, and pass everything on unchanged."""
        flags[:] = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        return list(same), list(tangents)

    probe.defjvp(note, symbolic_zeros=True)
    probe(*arrays)
    return arrays
