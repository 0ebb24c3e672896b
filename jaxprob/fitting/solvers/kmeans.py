"""k-means: hard EM with equal weights and one shared spherical covariance.

`kmeans` is a `Solver` under the usual driver, and `sklearn/cluster.py` wraps it. Its iterate is
`Centers`, whose E-step and M-step are in `nearest.py`. The *inertia* is the weighted total of the
squared distances to the nearest centres, and the objective is its negative. The k-means that makes
the starts of mixtures is in `grouping/`, and gives this one its seeds.

`Centers` holds the centres, a fixed point among the rows (the *middle*), and the rows' *scatter*
about it, all in terms of a `unit` that keeps squares within range. The *expanded* E-step multiplies
squared distances out about the middle, which is faster but rounds more. A pass may take it at a
noticeable rounding unless it `needs_full_precision`. The *seeds* are the first centres of a
restart, and are found in a `Sample` of the rows.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.loading import load_rows, require_enough_rows
from jaxprob.data.subsets.subsample import subsample
from jaxprob.fitting import options
from jaxprob.fitting.loop.driver import solve
from jaxprob.fitting.loop.passes import expect, for_each_row
from jaxprob.fitting.solvers.nearest import Centers
from jaxprob.grouping.fresh import Kind, features_of, group_rows
from jaxprob.grouping.views import View
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.columns import group_means, split_missing
from jaxprob.numerics.constraints.requirements import require, require_shape
from jaxprob.numerics.execution.blocks import block_size, count_rows
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.units import unit_of
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.e_step import SOFT, EStep, Form
from jaxprob.protocol.family import TOL
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Statistics, warn_about
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.protocol.support import REALS, Support
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, whole_number
from jaxprob.runtime.programs import light_program, program
from jaxprob.runtime.tracing import if_concrete, on_host
from jaxprob.runtime.types import DataLike, Flag, Integer

# Up to this many evenly spaced rows estimate the middle and the spread of the data.
_PILOT_ROWS = 256


@pytree
class KMeans:
    """What `kmeans` returns.

    Attributes:
        centers: `(k, d)`.
        labels: `(n,)`, each row's nearest centre.
        inertia: the weighted total of the squared distances to those.
        steps, converged, status: as in `Fit`.

    >>> float(jp.kmeans(jax.random.key(0), [0.0, 2.0, 10.0], 2).inertia)
    2.0
    """

    centers: Array
    labels: Array
    inertia: Array
    steps: Array
    converged: Array
    status: Array


@verb
def kmeans(
    key: Array,
    x: DataLike,
    k: int,
    *,
    weights: ArrayLike | None = None,
    restarts: int = 1,
    max_steps: int = options.MAX_STEPS,
    tol: float = TOL,
    start: Any = None,
    progress: bool = False,
    missing: bool = True,
) -> KMeans:
    """Find `k` centres by Lloyd's steps from k-means++, in the units of `x`.

    Args:
        key: a random key, for the starts.
        x: `(n, d)` or `(n,)`. Distances leave missing values out.
        k: how many centres.
        weights: `(n,)`, at least 0.
        restarts: how many starts to try; the lowest inertia wins.
        max_steps: the most steps for each restart.
        tol: stop when a step lowers the inertia by less than this share. At 0, take every step.
        start: `(k, d)`, centres to go on from instead.
        progress: as in `fit`, as is `missing`.

    >>> found = jp.kmeans(jax.random.key(0), [0.0, 2.0, 10.0], 2, start=[[0.0], [2.0]])
    >>> found.centers.tolist(), found.labels.tolist()
    ([[1.0], [10.0]], [0, 0, 1])
    """
    k, settings = whole_number("k", k, 1), options.settings(max_steps, tol, restarts, progress)
    rows = load_rows(
        Support.of_table(REALS), Block(x, weights=weights), for_start=True, missing=missing
    )
    require_enough_rows(rows, k)
    if start is not None:
        start = read_array(start, "start").astype(working_dtype())
        require_shape("start", start, (), k, rows.width)
        # `require` refuses what is not finite by itself, so `True` adds no further rule.
        if_concrete(lambda centers: require("start", np.asarray(centers), True, "finite"), start)
    fit = solve(Partial(_solver, checked_key(key), start, k), rows, settings)
    warn_about(fit.status, settings.wants_convergence)
    labels = rows.unless_invalid(for_each_row(fit.model, rows, _nearest))
    final, total = on_host((fit.model, fit.log_likelihood))
    with np.errstate(over="ignore"):
        centers, inertia = jax.device_put(
            (final.centers * final.unit, -total * final.unit * final.unit)
        )
    return KMeans(
        centers=centers,
        labels=labels,
        inertia=inertia,
        steps=fit.steps,
        converged=fit.converged,
        status=fit.status,
    )


@verb
def nearest_centers(centers: Any, x: DataLike) -> Array:
    """Return `(n,)`: the index of the nearest of `centers` `(k, d)` to each row of `x`.

    The estimator in `sklearn/cluster.py` uses it to label new rows. `_begin` puts the centres in
    the form that an E-step takes.
    """
    rows = load_rows(Support.of_table(REALS, centers.shape[1]), Block(x))
    return for_each_row(_begin(centers.astype(working_dtype()), rows), rows, _nearest)


def _solver(key: Array, start: Any, k: int, rows: Rows) -> Solver:
    """Return Lloyd's steps on `rows` as a solver, from the centres `start` or else from seeds.

    Every restart finds its `k` seeds in the same sample. If the data `is_small`, the driver takes
    many steps in one compiled call.
    """
    sample = subsample(key, rows, k) if start is None else None

    def init(restart: Integer) -> Centers:
        """Return the first iterate of the restart with this number."""
        centers = start if sample is None else _seeds(key, sample._replace(restart=restart), k)
        return _begin(centers, rows)

    return Solver(init=init, step=Partial(_step, rows), is_small=rows.is_small)


def _seeds(key: Array, sample: Sample, k: int) -> Array:
    """Return the first centres `(k, d)` of a restart: the means of groups found in its `sample`.

    The first two of every four restarts refine their groups on the sample. The others do not, since
    refining leads most seedings to the same place. `group_rows` groups the centred rows by
    k-means++, and gives each row's weight in each group.
    """
    features, restart = features_of(_centred, sample.block, sample.weights), sample.restart
    kind = Kind(view=np.int32(View.SCALED), is_refined=restart % 4 < 2)
    members = group_rows(key, features, sample.weights, None, restart, k, k, kind)
    return _means(sample.values, members)


def _centred(block: Block, weights: Array) -> Array:
    """Return the features `(rows, d)` that seeds are found in: the rows less their weighted mean.

    All columns are divided by the same unit, so distances keep their proportions and can be
    squared. `block` holds the sampled rows, and `weights` `(rows,)` their weights.
    """
    centred = block.values - group_means(block.values, weights[None])
    return centred / unit_of(abs(split_missing(centred)[0]).max())


@program
def _means(values: Array, members: Array) -> Array:
    """Return the seeds `(k, d)`: the mean of each group of the sampled `values` `(rows, d)`.

    `members` `(1, k, rows)` is the weight of each row in each group.
    """
    return group_means(values, members[0])


@reduces_rows
def _begin(centers: Array, rows: Rows) -> Centers:
    """Return the first iterate of k-means on `rows`, from `centers` `(k, d)` in the user's units.

    A few evenly spaced rows, the pilot, give the unit, the middle, and the variance within a
    cluster that rounding is judged by. One pass over all the rows gives their scatter about that
    middle.
    """
    local_count = count_rows(rows.values) if rows.count is None else rows.count
    places = jnp.arange(min(_PILOT_ROWS, count_rows(rows.values))) * (
        local_count // _PILOT_ROWS + 1
    )
    block = rows.unpack(
        jax.tree.map(lambda array: array[places], rows.arrays), places < local_count
    )
    pilot, weights = block.values, block.weights
    totals, counts = rows.add_up([matmul(weights, terms) for terms in split_missing(pilot)])
    unit = unit_of(abs(centers).max() + rows.add_up(abs(split_missing(pilot)[0]).max()))
    middle = ratio(totals, counts, centers.mean(0))[None] / unit

    def scatter(block: Block) -> Array:
        """Return the weighted total of a block's squared distances from the middle."""
        return matmul(block.weights, (split_missing(block.values / unit - middle)[0] ** 2).sum(1))

    total = rows.total(scatter, block_size(2 * rows.width))
    # The direct E-step does not read the variance, so `total` stands in for it until it is known.
    state = Centers(
        centers=centers / unit,
        variance=total,
        middle=middle,
        scatter=total,
        unit=unit,
        is_weighted=rows.weights is not None,
    )
    distances = -state.lone_e_step(Form(missing=rows.may_have_missing)).infer(block)[0][0]
    inertia, weight = rows.add_up((matmul(weights, distances), weights.sum()))
    return dataclasses.replace(state, variance=ratio(inertia, weight * rows.width))


def _step(rows: Rows, centers: Centers, needs_full_precision: Flag) -> Step:
    """Take one of Lloyd's steps: assign each row to its nearest centre, and move the centres.

    This is the solver's step, which the driver repeats. `expect` totals the rows of each centre in
    one pass, and says whether that pass rounded noticeably. `SOFT` only fills its argument, since
    `Centers` always assigns each row wholly.
    """
    statistics, is_low_precision = expect(centers, rows, SOFT, needs_full_precision)
    return _move(centers, statistics)._replace(is_low_precision=is_low_precision)


@light_program
def _move(centers: Centers, statistics: Statistics) -> Step:
    """Return the step that moves each centre to the mean of its rows, from the `statistics`.

    The scores of the expanded E-step leave out the scatter about the middle, which is put back
    here. The step's weight is the inertia itself, so that `tol` bounds the share by which that
    falls. `omissions` is above 0 if the scatter was left out. The diagnostics count the centres
    that have no rows.
    """
    unscored = jnp.where(statistics.sums.omissions > 0, centers.scatter, 0)
    inertia = jnp.abs(unscored - statistics.log_likelihood)
    objective, log_likelihood = -inertia, -inertia
    following, diagnostics = centers.m_step(statistics.sums, inertia)
    return Step(
        objective=objective,
        log_likelihood=log_likelihood,
        weight=inertia,
        following=following,
        diagnostics=diagnostics,
    )


def _nearest(e_step: EStep, block: Block) -> Array:
    """Return `(rows,)`: the index of each row's nearest centre.

    `for_each_row` applies this to each block, to make the labels of `kmeans`.
    """
    return e_step.infer(block)[1].nearest
