"""The last stage of a search: taking its prior off, if the groups then stay as they are.

Plain EM goes on from the winner. If every component keeps its rows and none reaches the floor, that
is the answer, and it is a maximum of the likelihood itself. Otherwise EM runs once more, under a
prior that keeps each component from collapsing (`kept_shrinkage`).

If the first run is sound and the search ended in a near tie, the second run is a plain one from the
runner-up instead, and the higher of the two wins.

`fitting/pipeline.py` calls `release`.

- The `Search` holds the fit's problem, its sampled rows and its prior, which is a `Shrinkage`. Its
  `row_weight` is the weight of a typical row. Its runs may have seen rounded values spread out by
  noise, so the *true* rows are those without that.
- A `Finalist` is the winner or the runner-up: a model, how many of its variances sat on the *floor*
  (the least that an M-step allows), and how many runs reached it.
- *Members* `(1, slots, rows)` are the weights that each component takes from each sampled row.
  `slots` counts the `k` components, and any spare ones that `select` has added.
- An `_Outcome` is one run's fit, with its floored variances, its members and its prior. A
  `_Release` holds the best `plain` outcome, the `last` one, and whether the prior `is_released`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.data.containers.counts import row_weights
from jaxprob.fitting.convergence import converge
from jaxprob.fitting.search.deviations import typical_squares
from jaxprob.fitting.search.setup import Search
from jaxprob.fitting.search.winner import Finalist, Finalists
from jaxprob.fitting.shrinkage import CovariancePrior, Shrinkage, holding_shrinkage, kept_shrinkage
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.model import Model
from jaxprob.protocol.parts import part_models
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.runtime.tracing import (
    certainly,
    is_tracing,
    namespace,
    on_host,
    placeholder,
    repeat,
    select,
    switch,
)
from jaxprob.runtime.types import AnyArray, Flag

# A component has kept its rows if it still has this much of their weight.
_LEAST_OVERLAP = 0.6
# A component with less than this share of the weight is empty, and has no rows to keep.
_EMPTY_SHARE = 1e-6
# The runner-up must be better by this share of the objective, so that rounding does not pick it.
_LEAST_LEAD = 1e-5
# A tiny component gains by chance. So the runner-up's smallest one must have this many rows, or at
# least as many as the winner's smallest.
_ENOUGH_ROWS = 25


class _Outcome(NamedTuple):
    """The result of one run from a finalist."""

    fit: Fit
    floored: Any  # how many of its variances sit on the floor
    members: AnyArray  # (1, slots, rows): the weight of the sampled rows in each component
    shrinkage: Any  # that of the run, or on the host `None` if it was plain


class _Release(NamedTuple):
    """The state after the first run, which is plain, or after the second."""

    runs: Any  # how many have been made
    plain: _Outcome  # the winner's plain run, or the runner-up's if that beat it
    last: _Outcome  # the latest run
    is_released: Any  # whether `plain` is sound, so that no prior is needed


def release(search: Search, finalists: Finalists) -> Fit:
    """Return the plain fit from the winner if it is sound, and else the fit under a kept prior.

    Either way its model has the fields of that prior. They are zeros if it was not needed.
    The two runs are turns of one loop, so that a trace compiles EM once for both.

    A run is sound if it is finite, puts no more variances on the floor than the winner had, and
    leaves each component most of its rows. A fit that keeps the prior has the status `WEAK_PRIOR`.
    """
    winner, runner_up, is_tied = finalists

    def is_sound(outcome: _Outcome, reference: AnyArray) -> Flag:
        """Return whether a run is finite, off the floor, and true to the members `reference`."""
        is_finite = abs(on_host(outcome.fit.log_likelihood)) < np.inf
        # What sat on the floor even under the prior, such as a constant column, is no fault.
        is_off_floor = outcome.floored <= winner.floored
        return _keeps_rows(outcome.members, reference) & is_off_floor & is_finite

    def take_turn(now: _Release) -> _Release:
        """Make the next of the two runs, and update the verdict on the plain fit.

        The first turn runs plain EM from the winner. If that was sound, the second tries the
        runner-up, which replaces it if it is sound, clearly higher, and has no tinier component.
        Otherwise the second runs the winner again, under the prior that it would keep. `now` is the
        state before this run.
        """
        is_first, start = now.runs == 0, select(now.is_released, runner_up, winner)
        was_floored = (
            np.False_ if certainly(is_first) else ~now.is_released & (now.plain.floored > 0)
        )
        last = _run(search, winner.model, start, is_first | now.is_released, was_floored)
        is_last_sound = is_sound(last, _members(search, start.model))
        plain = select(is_first, last, now.plain)
        objective, to_beat = (outcome.fit.history[-1] for outcome in (last, plain))
        is_better = now.is_released & is_tied & (objective - to_beat > _LEAST_LEAD * abs(to_beat))
        is_better &= _fewest_rows(search, last) >= namespace().minimum(
            _fewest_rows(search, plain), _ENOUGH_ROWS
        )
        # All the rows may rightly lead far from a subsample's winner. The run under the kept prior
        # then goes the same way, so the plain one gets a second chance against it.
        is_released = select(is_first, is_last_sound, is_sound(plain, last.members))
        plain = select(is_better & is_last_sound, last, plain)
        return _Release(
            runs=now.runs + 1, plain=plain, last=last, is_released=now.is_released | is_released
        )

    blank = placeholder(
        lambda: _run(search, winner.model, winner, is_plain=np.True_, was_floored=np.False_)
    )
    done = repeat(
        take_turn,
        _Release(runs=np.int32(0), plain=blank, last=blank, is_released=np.False_),
        lambda now: (now.runs < 2) & (~now.is_released | is_tied),
    )
    if certainly(done.is_released):
        fit, shrinkage = done.plain.fit, search.rules.shrinkage
        assert shrinkage is not None
        return fit._replace(
            model=holding_shrinkage(fit.model, on_host(shrinkage), is_needed=np.False_)
        )
    held = done.last.fit._replace(status=done.last.fit.status | int(Status.WEAK_PRIOR))
    fit, _, _, shrinkage = select(done.is_released, done.plain, done.last._replace(fit=held))
    return fit._replace(model=holding_shrinkage(fit.model, on_host(shrinkage), ~done.is_released))


def _run(
    search: Search, winner: Model, start: Finalist, is_plain: Flag, was_floored: Flag
) -> _Outcome:
    """Run EM on all the rows from `start`: plainly, or under the prior that `winner` would keep.

    `was_floored` says that the plain run ended on the floor, so that this prior needs one more
    imaginary row, which gives a spread to the directions that have none. `kept_shrinkage` makes
    that prior from the search's, with each covariance of `winner` as its own target. `scale`
    converts its rows to the weight of one row of all the data.
    """
    shrinkage = None
    # In a trace both runs are one program, so there a plain run has a prior of no rows.
    if is_tracing() or not is_plain:
        assert search.rules.shrinkage is not None
        # A row of a subsample stands for many, so an imaginary row of all the data weighs less.
        weight = on_host(row_weights(search.problem.data, search.row_weight)).of_one_copy
        scale = weight / search.row_weight * ~is_plain
        squares = _typical_squares(search, winner, search.rules.shrinkage, was_floored)
        shrinkage = kept_shrinkage(winner, search.rules.shrinkage, scale, was_floored, squares)
    fit, floored = converge(search.problem, search.rows, start.model, shrinkage)
    fit = fit._replace(restarts_at_best=start.runs)
    return _Outcome(
        fit=fit, floored=floored, members=_members(search, fit.model), shrinkage=shrinkage
    )


def _members(search: Search, model: Model) -> AnyArray:
    """Return the weight `(1, slots, rows)` that each component takes from the true sampled rows.

    `release` compares these before and after a run, to see whether the components kept their rows.
    """
    assert search.groups is not None
    return on_host(search.groups.members(model, search.rows.for_starts))


def _fewest_rows(search: Search, outcome: _Outcome) -> AnyArray:
    """Return about how many typical rows the smallest component of an `outcome` has.

    A tiny component gains by chance, so `release` refuses a runner-up that wins by one. The members
    are in the sample's own weights, of which 1 stands for a weight of `unit` in the data.
    """
    assert search.groups is not None
    sizes = outcome.members[0, : search.groups.k].sum(-1)
    return sizes.min() * on_host(search.rows.for_starts.unit) / search.row_weight


def _typical_squares(
    search: Search, winner: Model, shrinkage: Shrinkage, are_needed: Flag
) -> list[Any]:
    """Return the `squares` of `kept_shrinkage`, which are zeros unless they are needed.

    Each part that has means of its own gets `(slots, d)`: how far a new row may lie from each
    component of `winner`, squared (`deviations.py`). Any other part gets `None`. `shrinkage` is the
    search's prior, which shows the parts whose columns are independent. The kept prior gives each
    component one imaginary row with these deviations, if the plain run ended on the floor.
    """
    parts, slots = part_models(winner), search.problem.family.group_counts[1]
    has_means = [
        part.data_support().values.has_location and not part.covariate_support() for part in parts
    ]

    def zeros() -> list[Any]:
        """Return zeros in the shapes of the result, for a prior that needs no extra row."""
        shapes = [(slots, part.data_support().shape.width) for part in parts]
        pairs = zip(shapes, has_means, strict=True)
        return [np.zeros(shape, working_dtype()) if flag else None for shape, flag in pairs]

    def measured() -> list[Any]:
        """Measure the squares on the true sampled rows, in the groups of `winner`."""
        values = search.problem.family.groupable_rows(search.rows.for_starts).sample.values
        pairs = zip(jax.tree.leaves(values), has_means, strict=True)
        wanted = [part if flag else None for part, flag in pairs]
        are_independent = [
            isinstance(prior, CovariancePrior) and not prior.is_full for prior in shrinkage
        ]
        return typical_squares(wanted, _members(search, winner), are_independent)

    return switch(are_needed, [zeros, measured])


def _keeps_rows(members: AnyArray, reference: AnyArray) -> Flag:
    """Return whether each component still has most of the rows that it has in `reference`.

    Both arguments are members `(1, slots, rows)`. A component that is empty in `reference` passes.
    Most means the share `_LEAST_OVERLAP` of their weight. `release` takes a loss of rows as a sign
    that the component has collapsed without the prior.
    """
    shared, sizes = namespace().minimum(members, reference).sum(-1), reference.sum(-1)
    return ((shared >= _LEAST_OVERLAP * sizes) | (sizes < _EMPTY_SHARE * sizes.sum())).all()
