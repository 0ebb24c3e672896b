"""The E-step that follows from a model's public methods, which take one row at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import NotDefined


def defines(model_class: type, method: str) -> bool:
    """Whether it has a method of that name other than the default, which its last base gives."""
    return sum(method in vars(base) for base in model_class.__mro__) > 1


def lacks(model: object, method: str, purpose: str) -> NotDefined:
    return NotDefined(f"{purpose} needs the method `{method}`, which {type(model).__name__} lacks")


def require_method(model: object, method: str, purpose: str) -> None:
    if not defines(type(model), method):
        raise lacks(model, method, purpose)


def mean_points(model: Any) -> Array:
    """Its `mean_vector`, in a form that can be averaged."""
    support, mean = model.data_support(), model.mean_vector()
    if isinstance(support, dict):
        return mean
    if jnp.shape(mean) != (support.shape.width,):
        raise ValueError(
            f"mean_vector must give shape {(support.shape.width,)}, not {jnp.shape(mean)}"
        )
    return as_points(mean, support)


def without_blank_rows(block: Array, support: Support) -> tuple[Array, Array]:
    """With a stand-in for each row that is wholly missing; and which rows are not."""
    is_present = ~jnp.isnan(block).all(1)
    return jnp.where(
        is_present[:, None], block, DOMAINS[support.values.domain].stand_in
    ), is_present


def as_points(values: Array, support: Support) -> Array:
    """Angles as complex numbers, which can be averaged."""
    is_angle = support.values.domain == "angle" and not jnp.iscomplexobj(values)
    return jnp.exp(1j * values) if is_angle else values


def from_points(values: Array, support: Support) -> Array:
    return jnp.angle(values) if support.values.domain == "angle" else values.real


class RowEStep(EStep):
    def __init__(self, models: Any, has_missing: bool) -> None:
        self.models, self.support, self.has_missing = models, models.data_support(), has_missing
        self.row_cost = 8 * sum(leaf.size for leaf in jax.tree.leaves(models))

    def _present(self, block: Array) -> tuple[Array, Array]:
        if self.has_missing:
            return without_blank_rows(block, self.support)
        return block, jnp.ones(len(block), bool)

    def infer(self, block: Block) -> tuple[Array, Array]:
        rows, is_present = self._present(block.values)
        scores = jax.vmap(lambda model: jax.vmap(model.log_density)(rows))(self.models)
        if scores.ndim != 2:
            raise ValueError(f"log_density must give a scalar, not shape {scores.shape[2:]}")
        return jnp.where(is_present[None], scores, 0), block.values

    def statistics(self, hidden: Array, responsibilities: Array) -> tuple[Array, Any]:
        rows, is_present = self._present(hidden)

        # Statistics that do not depend on the component are found once, and summed by a product.
        def of_component(model: Any, weights: Array) -> tuple[Array, Any]:
            def total(terms: Array) -> Array:
                return einsum("r,r...->...", weights, terms.astype(weights.dtype))

            return weights.sum(), jax.tree.map(total, jax.vmap(model.statistics)(rows))

        require_method(self.models, "statistics", "EM")
        return jax.vmap(of_component)(self.models, responsibilities * is_present[None])

    def _chosen(self, key: Array, component: Array) -> tuple[Any, Array]:
        """A model and a key for each row."""
        models = jax.tree.map(lambda array: array[component], self.models)
        return models, jax.random.split(key, len(component))

    def _inside(self, draws: Array) -> Array:
        if draws.shape[1:] != (self.support.shape.width,):
            raise ValueError(
                f"a draw must have shape {(self.support.shape.width,)}, not {draws.shape[1:]}"
            )
        if self.support.values.kind == "count":
            # -1 marks a count that int32 cannot hold.
            return jnp.where(lax.stop_gradient(draws) < 2.0**31, draws, -1)
        return DOMAINS[self.support.values.domain].clip(draws)

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        require_method(self.models, "draw", "drawing rows")
        draws = jax.vmap(lambda model, row_key: model.draw(row_key))(*self._chosen(key, component))
        return self._inside(draws)

    def fill(self, hidden: Array, responsibilities: Array) -> Array:
        if self.support.has_whole_rows:
            guesses = jnp.broadcast_to(
                jax.vmap(mean_points)(self.models)[:, None], (len(responsibilities), *hidden.shape)
            )
        else:
            require_method(self.models, "impute", "filling in a part of a row")
            each = jax.vmap(lambda model: jax.vmap(lambda row: model.impute(row, None))(hidden))
            guesses = as_points(each(self.models), self.support)
        return from_points((responsibilities[..., None] * guesses).sum(0), self.support)

    def fill_at_random(self, key: Array, hidden: Array, component: Array) -> Array:
        if self.support.has_whole_rows:
            return self.draw(key, component)
        require_method(self.models, "impute", "filling in a part of a row")
        each = jax.vmap(lambda row, model, row_key: model.impute(row, row_key))
        return self._inside(each(hidden, *self._chosen(key, component)))
