"""What a solver is. `fitting/loop/driver.py` runs any of them.

A solver's *iterate* is whatever it carries from step to step: for EM, just the model. The driver
takes an iterate from `Solver.init`, and calls `Solver.step` until the stopping rule in
`fitting/loop/state.py` ends the run.

A `Step` reports on an iterate: its `objective`, which is the log-likelihood plus any prior, the
`following` iterate, and the `Diagnostics` that become the fit's status. `Solver.finalise` turns the
`Fit` of the last iterate into the one that the user gets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxprob.protocol.results.fit import Diagnostics, Fit


class Step(NamedTuple):
    """What one pass over the data says of an iterate, and the iterate that follows it.

    Attributes:
        objective: what the solver maximises, at the iterate, as a total over the rows.
        log_likelihood: the total log-likelihood of the iterate.
        weight: the size of the data. The tolerance on the gain is for each unit of this.
        following: the next iterate.
        diagnostics: those of `following`.
        is_low_precision: whether the pass took an expanded `Form` whose rounding is noticeable.
            Such a step cannot show convergence.
        residual: if it is given, the tolerance bounds this number instead of the gain.
        least_gain: a gain that is still left to make, however the objective rounds. The run goes on
            while this exceeds the tolerance.
        current: if it is given, the point to which a line search moved the iterate. The objective
            is that point's, and a run that ends here returns it.
        is_optimal: whether no step can improve the iterate, whatever the tolerance.
        statistics: the `Statistics` of the pass, for `Solver.scoring`.
    """

    objective: Array
    log_likelihood: Array
    weight: Array
    following: Any
    diagnostics: Diagnostics = Diagnostics()
    is_low_precision: Array | np.bool_ = np.False_
    residual: Array | None = None
    least_gain: Array | float = 0.0
    current: Any = None
    is_optimal: Array | np.bool_ = np.False_
    statistics: Any = None


class Solver(NamedTuple):
    """A way to fit. Its *iterate* is a model, with any state that the method carries.

    Attributes:
        init: the first iterate of the restart with this number.
        step: the `Step` from an iterate, given whether full precision is needed. The data is
            bound to it in a `Partial`, so that a program can take it as an input.
        finalise: the user's `Fit`, from one that holds the best iterate as its model.
        is_small: whether a step is so short that several should go to a compiled call.
        can_accelerate: whether the iterate is a model, and the step a plain one of EM.
        has_one_start: whether `init` ignores its number, so that restarts would be alike.
        scoring: if given, the `Scoring` that shows acceleration the curvature.
    """

    init: Callable[[Any], Any]
    step: Partial
    finalise: Callable[[Fit], Fit] = lambda fit: fit
    is_small: bool = False
    can_accelerate: bool = False
    has_one_start: bool = False
    scoring: Any = None


def closed_form(
    model: Any, log_likelihood: Array, objective: Array, diagnostics: Diagnostics
) -> Solver:
    """Return the solver for a `model` that a formula has already given, with these figures.

    Its iterate is empty, and its step only reports the figures. So a closed form goes through the
    same driver as any other fit, and gets the same status and history.
    """
    step = Partial(_report, log_likelihood, objective, diagnostics)
    return Solver(init=lambda _: (), step=step, finalise=lambda fit: fit._replace(model=model))


def _report(log_likelihood: Array, objective: Array, diagnostics: Diagnostics, *_: Any) -> Step:
    """Return the one `Step` of a fit by a closed form, which ends the driver's run at once.

    `closed_form` binds the three figures of the finished model to this, as the solver's `step`. The
    iterate and the flag that the driver then passes are ignored.
    """
    if not isinstance(objective, np.ndarray):
        # The driver's loop has no reverse mode, and the model does not pass through it.
        log_likelihood, objective = lax.stop_gradient((log_likelihood, objective))
    return Step(
        objective=objective,
        log_likelihood=log_likelihood,
        weight=objective,  # any scalar serves, since an optimal step needs no tolerance
        following=(),
        diagnostics=diagnostics,
        is_optimal=np.True_,
    )
