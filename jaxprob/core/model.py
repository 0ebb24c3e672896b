"""What the engine asks of a model.

The public methods take one component and one row. The private ones are derived from them and from
the declared fields. In those, unless they say otherwise, a model is *stacked*: each array has a
leading axis of `k` components, and a lone model is `k = 1`.

For speed, a model may define `_e_step` and `_m_step`, which take all components and many rows.
Then `log_density`, `statistics`, `m_step`, `draw` and `impute` come from those.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Block, Values
from jaxprob.core.declared import Declared, Submodel, axis_sizes, check_shapes, declared_fields
from jaxprob.core.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard
from jaxprob.core.pytree import stack, unstack
from jaxprob.core.result import Diagnostics
from jaxprob.core.row_e_step import RowEStep, defines, lacks, require_method
from jaxprob.core.support import Support
from jaxprob.core.titles import titles_of
from jaxprob.core.tracing import namespace
from jaxprob.numerics.bijectors import Free
from jaxprob.numerics.branching import choose
from jaxprob.numerics.logspace import has_vanished, ratio


class Model:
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

    support: ClassVar[str]
    takes_missing: ClassVar[bool]
    _has_states: ClassVar[bool] = False  # its classes belong to positions, and not to rows

    def __init_subclass__(cls) -> None:
        if defines(cls, "_e_step") and vars(cls).keys() & {"log_density", "statistics", "m_step"}:
            raise TypeError(
                f"{cls.__name__} inherits a faster form of its methods, which would ignore its "
                "own: derive it from Model, and call the other model's methods"
            )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if not field.metadata.get("static"):
                object.__setattr__(self, field.name, _lists_as_arrays(getattr(self, field.name)))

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
        return as_stack(self)._e_step(INCOMPLETE).infer(one_row(self, row))[0][0, 0]

    def statistics(self, row: Array) -> Any:
        """The sufficient statistics of `row`, as any pytree. They may depend on the model."""
        e_step = as_stack(self)._e_step(INCOMPLETE)
        scores, hidden = e_step.infer(one_row(self, row))
        return e_step.finish(e_step.statistics(hidden, jnp.ones_like(scores)))

    def m_step(self, means: Any, weight: Array) -> Self:
        """The best model, from the `means` of `statistics` over rows of this total `weight`."""
        return unstack(as_stack(self)._m_step(jax.tree.map(lambda mean: mean * weight, means))[0])

    def draw(self, key: Array) -> Array:
        """One random row. Optional: for `sample`, and for `impute` with a key."""
        return unstack(as_stack(self)._e_step().sampler(None)(key, jnp.zeros(1, jnp.int32), None))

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
        e_step = as_stack(self)._e_step(INCOMPLETE)
        scores, hidden = e_step.infer(one_row(self, row))
        if key is None:
            return unstack(e_step.fill(hidden, jnp.ones_like(scores)))
        return unstack(e_step.fill_at_random(key, hidden, jnp.zeros(1, jnp.int32)))

    def units(self) -> Mapping[str, Array]:
        """By name, about a standard deviation for each `"real"` parameter. Optional; by default 1.

        With it, `unconstrain`, `standard_errors` and acceleration suit data in any units.
        """
        return {}

    def _declared(self) -> list[Declared]:
        """Its fields. A model whose domains depend on its options gives them `refined`."""
        return declared_fields(self)

    def _holding_parameters(self, parameters: dict[str, Any]) -> Self:
        """With new values for those of its `_declared` fields."""
        return dataclasses.replace(self, **parameters)  # type: ignore[type-var]

    def _support(self) -> Any:
        """A `Support`, or a dict of them. The model need not be stacked."""
        return Support.of_model_class(type(self), axis_sizes(self._declared()).get("d", 1))

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        require_method(self, "log_density", "scoring rows")
        return RowEStep(self, form.missing)

    def _m_step(self, statistics: Any) -> tuple[Self, Diagnostics]:
        """The next model. A component that saw nothing keeps its parameters."""
        if defines(type(self), "_e_step"):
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
        old, new = (jax.tree.map(jnp.shape, _values(model)) for model in (self, following))
        if old != new:
            raise ValueError(f"m_step must keep the shapes {old}, and gives {new}")
        flags = [
            (field.domain.excludes(field.values) | ~jnp.isfinite(field.values)).any()
            for field in following._declared()
        ]
        is_broken = jnp.stack(flags).any()
        return choose(is_broken, self, following), is_broken

    def _lone_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """That of a model that is not stacked."""
        return stack(self)._e_step(form, hard)

    def _check(self, batch: tuple[int, ...]) -> None:
        """Raise unless the arrays have leading axes `batch` and agree in shape."""
        check_shapes(self._declared(), batch)

    def _check_values(self) -> None:
        """Raise unless the arrays, here NumPy ones with any leading axes, are valid parameters."""
        for field in self._declared():
            field.check_values()

    def _classes(self) -> int | None:
        """How many classes a label can name. The model need not be stacked."""
        return None

    def _covariates(self) -> Support | None:
        """The covariates that the model takes, or `None`. It need not be stacked."""
        return None

    def _normalized(self) -> Self:
        """With its probabilities, and not an inner model's, summing to 1. Any leading axes."""
        sums = [field for field in self._declared() if field.domain.summed_axes]
        changes = {field.name: field.normalized() for field in sums}
        return self._holding_parameters(changes) if changes else self

    def _log_prior(self) -> Array | float:
        """What smoothing adds to the objective."""
        return sum((inner._log_prior() for inner in _inner_stacks(self).values()), 0.0)

    def _positions(self, statistics: Any) -> Array | None:
        """The weight of the positions behind `statistics`, if that measures the data's size.

        A wrapper's statistics hold those of each inner model under the name of its field.
        """
        inner = _inner_stacks(self).items()
        each = (model._positions(_by_name(statistics)[name]) for name, model in inner)
        return next((weight for weight in each if weight is not None), None)

    def _parameter_count(self) -> float:
        """Free parameters of all components together."""
        return sum(field.domain.free_count(field.values) for field in self._declared())

    def _recentred(self, statistics: Any, previous: Self) -> Any:
        """The `statistics` that moved `previous` to this model, as if taken under this one."""
        before = _inner_stacks(previous)
        changes = {
            name: model._recentred(_by_name(statistics)[name], before[name])
            for name, model in _inner_stacks(self).items()
        }
        if not changes:
            return statistics
        return changes if isinstance(statistics, dict) else statistics._replace(**changes)

    def _information(self) -> Mapping[str, Array]:
        """By name, how much one row tells of a field, if not 1. Its axes are the field's first."""
        return {}

    def _standardized(self, change: Self) -> Self:
        """A `change` to the arrays, in the standard errors of one row with nothing hidden.

        Acceleration measures steps by it. A rough one serves, if it is linear in `change`.
        """
        changes = _values(change)
        found = {
            name: domain.standardize(values, changes[name])
            for name, values, domain, _ in self._declared()
        }
        scales = [(name, 1 / unit) for name, unit in _units(self).items()]
        scales += [(name, jnp.sqrt(share)) for name, share in self._information().items()]
        for name, scale in scales:
            found[name] = jax.tree.map(partial(_times, scale), found[name])
        return self._holding_parameters(found)

    def _moved(self, change: Self) -> Self:
        """With as much of `change` added to the arrays as their constraints allow."""
        changes = _values(change)
        return self._holding_parameters(
            {
                name: domain.add(values, changes[name])
                for name, values, domain, _ in self._declared()
            }
        )

    def _constrain(self, free: Free) -> Self:
        """The valid model that free parameters map to; zeros give this one. Any leading axes."""
        units = _units(self)
        return self._holding_parameters(
            {
                name: domain.constrain(free, name, values, units.get(name, 1))
                for name, values, domain, _ in self._declared()
            }
        )


M = TypeVar("M", bound=Model)


def _values(model: Model) -> dict[str, Any]:
    return {field.name: field.values for field in model._declared()}


def _inner_stacks(model: Model) -> dict[str, Model]:
    """By name, the models that a stack of wrappers holds, each as one stack."""
    return {
        name: domain.stack_of(values)
        for name, values, domain, _ in model._declared()
        if isinstance(domain, Submodel)
    }


def _by_name(statistics: Any) -> Mapping[str, Any]:
    return statistics if isinstance(statistics, dict) else statistics._asdict()


def _units(model: Model) -> Mapping[str, Array]:
    """`units`, for any leading axes, each with as many axes as its parameter."""
    if not defines(type(model), "units"):
        return {}
    units: Callable[..., Any] = type(model).units
    for _ in model._declared()[0].batch:
        units = jax.vmap(units)
    found = jax.lax.stop_gradient(units(jax.lax.stop_gradient(model)))
    return {
        name: jnp.expand_dims(unit, range(unit.ndim, values.ndim))
        for name, values in _values(model).items()
        if (unit := found.get(name)) is not None
    }


def _times(scale: Array, array: Array) -> Array:
    return array * jnp.expand_dims(scale, range(scale.ndim, array.ndim))


def _lists_as_arrays(value: Any) -> Any:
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

    def as_part(support: Support, part: Any) -> Array:
        return jnp.asarray(part, None if support.needs_integers else float)[None]

    return Block(jax.tree.map(as_part, jax.tree.map(jnp.asarray, model)._support(), row))


def map_models(function: Callable[..., Any], tree: Any, *others: Any, only: Any = Model) -> Any:
    """Apply `function` to each model in `tree`, innermost first, and to its likes in `others`.

    Models that are not instances of the class or protocol `only` are passed over.
    """

    def visit(node: Any, *likes: Any) -> Any:
        return map_models(function, node, *likes, only=only) if isinstance(node, Model) else node

    def is_inner_model(node: Any) -> bool:
        return isinstance(node, Model) and all(node is not root for root in (tree, *others))

    inner = jax.tree.map(visit, tree, *others, is_leaf=is_inner_model)
    return function(inner, *others) if isinstance(tree, Model) and isinstance(tree, only) else inner


def not_by_em(owner: object) -> ValueError:
    """The error for a verb or a wrapper that works through EM."""
    return ValueError(
        f"{type(owner).__name__} is not fitted by EM, so it takes no part in mixtures, products, "
        "streams, init, em or m_step: pass its family alone to fit"
    )
