"""The settings of JAX that the package's own code runs under."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def verb(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Lift, for this call and thread alone, the guards that users set for their own code.

    Here NaN marks a missing value and -inf an impossible one, flags multiply floats, and the host
    pads the rows and tests for convergence.
    """

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            return function(*args, **kwargs)

    return call
