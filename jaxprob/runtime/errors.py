"""The package's warnings and exceptions, and the checks on the options that users pass.

Families and verbs call the checks before they compile anything. Those that serve several options
take the option's `name` for their message. Most options must be *static*, that is, known while
tracing, since they shape a program.
"""

import contextlib
import inspect
import operator
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

# The package's folder. `warn` passes over the frames of code inside it.
_PACKAGE = str(Path(__file__).parents[1])
# JAX's name for its default random generator, which is the only one that the package draws with.
_THREEFRY = "threefry2x32"


class ConvergenceWarning(UserWarning):
    """A fit ran out of steps.

    >>> import warnings
    >>> x = np.array([0.0, 1.0, 2.0, 3.0, 30.0])
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     fit = jp.fit(jax.random.key(0), jp.student_t(), x, max_steps=1)
    >>> jp.ConvergenceWarning in [warning.category for warning in caught]
    True
    """


class DegenerateFitWarning(UserWarning):
    """A fit has a variance on the floor, an empty component or a likelihood that is not finite.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     fit = jp.fit(jax.random.key(0), jp.gaussian(), np.ones(5))
    >>> jp.DegenerateFitWarning in [warning.category for warning in caught]
    True
    """


class DataWarning(UserWarning):
    """The data may not be read as it was meant.

    >>> import warnings
    >>> x = np.array([[1.0, np.nan], [3.0, np.nan]])  # the second column is never observed
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     fit = jp.fit(jax.random.key(0), jp.poisson(), x)
    >>> jp.DataWarning in [warning.category for warning in caught]
    True
    """


class TracedOption(TypeError, ValueError):
    """An option that must be known while tracing was given a traced value."""


class NotDefined(ValueError):
    """A verb needs something that the author of a family left out."""


def warn(message: str, category: type[Warning]) -> None:
    """Give a warning of this `category`, attributed to the line that called into the package.

    The package's own frames are passed over, however many there are, so the warning points at code
    that the user can change.
    """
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
    """Return the argument `name` as a `float`, or refuse it unless it is finite and at least 0."""
    require_static(name, value)
    if isinstance(value, str) or value is None or np.ndim(value) or not 0 <= value < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)


def numeric_option(name: str, value: Any) -> Any:
    """Check an option that may be traced (see `numeric_options.py`), and return it as a float.

    Such an option, like the strength of a prior, is an input to programs. A concrete value must be
    finite and at least 0. A traced one must be a scalar, and since nothing can be raised at run
    time, it becomes NaN if it is negative.
    """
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
    """Return the option `levels`, checked: one count for all columns, or a tuple of counts.

    `levels` is how many values each column of a categorical family can take.
    """
    require_static("levels", levels)
    if np.ndim(levels) == 0:
        return whole_number("levels", levels, 1)
    if len(levels) == 0:
        raise ValueError("levels is empty: give a number for each column")
    return tuple(whole_number("levels", count, 1) for count in np.asarray(levels).tolist())


def checked_key(key: Any) -> jax.Array:
    """Return `key` as a key of the Threefry generator, or refuse it unless it is one random key.

    It may be typed, or raw uint32. The package draws only with Threefry, which is JAX's default. A
    key of another generator gives its first words to a Threefry key, since no other generator draws
    the same with and without `vmap`.
    """
    is_array = isinstance(key, jax.Array | np.ndarray)
    is_typed = is_array and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_array or (key.ndim != 0 if is_typed else key.ndim != 1 or key.dtype != np.uint32):
        given = f"an array {key.dtype}{list(key.shape)}" if is_array else f"a {type(key).__name__}"
        raise TypeError(f"key must be one random key, such as jax.random.key(0), not {given}")
    if str(jax.random.key_impl(key) if is_typed else jax.config.jax_default_prng_impl) == _THREEFRY:  # type: ignore[attr-defined]
        return key
    words = jax.random.key_data(key) if is_typed else key
    return jax.random.wrap_key_data(words[np.arange(2) % len(words)], impl=_THREEFRY)


def checked_optimizer(optimizer: Any) -> Any:
    """Return `optimizer`, or refuse it unless it has the two methods of one of optax's."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError("optimizer must be an optax optimiser, such as optax.adam(0.01)")
    return optimizer


@contextlib.contextmanager
def tracing_users_function(subject: str) -> Iterator[None]:
    """Surround the tracing of a user's function, and say what to do if it needs concrete values.

    JAX's own error speaks of tracers, which a user who never called `jit` does not expect. So a
    note is added to that error, about `subject`, such as "the function of=".
    """
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        error.add_note(
            f"JAX compiles {subject}, so write it with jax.numpy: use jnp in place of np or math, "
            "jnp.where in place of if, and jnp.maximum in place of max"
        )
        raise


def lacks(model: object, method: str, purpose: str) -> NotDefined:
    """Return the error for an optional `method` that `model` lacks, and that `purpose` needs."""
    return NotDefined(f"{purpose} needs the method `{method}`, which {type(model).__name__} lacks")
