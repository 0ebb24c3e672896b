"""Checked data, ready for compiled code."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.protocol import Domain
from jaxprob.core.pytree import is_traced, pytree, static, working_dtype
from jaxprob.core.reading import read_array, read_parts, to_device
from jaxprob.core.survey import (
    GAP,
    is_fault,
    is_sound,
    minus_one_is_gap,
    report,
    survey,
    survey_sequences,
)
from jaxprob.numerics.blocks import count_rows, sum_blocks

# Fewer entries than this stay in cache from one pass to the next.
_CACHED_ENTRIES = 2**21


@pytree
class Rows:
    """Data with its weights and labels. Every array is `(n, width)`, in its stored dtype."""

    values: Any
    weights: Array | None
    labels: Array | None
    traced_gaps: Array | None  # whether there are gaps, when that is known only at run time
    is_valid: Array | None  # likewise; concrete data is valid, or has been refused
    domains: tuple[Domain, ...] = static()
    may_have_gaps: bool = static()

    def __len__(self) -> int:
        return count_rows(self.values)

    @property
    def arrays(self) -> tuple[Any, Array | None, Array | None]:
        """What to slice into blocks."""
        return self.values, self.weights, self.labels

    @property
    def width(self) -> int:
        """The entries in a row, of all parts together."""
        return sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(self.values))

    def decode(self, values: Any, gaps: bool = True) -> Any:
        """A slice of `values` as a block: floats, with NaN in the gaps."""

        def decode_part(domain: Domain, part: Array) -> Array:
            floats = part.astype(working_dtype())
            may_be_marked = domain.order or (gaps and self.may_have_gaps)
            if may_be_marked and minus_one_is_gap(domain, part.dtype):
                return jnp.where(floats == -1, jnp.nan, floats)
            return floats

        parts, structure = jax.tree.flatten(values)
        return jax.tree.unflatten(structure, map(decode_part, self.domains, parts))

    def unpack(self, arrays: Any, gaps: bool = True) -> tuple[Any, Array, Array | None]:
        """A slice of `arrays` as a block, weights `(rows,)` and labels `(rows,)`."""
        values, weights, labels = arrays
        dtype = working_dtype()
        weights = jnp.ones(count_rows(values), dtype) if weights is None else weights[:, 0]
        if labels is not None:
            labels = jnp.where(labels[:, 0] >= 0, labels[:, 0].astype(jnp.int32), -1)
        return self.decode(values, gaps), weights.astype(dtype), labels

    def total(
        self, function: Callable[[Any, Array, Array | None], Any], size: int, gaps: bool = True
    ) -> Any:
        """The sum of `function(block, weights, labels)` over blocks of at most `size` rows."""

        def of_block(arrays: Any, is_new: Array) -> Any:
            block, weights, labels = self.unpack(arrays, gaps)
            return function(block, jnp.where(is_new, weights, 0), labels)

        return sum_blocks(of_block, self.arrays, size)

    def compact(self) -> "Rows":
        """With large concrete arrays of levels in one byte each, to be read many times."""

        def compact_part(domain: Domain, part: Array) -> Array:
            fits = domain.kind == "level" and np.max(domain.levels) <= np.iinfo(np.int8).max
            if (
                not fits
                or is_traced(part)
                or part.dtype.itemsize == 1
                or part.size < _CACHED_ENTRIES
            ):
                return part
            with jax.core.eval_context():
                return _as_bytes(part)

        parts, structure = jax.tree.flatten(self.values)
        values = jax.tree.unflatten(structure, map(compact_part, self.domains, parts))
        return dataclasses.replace(self, values=values)

    def valid_rows(self, block: Any) -> Array:
        """Which rows of a block lie in the domain."""
        faults = map(is_fault, jax.tree.leaves(block), self.domains)
        return ~functools.reduce(
            operator.or_, (fault.reshape(len(fault), -1).any(1) for fault in faults)
        )


@jax.jit
def _as_bytes(levels: Array) -> Array:
    return jnp.where(jnp.isnan(levels), -1, levels).astype(jnp.int8)


def load_rows(
    owner: Any,
    x: Any,
    weights: Any = None,
    labels: Any = None,
    *,
    for_start: bool = False,
    name: str = "x",
) -> Rows:
    """Read and check data for `owner`: a family, a model or a bare `Domain`."""
    is_bare = isinstance(owner, Domain)
    domain, classes = (owner, None) if is_bare else (owner._domain(), owner._classes())
    paths, structure = jax.tree_util.tree_flatten_with_path(domain)
    parts = jax.tree.leaves(read_parts(domain, x, name))
    names = [name + jax.tree_util.keystr(path) for path, _ in paths]
    domains = [leaf for _, leaf in paths]
    given = list(parts)
    if labels is not None and classes is None:
        raise ValueError("labels name the components of a mixture: use mixture(family, k)")
    extras = {
        "weights": (weights, Domain("weight", 1)),
        "labels": (labels, Domain("level", 1, classes or 0)),
    }
    for name, (value, extra_domain) in extras.items():
        if value is not None:
            names.append(name)
            domains.append(extra_domain)
            given.append(read_array(value, name))

    # Data that a jitted function closes over is concrete, and gets the same errors as any other.
    with jax.ensure_compile_time_eval():
        arrays = list(map(to_device, given, domains, names))
    for name, array in zip(names, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise ValueError(f"{name} has {len(array)} rows, but {names[0]} has {len(arrays[0])}")
    seen = [_at_once(survey, *pair) for pair in zip(domains, arrays, strict=True)]
    for name, leaf, array, columns in zip(names, domains, arrays, seen, strict=True):
        if not is_traced(columns):
            report(name, leaf, array, columns, for_start)

    count = len(parts)
    has_gaps = functools.reduce(operator.or_, map(_has_gaps, domains[:count], arrays, seen))
    is_valid = functools.reduce(operator.and_, map(is_sound, domains, seen))
    named = dict(zip(names[count:], arrays[count:], strict=True))
    return Rows(
        values=jax.tree.unflatten(structure, arrays[:count]),
        weights=named.get("weights"),
        labels=named.get("labels"),
        traced_gaps=has_gaps if is_traced(has_gaps) else None,
        is_valid=is_valid if is_traced(is_valid) else None,
        domains=tuple(domains[:count]),
        may_have_gaps=is_traced(has_gaps) or bool(has_gaps),
    )


def _at_once(function: Any, domain: Domain, array: Array) -> Any:
    """Look at a concrete array now, and at a traced one as part of the program."""
    if is_traced(array):
        return function(domain, array)
    with jax.core.eval_context():
        return np.asarray(function(domain, array))


def _has_gaps(domain: Domain, array: Array, columns: Any) -> Any:
    """The padding of a sequence is no gap: it needs no inference."""
    if domain.complete_for:
        return False
    found = (columns & GAP).any()
    if domain.order and (is_traced(found) or found or array.shape[1] < domain.order):
        return _at_once(survey_sequences, domain, array)
    return found
