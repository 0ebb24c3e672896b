"""Fitting by an optax optimiser, through parameters that have no constraints."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.errors import checked_key, checked_optimizer, whole_number
from jaxprob.core.loading import load_rows
from jaxprob.core.loop import status_of
from jaxprob.core.parameters import checked_model
from jaxprob.core.protocol import Family, Health, Mode, Model
from jaxprob.core.pytree import stack, working_dtype
from jaxprob.core.result import Fit, warn_about
from jaxprob.core.rows import Rows
from jaxprob.fitting import options
from jaxprob.fitting.driver import progress_bar, require_concrete
from jaxprob.fitting.em import rows_for_start, solve
from jaxprob.fitting.engine import run_init
from jaxprob.fitting.passes import gather
from jaxprob.fitting.restarts import flag_invalid

_LEARNING_RATE = 0.1
_STEPS_TO_A_REPORT = 20

Parameters = dict[str, Array]


def unconstrain(model: Model) -> tuple[Parameters, Callable[[Parameters], Any]]:
    """A dict of free parameters, and the differentiable function from those to a valid model.

    The parameters start at zero, which gives `model`, and measure moves in its own spread, so
    that one learning rate suits any units. Tied parameters appear once. What fitting never
    changes stays: probabilities of exactly 0, a fixed `df`, and the points of a KDE.

    >>> free, build = jp.unconstrain(jp.Poisson([2.0]))
    >>> slopes = jax.grad(lambda free: jp.log_prob(build(free), [5]).sum())(free)
    >>> round(float(slopes["rates"][0]), 3)
    3.0
    """
    model = checked_model(model)
    zeros = _zeros(model)

    def build(parameters: Parameters) -> Any:
        shapes = {name: jnp.shape(array) for name, array in parameters.items()}
        if shapes != (wanted := {name: array.shape for name, array in zeros.items()}):
            raise ValueError(
                f"the parameters must have the shapes {wanted}, not {shapes}; a batch of them goes "
                "through jax.vmap"
            )
        return _build(model, parameters)

    return zeros, build


@jax.jit
def _zeros(model: Model) -> Parameters:
    found: Parameters = {}
    model._moved(lambda name, shape: found.setdefault(name, jnp.zeros(shape, working_dtype())))
    return found


@jax.jit
def _build(model: Model, parameters: Parameters) -> Model:
    return model._moved(lambda name, _: parameters[name])


def fit_gradient(
    key: Array,
    family: Family | Model,
    x: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    optimizer: Any = None,
    batch_size: int = 256,
    steps: int = 1000,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
) -> Fit:
    """Climb the likelihood by `steps` updates of an optax optimiser, on random minibatches.

    There is no test of convergence, and no floor on variances. `history` holds each minibatch's
    estimate of the objective, and `log_likelihood` is that of the final model on all the rows.

    Args:
        key: a random key, for the start and the minibatches.
        family: a family, or a model to go on from.
        optimizer: by default Adam, with a rate that falls from 0.1 to 0. It lowers minus the
            objective of one row, in the parameters of `unconstrain`. Each new one is compiled anew.
        batch_size: the rows of a minibatch, drawn with replacement; or all, if there are no more.
        steps: how many updates.

    The other arguments are as in `fit`.

    >>> jp.fit_gradient(jax.random.key(0), jp.Poisson([1.0]), [2, 6]).model.rates.round(2)
    Array([4.], dtype=float32)
    """
    key, batch_size = checked_key(key), whole_number("batch_size", batch_size, 1)
    steps = options.step_count("steps", steps)
    optimizer = _adam(steps) if optimizer is None else checked_optimizer(optimizer)
    model, rows = _start(key, family, x, weights, labels, unlabelled_weight)
    state = _begin(model, optimizer, steps)
    run = partial(_run, key, model, rows, optimizer, batch_size)
    if progress:
        require_concrete(key, model, rows, state)
        with progress_bar(True, total=steps, unit=" steps") as bar:
            for first in range(0, steps, _STEPS_TO_A_REPORT):
                last = min(first + _STEPS_TO_A_REPORT, steps)
                state = run(state, first, last)
                bar.set_postfix(objective=f"{float(state[2][last - 1]):.8g}", refresh=False)
                bar.update(last - first)
    else:
        state = run(state, 0, steps)
    fit = _conclude(model, rows, state)
    warn_about(fit.status, wanted_convergence=False)
    return fit


def _start(
    key: Array, origin: Any, x: Any, weights: Any, labels: Any, unlabelled_weight: float
) -> tuple[Model, Rows]:
    if isinstance(origin, Model):
        model = checked_model(origin)
        rows = options.weigh_unlabelled(load_rows(model, x, weights, labels), unlabelled_weight)
        return model, rows.require_one_device("fit_gradient")
    rows = rows_for_start(origin, x, weights, labels, unlabelled_weight)
    rows.require_one_device("fit_gradient")
    if origin._keeps_rows:
        raise ValueError(
            f"the likelihood of {origin} on its own points has no maximum: fit it to some rows, "
            "and pass that model here with others"
        )
    if origin._is_em:
        return run_init(key, origin, rows), rows
    return solve(key, origin, rows, options.settings(max_steps=1)).model, rows


@cache
def _adam(steps: int) -> Any:
    # Imported here, since it adds a fifth to the time that importing the package takes.
    import optax

    return optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps), b2=0.99)


@partial(jax.jit, static_argnames=("optimizer", "steps"))
def _begin(model: Model, optimizer: Any, steps: int) -> Any:
    """The parameters, the optimiser's state and the history."""
    zeros = _zeros(model)
    return zeros, optimizer.init(zeros), jnp.zeros(steps, working_dtype())


@partial(jax.jit, static_argnames=("optimizer", "batch_size"))
def _run(
    key: Array,
    model: Model,
    rows: Rows,
    optimizer: Any,
    batch_size: int,
    state: Any,
    first: Array,
    last: Array,
) -> Any:
    import optax

    n, weight = len(rows), rows.unpack(rows.arrays)[1].sum()
    update = optax.with_extra_args_support(optimizer).update

    def step(number: Array, state: Any) -> Any:
        parameters, memory, history = state
        batch = rows
        if batch_size < n:
            drawn = jax.random.randint(jax.random.fold_in(key, -2 - number), (batch_size,), 0, n)
            batch = rows.holding(jax.tree.map(lambda array: array[drawn], rows.arrays))

        def loss(parameters: Parameters) -> Array:
            own = stack(_build(model, parameters))
            total = gather(own._kernel, batch, Mode())[0].log_likelihood
            return -(total * (n / len(batch)) + own._log_prior()) / weight

        value, slope = jax.value_and_grad(loss)(parameters)
        # Line searches, as in L-BFGS, need the extra arguments.
        moves, memory = update(slope, memory, parameters, value=value, grad=slope, value_fn=loss)
        return (
            optax.apply_updates(parameters, moves),
            memory,
            history.at[number].set(-value * weight),
        )

    return lax.fori_loop(first, last, step, state)


@jax.jit
def _conclude(model: Model, rows: Rows, state: Any) -> Fit:
    model, history, no = _build(model, state[0]), state[2], jnp.bool_(False)
    total = gather(stack(model)._kernel, rows, Mode())[0].log_likelihood
    status = status_of(no, Health(), total)
    return flag_invalid(Fit(model, total, jnp.asarray(len(history)), history, no, status), rows)
