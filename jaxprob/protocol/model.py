"""`Model`, the base of every model, and the functions that walk through nested models.

The solvers in `fitting/` and the *verbs* (the public functions) work on a model through these
methods, those of its base `Parametric`, and any `capabilities.py` that it has. The methods come at
two levels:

- At the *row level*, a model is one component, and sees one row `(d,)`. A model written there
  defines `log_density`, `statistics` and `m_step`.
- At the *block level*, a model is *stacked*: each of its arrays has a first axis of `k` components,
  and a lone model has `k = 1`. It sees a `Block` of many rows at once. A model written there
  defines `block_e_step` and `block_m_step`.

A model defines one level, and the defaults here derive the other from it. The engine fits and
scores at the block level, which `row_e_step.py` builds from the row level by `vmap`.

A *wrapper* is a model that holds other models, as a mixture, a product or an HMM does. The arrays
of an inner model have one more leading axis for each mixture or HMM around it. A method that takes
"any leading axes" works on such a model, on a stacked one, and on one with no leading axes at all.
A *part* is a named part of a product's data, or the whole of any other data.

An `EStep` (`e_step.py`) works on blocks for a stack. Its `infer` gives the scores `(k, rows)`,
which are log-densities, and the `hidden` values that its other methods take. A `Form` says which
implementation of it to build: `COMPLETE` for rows with no NaN, or `INCOMPLETE`, which accepts NaN.
`hard` says what hard EM maximises over, and under `SOFT`, which is EM proper, that is nothing.
`declared_fields` lists a model's fields as `(name, values, domain, axes)`, and the domain of a
field that holds a model is a `Submodel`. A `Support` describes the data that a model takes.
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
from jaxprob.protocol.row_e_step import RowEStep, defines, require_method
from jaxprob.protocol.support import Support
from jaxprob.protocol.titles import KeepsTitles, titles_of
from jaxprob.runtime.errors import NotDefined, lacks, non_negative
from jaxprob.runtime.tracing import namespace


class Model(Parametric, KeepsTitles):
    """The base of every model: a frozen dataclass of arrays, and a pytree.

    For one of your own, use `pytree`, and declare each array as a `parameter`. Then write it at one
    of two levels, and the other level follows:

    - At the row level, define `log_density`, `statistics` and `m_step`. Each sees one component,
      and one row `(d,)`.
    - At the block level, define `data_support`, `block_e_step` and `block_m_step`. The model is
      then *stacked*: each array has a first axis of `k` components. It sees many rows at once.

    The other methods are optional, and a verb that needs one says so. Methods are traced by JAX.

    Attributes:
        support: on your class, what rows may hold: `"real"`, the default; `"positive"`,
            `"nonnegative"`, `"unit"`, `"angle"`, `"count"`, `"direction"` or `"simplex"`.
        takes_missing: on your class, `True` if the methods deal with NaN in a row. By default a row
            may be missing only as a whole, and they never see NaN.
        has_hidden_states: whether its classes belong to the positions of a sequence, as an HMM's
            states do, and not to whole rows.

    >>> float(jp.Poisson([2.0]).log_density(jnp.zeros(1)))
    -2.0
    """

    support: ClassVar[str] = "real"
    takes_missing: ClassVar[bool] = False
    has_hidden_states: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """Refuse a class that defines row methods although it has a `block_e_step`.

        The engine calls only the block level, so it would silently ignore those methods.
        """
        row_methods = {"log_density", "statistics", "m_step"}
        if defines(cls, "block_e_step") and vars(cls).keys() & row_methods:
            raise TypeError(
                f"{cls.__name__} inherits a faster form of its methods, which would ignore its "
                "own: derive it from Model, and call the other model's methods"
            )

    def __post_init__(self) -> None:
        """Check that no argument is lacking, turn lists into arrays, and spread each `strength`.

        A `strength` is a number that fitting uses, such as a pseudocount. Each component gets a
        copy, so that it can be stacked and sliced along with the parameters.

        The dataclass calls this when a model is built, but not when JAX unflattens one. It checks
        no shapes or values: `checked_model` does that when a verb receives the model. A subclass
        may override it to fill in defaults, and should then call this one.
        """
        settle_arguments(self)
        values, fields = vars(self), dataclasses.fields(self)  # type: ignore[arg-type]
        for name in (field.name for field in fields if not field.metadata.get("static")):
            values[name] = _lists_as_arrays(values[name])
        for name in (field.name for field in fields if "is_strength" in field.metadata):
            values[name] = self._for_each_component(name, values[name])

    def _for_each_component(self, name: str, strength: Any) -> Any:
        """Return the `strength` field called `name` as it is held, with a copy per component.

        Such a field is a number that fitting uses, such as a pseudocount. A Python number is
        checked first, and zero becomes `None`. A scalar is then repeated over the leading axes of
        the model's first field, so that it can be stacked and sliced along with the parameters. Any
        other array is left as it is, for `check_shapes` to judge.
        """
        if not isinstance(strength, jax.Array | np.ndarray | np.float32 | None):
            strength = non_negative(name, strength) or None
        if strength is None:
            return None
        xp, batch = namespace(strength), self.declared_fields()[0].batch
        if getattr(strength, "shape", None) == batch and strength.dtype.kind == "f":
            return strength
        return xp.full(batch, strength, working_dtype()) if np.ndim(strength) == 0 else strength

    def fitted_columns(self) -> dict[str, list[str]]:
        """Return the column names of the frames that it was fitted to, for `x` and `covariates`.

        Verbs refuse a frame that has other columns, or these in another order. This method is for
        users, and a subclass should not override it.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"visits": [1, 3]})
        >>> jp.fit(jax.random.key(0), jp.poisson(), frame).model.fitted_columns()
        {'x': ['visits']}
        """
        return {path: list(names) for path, names in titles_of(self).items()}

    # The row level. The model is one component, with no leading axes.

    def log_density(self, row: Array) -> Array:
        """Return the normalised log-density of one row, as a scalar.

        The model is one component. A model at the row level must override this, and the default
        E-step maps it over components and rows. A model at the block level must not, and gets it
        from `block_e_step`.

        Args:
            row: `(d,)`. The engine passes NaN only if the class sets `takes_missing`.
        """
        return as_stack(self).block_e_step(INCOMPLETE).infer(one_row(self, row))[0][0, 0]

    def statistics(self, row: Array) -> Any:
        """Return the sufficient statistics of one row, as any pytree of arrays.

        They may depend on the model, as expected statistics do. The default E-step adds them over
        the rows, under the responsibilities, and `m_step` gets their means.

        The model is one component. A model at the row level must override this. A model at the
        block level must not, and gets the statistics of a stack of one from `block_e_step`.

        Args:
            row: `(d,)`. The engine passes NaN only if the class sets `takes_missing`.
        """
        e_step = as_stack(self).block_e_step(INCOMPLETE)
        scores, hidden = e_step.infer(one_row(self, row))
        return e_step.finish(e_step.statistics(hidden, jnp.ones_like(scores)))

    def m_step(self, means: Any, weight: Array) -> Self:
        """Return the component that best explains some rows, with the same shapes as this one.

        The model is one component, and the default `block_m_step` maps this over a stack. A model
        at the row level must override it. A model at the block level must not, and gets it from its
        own `block_m_step`.

        Args:
            means: the weighted means of `statistics` over the rows, in the same structure.
            weight: the total weight of those rows, a scalar.
        """
        return unstack(
            as_stack(self).block_m_step(jax.tree.map(lambda mean: mean * weight, means))[0]
        )

    def _checked_m_step(self, means: Any, weight: Array) -> tuple[Self, Array]:
        """Return the result of `m_step` for one component, and whether it has collapsed.

        An estimate that is not finite, or that breaks a constraint, counts as a collapse. It is
        dropped, and this model is returned in its place. The default `block_m_step` calls this,
        with the weighted `means` of the rows' statistics and their total `weight`. `Univariate`
        overrides it, to judge each column apart.
        """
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

    def draw(self, key: Array) -> Array:
        """Return one random row `(d,)`.

        The model is one component. A model at the row level may override this, for `sample` and for
        `impute` with a key. A model at the block level defines `EStep.draw` instead, and the
        default here calls that.

        Args:
            key: a JAX random key.
        """
        return unstack(
            as_stack(self).block_e_step().sampler(None)(key, jnp.zeros(1, jnp.int32), None)
        )

    def impute(self, row: Array, key: Array | None) -> Array:
        """Return a row `(d,)` with a guess for each missing value. Its other entries are ignored.

        The model is one component. A model at the row level that sets `takes_missing` may override
        this, for the verb `impute`. A model at the block level defines `EStep.fill` and
        `EStep.fill_at_random` instead, and the default here calls those.

        Args:
            row: `(d,)`, with NaN for the missing values.
            key: a random key for a joint draw, or `None` for the conditional means.
        """
        e_step = as_stack(self).block_e_step(INCOMPLETE)
        scores, hidden = e_step.infer(one_row(self, row))
        if key is None:
            return unstack(e_step.fill(hidden, jnp.ones_like(scores)))
        return unstack(e_step.fill_at_random(key, hidden, jnp.zeros(1, jnp.int32)))

    def mean_vector(self) -> Array:
        """Return the mean `(d,)` of a row. For angles, return `E[exp(1j x)]`.

        The model is one component. A model at either level may override this, for the verb `mean`.
        At the row level, `impute` without a key also fills wholly missing rows with it.
        """
        raise lacks(self, "mean_vector", "a mean")

    def covariance_matrix(self) -> Array:
        """Return the covariance `(d, d)` of a row.

        The model is one component. A model at either level may override this, for the verb
        `covariance`.
        """
        raise lacks(self, "covariance_matrix", "a covariance")

    def marginal(self, columns: Any) -> "Model":
        """Return the model of some of the columns, in the order given.

        The model is one component. A model at either level may override this, for the verbs
        `marginal` and `condition`.

        Args:
            columns: a tuple of indices, so take them as `array[np.array(columns)]`. A product gets
                a dict of those, for the parts that are kept.
        """
        raise lacks(self, "marginal", "a model of some of the columns")

    def condition(self, columns: Any, values: Array, rest: Any) -> "Model":
        """Return the model of the columns `rest`, given the `values` of `columns`.

        The model is one component. A model at either level may override this, for the verb
        `condition`. A product gets a dict for each argument.

        Args:
            columns: a tuple with the indices of the known columns.
            values: `(len(columns),)`, their values.
            rest: a tuple with the indices of all the other columns.
        """
        raise lacks(self, "condition", "conditioning")

    def log_tails(self, row: Any) -> Any:
        """Return the `Tails` of a row: the log-probabilities `(d,)` below and above each entry.

        Each column is taken alone. The model is one component. A model at either level may override
        this, so that `markov.residuals` can check an HMM that emits it.

        Args:
            row: `(d,)`. A product gets a dict of those, and returns a dict.
        """
        raise NotDefined(
            f"residuals need a distribution function, which a {type(self).__name__} lacks"
        )

    # The block level. The model is stacked, except in `lone_e_step`.

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the `EStep` that scores blocks of rows under the `k` components of this stack.

        The model is stacked. A pass over the data calls this before its loop over the blocks, so
        work on the parameters alone belongs here. A model at the block level must override it, and
        give both arguments defaults. The default maps the row methods.

        Args:
            form: which implementation to build. If `form.missing`, blocks may hold NaN. The other
                fields are hints, which a model may ignore.
            hard: what hard EM maximises over. A model may ignore it, and then integrates as usual.
        """
        require_method(self, "log_density", "scoring rows")
        return RowEStep(self, form.missing)

    def lone_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the `block_e_step` of a model that is not stacked, as that of a stack of one.

        Solvers and verbs call this on the model that a user sees. `form` chooses the
        implementation, and `hard` what is maximised over and not integrated out. A subclass should
        not override it.
        """
        return stack(self).block_e_step(form, hard)

    def block_m_step(self, statistics: Any) -> tuple[Self, Diagnostics]:
        """Return the next stack, with the same shapes as this one, and its `Diagnostics`.

        The model is stacked. `fitting/loop/em.py` calls this after each pass, and a wrapper calls
        it on its components. A model at the block level must override it, unless EM does not fit
        that model. A component that got no weight should keep its parameters.

        `Diagnostics` report faults of the new stack, which become the fit's status. The default
        maps `m_step` over the components. One whose estimate is not finite or breaks a constraint
        has *collapsed*: it keeps its parameters, and is counted as floored.

        Args:
            statistics: the sum of `EStep.statistics` over all the blocks, after `EStep.finish`.
                Each array has a first axis `k`.
        """
        if defines(type(self), "block_e_step"):
            raise not_by_em(self)
        require_method(self, "m_step", "EM")

        def of_component(component: Self, weight: Array, sums: Any) -> tuple[Self, Array]:
            """Return the next component, and its count of collapses, from its weight and sums.

            `weight` and `sums` are its totals over the rows, from `RowEStep.statistics`. A
            component that got no weight stays as it is, and does not count as collapsed.
            """
            is_seen = ~has_vanished(weight)
            means = jax.tree.map(lambda total: ratio(total, weight), sums)
            following, floored = component._checked_m_step(means, weight)
            return choose(is_seen, following, component), floored * is_seen

        following, floored = jax.vmap(of_component)(self, *statistics)
        return following, Diagnostics(floored.sum())

    def prior_log_density(self) -> Array | float:
        """Return what smoothing or a prior adds to the objective: one scalar for the whole stack.

        The model is stacked. EM, `fit_gradient` and the standard errors add this to the
        log-likelihood. A model whose M-step maximises a penalised likelihood must override it, so
        that the objective never falls. The default is the total of any inner models, and else zero.
        """
        return sum((inner.prior_log_density() for inner in _inner_stacks(self).values()), 0.0)

    def weight_of_positions(self, statistics: Any) -> Array | None:
        """Return the size of the data as a scalar, or `None` to use the total weight of the rows.

        A fit stops when a step gains less than `tol` for each unit of this size. A model of
        sequences may override the method, to count positions and not whole sequences. The model is
        stacked, and `fitting/loop/em.py` calls it. The default gives the first answer that an inner
        model has.

        Args:
            statistics: as `block_m_step` takes them. A wrapper's statistics hold those of each
                inner model under the name of its field.
        """
        inner = _inner_stacks(self).items()
        weights = (model.weight_of_positions(_by_name(statistics)[name]) for name, model in inner)
        return next((weight for weight in weights if weight is not None), None)

    def recentred_statistics(self, statistics: Any, previous: Self) -> Any:
        """Return `statistics` in the same structure, as if they had been taken under this model.

        `fit_online` calls this, because it averages statistics over steps. A model must override it
        if its statistics are relative to its parameters, as deviations from its mean are. The
        default converts those of any inner models, and leaves the rest. The model is stacked.

        Args:
            statistics: as `block_m_step` takes them, found under `previous`.
            previous: the stack whose M-step, from those statistics, gave this one.
        """
        before = _inner_stacks(previous)
        changes = {
            name: model.recentred_statistics(_by_name(statistics)[name], before[name])
            for name, model in _inner_stacks(self).items()
        }
        if not changes:
            return statistics
        return changes if isinstance(statistics, dict) else statistics._replace(**changes)

    # Both levels. The model may have any leading axes.

    def data_support(self) -> Any:
        """Return the `Support` of the data that the model takes, or for a product a dict of them.

        The code in `data/` reads and checks the user's arrays by it. The model may have any leading
        axes. The default describes a table by the class's attributes `support`, which names the
        range of its values, and `takes_missing`. It is as wide as the parameters' axis `"d"`, or
        one column wide. A model of any other data must override it.
        """
        return self.support_of_rows(axis_sizes(self.declared_fields()).get("d", 1))

    @classmethod
    def support_of_rows(cls, columns: int | None = None) -> Support:
        """Return the table that the attributes `support` and `takes_missing` describe.

        `support` names the range of the values, such as `"positive"`. Without `takes_missing`, a
        row may be missing only as a whole. The default `data_support` of a model and of its family
        both call this. A subclass should not override it.

        Args:
            columns: the width of the table, or `None` to leave it open, as a family does.
        """
        return Support.of_table(cls.support, columns, has_whole_rows=not cls.takes_missing)

    def covariate_support(self) -> Support | None:
        """Return the `Support` of the covariates that the model takes, or `None` if it takes none.

        The code in `data/` reads the covariates by it. The model may have any leading axes. A model
        that reads covariates must override this, and derive from `LinearInCovariates`.
        """
        return None

    def class_count(self) -> int | None:
        """Return how many classes a label can name, or `None` if the model has no classes.

        Labels are checked against it, and verbs such as `posterior` and `predict` need it. The
        model may have any leading axes. Mixtures and HMMs override this. Any other model that does
        so needs an `EStep` with `classify`, `likeliest_classes` and `class_sampler`.
        """
        return None

    def search_penalty(self) -> Array | float:
        """Return the nats by which a search marks this model down, when it ranks its runs.

        EM does not see it, so it only decides between optima that fit about as well. The model is
        the outermost one, and is not stacked. A subclass may override this, to prefer the simpler.
        """
        return 0.0

    def shifted_by(self, offsets: Values) -> Self:
        """Return the model of rows to which `offsets` have been added.

        `fitting/units.py` calls this, to centre columns that lie far from zero and to undo that.
        The model may have any leading axes. A model whose values have `ValueSet.has_location` must
        override it. The default hands the offsets on to any inner models.

        Args:
            offsets: in the structure of the data, a `(d,)` for each part that has a location, and
                `None` for the other parts.
        """
        return self.map_submodels(lambda inner, own: inner.shifted_by(own), offsets)

    def map_submodels(self, function: Callable[["Model", Any], "Model"], by_part: Values) -> Self:
        """Return a copy with `function(inner, its share of by_part)` for each model that it holds.

        It goes one level down, and takes any leading axes. `shifted_by` and `protocol/parts.py`
        call it. Here each inner model sees all the data, so its share is the whole of `by_part`. A
        product overrides this, to give each part its own entry.

        Args:
            function: gives the new inner model.
            by_part: an entry for each part, in the structure of the data.
        """
        changes = {
            name: function(inner, by_part)
            for name, inner, domain, _ in self.declared_fields()
            if isinstance(domain, Submodel)
        }
        return self.with_parameters(changes) if changes else self

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the parameters that `summary` lists, with a name for each entry.

        The model has a leading axis for each wrapper around it. Its values may be traced, since
        their standard errors come from this same method. A model at either level may override it.
        By default each declared field is listed under its own name.

        Args:
            at: the `Place` of the model among its wrappers, which knows the names of the columns
                and the classes. Its methods make the `NamedArray`s, one for each parameter.
        """
        return map(partial(at.of_field, columns=at.columns(self)), self.declared_fields())


M = TypeVar("M", bound=Model)


def plus_offset(location: Array, offset: Array | None) -> Array:
    """Add `offset` `(d,)`, if there is one, to a `location` `(..., d)`, such as a mean.

    Models use it in `shifted_by`, to follow data to whose columns a fit has added a constant.
    """
    return location if offset is None else location + jnp.broadcast_to(offset, location.shape)


def _inner_stacks(model: Model) -> dict[str, Model]:
    """Return the models that a stacked wrapper holds, by field, each flattened into one stack.

    The components `(m, k)` of `m` mixtures become a stack of `m * k`. The defaults of the block
    level can then hand their questions on to the inner models.
    """
    return {
        name: domain.stack_of(values)
        for name, values, domain, _ in model.declared_fields()
        if isinstance(domain, Submodel)
    }


def _by_name(statistics: Any) -> Mapping[str, Any]:
    """Return a wrapper's statistics, which are a dict or a named tuple, as a dict.

    The statistics of each inner model can then be looked up by the name of its field.
    """
    return statistics if isinstance(statistics, dict) else statistics._asdict()


def _lists_as_arrays(value: object) -> Any:
    """Turn a list or a tuple into an array of floats, also inside dicts. Leave all else alone.

    Users can then build a model from lists, whose entries JAX would take for separate leaves.
    """
    if isinstance(value, dict):
        return {name: _lists_as_arrays(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return namespace(value).asarray(value, float)
    return value


def as_stack(model: M) -> M:
    """Return one component as a stack of one.

    The methods of the block level can then be called on it. Its leaves are made arrays first, since
    a model that was built by hand may hold Python's numbers.
    """
    return stack(jax.tree.map(jnp.asarray, model))


def one_row(model: Model, row: Values) -> Block:
    """Return the `Block` that holds only `row`, in the types that the E-step of `model` takes.

    `row` is `(d,)`, or for a product a dict of those. A method of the row level calls this to reach
    the block level.
    """

    def as_part(support: Support, part: ArrayLike) -> Array:
        """Return one part as `(1, d)`: floats, unless it has too many levels for floats to hold."""
        return jnp.asarray(part, None if support.values.needs_integers else float)[None]

    return Block(jax.tree.map(as_part, jax.tree.map(jnp.asarray, model).data_support(), row))


def map_models(function: Callable[..., Any], tree: Any, *others: Any, only: Any = Model) -> Any:
    """Return `tree` with each model in it replaced by `function(model, *its counterparts)`.

    Inner models go first, so a wrapper that `function` gets already holds the new ones.

    Args:
        function: gives the replacement of one model.
        tree: a model, or any pytree that holds models.
        others: trees of the same structure, which give the counterparts.
        only: a class or a capability. Other models are passed over, but are still searched.
    """

    def visit(node: object, *likes: Any) -> Any:
        """Recurse into an inner model, with its counterparts `likes`. Leave other leaves alone."""
        return map_models(function, node, *likes, only=only) if isinstance(node, Model) else node

    def is_leaf(node: object) -> bool:
        """Stop at each inner model, but not at the roots, which must be opened."""
        is_root = any(node is root for root in (tree, *others))
        # An optional field, such as a prior, may be `None` here and an array in the others.
        return node is None or (isinstance(node, Model) and not is_root)

    inner = jax.tree.map(visit, tree, *others, is_leaf=is_leaf)
    return function(inner, *others) if isinstance(tree, Model) and isinstance(tree, only) else inner


def models_in(tree: Any, only: Any) -> list[Any]:
    """List the models in `tree`, at any depth, that are instances of the class `only`.

    A verb asks this to learn whether any of the nested models has some capability.
    """
    found: list[Any] = []

    def note(model: Model) -> Model:
        """Record a model that `map_models` has reached, and leave it in place."""
        found.append(model)
        return model

    map_models(note, tree, only=only)
    return found


def require_linear_in_covariates(model: M) -> M:
    """Return `model`, or raise if it reads covariates and cannot follow their change of basis.

    A fit whitens the covariates, and converts the coefficients back by the methods of
    `LinearInCovariates`. Without those it would return coefficients in the wrong units. A wrapper
    passes, since callers check its inner models too, by `map_models`.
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
    """Return the error for a model or a family `owner` that was passed where EM is needed."""
    return ValueError(
        f"{type(owner).__name__} is not fitted by EM, so it takes no part in mixtures, products, "
        "streams, init, em or m_step: pass its family alone to fit"
    )
