"""The options that all solvers share."""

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
HardOption = bool | Literal["assignments"]


# By default a fit goes on until less than this seems left to gain, in nats, however large the data.
_NATS = 0.05


class Tolerance(NamedTuple):
    relative: Any  # for each unit of weight
    nats: Any  # a bound on the whole

    def of(self, weight: Number) -> Number:
        return namespace().minimum(self.relative * weight, self.nats)

    def is_absolute(self, weight: Number) -> Flag:
        return self.relative * weight > self.nats


@pytree
class Settings:
    """How to drive a solver. Changing what is not `static` compiles nothing."""

    tol: Any
    nats: Any
    restarts: Any
    max_steps: Any
    history: int = static()  # the length of `Fit.history`: at least `max_steps`
    progress: bool = static()
    checkpoint: FilePath | None = static()
    has_restarts: bool = static()
    accelerate: bool = static()  # if the solver is EM
    searches: bool = static()  # in place of a given number of restarts
    effort: Any = 1.0  # a factor on the work that a search may do
    is_brief: Any = np.False_  # a search makes only its fewest trials
    # On small data, one compiled loop of steps is five times as fast as steps from the host, but
    # takes seconds to compile. This says whether that pays. With `None`, each stage judges.
    loops_steps: bool | None = static(default=None)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.tol, self.nats)

    def once(self) -> "Settings":
        """For one start."""
        return dataclasses.replace(self, restarts=np.int32(1), has_restarts=False, searches=False)

    def takes_loop(self, by_default: bool) -> bool:
        """Return whether a stage should compile its steps on small data as one loop."""
        return by_default if self.loops_steps is None else self.loops_steps

    @property
    def wants_convergence(self) -> bool:
        return certainly(self.tol > 0)

    @property
    def needs_host(self) -> bool:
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
    """Checked `Settings`. `name` is what the caller's own argument for the steps is called."""
    steps = whole_number(name, max_steps, 1)
    require_size("the history", steps, MOST_STEPS, f"lower {name}")
    nats, tol = (_NATS, TOL) if tol is None else (np.inf, tol)
    tol = tol if is_traced(tol) else working_dtype().type(non_negative("tol", tol))
    starts = np.int32(
        1 if restarts is None else whole_number("restarts", restarts, 1, MOST_REPEATS)
    )
    one_of("accelerate", accelerate, (None, False, True))
    is_accelerated = (accelerate is None or bool(accelerate)) and possibly(tol > 0)
    options = steps, bool(progress), checkpoint, bool(starts > 1), is_accelerated
    searches = restarts is None and possibly(tol > 0)
    nats, effort = working_dtype().type(nats), _checked_effort(effort, restarts)
    return Settings(tol, nats, starts, np.int32(steps), *options, searches, effort)


def _checked_effort(effort: Number, restarts: int | None) -> Number:
    if is_traced(effort):
        return effort
    if non_negative("effort", effort) == 0:
        raise ValueError("effort must be above 0: for a single start, pass restarts=1")
    if effort != 1 and restarts is not None:
        raise ValueError("effort is for the search, which restarts= replaces: pass only one")
    return working_dtype().type(effort)


def tolerance(family: Family, tol: float | None) -> float | None:
    """`None` is the family's own, if it has one."""
    return checked_family(family).default_tolerance() if tol is None else tol


def hardness(hard: HardOption, family: Family | None = None) -> Hard:
    """What the option `hard` asks of the E-step."""
    one_of("hard", hard, (False, True, "assignments"))
    if hard and family is not None and not checked_family(family).is_fitted_by_em:
        raise ValueError(f"hard is an option of EM, which does not fit {family}")
    return Hard(components=bool(hard), missing=bool(hard) and hard != "assignments")
