"""Free parameters that move a model everywhere but at its fixed entries.

A model's *free parameters* are unconstrained numbers that move it, and are zero at the model itself
(`Model.moved_by_free`). `Restricted` is a wrapper whose own free parameters obey a `Restriction`.
`ascent.py`, `unconstrain`, `fit_gradient` and the standard errors all work in those. It does so in
three ways, which follow the kind of field:

- A field that is wholly fixed gets no free parameters.
- A field that is partly fixed moves as usual, and its fixed entries are then restored. Some of its
  free parameters are thus idle or redundant, which does a gradient method no harm.
- The intercepts and coefficients of a regression, on covariates or on lags, are *coupled*. A fit
  holds them in whitened coordinates, where each is a blend of the user's entries. Their free
  parameters are projected on the directions that leave the user's fixed entries alone.

A `basis` converts whitened coefficients back to the user's units. A field's *path* is its name
after those of the wrappers around it, which is also the name of its free parameters.
"""

import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxprob.data.transforms.basis import out_of
from jaxprob.fitting.restricted.exact import Wrapper
from jaxprob.numerics.algebra.linalg import matmul, svd
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Fixed
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.limits import require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis
from jaxprob.protocol.capabilities import Adjusted, LinearInCovariates, WhitensLags
from jaxprob.protocol.model import Model, map_models
from jaxprob.protocol.parameters.free import free_shapes
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.parameters.restriction import Restriction, array_fields, inner_models
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import without_gradient

# The most coupled parameters. Their projection is a dense matrix, which is decomposed at each step.
_MOST_COUPLED = 2048


@pytree
class Restricted(Wrapper, Adjusted):
    """A `model` whose free parameters leave its `fixed` entries as they are."""

    model: Any
    fixed: Restriction
    projection: Array  # (coupled, coupled): on the moves of the coupled fields that are allowed

    def moved_by_free(self, free: Free) -> Self:
        """Return the wrapper of the model that these free parameters lead to. Zeros give this one.

        The parameters have the names that the inner model gives them.
        """
        coupled = _coupled_fields(self.model, self.fixed)
        shapes = free_shapes(self.model)
        moves, unravel = ravel_pytree({path: free(path, shapes[path]) for path in coupled})
        projected = unravel(matmul(self.projection, moves)) if coupled else {}

        def allowed(path: str, shape: tuple[int, ...]) -> Array:
            """Return the free parameters of one field of the inner model."""
            if path in projected:
                return projected[path]
            is_still = path in self.fixed.whole
            return jnp.zeros(shape, working_dtype()) if is_still else free(path, shape)

        moved = self.model.moved_by_free(allowed)
        # Whitened arrays do not hold the user's entries, so there the projection alone must serve.
        whitened = [path for path, is_whitened in coupled.items() if is_whitened]
        restored = self.fixed.without(whitened).restored(moved, self.model)
        return self.with_parameters({"model": restored})

    def plain_form(self) -> Model:
        """Return the inner model, which is what users see."""
        return self.model


@program
def restricted(model: Model, fixed: Restriction, basis: Basis | None) -> Restricted:
    """Return `model` in the wrapper whose free parameters obey `fixed`.

    `model` has whitened covariates if there is a `basis`, and `fixed` speaks of the user's units.
    The projection removes the moves that change a fixed entry there, which are spanned by the
    gradients of those entries.
    """
    shapes, still = free_shapes(model), without_gradient(model)
    coupled = {path: shapes[path] for path in _coupled_fields(model, fixed)}
    size = sum(map(math.prod, coupled.values()))
    require_size("the coefficients beside a fixed one", size, _MOST_COUPLED, "fix all of them")
    identity = jnp.eye(size, dtype=working_dtype())
    if not size:
        return Restricted(model, fixed, identity)
    zeros, unravel = ravel_pytree({path: jnp.zeros(shape) for path, shape in coupled.items()})

    def fixed_entries(vector: Array) -> Array:
        """Return the coupled fields in the user's units, flat, with zeros for the free entries."""
        moves = unravel(vector)
        moved = still.moved_by_free(lambda path, shape: moves.get(path, jnp.zeros(shape)))
        plain = map_models(lambda inner: inner.plain_form(), moved, only=Adjusted)
        fields = array_fields(out_of(basis, plain))
        masks = {path: fixed.masks.get(path, path in fixed.whole) for path in coupled}
        return ravel_pytree({path: fields[path].values * masks[path] for path in coupled})[0]

    gradients = jax.jacfwd(fixed_entries)(zeros)
    lengths = abs(gradients).max(1, keepdims=True)
    # Each fixed entry that can move at all forbids one direction, however near it is to another's.
    is_forbidden = jnp.arange(size) < (lengths > 0).sum()
    forbidden = svd(ratio(gradients, lengths))[2] * is_forbidden[:, None]
    return Restricted(model, fixed, identity - matmul(forbidden.T, forbidden))


def models_by_prefix(model: Model, prefix: str = "") -> Iterator[tuple[str, Model]]:
    """Yield `model` and every model inside it, each after the prefix of its fields' paths."""
    yield prefix, model
    for name, inner in inner_models(model).items():
        yield from models_by_prefix(inner, f"{prefix}{name}.")


def _coupled_fields(model: Model, fixed: Restriction) -> dict[str, bool]:
    """Return the paths of the fields that need the projection, and whether each is held whitened.

    They are the unbounded fields of each regression in which those are neither all free nor all
    fixed.
    """
    coupled: dict[str, bool] = {}
    for prefix, inner in models_by_prefix(model):
        if not isinstance(inner, LinearInCovariates | WhitensLags):
            continue
        paths = {
            prefix + name
            for name, _, domain, _ in inner.declared_fields()
            if domain.is_unbounded
            and not isinstance(domain, Fixed)
            and name not in inner_models(inner)
        }
        if paths & {*fixed.whole, *fixed.masks} and not paths <= set(fixed.whole):
            coupled |= dict.fromkeys(
                sorted(paths), isinstance(inner, LinearInCovariates | Adjusted)
            )
    return coupled
