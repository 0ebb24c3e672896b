"""Checks on models, which users may build by hand."""

from typing import Any

import jax
import numpy as np

from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model, map_models, not_by_em
from jaxprob.protocol.row_e_step import defines
from jaxprob.protocol.titles import titled
from jaxprob.runtime.tracing import is_traced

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
    """`model` in the working precision and untitled, once its shapes and values are found sound."""
    if jax.tree_util.all_leaves([require_model(model)]):
        raise TypeError(f"the class {type(model).__name__} needs the decorator @jaxprob.pytree")
    model = jax.tree.map(_cast, model)
    model.check_shapes(())
    if not is_traced(model):
        jax.tree.map(np.asarray, model).check_values()
    return map_models(lambda part: titled(part, {}).with_normalized_probabilities(), model)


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
    if type(family).__hash__ in (None, object.__hash__) and jax.tree_util.all_leaves([family]):
        raise TypeError(
            f"the class {type(family).__name__} needs @dataclasses.dataclass(frozen=True), so that "
            "equal families share their compiled programs"
        )
    return family


def checked_em_family(family: Family[M]) -> Family[M]:
    """`family`, if EM fits it."""
    if not checked_family(family).is_fitted_by_em:
        raise not_by_em(family)
    return family


def checked_origin(origin: Family[M] | M, restarts: int | None) -> Family[M] | M:
    """An EM family, or a model to go on from."""
    if not isinstance(origin, Model):
        return checked_em_family(origin)
    if not (defines(type(origin), "m_step") or defines(type(origin), "block_m_step")):
        raise not_by_em(origin)
    if restarts not in (None, 1):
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
