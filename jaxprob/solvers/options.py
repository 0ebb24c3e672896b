"""The options that all solvers share."""

from typing import Any, Literal

import numpy as np

from jaxprob.core.archive import FilePath
from jaxprob.core.e_step import Hard
from jaxprob.core.errors import non_negative, one_of, whole_number
from jaxprob.core.family import TOL, Family
from jaxprob.core.fields import static
from jaxprob.core.parameters import checked_family
from jaxprob.core.pytree import pytree, working_dtype
from jaxprob.core.tracing import certainly, is_traced, possibly
from jaxprob.core.types import Number
from jaxprob.numerics.limits import MOST_STEPS, require_size

MAX_STEPS = 1000
HardOption = bool | Literal["assignments"]


@pytree
class Settings:
    """How to drive a solver. The first three are inputs, so changing them compiles nothing."""

    tol: Any
    restarts: Any
    max_steps: Any
    history: int = static()  # the length of `Fit.history`: at least `max_steps`
    progress: bool = static()
    checkpoint: FilePath | None = static()
    has_restarts: bool = static()
    accelerate: bool = static()  # if the solver is EM

    @property
    def wants_convergence(self) -> bool:
        return certainly(self.tol > 0)

    @property
    def needs_host(self) -> bool:
        return self.progress or self.checkpoint is not None


def settings(
    max_steps: int = MAX_STEPS,
    tol: Number = TOL,
    restarts: int = 1,
    progress: bool = False,
    checkpoint: FilePath | None = None,
    name: str = "max_steps",
    accelerate: bool | None = None,
) -> Settings:
    """Checked `Settings`. `name` is what the caller's own argument for the steps is called."""
    steps = whole_number(name, max_steps, 1)
    require_size("the history", steps, MOST_STEPS, f"lower {name}")
    tol = tol if is_traced(tol) else working_dtype().type(non_negative("tol", tol))
    starts = np.int32(whole_number("restarts", restarts, 1))
    one_of("accelerate", accelerate, (None, False, True))
    is_accelerated = (accelerate is None or bool(accelerate)) and possibly(tol > 0)
    options = steps, bool(progress), checkpoint, bool(starts > 1), is_accelerated
    return Settings(tol, starts, np.int32(steps), *options)


def tolerance(family: Family, tol: Any) -> Any:
    """`None` is the family's own."""
    return checked_family(family)._tolerance() if tol is None else tol


def hardness(hard: HardOption, family: Family | None = None) -> Hard:
    """What the option `hard` asks of the E-step."""
    one_of("hard", hard, (False, True, "assignments"))
    if hard and family is not None and not checked_family(family)._is_em:
        raise ValueError(f"hard is an option of EM, which does not fit {family}")
    return Hard(components=bool(hard), missing=bool(hard) and hard != "assignments")
