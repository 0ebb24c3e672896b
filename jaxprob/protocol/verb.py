"""What every public function does on entry."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from jaxprob.protocol.titles import frame_titles, require_titles, titles_of
from jaxprob.runtime.errors import require_static
from jaxprob.runtime.printing import showing_compilations
from jaxprob.runtime.program_keys import settings_read_once

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def verb(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Lift, for this call and thread alone, the guards that users set for their own code.

    Here NaN marks a missing value and -inf an impossible one, flags multiply floats, and the host
    pads the rows and tests for convergence. Frames must have the columns of any model passed.
    """
    names = list(inspect.signature(function).parameters)
    takes_data = "x" in names or "covariates" in names

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        require_static("progress", kwargs.get("progress"))
        if takes_data:
            _require_fitted_columns(dict(zip(names, args, strict=False)) | kwargs)
        with (
            guards_lifted(),
            settings_read_once(),
            showing_compilations(bool(kwargs.get("progress"))),
        ):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def guards_lifted() -> Iterator[None]:
    """In this thread."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _require_fitted_columns(arguments: dict[str, Any]) -> None:
    x, covariates = arguments.pop("x", None), arguments.pop("covariates", None)
    # A schema finds its own columns by name.
    for titles in filter(None, map(titles_of, arguments.values())):
        if arguments.get("schema") is None:
            require_titles(titles, frame_titles(x, covariates))
