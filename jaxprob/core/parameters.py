"""Checks on models, which users may build by hand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxprob.core.protocol import Family, M, Model, map_models, not_by_em
from jaxprob.core.pytree import is_traced, working_dtype

# Loose enough for probabilities typed to three decimals.
_SUM_TOLERANCE = 5e-3
PRECISION_ADVICE = "a model that was fitted in float64 may need jax_enable_x64 to be used too"
# Where results and estimators keep their model, by an attribute that marks each.
_HOLDERS = {"model": "pass fit.model", "best": "pass its .best.model", "model_": "pass its .model_"}


def require_model(model: Any) -> Model:
    """`model`, if it is one or a batch of them."""
    if not isinstance(model, Model):
        hints = (hint for name, hint in _HOLDERS.items() if hasattr(model, name))
        hint = next(hints, "fit a family first")
        raise TypeError(f"expected a model, not a {type(model).__name__}: {hint}")
    return model


def checked_model(model: M) -> M:
    """`model` in the working precision, once its shapes and any concrete values are found sound."""
    model = jax.tree.map(_cast, require_model(model))
    model._check(())
    if not is_traced(model):
        jax.tree.map(np.asarray, model)._check_values()
    return map_models(lambda own: own._normalized(), model)


def excess_of(total: Any, rounding: float = 1e-6) -> Any:
    """What to divide by, for a `total` that should be 1; `None` if that is known to be so."""
    is_off = abs(total - 1) > rounding
    if is_traced(total):
        return lax.stop_gradient(jnp.where(is_off, total, 1))
    return np.where(is_off, total, 1).astype(working_dtype()) if is_off.any() else None


def normalized(probs: Any, axes: int = 1) -> Any:
    """`probs`, summing to 1 over the last `axes`. Gradients take the sum as a constant."""
    own = probs if is_traced(probs) else np.asarray(probs)
    excess = excess_of(own.sum(tuple(range(-axes, 0)), keepdims=True))
    return probs if excess is None else own / excess


def checked_family(family: Family[M]) -> Family[M]:
    """`family`, if it is one."""
    if not isinstance(family, Family):
        if isinstance(family, type) and issubclass(family, Family):
            raise TypeError(f"expected a family: call it, as {family.__name__}(...)")
        hint = "; pass its .family" if hasattr(family, "family") else ""
        hint = "; to go on from a model, use em" if isinstance(family, Model) else hint
        raise TypeError(
            f"expected a family such as gaussian(), not a {type(family).__name__}{hint}"
        )
    return family


def checked_em_family(family: Family[M]) -> Family[M]:
    """`family`, if EM fits it."""
    if not checked_family(family)._is_em:
        raise not_by_em(family)
    return family


def checked_origin(origin: Family[M] | M, restarts: int) -> Family[M] | M:
    """An EM family, or a model to go on from."""
    if not isinstance(origin, Model):
        return checked_em_family(origin)
    if type(origin)._m_step is Model._m_step:
        raise not_by_em(origin)
    if restarts != 1:
        raise ValueError("a model is one start: pass its family to use restarts")
    return checked_model(origin)


def _cast(leaf: Any) -> Any:
    dtype = working_dtype()
    # A copy on each device of a mesh would tie every program that takes it to that mesh.
    is_concrete = isinstance(leaf, jax.Array) and not is_traced(leaf)
    if is_concrete and len(leaf.devices()) > 1 and leaf.is_fully_replicated:
        return np.asarray(leaf, dtype)
    if isinstance(leaf, jax.Array):
        return leaf if leaf.dtype == dtype and not leaf.aval.weak_type else leaf.astype(dtype)
    return np.asarray(leaf, dtype)


def require_shape(name: str, array: Any, batch: tuple[int, ...], *axes: int | str) -> None:
    """Raise unless `array` has shape `(*batch, *axes)`. A named axis may have any positive size."""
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


def require(name: str, array: Any, is_fine: Any, rule: str) -> None:
    """Raise, naming the first entry of `array` that is not finite and fine."""
    is_bad = ~(is_fine & np.isfinite(array))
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


def require_covariances(name: str, matrices: Any) -> None:
    """Raise unless the last two axes hold symmetric positive definite matrices."""
    variances = np.diagonal(matrices, axis1=-2, axis2=-1).astype(float)
    require(f"the diagonal of {name}", variances, variances > 0, "positive")
    correlations = matrices / np.sqrt(variances[..., None] * variances[..., None, :])
    is_symmetric = abs(correlations - correlations.swapaxes(-1, -2)) < 0.01
    require(name, matrices, is_symmetric, "finite and symmetric")
    try:
        np.linalg.cholesky(correlations)
    except np.linalg.LinAlgError:
        advice = f"; {PRECISION_ADVICE}" * (matrices.dtype == np.float32)
        raise ValueError(f"{name} must be positive definite{advice}") from None
