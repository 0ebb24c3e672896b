"""Checks on the models and the families that users pass, and may have built by hand.

The public functions call these on entry, and go on with what they return. A *family* says what to
fit, as `gaussian()` does, and a *model* holds parameters. A model's *titles* are the names of the
columns that it was fitted to. They are static data, so they would make programs compile anew.
"""

from typing import Any

import jax
import numpy as np

from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model, map_models, not_by_em
from jaxprob.protocol.posteriors import predictive
from jaxprob.protocol.row_e_step import defines
from jaxprob.protocol.titles import titled
from jaxprob.runtime.tracing import is_traced

# Hints for a `Fit`, a `Selection` or an estimator that is passed in place of its model. Some of
# those classes lie in higher layers, so each is recognised by an attribute.
_HOLDERS = {"model": "pass fit.model", "best": "pass its .best.model", "model_": "pass its .model_"}


def require_model(model: Any) -> Model:
    """Return `model` if it is a `Model`, batched or not. Otherwise raise, with a hint.

    The hint is for a user who passed a result that holds a model, such as a `Fit`, or a family that
    has yet to be fitted.
    """
    if not isinstance(model, Model):
        hints = (hint for name, hint in _HOLDERS.items() if hasattr(model, name))
        hint = next(hints, "fit a family first")
        raise TypeError(f"expected a model, not a {type(model).__name__}: {hint}")
    return model


def checked_model(model: M) -> M:
    """Check one model, and return it in the form that compiled programs take.

    Its shapes are always checked, and its values unless they are traced. The result is in the
    working precision, its probabilities sum to 1, and it has no titles (see `titles.py`).
    """
    # JAX takes an object of a class that it does not know for one leaf.
    if jax.tree_util.all_leaves([require_model(model)]):
        raise TypeError(f"the class {type(model).__name__} needs the decorator @jaxprob.pytree")
    model = jax.tree.map(_cast, model)
    model.check_shapes(())
    if not is_traced(model):
        jax.tree.map(np.asarray, model).check_values()
    return map_models(lambda part: titled(part, {}).with_normalized_probabilities(), model)


def checked_distribution(model: Model) -> Any:
    """Check one model, and return it as the distribution of a new row.

    That is the model itself, unless it holds a posterior, which is then averaged over.
    """
    return predictive(checked_model(model))


def checked_family(family: Family[M]) -> Family[M]:
    """Return `family` if it is a `Family` that can key a compiled program, and otherwise raise.

    Such a family is hashed by its value, or else is a pytree. The errors give hints for the usual
    slips, such as passing the class, a model, or a result that holds a family.
    """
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
    """Return `family` if EM fits it, and otherwise raise.

    Mixtures, products and the solvers of EM call this. A family such as `ica`, which has only a
    solver of its own, is refused.
    """
    if not checked_family(family).is_fitted_by_em:
        raise not_by_em(family)
    return family


def checked_origin(origin: Family[M] | M, restarts: int | None) -> Family[M] | M:
    """Check what a fit starts from: an EM family, or a model with an M-step and only one start.

    `origin` is that family or model. Return the family, or the model as `checked_model` gives it.
    `restarts` is the number of starts that the user asked for, or `None`.
    """
    if not isinstance(origin, Model):
        return checked_em_family(origin)
    if not (defines(type(origin), "m_step") or defines(type(origin), "block_m_step")):
        raise not_by_em(origin)
    if restarts not in (None, 1):
        raise ValueError("a model is one start: pass its family to use restarts")
    return checked_model(origin)


def _cast(leaf: Any) -> Any:
    """Return one leaf of a model as an array in the working precision, with no weak type.

    Models of one shape then share compiled programs, however they were built. A JAX array stays
    one, unless it is replicated over several devices. All else becomes NumPy's.
    """
    dtype = working_dtype()
    # A copy on each device of a mesh would tie every program that takes it to that mesh.
    is_concrete = isinstance(leaf, jax.Array) and not is_traced(leaf)
    if is_concrete and len(leaf.devices()) > 1 and leaf.is_fully_replicated:
        return np.asarray(leaf, dtype)
    if isinstance(leaf, jax.Array):
        return leaf if leaf.dtype == dtype and not leaf.aval.weak_type else leaf.astype(dtype)
    return np.asarray(leaf, dtype)
