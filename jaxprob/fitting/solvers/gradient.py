"""Fitting by an optax optimiser, through parameters that have no constraints.

These *free parameters* measure a move away from some model, so zeros give that model and any values
give a valid one (`Model.moved_by_free`). `unconstrain` hands them to users, and to
`verbs/jacobian.py`. `fit_gradient` is a `Solver` under the usual driver, whose step is one update.

A `_Plan` holds what stays the same through a fit: the key, the `model` that zeros stand for, the
optimiser, the size of a minibatch, and the number of `steps`. An `_Iterate` holds the parameters,
the optimiser's state, the count of updates, and the last estimate of the *objective*, which is the
log-likelihood with any prior. The *origin* is the family, or the model to go on from.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxprob.data.checking.angles import require_radians
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.transforms.basis import bases_of, into, with_basis
from jaxprob.fitting import options
from jaxprob.fitting.fit import first_start, rows_for_start
from jaxprob.fitting.loop.driver import solve
from jaxprob.fitting.loop.passes import expect
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.provenance import Provenance
from jaxprob.fitting.restricted.coordinates import restricted
from jaxprob.fitting.restricted.fit import checked_restriction, restricted_in_users_units
from jaxprob.fitting.units import in_users_units
from jaxprob.numerics.powers import power_of_two
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.free import free_shapes
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.parameters.restriction import Restriction
from jaxprob.protocol.results.fit import Diagnostics, Fit, status_of, warn_about
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, checked_optimizer, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import on_host
from jaxprob.runtime.types import DataLike, Flag

# The default optimiser's first rate. Free parameters are in the model's own scale, so one rate
# suits data in any units.
_LEARNING_RATE = 0.1

Parameters = dict[str, Array]
"""Free parameters, by name."""


@verb
def unconstrain(model: M, *, fixed: Any = None) -> tuple[Parameters, Callable[[Parameters], M]]:
    """A dict of free parameters, and the differentiable function from those to a valid model.

    The parameters start at zero, which gives `model`, and measure moves in its own scale, so
    that one learning rate suits any units. Tied parameters appear once. What fitting never
    changes stays: probabilities of exactly 0, a fixed `df`, and the points of a KDE.

    Args:
        model: the model that zeros stand for.
        fixed: further entries that stay, as in `em`. A field that is wholly fixed has no entry in
            the dict, unless it is a regression's intercept or coefficients and the other is free.

    >>> free, build = jp.unconstrain(jp.Poisson([2.0]))
    >>> gradient = jax.grad(lambda free: jp.log_prob(build(free), [5]).sum())(free)
    >>> round(float(gradient["rates"][0]), 3)
    3.0
    """
    titles, model = titles_of(model), checked_model(model)
    restriction = Restriction.of(model, fixed)
    movable = model if restriction is None else restricted(model, restriction, None)
    zeros = _zeros(movable)

    def build(parameters: Parameters) -> M:
        """Return the model that `parameters` stand for. Raise if their shapes are wrong."""
        shapes = {name: jnp.shape(array) for name, array in parameters.items()}
        if shapes != (wanted := {name: array.shape for name, array in zeros.items()}):
            raise ValueError(
                f"the parameters must have the shapes {wanted}, not {shapes}; a batch of them goes "
                "through jax.vmap"
            )
        built: Any = _build(movable, parameters)
        return titled(
            built if restriction is None else restriction.overwritten(built.model, model), titles
        )

    return zeros, build


@program
def _zeros(model: Model) -> Parameters:
    """Return the free parameters of `model` as zeros, from which gradient methods begin."""
    return {name: jnp.zeros(shape, working_dtype()) for name, shape in free_shapes(model).items()}


@program
def _build(model: M, parameters: Parameters) -> M:
    """Return the valid model that lies these free `parameters` away from `model`.

    `moved_by_free` asks for each array of them by its name. The loss of `fit_gradient`, and the
    function that `unconstrain` returns, are differentiated through this.
    """
    return model.moved_by_free(lambda name, _: parameters[name])


@verb
def fit_gradient(
    key: Array,
    family: Family[M] | M,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    optimizer: Any = None,
    batch_size: int = 256,
    steps: int = 1000,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    covariates: ArrayLike | None = None,
    missing: bool = True,
    fixed: Any = None,
) -> Fit[M]:
    """Maximise the likelihood by `steps` updates of an optax optimiser, on random minibatches.

    There is no test of convergence, and no floor on variances. `history` holds each minibatch's
    estimate of the objective, and `log_likelihood` is that of the final model on all the rows.

    Args:
        key: a random key, for the start and the minibatches.
        family: a family, or a model to go on from.
        optimizer: by default Adam, with a rate that falls from 0.1 to 0. It lowers minus the
            objective of one row, in the parameters of `unconstrain`. Each new one is compiled anew.
        batch_size: the rows of a minibatch, drawn with replacement; or all, if there are no more.
        steps: how many updates.
        fixed: as in `em`, if `family` is a model.

    The other arguments are as in `fit`.

    >>> jp.fit_gradient(jax.random.key(0), jp.Poisson([1.0]), [2, 6]).model.rates.round(2)
    Array([4.], dtype=float32)
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    key, batch_size = checked_key(key), whole_number("batch_size", batch_size, 1)
    settings = options.settings(steps, 0, progress=progress, name="steps")
    optimizer = None if optimizer is None else checked_optimizer(optimizer)
    origin = checked_model(family) if isinstance(family, Model) else family
    restriction = checked_restriction(origin, fixed)
    model, rows = _start(key, origin, given, unlabelled_weight, missing)
    require_radians(model.data_support(), rows)
    basis, whole_basis = bases_of(model, rows)
    start, rows = into(basis, model), with_basis(rows, basis)
    # A minibatch of all the rows is padded to a power of two, so that few sizes are compiled.
    size = min(batch_size, power_of_two(len(rows)), rows.capacity)
    plan = _Plan(
        key=key,
        model=start if restriction is None else restricted(start, restriction, whole_basis),
        optimizer=optimizer,
        batch_size=size,
        steps=settings.max_steps,
    )
    fit = solve(Partial(_solver, plan), rows, settings)
    if restriction is None:
        fit = in_users_units(fit, rows)
    else:
        fit, rows = fit._replace(model=fit.model.model), with_basis(rows, whole_basis)
        fit = restricted_in_users_units(fit, model, restriction, rows)
    fit = Provenance.of(family, given, unlabelled_weight).record(fit)
    warn_about(fit.status, wanted_convergence=False)
    return fit


def _start(
    key: Array, origin: Any, given: Block, unlabelled_weight: float, missing: bool
) -> tuple[Model, Rows]:
    """Return the model that the updates begin from, and the rows of the data that was `given`.

    A model `origin` is taken as it is. An EM family gives its first start, and any other family
    takes one step of its own solver. A family whose model holds its rows, as a KDE does, is
    refused. `unlabelled_weight` is the user's factor on rows with no label, and `missing` says
    whether values may be missing.
    """
    if isinstance(origin, Model):
        rows = load_rows(origin, given, unlabelled_weight=unlabelled_weight, missing=missing)
        return origin, rows.require_one_device("fit_gradient")
    rows = rows_for_start(origin, given, unlabelled_weight, missing)
    rows.require_one_device("fit_gradient")
    if origin.is_fitted_by_em:
        return first_start(key, origin, rows), rows
    if origin.keeps_all_rows(rows.values, len(rows)):
        raise ValueError(
            f"the likelihood of {origin} on its own points has no maximum: fit it to some rows, "
            "and pass that model here with others"
        )
    return fit_data(key, origin, rows, options.settings(max_steps=1)).model, rows


class _Plan(NamedTuple):
    """All that stays the same through one call of `fit_gradient`."""

    key: Array  # random, for the minibatches
    model: Model  # what free parameters of zero stand for
    optimizer: Any  # `None` for the default
    batch_size: int  # the rows of a minibatch, with any padding
    steps: Any  # how many updates there will be

    def transformation(self) -> Any:
        """Return the user's optimiser, or Adam with a rate that falls to 0 along half a cosine.

        The rate reaches 0 at the last of the `steps`. The wrapper lets any optimiser be given the
        extra arguments that a line search needs.
        """
        # Imported here, since it adds a fifth to the time that importing the package takes.
        import optax

        def rate(step: Array) -> Array:
            return _LEARNING_RATE * (1 + jnp.cos(jnp.pi * jnp.minimum(step / self.steps, 1))) / 2

        return optax.with_extra_args_support(self.optimizer or optax.adam(rate, b2=0.99))


class _Iterate(NamedTuple):
    """The state of the solver between two updates."""

    parameters: Parameters
    optimizer_state: Any
    updates: Array  # how many have been made
    objective: Array  # as the minibatch of the last update estimated it


def _solver(plan: _Plan, rows: Rows) -> Solver:
    """Return the solver that makes one update of the `plan` in each step.

    Its steps see only minibatches, so at the end it scores the final model on all the `rows`.
    """

    def finalise(fit: Fit) -> Fit:
        """Turn the last iterate, `fit.model`, into a model, and score it on all the rows."""
        model = _build(plan.model, fit.model.parameters)
        total = on_host(expect(model, rows)[0].log_likelihood)
        status = status_of(converged=np.False_, diagnostics=Diagnostics(), objective=total)
        return fit._replace(model=model, log_likelihood=total, status=status)

    step = Partial(_step, plan, rows, _total_weight(rows))
    return Solver(init=lambda _: _begin(plan), step=step, finalise=finalise, is_small=True)


@program
def _total_weight(rows: Rows) -> Array:
    """Return the total weight of the `rows`, which `head` gives as one block.

    The loss is divided by this, so that one learning rate suits data of any size.
    """
    return rows.head().weights.sum()


@program
def _begin(plan: _Plan) -> _Iterate:
    """Return the iterate before any update, which the driver takes as the start of its run.

    Its parameters of zero stand for `plan.model`, and the optimiser's state is fresh.
    """
    zeros = _zeros(plan.model)
    return _Iterate(
        parameters=zeros,
        optimizer_state=plan.transformation().init(zeros),
        updates=jnp.int32(0),
        objective=jnp.zeros(()),
    )


def _minibatch(plan: _Plan, rows: Rows, number: Array) -> tuple[Rows, Array]:
    """Return the minibatch of the update with this `number`, and how many rows each stands for.

    The rows are drawn with replacement. If there are no more than a minibatch holds, it has them
    all, and its remaining places get no weight. `_step` multiplies the minibatch's log-likelihood
    by the second result, to estimate that of all the rows.
    """
    size, places = plan.batch_size, jnp.arange(plan.batch_size)
    # The start uses this key too. Starts fold in their own numbers from 0 up, and a start's
    # components -1, so numbers from -2 down keep the minibatches apart from those.
    drawn = jax.random.randint(jax.random.fold_in(plan.key, -2 - number), (size,), 0, rows.size)
    chosen = jnp.where(size < rows.size, drawn, places)
    is_used = (places[:, None] < rows.size).astype(working_dtype())
    return rows.drawn(chosen, is_used), jnp.maximum(rows.size / size, 1)


def _step(plan: _Plan, rows: Rows, weight: Array, now: _Iterate, _: Flag) -> Step:
    """Make one update of the optimiser, on a minibatch of `rows`, whose total `weight` is given.

    `now` is the iterate before this update. The step reports the objective that the previous update
    estimated. The driver records each report as the objective after the step before, so
    `Fit.history` gets one estimate for each update. The last argument is the driver's request for
    full precision, which every pass here has.
    """
    import optax

    batch, copies = _minibatch(plan, rows, now.updates)

    def loss(parameters: Parameters) -> Array:
        """Return minus the minibatch's estimate of the objective, for each unit of weight."""
        model = _build(plan.model, parameters)
        total = expect(model, batch)[0].log_likelihood
        return -(total * copies.astype(total.dtype) + stack(model).prior_log_density()) / weight

    value, gradient = jax.value_and_grad(loss)(now.parameters)
    # Line searches, as in L-BFGS, need the extra arguments.
    moves, state = plan.transformation().update(
        gradient, now.optimizer_state, now.parameters, value=value, grad=gradient, value_fn=loss
    )
    parameters = optax.apply_updates(now.parameters, moves)
    following = _Iterate(
        parameters=parameters,
        optimizer_state=state,
        updates=now.updates + 1,
        objective=-value * weight,
    )
    return Step(
        objective=now.objective, log_likelihood=now.objective, weight=weight, following=following
    )
