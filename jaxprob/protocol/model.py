"""What the engine asks of a model.

The public methods take one component and one row. The private ones are derived from them, and
those of `Parametric` from the declared fields. In private methods, unless they say otherwise, a
model is *stacked*: each array has a leading axis of `k` components, and a lone model is `k = 1`.

For speed, a model may define `block_e_step` and `block_m_step`, which take all components and many rows.
Then `log_density`, `statistics`, `m_step`, `draw` and `impute` come from those.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.functions.logspace import has_vanished, ratio
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.parameters.declared import Submodel, axis_sizes
from jaxprob.protocol.parameters.fields import settle_arguments
from jaxprob.protocol.parameters.parametric import Parametric, values_of
from jaxprob.protocol.parameters.pytree import stack, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.row_e_step import RowEStep, defines, lacks, require_method
from jaxprob.protocol.support import Support
from jaxprob.protocol.titles import titles_of
from jaxprob.runtime.errors import NotDefined, non_negative
from jaxprob.runtime.tracing import namespace


class Model(Parametric):
    """The base of every model: a frozen dataclass of arrays, and a pytree.

    For one of your own, use `pytree`, declare each array as a `parameter`, and define
    `log_density`, `statistics` and `m_step`. The other methods are optional, and a verb that needs
    one says so. Methods are traced by JAX. Each sees one component, and one row `(d,)`.

    Attributes:
        support: on your class, what rows may hold: `"real"`, the default; `"positive"`,
            `"nonnegative"`, `"unit"`, `"angle"`, `"count"`, `"direction"` or `"simplex"`.
        takes_missing: on your class, `True` if the methods deal with NaN in a row. By default a row
            may be missing only as a whole, and they never see NaN.

    >>> float(jp.Poisson([2.0]).log_density(jnp.zeros(1)))
    -2.0
    """

    support: ClassVar[str] = "real"
    takes_missing: ClassVar[bool] = False
    has_hidden_states: ClassVar[bool] = False  # its classes belong to positions, and not to rows

    def __init_subclass__(cls) -> None:
        if defines(cls, "block_e_step") and vars(cls).keys() & {
            "log_density",
            "statistics",
            "m_step",
        }:
            raise TypeError(
                f"{cls.__name__} inherits a faster form of its methods, which would ignore its "
                "own: derive it from Model, and call the other model's methods"
            )

    def __post_init__(self) -> None:
        settle_arguments(self)
        values, fields = vars(self), dataclasses.fields(self)  # type: ignore[arg-type]
        for name in (field.name for field in fields if not field.metadata.get("static")):
            values[name] = _lists_as_arrays(values[name])
        for name in (field.name for field in fields if "is_strength" in field.metadata):
            values[name] = self._for_each_component(name, values[name])

    def _for_each_component(self, name: str, strength: Any) -> Any:
        """A `strength` as the model holds it."""
        if not isinstance(strength, jax.Array | np.ndarray | np.float32 | None):
            strength = non_negative(name, strength) or None
        if strength is None:
            return None
        xp, batch = namespace(strength), self.declared_fields()[0].batch
        if getattr(strength, "shape", None) == batch and strength.dtype.kind == "f":
            return strength
        return xp.full(batch, strength, working_dtype()) if np.ndim(strength) == 0 else strength

    def fitted_columns(self) -> dict[str, list[str]]:
        """The names of the columns of the frames that it was fitted to, for `x` and `covariates`.

        Verbs refuse a frame that has other columns, or these in another order.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"visits": [1, 3]})
        >>> jp.fit(jax.random.key(0), jp.poisson(), frame).model.fitted_columns()
        {'x': ['visits']}
        """
        return {path: list(names) for path, names in titles_of(self).items()}

    def log_density(self, row: Array) -> Array:
        """The normalised log-density of `row`, as a scalar."""
        return as_stack(self).block_e_step(INCOMPLETE).infer(one_row(self, row))[0][0, 0]

    def statistics(self, row: Array) -> Any:
        """The sufficient statistics of `row`, as any pytree. They may depend on the model."""
        e_step = as_stack(self).block_e_step(INCOMPLETE)
        scores, hidden = e_step.infer(one_row(self, row))
        return e_step.finish(e_step.statistics(hidden, jnp.ones_like(scores)))

    def m_step(self, means: Any, weight: Array) -> Self:
        """The best model, from the `means` of `statistics` over rows of this total `weight`."""
        return unstack(
            as_stack(self).block_m_step(jax.tree.map(lambda mean: mean * weight, means))[0]
        )

    def draw(self, key: Array) -> Array:
        """One random row. Optional: for `sample`, and for `impute` with a key."""
        return unstack(
            as_stack(self).block_e_step().sampler(None)(key, jnp.zeros(1, jnp.int32), None)
        )

    def mean_vector(self) -> Array:
        """`(d,)`. Optional: for `mean`, and `impute` without a key. Of angles, `E[exp(1j x)]`."""
        raise lacks(self, "mean_vector", "a mean")

    def covariance_matrix(self) -> Array:
        """`(d, d)`. Optional: for `covariance`."""
        raise lacks(self, "covariance_matrix", "a covariance")

    def marginal(self, columns: Any) -> "Model":
        """The model of a tuple of columns. Optional: for `marginal` and `condition`."""
        raise lacks(self, "marginal", "a model of some of the columns")

    def condition(self, columns: Any, values: Array, rest: Any) -> "Model":
        """The model of the columns `rest`, given the `values` of `columns`. Optional."""
        raise lacks(self, "condition", "conditioning")

    def impute(self, row: Array, key: Array | None) -> Array:
        """Conditional means `(d,)`, or with a key a draw. Optional, with `takes_missing`.

        Only the entries that are missing in `row` are used.
        """
        e_step = as_stack(self).block_e_step(INCOMPLETE)
        scores, hidden = e_step.infer(one_row(self, row))
        if key is None:
            return unstack(e_step.fill(hidden, jnp.ones_like(scores)))
        return unstack(e_step.fill_at_random(key, hidden, jnp.zeros(1, jnp.int32)))

    def data_support(self) -> Any:
        """A `Support`, or a dict of them. The model need not be stacked."""
        return self.support_of_rows(axis_sizes(self.declared_fields()).get("d", 1))

    @classmethod
    def support_of_rows(cls, columns: int | None = None) -> Support:
        """Return the table that the attributes `support` and `takes_missing` describe."""
        return Support.of_table(cls.support, columns, has_whole_rows=not cls.takes_missing)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        require_method(self, "log_density", "scoring rows")
        return RowEStep(self, form.missing)

    def block_m_step(self, statistics: Any) -> tuple[Self, Diagnostics]:
        """The next model. A component that saw nothing keeps its parameters."""
        if defines(type(self), "block_e_step"):
            raise not_by_em(self)
        require_method(self, "m_step", "EM")

        def of_component(component: Self, weight: Array, sums: Any) -> tuple[Self, Array]:
            is_seen = ~has_vanished(weight)
            means = jax.tree.map(lambda total: ratio(total, weight), sums)
            following, floored = component._checked_m_step(means, weight)
            return choose(is_seen, following, component), floored * is_seen

        following, floored = jax.vmap(of_component)(self, *statistics)
        return following, Diagnostics(floored.sum())

    def _checked_m_step(self, means: Any, weight: Array) -> tuple[Self, Array]:
        """Not stacked. An estimate that breaks a constraint is a collapse, and is dropped."""
        following = self.m_step(means, weight)
        old, new = (jax.tree.map(jnp.shape, values_of(each)) for each in (self, following))
        if old != new:
            raise ValueError(f"m_step must keep the shapes {old}, and gives {new}")
        flags = [
            (field.domain.excludes(field.values) | ~jnp.isfinite(field.values)).any()
            for field in following.declared_fields()
        ]
        is_broken = jnp.stack(flags).any()
        return choose(is_broken, self, following), is_broken

    def lone_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """That of a model that is not stacked."""
        return stack(self).block_e_step(form, hard)

    def class_count(self) -> int | None:
        """How many classes a label can name. The model need not be stacked."""
        return None

    def covariate_support(self) -> Support | None:
        """The covariates that the model takes, or `None`. It need not be stacked."""
        return None

    def shifted_by(self, offsets: Values) -> Self:
        """Return the model of rows to which `offsets` have been added. Any leading axes.

        `offsets` has a `(d,)` for each part whose `Support.has_location`, and `None` for the rest.
        A model with such a support overrides this method. A wrapper hands the offsets on.
        """
        return self.map_submodels(lambda inner, own: inner.shifted_by(own), offsets)

    def map_submodels(self, function: Callable[["Model", Any], "Model"], by_part: Values) -> Self:
        """Replace each model that this one holds by `function(inner, its share of by_part)`.

        `by_part` has the structure of the data, so that only a product needs to share it out.
        """
        changes = {
            name: function(inner, by_part)
            for name, inner, domain, _ in self.declared_fields()
            if isinstance(domain, Submodel)
        }
        return self.with_parameters(changes) if changes else self

    def prior_log_density(self) -> Array | float:
        """What smoothing adds to the objective."""
        return sum((inner.prior_log_density() for inner in _inner_stacks(self).values()), 0.0)

    def weight_of_positions(self, statistics: Any) -> Array | None:
        """The weight of the positions behind `statistics`, if that measures the data's size.

        A wrapper's statistics hold those of each inner model under the name of its field.
        """
        inner = _inner_stacks(self).items()
        each = (model.weight_of_positions(_by_name(statistics)[name]) for name, model in inner)
        return next((weight for weight in each if weight is not None), None)

    def recentred_statistics(self, statistics: Any, previous: Self) -> Any:
        """The `statistics` that moved `previous` to this model, as if taken under this one."""
        before = _inner_stacks(previous)
        changes = {
            name: model.recentred_statistics(_by_name(statistics)[name], before[name])
            for name, model in _inner_stacks(self).items()
        }
        if not changes:
            return statistics
        return changes if isinstance(statistics, dict) else statistics._replace(**changes)

    def log_tails(self, row: Any) -> Any:
        """Return the `Tails` of each column at `row`. Optional: for `markov.residuals` of an HMM."""
        raise NotDefined(
            f"residuals need a distribution function, which a {type(self).__name__} lacks"
        )

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the parameters that `summary` lists, with a name for each entry. Optional.

        The model has a leading axis for each wrapper around it, which `at` knows. Its values may be
        traced, since their standard errors come from this same method. By default each declared field
        is listed under its own name.
        """
        return map(partial(at.of_field, columns=at.columns(self)), self.declared_fields())


M = TypeVar("M", bound=Model)


def plus_offset(location: Array, offset: Array | None) -> Array:
    """Add `offset` `(d,)`, if there is one, to a `location` `(..., d)`. It serves `shifted_by`."""
    return location if offset is None else location + jnp.broadcast_to(offset, location.shape)


def _inner_stacks(model: Model) -> dict[str, Model]:
    """By name, the models that a stack of wrappers holds, each as one stack."""
    return {
        name: domain.stack_of(values)
        for name, values, domain, _ in model.declared_fields()
        if isinstance(domain, Submodel)
    }


def _by_name(statistics: Any) -> Mapping[str, Any]:
    return statistics if isinstance(statistics, dict) else statistics._asdict()


def _lists_as_arrays(value: object) -> Any:
    if isinstance(value, dict):
        return {name: _lists_as_arrays(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return namespace(value).asarray(value, float)
    return value


def as_stack(model: M) -> M:
    """A stack of one. A model that was built by hand may hold Python's numbers."""
    return stack(jax.tree.map(jnp.asarray, model))


def one_row(model: Model, row: Values) -> Block:
    """The block of that row, for the E-step of `model`."""

    def as_part(support: Support, part: ArrayLike) -> Array:
        return jnp.asarray(part, None if support.values.needs_integers else float)[None]

    return Block(jax.tree.map(as_part, jax.tree.map(jnp.asarray, model).data_support(), row))


def map_models(function: Callable[..., Any], tree: Any, *others: Any, only: Any = Model) -> Any:
    """Apply `function` to each model in `tree`, innermost first, and to its likes in `others`.

    Models that are not instances of the class or protocol `only` are passed over.
    """

    def visit(node: object, *likes: Any) -> Any:
        return map_models(function, node, *likes, only=only) if isinstance(node, Model) else node

    def is_leaf(node: object) -> bool:
        is_root = any(node is root for root in (tree, *others))
        # An optional field, such as a prior, may be `None` here and an array in the others.
        return node is None or (isinstance(node, Model) and not is_root)

    inner = jax.tree.map(visit, tree, *others, is_leaf=is_leaf)
    return function(inner, *others) if isinstance(tree, Model) and isinstance(tree, only) else inner


def models_in(tree: Any, only: Any) -> list[Any]:
    """List the models in `tree`, at any depth, that are instances of the class or protocol."""
    found: list[Any] = []

    def note(model: Model) -> Model:
        found.append(model)
        return model

    map_models(note, tree, only=only)
    return found


def require_linear_in_covariates(model: M) -> M:
    """Return `model`, unless it reads covariates and cannot follow their change of basis.

    A fit would leave such a model's coefficients in its own units, and so give wrong ones.
    """
    if model.covariate_support() is None or isinstance(model, LinearInCovariates):
        return model
    if any(isinstance(field.domain, Submodel) for field in model.declared_fields()):
        return model
    raise TypeError(
        f"{type(model).__name__} takes covariates, so it must derive from "
        "jaxprob.protocol.LinearInCovariates, and define in_covariate_basis"
    )


def not_by_em(owner: object) -> ValueError:
    """The error for a verb or a wrapper that works through EM."""
    return ValueError(
        f"{type(owner).__name__} is not fitted by EM, so it takes no part in mixtures, products, "
        "streams, init, em or m_step: pass its family alone to fit"
    )
