"""Data whose rows are sequences: `(n, length)` of levels, or `(n, length, d)` of measurements."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.errors import whole_number
from jaxprob.core.protocol import Domain


def is_ragged(x: Any) -> bool:
    """Whether `x` is a plain collection of sequences, which may differ in length."""
    is_objects = hasattr(x, "dtype") and str(x.dtype) == "object" and x.ndim == 1
    is_collection = isinstance(x, list | tuple) or is_objects
    return is_collection and len(x) > 0 and np.ndim(next(iter(x))) > 0


def pad(sequences: list[Any], domain: Domain, name: str) -> Any:
    """Join arrays along a new first axis, with gaps after the shorter ones."""
    filled = [own for own in sequences if own.size] or sequences
    if len({own.shape[1:] for own in filled}) > 1 or any(own.ndim == 0 for own in sequences):
        raise ValueError(f"the sequences in {name} may differ only in their length")
    is_integer = domain.kind == "level" and all(own.dtype.kind in "biu" for own in filled)
    shape = (len(sequences), max(map(len, sequences)), *filled[0].shape[1:])
    is_host = all(isinstance(own, np.ndarray) for own in sequences)
    padded: Any = (np if is_host else jnp).full(shape, -1 if is_integer else np.nan)
    for index, own in enumerate(sequences):
        if is_host and own.size:
            padded[index, : len(own)] = own
        elif own.size:
            padded = padded.at[index, : len(own)].set(own)
    return padded


def to_sequences(array: Any, domain: Domain, name: str) -> Any:
    """`array` with all its axes, once its shape is found to suit `domain`."""
    shape, axes = array.shape, 3 if domain.kind == "real" else 2
    if not 1 <= len(shape) <= axes or 0 in shape:
        wanted = "(n, length, d), (n, length)" if axes == 3 else "(n, length)"
        raise ValueError(
            f"{name} must have shape {wanted} or (length,), and not be empty: it has {shape}"
        )
    array = array[None] if array.ndim == 1 else array
    array = array[..., None] if array.ndim < axes else array
    if domain.depth not in (None, array.shape[-1]):
        raise ValueError(f"{name} must have shape (n, length, {domain.depth}), not {shape}")
    require_length(domain, array.shape[1])
    return array


def require_length(domain: Domain, length: int) -> None:
    """Refuse a length that an inhomogeneous chain does not reach."""
    if domain.width is not None and length > domain.width:
        raise ValueError(
            f"the chain changes with time and ends at length {domain.width}, short of {length}"
        )


def resolve_length(domains: Any, length: Any) -> int | None:
    """The length that is asked of a model with these `domains`; `None` if it holds no chain."""
    chains = [domain for domain in jax.tree.leaves(domains) if domain.order]
    if not chains:
        if length is not None:
            raise ValueError("length is for chains, and this model holds none")
        return None
    if length is None:
        length = min((domain.width for domain in chains if domain.width), default=None)
    if length is None:
        raise ValueError("a homogeneous chain has no length of its own: pass length=")
    for domain in chains:
        require_length(domain, whole_number("length", length, 1))
    return int(length)


def has_inner_gaps(is_gap: Array, order: int) -> Array:
    """Whether any gap is more than padding, which follows a whole first context."""
    is_blank = is_gap if is_gap.ndim == 2 else is_gap.all(2)
    is_partial = is_gap.ndim == 3 and (is_gap.any(2) & ~is_blank).any()
    is_cut_short = (~is_blank[:, 0] & (is_blank.shape[1] < order or is_blank[:, order - 1])).any()
    return (is_blank[:, :-1] & ~is_blank[:, 1:]).any() | is_cut_short | is_partial
