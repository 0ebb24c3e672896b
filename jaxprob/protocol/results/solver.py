"""What a solver is. `fitting/loop/driver.py` runs any of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxprob.protocol.results.fit import Diagnostics, Fit


class Step(NamedTuple):
    """What one pass over the data says of an iterate, and the iterate that follows it."""

    objective: Array
    log_likelihood: Array
    weight: Array  # the tolerance is per unit of this
    following: Any
    diagnostics: Diagnostics = Diagnostics()  # of `following`
    is_low_precision: Array | np.bool_ = np.False_  # an expanded form's rounding is noticeable
    residual: Array | None = None  # if given, the tolerance bounds this instead of the gain
    least_gain: Array | float = 0.0  # that is left to make, however the objective rounds
    current: Any = None  # if given, where a line search moved the iterate to
    is_optimal: Array | np.bool_ = np.False_  # no step can improve it, whatever the tolerance
    statistics: Any = None  # of the pass, for `Solver.scoring`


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
    """The solver whose one step is a formula, which gave these."""
    step = Partial(_report, log_likelihood, objective, diagnostics)
    return Solver(lambda _: (), step, lambda fit: fit._replace(model=model))


def _report(log_likelihood: Array, objective: Array, diagnostics: Diagnostics, *_: Any) -> Step:
    if not isinstance(objective, np.ndarray):
        # The driver's loop has no reverse mode, and the model does not pass through it.
        log_likelihood, objective = lax.stop_gradient((log_likelihood, objective))
    return Step(objective, log_likelihood, objective, (), diagnostics, is_optimal=np.True_)
