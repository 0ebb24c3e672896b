"""Checks on the options that the solvers share."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.core.errors import non_negative, one_of, whole_number
from jaxprob.core.parameters import checked_family
from jaxprob.core.protocol import TOL, Family, Mode
from jaxprob.core.pytree import is_traced, pytree, static, working_dtype
from jaxprob.core.rows import Rows
from jaxprob.numerics.limits import MOST_STEPS, require_size

MAX_STEPS = 1000

Hard = bool | Literal["assignments"]


@pytree
class Settings:
    """How to solve. `tol` and `restarts` are inputs, so that changing them compiles nothing."""

    tol: Any
    restarts: Any
    mode: Mode = static()
    max_steps: int = static()

    @property
    def wants_convergence(self) -> bool:
        return not is_traced(self.tol) and bool(self.tol > 0)


def settings(
    hard: Hard = False, max_steps: int = MAX_STEPS, tol: Any = TOL, restarts: int = 1
) -> Settings:
    """Checked `Settings`."""
    one_of("hard", hard, (False, True, "assignments"))
    return Settings(
        tol=tol if is_traced(tol) else working_dtype().type(non_negative("tol", tol)),
        restarts=np.int32(whole_number("restarts", restarts, 1)),
        mode=Mode(hard_components=bool(hard), hard_gaps=bool(hard) and hard != "assignments"),
        max_steps=step_count("max_steps", max_steps),
    )


def step_count(name: str, steps: int) -> int:
    """A number of steps, each of which has a place in the history."""
    require_size("the history", whole_number(name, steps, 1), MOST_STEPS, f"lower {name}")
    return int(steps)


def settings_for(family: Family, hard: Hard, max_steps: int, tol: Any, restarts: int) -> Settings:
    """Checked `Settings` that suit `family`. A `tol` of `None` is the family's own."""
    if not checked_family(family)._is_em and hard:
        raise ValueError(f"hard is an option of EM, which does not fit {family}")
    return settings(hard, max_steps, family._tolerance() if tol is None else tol, restarts)


def require_enough_rows(rows: Rows, components: int) -> None:
    """Refuse more components than rows."""
    require_components_fit(components, len(rows))
    if rows.weights is not None and rows.shards is None and not is_traced(rows.weights):
        count = int(np.count_nonzero(np.asarray(rows.weights)))
        require_components_fit(components, count, "of positive weight ")


def require_components_fit(components: int, count: int, which: str = "") -> None:
    if components > count:
        raise ValueError(
            f"k = {components} components are more than the {count} row(s) {which}in x"
        )


def reweigh(rows: Rows, factor: Any) -> Rows:
    """Multiply the weight of the rows that have no label by `factor`."""
    if not is_traced(factor) and non_negative("unlabelled_weight", factor) == 1:
        return rows
    if rows.labels is None:
        raise ValueError("unlabelled_weight needs labels")
    weights = jnp.where(rows.labels >= 0, 1, factor).astype(working_dtype())
    weights = weights if rows.weights is None else weights * rows.weights
    return dataclasses.replace(rows, weights=weights)


def weigh_unlabelled(rows: Rows, factor: Any) -> Rows:
    """`reweigh` all the rows, of which some must keep a weight."""
    with jax.ensure_compile_time_eval():
        weighed = reweigh(rows, factor)
        if weighed is rows or weighed.weights is None:
            return rows
        is_valid = (weighed.weights > 0).any() & (factor >= 0)
    if is_traced(is_valid):
        is_valid = is_valid if rows.is_valid is None else is_valid & rows.is_valid
        return dataclasses.replace(weighed, is_valid=is_valid)
    require_labelled_weight(bool(is_valid))
    return weighed


def require_labelled_weight(is_any_left: bool) -> None:
    if not is_any_left:
        raise ValueError("unlabelled_weight is 0, and no row of positive weight has a label")
