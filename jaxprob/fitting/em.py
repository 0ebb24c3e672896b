"""Fitting by expectation maximisation."""

from typing import Any

import jax
from jax import Array

from jaxprob.core.archive import FilePath
from jaxprob.core.errors import checked_key
from jaxprob.core.loading import load_rows
from jaxprob.core.parameters import checked_family, checked_model
from jaxprob.core.protocol import TOL, Family, Mode, Model
from jaxprob.core.pytree import stack, unstack
from jaxprob.core.result import Fit, Statistics, warn_about
from jaxprob.core.rows import Rows, across_shards
from jaxprob.fitting import options
from jaxprob.fitting.driver import fit_watched
from jaxprob.fitting.engine import run_em, run_fit, run_init
from jaxprob.fitting.options import MAX_STEPS, Hard
from jaxprob.fitting.passes import gather
from jaxprob.numerics.branching import nan_unless


def fit(
    key: Array,
    family: Family,
    x: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    restarts: int = 1,
    hard: Hard = False,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
) -> Fit:
    """Fit a family to data: start, solve, and keep the best restart.

    Args:
        key: a random key, for the starts.
        family: what to fit.
        x: `(n, d)`, `(n,)`, or a dict of those for a product. A gap is NaN, or -1 in integers.
            If its rows are sharded, each device works on its own.
        weights: `(n,)`, at least 0. A whole number counts as that many copies of the row.
        labels: `(n,)`, the component of a mixture that each row came from, or -1.
        restarts: how many starts to try. One that ends on the variance floor loses to one that
            does not; then the higher objective wins.
        hard: `True` fills in each row's most likely component and gaps, and refits to those. It
            climbs the joint log-density of the rows so completed. `"assignments"` does that for
            the component alone, and still integrates the gaps out.
        max_steps: the most steps for each restart.
        tol: stop when a step changes the objective by less than this for each unit of weight.
            At 0, take exactly `max_steps`. The default is 1e-6; `ica` has rules of its own.
        unlabelled_weight: a factor on the weight of the rows that have no label.
        progress: show a bar with the objective. Ctrl-C then stops the fit within a step.
        checkpoint: a file to keep the state in. The same call goes on from it, if it exists.

    >>> x = [0.0, 1.0, 2.0, np.nan, 10.0, 11.0, 12.0]
    >>> fit = jp.fit(jax.random.key(0), jp.mixture(jp.gaussian(), 2), x, restarts=4)
    >>> sorted(fit.model.components.mean.round(2).ravel().tolist())
    [1.0, 11.0]
    """
    settings = options.settings_for(family, hard, max_steps, tol, restarts)
    rows = rows_for_start(family, x, weights, labels, unlabelled_weight)
    result = solve(checked_key(key), family, rows, settings, progress, checkpoint)
    warn_about(result.status, settings.wants_convergence)
    return result


def solve(
    key: Array | None,
    origin: Family | Model,
    rows: Rows,
    settings: options.Settings,
    progress: bool = False,
    checkpoint: FilePath | None = None,
) -> Fit:
    """The fit from a family or a model, on checked arguments. It does not warn."""
    if progress or checkpoint is not None:
        result = fit_watched(key, origin, rows, settings, progress, checkpoint)
    elif isinstance(origin, Model):
        result = run_em(origin, rows, settings)
    else:
        result = run_fit(key, origin, rows, settings)
    return result if isinstance(origin, Model) else origin._present(result)


def rows_for_start(
    family: Family, x: Any, weights: Any, labels: Any, unlabelled_weight: float = 1.0
) -> Rows:
    """Checked data that `family` can be fitted to."""
    rows = load_rows(checked_family(family), x, weights, labels, for_start=True)
    rows = options.weigh_unlabelled(rows, unlabelled_weight)
    if family._keeps_rows:
        rows.require_one_device(f"{family}, whose model holds every row,")
    options.require_enough_rows(rows, family._components())
    return rows.compact()


def init(key: Array, family: Family, x: Any, *, weights: Any = None, labels: Any = None) -> Any:
    """The model that `fit` starts from: k-means++ on standardised columns. Arguments are as there.

    >>> jp.init(jax.random.key(0), jp.mixture(jp.poisson(), 2), [0, 1, 9, 11]).weights.shape
    (2,)
    """
    return run_init(checked_key(key), family, rows_for_start(family, x, weights, labels))


def em(
    model: Model,
    x: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    hard: Hard = False,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
) -> Fit:
    """Go on fitting from `model`. Arguments are as in `fit`.

    >>> start = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [5.0]]))
    >>> int(jp.em(start, [0, 1, 9, 11], max_steps=3, tol=0).steps)
    3
    """
    model, settings = checked_model(model), options.settings(hard, max_steps, tol)
    rows = options.weigh_unlabelled(load_rows(model, x, weights, labels), unlabelled_weight)
    result = solve(None, model, rows.compact(), settings, progress, checkpoint)
    warn_about(result.status, settings.wants_convergence)
    return result


def e_step(model: Model, x: Any, *, weights: Any = None, labels: Any = None) -> Statistics:
    """The expected statistics of the rows `x` under `model`. Those of several batches add.

    >>> model = jp.Gaussian([0.0], [[1.0]])
    >>> jp.m_step(model, jp.e_step(model, [1.0, 2.0]) + jp.e_step(model, [6.0])).mean
    Array([3.], dtype=float32)
    """
    model = checked_model(model)
    return _e_step(model, load_rows(model, x, weights, labels))


@jax.jit
@across_shards()
def _e_step(model: Model, rows: Rows) -> Statistics:
    found = gather(stack(model)._kernel, rows, Mode())[0]
    return found if rows.is_valid is None else nan_unless(rows.is_valid, found)


def m_step(model: Model, stats: Statistics) -> Any:
    """The next model, from statistics that `e_step` took under this same `model`.

    >>> model = jp.Poisson([1.0])
    >>> jp.m_step(model, jp.e_step(model, [2, 6])).rates
    Array([4.], dtype=float32)
    """
    if not isinstance(stats, Statistics):
        raise TypeError(f"stats must come from e_step, and not be a {type(stats).__name__}")
    return _m_step(checked_model(model), stats)


@jax.jit
def _m_step(model: Model, stats: Statistics) -> Model:
    return unstack(stack(model)._update(stats.sums)[0])
