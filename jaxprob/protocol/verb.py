"""The decorator `@verb`, which holds what the public functions, or *verbs*, share on entry.

A model that was fitted to a data frame remembers the names of its columns, as its *titles*
(`titles.py`). A verb refuses a frame with other columns, since it would match them by position.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from jaxprob.protocol.named import names_in
from jaxprob.protocol.parameters.choices import with_positions
from jaxprob.protocol.titles import frame_titles, require_titles, titles_of
from jaxprob.runtime.errors import require_static
from jaxprob.runtime.numeric_options import HasOptions
from jaxprob.runtime.printing import showing_compilations
from jaxprob.runtime.program_keys import settings_read_once

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def verb(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a public function, so that it runs under the settings that the package needs.

    For this call and thread alone, it lifts the guards that users set in JAX for their own code.
    Here NaN marks a missing value and -inf an impossible one, flags multiply floats, and the host
    pads the rows and tests for convergence.

    It also checks that frames have the columns of any model that is passed, finds the covariates
    that a family names, reads the settings that key compiled programs only once, and with
    `progress=` shows what is being compiled.
    """
    names = list(inspect.signature(function).parameters)
    takes_data = "x" in names or "covariates" in names

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        """Check `progress` and the columns of any frames, and run the verb under its settings."""
        require_static("progress", kwargs.get("progress"))
        if takes_data:
            arguments = dict(zip(names, args, strict=False)) | kwargs
            if known := names_in(arguments.get("covariates")):
                args, kwargs = _with_chosen_positions(args, kwargs, known)
            _require_fitted_columns(arguments)
        with (
            guards_lifted(),
            settings_read_once(),
            showing_compilations(bool(kwargs.get("progress"))),
        ):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def guards_lifted() -> Iterator[None]:
    """Turn off JAX's strict promotion and its checks of NaN, inf and transfers, in this thread.

    Users may set those for their own code. The package marks missing values with NaN and impossible
    ones with -inf, multiplies floats by flags, and moves arrays between host and device.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _with_chosen_positions(args: Any, kwargs: Any, names: list[Any]) -> Any:
    """Return a verb's arguments, with each family's chosen covariates found among these `names`."""

    def resolved(argument: Any) -> Any:
        return with_positions(argument, names) if isinstance(argument, HasOptions) else argument

    return tuple(map(resolved, args)), {name: resolved(each) for name, each in kwargs.items()}


def _require_fitted_columns(arguments: dict[str, Any]) -> None:
    """Raise if `x` or `covariates` is a frame whose columns differ from those of a model.

    `arguments` holds all those of a verb, by name. Any of them may be a model or a `Fit`.
    """
    x, covariates = arguments.pop("x", None), arguments.pop("covariates", None)
    for titles in filter(None, map(titles_of, arguments.values())):
        # A schema finds its own columns by name, so their order does not matter.
        if arguments.get("schema") is None:
            require_titles(titles, frame_titles(x, covariates))
