"""Checks on the shapes and values of arrays of parameters, with messages for the user.

The domains in `domains.py` check a model's fields with them, and verbs check their arguments. The
checks of values need concrete arrays.

`name` is what a message calls the array. The checks of values go through
`require(name, array, is_fine, rule)`, which raises for the first entry that is not finite or not
flagged in `is_fine`.
"""

from typing import Any

import numpy as np
from jax import Array

# How far from 1 a sum may be. It is loose enough for probabilities typed to three decimals.
_SUM_TOLERANCE = 5e-3

PRECISION_ADVICE = "a model that was fitted in float64 may need jax_enable_x64 to be used too"
"""The end of the message for a model that rounding to float32 may have broken."""


def require_shape(
    name: str, array: Array | np.ndarray, batch: tuple[int, ...], *axes: int | str
) -> None:
    """Raise unless `array` has shape `(*batch, *axes)`. A named axis may have any positive size.

    `batch` is the leading axes, such as one for the components. An axis given as a string, such as
    `"d"`, is a named one. The message calls the array `name`.
    """
    wanted = (*batch, *axes)
    if array.ndim != len(wanted) or any(
        size == 0 if isinstance(want, str) else size != want
        for size, want in zip(array.shape, wanted, strict=True)
    ):
        shape = str(wanted).replace("'", "")
        raise ValueError(
            f"{name} must have shape {shape}, not {array.shape}; "
            "a batch of models goes through jax.vmap"
        )


def require(name: str, array: Any, is_fine: Any, rule: str, may_be_infinite: bool = False) -> None:
    """Raise unless every entry of `array` is finite and flagged in `is_fine`.

    The message says that `name` must be `rule`, and gives the first entry that is not. With
    `may_be_infinite`, infinities pass, but NaN still does not.
    """
    is_bad = ~(is_fine & (~np.isnan(array) if may_be_infinite else np.isfinite(array)))
    if is_bad.any():
        index = tuple(map(int, np.argwhere(np.atleast_1d(is_bad))[0]))
        raise ValueError(
            f"{name} must be {rule}, but is {np.atleast_1d(array)[index]:g} at {index}"
        )


def require_distributions(name: str, probs: Any) -> None:
    """Raise unless the last axis holds probabilities that sum to 1."""
    require(name, probs, probs >= 0, "at least 0")
    total = probs.sum(-1)
    require(f"the sum of {name}", total, abs(total - 1) <= _SUM_TOLERANCE, "1")


def require_covariances(name: str, matrices: np.ndarray) -> None:
    """Raise unless the last two axes hold symmetric positive definite matrices."""
    variances = np.diagonal(matrices, axis1=-2, axis2=-1).astype(float)
    require(f"the diagonal of {name}", variances, variances > 0, "positive")
    # The tests are made on the correlations, so that the columns' units do not matter.
    correlations = matrices / np.sqrt(variances[..., None] * variances[..., None, :])
    is_symmetric = abs(correlations - correlations.swapaxes(-1, -2)) < 0.01
    require(name, matrices, is_symmetric, "finite and symmetric")
    try:
        np.linalg.cholesky(correlations)
    except np.linalg.LinAlgError:
        advice = f"; {PRECISION_ADVICE}" * (matrices.dtype == np.float32)
        raise ValueError(f"{name} must be positive definite{advice}") from None
