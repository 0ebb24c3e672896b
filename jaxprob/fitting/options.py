"""The options that all solvers share, checked and gathered into `Settings`.

The verbs that fit call `settings`, `tolerance` and `hardness` on the user's arguments. The stages
of `pipeline.py` and the loop of `loop/driver.py` read the result.

A `Tolerance` has two bounds on the gain that may be left when a fit stops: `relative`, in nats for
each unit of weight, and `nats`, for all the data. `Settings` holds those as `tol` and `nats`,
beside the limits on steps and restarts and the other options. A *search* chooses the starts of a
mixture or an HMM when the user gives no `restarts`, and `effort` multiplies the work that it may
do. The *host* is Python outside any trace, and `certainly` is false of a traced flag.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxprob.numerics.limits import MOST_REPEATS, MOST_STEPS, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.family import TOL, Family
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.validation import checked_family
from jaxprob.runtime.archive import FilePath
from jaxprob.runtime.errors import non_negative, one_of, whole_number
from jaxprob.runtime.tracing import certainly, is_traced, namespace, possibly
from jaxprob.runtime.types import Flag, Number

MAX_STEPS = 1000
"""The default of `max_steps`."""

HardOption = bool | Literal["assignments"]
"""What a user may pass as `hard`."""

# By default a fit goes on until less than this seems left to gain, in nats, however large the data.
_NATS = 0.05


class Tolerance(NamedTuple):
    """How little gain in the objective may be left when a fit stops. Both bounds must hold."""

    relative: Any  # in nats for each unit of weight
    nats: Any  # in nats for all the data. It is infinite if the user gave a `tol`

    def of(self, weight: Number) -> Number:
        """Return the tighter of the two bounds, in nats, for data of this total `weight`."""
        return namespace().minimum(self.relative * weight, self.nats)

    def is_absolute(self, weight: Number) -> Flag:
        """Return whether data of this total `weight` is so large that `nats` is the tighter.

        Small gains may then hide a long climb, so the stopping rule and the acceleration wait
        longer before they trust them.
        """
        return self.relative * weight > self.nats


@pytree
class Settings:
    """How to drive a solver. Fields that are not `static` are inputs, and change no program."""

    tol: Any  # `Tolerance.relative`. At 0 a run takes all of its `max_steps`
    nats: Any  # `Tolerance.nats`
    restarts: Any  # how many starts to make, if there is no search
    max_steps: Any  # for each start
    history: int = static()  # the length of `Fit.history`: at least `max_steps`
    progress: bool = static()  # whether to show a bar
    checkpoint: FilePath | None = static()  # the file that keeps the state of the fit
    has_restarts: bool = static()  # whether `restarts` is above 1
    accelerate: bool = static()  # whether EM may extrapolate its steps, and begin on a subsample
    searches: bool = static()  # whether a search may choose the starts, in place of `restarts`
    effort: Any = 1.0  # a factor on the work that a search may do
    is_brief: Any = np.False_  # whether a search stops once it has made its fewest runs
    # On small data, one compiled loop of steps is five times as fast as steps from the host, but
    # takes seconds to compile. This says whether that pays. With `None`, each stage judges.
    loops_steps: bool | None = static(default=None)

    @property
    def tolerance(self) -> Tolerance:
        """The two bounds of the stopping rule, as the driver and the acceleration take them."""
        return Tolerance(self.tol, self.nats)

    def once(self) -> "Settings":
        """Return these settings for a single start, with no search.

        They serve a run that goes on from one given model, such as the winner of a search.
        """
        return dataclasses.replace(self, restarts=np.int32(1), has_restarts=False, searches=False)

    def takes_loop(self, by_default: bool) -> bool:
        """Return whether a stage should compile its steps on small data as one loop.

        Such a loop is fast, but slow to compile. `select` decides by setting `loops_steps`, and
        otherwise the stage's own choice, `by_default`, holds.
        """
        return by_default if self.loops_steps is None else self.loops_steps

    @property
    def wants_convergence(self) -> bool:
        """Whether `tol` is known to be above 0, so that using up the steps deserves a warning."""
        return certainly(self.tol > 0)

    @property
    def needs_host(self) -> bool:
        """Whether Python must have control between the steps, to show or to save them.

        Such a fit cannot become one program inside a caller's trace.
        """
        return self.progress or self.checkpoint is not None


def settings(
    max_steps: int = MAX_STEPS,
    tol: Number | None = TOL,
    restarts: int | None = 1,
    progress: bool = False,
    checkpoint: FilePath | None = None,
    name: str = "max_steps",
    accelerate: bool | None = None,
    effort: Number = 1.0,
) -> Settings:
    """Check a verb's options, which are as in `fit`, and return them as `Settings`.

    `tol=None` means the default tolerance together with the bound in nats, and `restarts=None` asks
    for a search. At `tol=0` there is neither search nor acceleration. `name` is what the verb calls
    its argument for the number of steps, for use in errors.

    `max_steps` bounds each restart, and is also the length of its history. `progress` shows a bar,
    `checkpoint` names a file that keeps the state, and `accelerate=False` keeps the steps plain.
    """
    steps = whole_number(name, max_steps, 1)
    require_size("the history", steps, MOST_STEPS, f"lower {name}")
    nats, tol = (_NATS, TOL) if tol is None else (np.inf, tol)
    tol = tol if is_traced(tol) else working_dtype().type(non_negative("tol", tol))
    starts = np.int32(
        1 if restarts is None else whole_number("restarts", restarts, 1, MOST_REPEATS)
    )
    one_of("accelerate", accelerate, (None, False, True))
    is_accelerated = (accelerate is None or bool(accelerate)) and possibly(tol > 0)
    return Settings(
        tol=tol,
        nats=working_dtype().type(nats),
        restarts=starts,
        max_steps=np.int32(steps),
        history=steps,
        progress=bool(progress),
        checkpoint=checkpoint,
        has_restarts=bool(starts > 1),
        accelerate=is_accelerated,
        searches=restarts is None and possibly(tol > 0),
        effort=_checked_effort(effort, restarts),
    )


def _checked_effort(effort: Number, restarts: int | None) -> Number:
    """Return the user's `effort` as a float for `Settings`, or raise if it is not positive.

    An effort other than 1 is refused beside `restarts`, which replaces the search that it would
    scale. A traced effort cannot be checked, and passes.
    """
    if is_traced(effort):
        return effort
    if non_negative("effort", effort) == 0:
        raise ValueError("effort must be above 0: for a single start, pass restarts=1")
    if effort != 1 and restarts is not None:
        raise ValueError("effort is for the search, which restarts= replaces: pass only one")
    return working_dtype().type(effort)


def tolerance(family: Family, tol: float | None) -> float | None:
    """Return `tol`, or if it is `None` the family's own default, which for EM is `None` too.

    The verbs pass the result to `settings`, where `None` asks for the default bounds of EM.
    """
    return checked_family(family).default_tolerance() if tol is None else tol


def hardness(hard: HardOption, family: Family | None = None) -> Hard:
    """Return what the option `hard` asks the E-step to maximise over.

    `True` covers components and missing values, and `"assignments"` components alone. Either is
    refused for a `family` that EM does not fit. EM proper sums over both, and hard EM fills in
    their likeliest values instead.
    """
    one_of("hard", hard, (False, True, "assignments"))
    if hard and family is not None and not checked_family(family).is_fitted_by_em:
        raise ValueError(f"hard is an option of EM, which does not fit {family}")
    return Hard(components=bool(hard), missing=bool(hard) and hard != "assignments")
