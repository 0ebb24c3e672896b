"""The E-step of a model that is written at the row level, and helpers for such models.

A model at the row level sees one component and one row `(d,)`. `RowEStep` maps its methods over a
stack of `k` components, which it holds as `models`, and a block of rows. It is the default of
`Model.block_e_step`. `support` describes the data, and `has_missing` says whether blocks may hold
NaN. The methods are those of `EStep`:

- `infer` gives the log-densities `(k, rows)`, and as `hidden` just the block's values `(rows, d)`.
- `statistics` sums over the rows for the M-step. `responsibilities` `(k, rows)` is the weight that
  each component takes from each row.
- `draw` gives random rows, each from the component that `component` `(rows,)` indexes.
- `fill` and `fill_at_random` give rows `(rows, d)` from which `impute` takes the missing entries.

Angles cannot be averaged as numbers. So wherever means are mixed, values are held as *points*: an
angle becomes the complex number `exp(1j x)`, and any other value stays as it is.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import lacks


def defines(model_class: type, method: str) -> bool:
    """Return whether the class or one of its bases overrides the protocol's default of `method`.

    The default is one definition among the bases, so an override is a second.

    The engine learns from this at which level a model is written, and which optional methods it
    has.
    """
    return sum(method in vars(base) for base in model_class.__mro__) > 1


def require_method(model: object, method: str, purpose: str) -> None:
    """Raise unless the class of `model` overrides `method`, which `purpose` needs."""
    if not defines(type(model), method):
        raise lacks(model, method, purpose)


def mean_points(model: Any) -> Array:
    """Return the `mean_vector` `(d,)` of one component as points, after checking its shape.

    Mixtures average these, and `fill` takes them as guesses. A product, whose support is a dict,
    has its mean passed on unchecked, since that is made of the points of its parts.
    """
    support, mean = model.data_support(), model.mean_vector()
    if isinstance(support, dict):
        return mean
    if jnp.shape(mean) != (support.shape.width,):
        raise ValueError(
            f"mean_vector must give shape {(support.shape.width,)}, not {jnp.shape(mean)}"
        )
    return as_points(mean, support)


def without_blank_rows(block: Array, support: Support) -> tuple[Array, Array]:
    """Return `block` `(rows, d)` with stand-ins for wholly missing rows, and which are not missing.

    A stand-in is a finite constant from the support's domain, so that row methods need not deal
    with NaN. The caller masks their results by the flags `(rows,)`.
    """
    is_present = ~jnp.isnan(block).all(1)
    return jnp.where(
        is_present[:, None], block, DOMAINS[support.values.domain].stand_in
    ), is_present


def as_points(values: Array, support: Support) -> Array:
    """Return angles as complex numbers, which can be averaged, and other values as they are."""
    is_angle = support.values.domain == "angle" and not jnp.iscomplexobj(values)
    return jnp.exp(1j * values) if is_angle else values


def from_points(values: Array, support: Support) -> Array:
    """Undo `as_points`. Other values lose the zero imaginary part that they get beside angles."""
    return jnp.angle(values) if support.values.domain == "angle" else values.real


class RowEStep(EStep):
    """The E-step of the stack `models`, made by mapping their row methods over components and rows.

    `has_missing` says whether blocks may hold NaN. What `infer` gives as hidden is just the block's
    values. A wholly missing row scores zero, and adds nothing to the statistics.
    """

    def __init__(self, models: Any, has_missing: bool) -> None:
        """Hold the stack, and estimate from its size how many numbers a row needs in a block."""
        self.models, self.support, self.has_missing = models, models.data_support(), has_missing
        self.row_cost = 8 * sum(leaf.size for leaf in jax.tree.leaves(models))

    def _present(self, block: Array) -> tuple[Array, Array]:
        """Return the rows `(rows, d)`, and flags `(rows,)` for those that are not wholly missing.

        The others hold a finite stand-in, so that the model's methods need not deal with them.
        """
        if self.has_missing:
            return without_blank_rows(block, self.support)
        return block, jnp.ones(len(block), bool)

    def infer(self, block: Block) -> tuple[Array, Array]:
        """Map `log_density` over the components and the rows. A wholly missing row scores zero.

        The second result is the `hidden` that the other methods take: the values, with any NaN.
        """
        rows, is_present = self._present(block.values)
        scores = jax.vmap(lambda model: jax.vmap(model.log_density)(rows))(self.models)
        if scores.ndim != 2:
            raise ValueError(f"log_density must give a scalar, not shape {scores.shape[2:]}")
        return jnp.where(is_present[None], scores, 0), block.values

    def statistics(self, hidden: Array, responsibilities: Array) -> tuple[Array, Any]:
        """Return each component's total weight `(k,)`, and its weighted sums of `statistics`.

        A wholly missing row counts for nothing. `Model.block_m_step` divides the sums by the
        weight, to get the means that the model's `m_step` takes.
        """
        rows, is_present = self._present(hidden)

        # Statistics that do not depend on the component are found once, and summed by a product.
        def of_component(model: Any, weights: Array) -> tuple[Array, Any]:
            """Return one component's total weight and its sums, under its `weights` `(rows,)`."""

            def total(terms: Array) -> Array:
                """Sum one statistic `terms` `(rows, ...)` over the rows, under the weights."""
                return einsum("r,r...->...", weights, terms.astype(weights.dtype))

            return weights.sum(), jax.tree.map(total, jax.vmap(model.statistics)(rows))

        require_method(self.models, "statistics", "EM")
        return jax.vmap(of_component)(self.models, responsibilities * is_present[None])

    def _chosen(self, key: Array, component: Array) -> tuple[Any, Array]:
        """Return the component `component[i]` and a key for each row `i`, along a first axis.

        A row method that draws can then be mapped over both.
        """
        models = jax.tree.map(lambda array: array[component], self.models)
        return models, jax.random.split(key, len(component))

    def _inside(self, draws: Array) -> Array:
        """Check the shape of `draws` `(rows, d)`, and undo any rounding out of the support.

        They come from the model's own `draw` or `impute`. Rounding can put one just outside its
        range, as when a positive value underflows to 0, and it would then not be valid data.
        """
        if draws.shape[1:] != (self.support.shape.width,):
            raise ValueError(
                f"a draw must have shape {(self.support.shape.width,)}, not {draws.shape[1:]}"
            )
        if self.support.values.kind == "count":
            # -1 marks a count that int32 cannot hold.
            return jnp.where(lax.stop_gradient(draws) < 2.0**31, draws, -1)
        return DOMAINS[self.support.values.domain].clip(draws)

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Return rows `(rows, d)`, each from the `draw` of its own component, for `sample`.

        A model at the row level reads no `covariates`. `_inside` checks the draws, and clips any
        that rounding put outside the support.
        """
        require_method(self.models, "draw", "drawing rows")
        draws = jax.vmap(lambda model, row_key: model.draw(row_key))(*self._chosen(key, component))
        return self._inside(draws)

    def fill(self, hidden: Array, responsibilities: Array) -> Array:
        """Average the components' guesses under the responsibilities.

        If rows are missing only as a whole, a component's guess is its mean. Otherwise it comes
        from the model's `impute`.
        """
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
        """Draw whole rows if only those can be missing, and otherwise ask the model's `impute`."""
        if self.support.has_whole_rows:
            return self.draw(key, component)
        require_method(self.models, "impute", "filling in a part of a row")
        each = jax.vmap(lambda row, model, row_key: model.impute(row, row_key))
        return self._inside(each(hidden, *self._chosen(key, component)))
