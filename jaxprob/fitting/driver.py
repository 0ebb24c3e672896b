"""The solver loop run from the host, a step at a time, so that it can be watched and stopped."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxprob.core.archive import FilePath
from jaxprob.core.loop import Ascent, Solution, Solver
from jaxprob.core.protocol import Family
from jaxprob.core.pytree import is_traced
from jaxprob.core.result import Fit
from jaxprob.core.rows import Rows, across_shards
from jaxprob.fitting.checkpoint import Checkpoint, checksum, fingerprint
from jaxprob.fitting.engine import solver_for
from jaxprob.fitting.options import Settings
from jaxprob.fitting.restarts import keep_better


class Standing(NamedTuple):
    """All that a fit needs to go on."""

    attempt: Any
    ascent: Ascent
    best: Solution  # of the earlier attempts


def progress_bar(is_shown: bool, **options: Any) -> Any:
    """A tqdm bar, on the first process alone."""
    # Imported here, to keep importing the package quick.
    from tqdm import tqdm

    return tqdm(disable=not is_shown or jax.process_index() > 0, **options)


def drive(
    first: Ascent,
    begin: Callable[[Any], Ascent],
    step: Callable[[Ascent], Ascent],
    settings: Settings,
    progress: bool,
    checkpoint: Checkpoint | None,
) -> Fit:
    """The best attempt, yet to be delivered. `first` is `begin` of attempt 0."""
    now = Standing(np.int32(0), first, _conclude(first))
    now = checkpoint.restore(now) if checkpoint else now
    bar = progress_bar(progress, unit=" steps", initial=int(now.ascent.step))
    try:
        while not now.ascent.is_done or now.attempt + 1 < settings.restarts:
            if now.ascent.is_done:
                attempt = np.int32(now.attempt + 1)
                now = Standing(attempt, begin(attempt), _best(now))
                bar.set_description(f"start {attempt + 1} of {settings.restarts}")
                bar.reset()
            ascent = jax.block_until_ready(step(now.ascent))
            now = now._replace(ascent=ascent)
            if progress:
                bar.set_postfix(objective=f"{float(_latest(ascent)):.8g}", refresh=False)
                bar.update(int(ascent.step) - bar.n)
            if checkpoint:
                checkpoint.write_if_due(now)
    finally:
        bar.close()
        if checkpoint:
            checkpoint.write(now)
    return _best(now).fit


_conclude = jax.jit(Ascent.conclude)


@jax.jit
def _best(now: Standing) -> Solution:
    return keep_better(now.attempt, now.ascent.conclude(), now.best)


@jax.jit
def _latest(ascent: Ascent) -> Array:
    return ascent.history[ascent.step - ~ascent.is_done]


def require_concrete(*arguments: Any) -> None:
    """Refuse to drive a loop from the host on values that it cannot see."""
    if is_traced(arguments):
        raise ValueError(
            "progress bars, checkpoints and streams run a loop in Python, so they cannot go under "
            "jit, vmap or grad"
        )


def fit_watched(
    key: Array | None,
    origin: Any,
    rows: Rows,
    settings: Settings,
    progress: bool,
    path: FilePath | None,
    make: Callable[..., Solver | Fit] = solver_for,
) -> Fit:
    """The fit by the solver that `make` gives for `origin`: a family, or any pytree."""
    require_concrete(key, origin, rows, settings)
    family, model = (origin, None) if isinstance(origin, Family) else (None, origin)

    def call(action: Callable[..., Any], argument: Any) -> Any:
        return _call(make, action, key, family, model, rows, settings, argument)

    first = call(_begin, np.int32(0))
    require_concrete(first)
    if isinstance(first, Fit):
        return first
    checkpoint = None
    if path is not None:
        checkpoint = Checkpoint(path, fingerprint(key, origin, settings, len(rows), checksum(rows)))
    best = drive(first, partial(call, _begin), partial(call, _step), settings, progress, checkpoint)
    return call(_deliver, best)


@partial(jax.jit, static_argnames=("make", "action", "family"))
@across_shards()
def _call(
    make: Any,
    action: Any,
    key: Any,
    family: Any,
    model: Any,
    rows: Rows,
    settings: Settings,
    argument: Any,
) -> Any:
    """The compiler drops the parts of the solver that `action` does not use."""
    way = make(key, family or model, rows, settings)
    return way if isinstance(way, Fit) else action(way, settings, argument)


def _begin(solver: Solver, settings: Settings, attempt: Array) -> Ascent:
    return Ascent.begin(solver.start(attempt), settings.max_steps)


def _step(solver: Solver, settings: Settings, ascent: Ascent) -> Ascent:
    return ascent.take_step(solver, settings.tol)


def _deliver(solver: Solver, _: Settings, fit: Fit) -> Fit:
    return solver.deliver(fit)
