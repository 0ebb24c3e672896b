"""Data whose rows are sequences: `(n, length)` of levels, or `(n, length, d)` of measurements."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.errors import whole_number
from jaxprob.core.protocol import Support
from jaxprob.core.pytree import is_traced


def is_ragged(x: Any) -> bool:
    """Whether `x` is a plain collection of sequences, which may differ in length."""
    is_objects = hasattr(x, "dtype") and str(x.dtype) == "object" and x.ndim == 1
    is_collection = isinstance(x, list | tuple) or is_objects
    return is_collection and len(x) > 0 and np.ndim(next(iter(x))) > 0


def pad(sequences: list[Any], support: Support, name: str) -> Any:
    """Join arrays along a new first axis, with missing values after the shorter ones."""
    filled = [own for own in sequences if own.size] or sequences
    if len({own.shape[1:] for own in filled}) > 1 or any(own.ndim == 0 for own in sequences):
        raise ValueError(f"the sequences in {name} may differ only in their length")
    is_integer = support.kind == "level" and all(own.dtype.kind in "biu" for own in filled)
    shape = (len(sequences), max(map(len, sequences)), *filled[0].shape[1:])
    is_host = not is_traced(sequences)
    padded: Any = (np if is_host else jnp).full(shape, -1 if is_integer else np.nan)
    for index, own in enumerate(sequences):
        if is_host and own.size:
            padded[index, : len(own)] = own
        elif own.size:
            padded = padded.at[index, : len(own)].set(own)
    return padded


def to_sequences(array: Any, support: Support, name: str) -> Any:
    """`array` with all its axes, once its shape is found to suit `support`."""
    shape, axes = array.shape, 3 if support.kind == "real" else 2
    if not 1 <= len(shape) <= axes or 0 in shape:
        wanted = "(n, length, d), (n, length)" if axes == 3 else "(n, length)"
        raise ValueError(
            f"{name} must have shape {wanted} or (length,), and not be empty: it has {shape}"
        )
    array = array[None] if array.ndim == 1 else array
    array = array[..., None] if array.ndim < axes else array
    if support.depth not in (None, array.shape[-1]):
        raise ValueError(f"{name} must have shape (n, length, {support.depth}), not {shape}")
    require_length(support, array.shape[1])
    return array


def require_length(support: Support, length: int) -> None:
    """Refuse a length that an inhomogeneous chain does not reach."""
    if support.width is not None and length > support.width:
        raise ValueError(
            f"the chain changes with time and ends at length {support.width}, short of {length}"
        )


def resolve_length(supports: Any, length: Any) -> int | None:
    """The length that is asked of a model with these `supports`; `None` if it holds no chain."""
    chains = [support for support in jax.tree.leaves(supports) if support.order]
    if not chains:
        if length is not None:
            raise ValueError("length is for chains, and this model holds none")
        return None
    if length is None:
        length = min((support.width for support in chains if support.width), default=None)
    if length is None:
        raise ValueError("a homogeneous chain has no length of its own: pass length=")
    for support in chains:
        require_length(support, whole_number("length", length, 1))
    return int(length)


def has_inner_missing(is_missing: Array, order: int) -> Array:
    """Whether any value is missing before a sequence ends, or its first context is cut short."""
    is_blank = is_missing if is_missing.ndim == 2 else is_missing.all(2)
    is_partial = is_missing.ndim == 3 and (is_missing.any(2) & ~is_blank).any()
    is_cut_short = (~is_blank[:, 0] & (is_blank.shape[1] < order or is_blank[:, order - 1])).any()
    return (is_blank[:, :-1] & ~is_blank[:, 1:]).any() | is_cut_short | is_partial
