"""Warnings, and checks on options."""

import inspect
import operator
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

_PACKAGE = str(Path(__file__).parents[1])
_THREEFRY = "threefry2x32"


class ConvergenceWarning(UserWarning):
    """A fit ran out of steps."""


class DegenerateFitWarning(UserWarning):
    """A fit has a variance on the floor, an empty component or a likelihood that is not finite."""


class DataWarning(UserWarning):
    """The data may not be read as it was meant."""


class TracedOption(TypeError, ValueError):
    """An option that must be known while tracing is not."""


class NotDefined(ValueError):
    """A verb needs something that the author of a family left out."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into the package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def require_static(name: str, value: Any) -> None:
    """Refuse an option that shapes the program, if it is traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TracedOption(
            f"{name} shapes the compiled program, so it cannot be traced: pass a Python value, and "
            "loop over it or mark it static in jit. Only prior, pseudocount, df, tol and "
            "unlabelled_weight may be traced"
        )


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return the argument `name` as an `int`, or refuse it unless it is from `least` to `most`."""
    require_static(name, value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if most is not None and value > most:
        raise ValueError(f"{name} is {value:,}, and the limit is {most:,}")
    return operator.index(value)


def non_negative(name: str, value: Any) -> float:
    """`value` as a finite `float` of at least 0."""
    require_static(name, value)
    if isinstance(value, str) or value is None or np.ndim(value) or not 0 <= value < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)


def numeric_option(name: str, value: Any) -> Any:
    """As `non_negative`; or one traced number, which is NaN if it breaks that rule."""
    if not isinstance(value, jax.core.Tracer):
        return non_negative(name, value)
    if np.ndim(value):
        raise ValueError(f"{name} must be one number, not {np.shape(value)}: use vmap for several")
    return jax.numpy.where(jax.numpy.less(value, 0), np.nan, jax.numpy.asarray(value, float))


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a `value` that is not among `choices`."""
    require_static(name, value)
    if np.ndim(value) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def level_counts(levels: Any) -> int | tuple[int, ...]:
    """One number of levels for all columns, or a tuple with one for each."""
    require_static("levels", levels)
    if np.ndim(levels) == 0:
        return whole_number("levels", levels, 1)
    if len(levels) == 0:
        raise ValueError("levels is empty: give a number for each column")
    return tuple(whole_number("levels", count, 1) for count in np.asarray(levels).tolist())


def checked_key(key: Any) -> jax.Array:
    """One random key, typed or raw, as Threefry's: no other draws the same under `vmap`."""
    is_array = isinstance(key, jax.Array | np.ndarray)
    is_typed = is_array and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_array or (key.ndim != 0 if is_typed else key.ndim != 1 or key.dtype != np.uint32):
        found = f"an array {key.dtype}{list(key.shape)}" if is_array else f"a {type(key).__name__}"
        raise TypeError(f"key must be one random key, such as jax.random.key(0), not {found}")
    if str(jax.random.key_impl(key) if is_typed else jax.config.jax_default_prng_impl) == _THREEFRY:  # type: ignore[attr-defined]
        return key
    words = jax.random.key_data(key) if is_typed else key
    return jax.random.wrap_key_data(words[np.arange(2) % len(words)], impl=_THREEFRY)


def checked_optimizer(optimizer: Any) -> Any:
    """`optimizer`, if it is one of optax's."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError("optimizer must be an optax optimiser, such as optax.adam(0.01)")
    return optimizer
